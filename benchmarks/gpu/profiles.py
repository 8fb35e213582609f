"""Where a step's time goes, with the engine's loop in this process."""

import warnings
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

from benchmarks.gpu.bench import FULL_BATCH, ON_GPU, PROMPT_TOKENS, Bench, prompts, seconds_of
from benchmarks.gpu.checkpoints import random_checkpoint
from engine_service.intake.intake import Intake
from engine_service.loop.engine import Engine
from engine_service.loop.task import Report
from engine_service.resources import Resources, load_resources
from tandem.settings.engine import EngineSettings
from tandem.v1 import engine_pb2
from tandem_client.config import build_config

_STEPS = 20 if ON_GPU else 3
_NEW_TOKENS = 8 * _STEPS
_SAMPLED = {"do_sample": True, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.1}


def measure(bench: Bench, name: str, *flags: str) -> None:
    folder, tokens = random_checkpoint(name, bench.models), FULL_BATCH * (PROMPT_TOKENS + _NEW_TOKENS + 32)
    resources = load_resources(str(folder), EngineSettings(cache_tokens=tokens, deterministic="deterministic" in flags))
    with torch.inference_mode():
        _decoding(bench, resources, "batch-1", 1, {})
        _decoding(bench, resources, "full-batch", FULL_BATCH, {})
        _decoding(bench, resources, "full-batch-sampled", FULL_BATCH, _SAMPLED)


def _decoding(bench: Bench, resources: Resources, label: str, batch: int, options: dict[str, Any]) -> None:
    def deliver(reports: list[Report]) -> None:
        for report in reports:
            if report.error:
                raise report.error

    def steps() -> None:
        for _ in range(_STEPS):
            engine.step()

    engine, intake = Engine(resources, deliver), Intake(resources)
    config, output = build_config({"max_new_tokens": _NEW_TOKENS, "eos_token_id": [], **options})
    for number, ids in enumerate(prompts(batch, resources.host.vocab_size)):
        inputs: Any = {"decoder_only": {"prompt_token_ids": ids}}
        engine.submit(intake.accept(engine_pb2.EngineRequest(inputs=inputs, config=config, output=output), number))
    engine.step()
    while engine.scheduler.waiting:
        engine.step()
    steps()
    step_seconds = seconds_of(steps) / _STEPS
    bench.report(f"{label}, a step, ms", step_seconds * 1e3)

    with profile() as profiler:
        seconds_of(steps)
    profiler.export_chrome_trace(str(bench.folder / f"{label}.json.gz"))
    order = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
    (bench.folder / f"{label}.txt").write_text(profiler.key_averages().table(order, 40, max_name_column_width=80))
    kind = DeviceType.CUDA if ON_GPU else DeviceType.CPU
    spans = [(each.time_range.start, each.time_range.end) for each in profiler.events() if each.device_type == kind]
    bench.report(f"{label}, kernels a step", len(spans) / _STEPS)
    bench.report(f"{label}, the device's work in a step, ms", covered(spans) / 1e3 / _STEPS)
    if ON_GPU:
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            steps()
            torch.cuda.set_sync_debug_mode("default")
        places = {f"{each.filename}:{each.lineno}" for each in waits if "called a synchronizing" in str(each.message)}
        bench.report(f"{label}, calls that wait for the GPU", ", ".join(sorted(places)) or "none")
    if resources.host.load != batch:
        raise RuntimeError(f"{resources.host.load} of {batch} requests were still running")
    while engine.scheduler.running:
        engine.step()


def covered(spans: list[tuple[float, float]]) -> float:
    """The time in which any of them runs. Kernels that start early overlap."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
