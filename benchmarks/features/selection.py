"""What penalties and truncations add to a step, on a model of one tiny layer with a real vocabulary's size."""

import random
import statistics
import time
from typing import Any

import torch

from benchmarks.empty_model import empty_model
from benchmarks.ratios import FEWEST_ROUNDS, Ratio
from engine_service.intake.intake import Intake
from engine_service.loop.engine import Engine
from engine_service.resources import Resources, load_resources
from tandem.settings.engine import Device, EngineSettings
from tandem.v1 import engine_pb2

SEQUENCES, TOKENS, VOCAB_SIZE = 64, 4000, 49152
_STEPS_A_ROUND = 20
_SAMPLED = {"do_sample": True, "top_k": 0}
_PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 1.0, "no_repeat_ngram_size": 3, "dry_multiplier": 0.8}
_CUTS = {"top_p": 0.9, "typical_p": 0.9, "min_p": 0.05}


def _running(resources: Resources, options: dict[str, Any]) -> Engine:
    """Prompts are random tokens. `presence_penalty` counts only generated ones, so its sequences generate theirs."""
    generated = TOKENS - 8 if "presence_penalty" in options else 8
    engine, intake, rng = Engine(resources, lambda _: None), Intake(resources), random.Random(0)
    config: Any = {"max_new_tokens": generated + 400, "eos_token_id": {}, **options}
    tasks = []
    for number in range(SEQUENCES):
        inputs: Any = {"decoder_only": {"prompt_token_ids": rng.choices(range(VOCAB_SIZE), k=TOKENS - generated)}}
        tasks.append(intake.accept(engine_pb2.EngineRequest(inputs=inputs, config=config), number))
        engine.submit(tasks[-1])
    while not tasks[-1].request.outputs or len(tasks[-1].request.output(0).tokens) < generated:
        engine.step()
    return engine


def _step_seconds(engine: Engine) -> float:
    times = []
    for _ in range(_STEPS_A_ROUND):
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start)
    if len(engine.scheduler.running) != SEQUENCES:
        raise RuntimeError("some sequences are not running")
    return statistics.median(times)


@torch.inference_mode()
def measure() -> dict[str, float | str]:
    found: dict[str, float | str] = {}
    settings = EngineSettings(
        device=Device.CPU, cache_tokens=2 * SEQUENCES * (TOKENS + 512), step_tokens=2**15, no_prefix_cache=True
    )
    with empty_model(vocab_size=VOCAB_SIZE, max_position_embeddings=2 * TOKENS) as folder:
        for kind, base, options in (("greedy", {}, _PENALTIES), ("sampled", _SAMPLED, _CUTS)):
            for name, value in options.items():
                resources = load_resources(folder, settings)
                plain, changed = _running(resources, base), _running(resources, base | {name: value})
                rounds = [(_step_seconds(changed), _step_seconds(plain)) for _ in range(2 * FEWEST_ROUNDS)]
                found.setdefault(f"A {kind} step (ms)", statistics.median(seconds for _, seconds in rounds) * 1e3)
                found[f"With `{name}={value}`"] = str(Ratio.of(*zip(*rounds, strict=True)))
    return found
