"""Embeds passages of mixed lengths with Tandem, sentence-transformers and ONNX Runtime, precision against precision."""

import argparse
import random
import statistics
from contextlib import ExitStack

import numpy as np

from benchmarks import rounds
from benchmarks.jobs import Job, Outcome
from benchmarks.peers import setup
from benchmarks.ratios import Ratio
from benchmarks.systems.peer import start_peer
from benchmarks.systems.tandem import start_tandem
from benchmarks.texts import sentence
from benchmarks.theft import Theft

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
# That many come near the model's limit of 256 tokens.
_MOST_SENTENCES = 21


def passages(count: int, seed: int) -> Job:
    """Lengths are spread evenly on a log scale, so most are short and the long ones hold most of the tokens."""
    rng = random.Random(seed)
    lengths = (round(_MOST_SENTENCES ** rng.random()) for _ in range(count))
    return Job(0, texts=[" ".join(sentence(rng) for _ in range(length)) for length in lengths])


def measure(precision: str, count: int, round_count: int) -> tuple[dict[str, str], dict[str, list[Outcome]]]:
    """Each system's version, and its outcome in each round."""
    with ExitStack() as stack:
        systems = {
            "Tandem": stack.enter_context(start_tandem(MODEL, precision, cache_tokens=65536)),
            "sentence-transformers": stack.enter_context(start_peer(setup.sentence_transformers(MODEL, precision))),
            "ONNX Runtime": stack.enter_context(start_peer(setup.onnx_runtime(ONNX_MODEL, precision))),
        }
        # Untimed. The peers find their fastest settings on it.
        for system in systems.values():
            system.run(passages(max(count // 2, 1), seed=-1))
        outcomes: dict[str, list[Outcome]] = {name: [] for name in systems}
        for number, name in rounds.alternate(list(systems), round_count):
            outcomes[name].append(systems[name].run(passages(count, seed=number)))
        return {name: system.about for name, system in systems.items()}, outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precisions", nargs="+", choices=("exact", "int8"), default=("exact", "int8"))
    flags, theft, exact = parser.parse_args(), Theft(), None
    print("| Precision | System | Passages/s | Tandem's speed over it | Least cosine to float32 |")
    print("|---|---|---|---|---|")
    for precision in flags.precisions:
        versions, outcomes = measure(precision, flags.passages, flags.rounds)
        if precision == "exact":
            exact = np.array(outcomes["sentence-transformers"][0].vectors)
        seconds = {name: [each.seconds for each in found] for name, found in outcomes.items()}
        for name, (first, *_) in outcomes.items():
            system = ", ".join(filter(None, [f"{name} {versions[name]}", first.settings]))
            ratio = "" if name == "Tandem" else Ratio.of(seconds[name], seconds["Tandem"]).with_verdict
            cosine = "" if exact is None else f"{(exact * first.vectors).sum(1).min():.4f}"
            speed = flags.passages / statistics.median(seconds[name])
            print(f"| {precision} | {system} | {speed:.1f} | {ratio} | {cosine} |", flush=True)
        theft.warn(precision)


if __name__ == "__main__":
    main()
