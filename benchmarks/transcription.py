"""Transcribes one long recording with word times, in Tandem and in faster-whisper's batched pipeline."""

import argparse
import random
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import checks, rounds, speech
from benchmarks.jobs import Job, Outcome
from benchmarks.peers import setup
from benchmarks.ratios import Ratio
from benchmarks.systems.peer import start_peer
from benchmarks.systems.tandem import start_tandem
from benchmarks.theft import Theft
from benchmarks.workloads import TRANSCRIPT_TOKENS

_PEER_WEIGHTS = {"exact": "float32", "int8": "int8"}
# Room for 8 pieces at a time with 5 beams each, which is also the peer's batch.
_CACHE_TOKENS = 33_792
_WARM_UP_SECONDS = 6
TANDEM, PEER = "Tandem", "faster-whisper"


def recording(folder: Path, seconds: int, beams: int, seed: int) -> Job:
    path = folder / f"{seed}.npy"
    script = speech.write_clip(path, random.Random(seed), seconds)
    return Job(TRANSCRIPT_TOKENS, beams, clips=[str(path)], scripts=[script], times_words=True)


def measure(model: str, precision: str, warm_up: Job, jobs: list[Job]) -> dict[str, list[Outcome]]:
    with ExitStack() as stack:
        systems = {
            TANDEM: stack.enter_context(start_tandem(model, precision, _CACHE_TOKENS)),
            PEER: stack.enter_context(start_peer(setup.ctranslate2(model, _PEER_WEIGHTS[precision]))),
        }
        for name, system in systems.items():
            rounds.progress(f"{name}: {system.about}")
            system.run(warm_up)
        outcomes: dict[str, list[Outcome]] = {name: [] for name in systems}
        for number, name in rounds.alternate(list(systems), len(jobs)):
            outcome = systems[name].run(jobs[number])
            rounds.progress(f"{precision}, round {number + 1}, {name}: {outcome.seconds:.1f} s")
            checks.check(jobs[number], outcome)
            outcomes[name].append(outcome)
        return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-small")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--beams", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precisions", nargs="+", choices=list(_PEER_WEIGHTS), default=list(_PEER_WEIGHTS))
    parser.add_argument("--quick", action="store_true", help="one round of 100 seconds")
    flags, theft = parser.parse_args(), Theft()
    seconds, count = (100, 1) if flags.quick else (flags.seconds, flags.rounds)
    print("| Precision | System | Audio s/s | Tandem's speed over it | Word errors |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        warm_up = recording(Path(folder), _WARM_UP_SECONDS, flags.beams, seed=count)
        jobs = [recording(Path(folder), seconds, flags.beams, seed) for seed in range(count)]
        for precision in flags.precisions:
            outcomes = measure(flags.model, precision, warm_up, jobs)
            times = {name: [each.seconds for each in found] for name, found in outcomes.items()}
            for name, found in outcomes.items():
                ratio = "" if name == TANDEM else Ratio.of(times[name], times[TANDEM]).with_verdict
                errors = checks.word_error_rate(
                    [job.scripts[0] for job in jobs], [each.transcripts[0] for each in found]
                )
                speed = seconds / statistics.median(times[name])
                print(f"| {precision} | {name} | {speed:.2f} | {ratio} | {errors:.1%} |", flush=True)
            theft.warn(precision)


if __name__ == "__main__":
    main()
