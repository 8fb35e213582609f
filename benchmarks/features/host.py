"""The host's own work, on a model so small that its forward pass is next to nothing."""

import statistics
import time
from typing import Any

import torch

from benchmarks.empty_model import empty_model
from engine_service.intake.intake import Intake
from engine_service.loop.engine import Engine
from engine_service.loop.task import Report
from engine_service.resources import load_resources
from engine_service.server.responses import add_reports
from tandem.settings.engine import Device, EngineSettings
from tandem.v1 import engine_pb2, generation_pb2, generation_pb2_grpc
from tests.support import services

SEQUENCES, PROMPT_TOKENS, NEW_TOKENS = 256, 128, 256
_CACHE_TOKENS = SEQUENCES * (PROMPT_TOKENS + NEW_TOKENS + 32)
_CONFIG: Any = {"max_new_tokens": NEW_TOKENS, "eos_token_id": {}}


def prompt(number: int) -> list[int]:
    return [3 + number] * PROMPT_TOKENS


def step_milliseconds(folder: str) -> float:
    """Scheduling, packing, choosing and writing the step's message, less the time in the model's layers."""
    settings = EngineSettings(device=Device.CPU, threads=1, cache_tokens=_CACHE_TOKENS, step_tokens=2048)
    resources = load_resources(folder, settings)

    def write(reports: list[Report]) -> None:
        message = engine_pb2.ConnectResponse()
        for report in reports:
            add_reports(
                message.updates.add(handle=report.submission).response, [report], resources.host.vocabulary.pieces
            )
        message.SerializeToString()

    resources.main.runners[resources.main.lane]._step = lambda hidden: hidden
    engine, intake, times = Engine(resources, write), Intake(resources), []
    for number in range(SEQUENCES):
        inputs: Any = {"decoder_only": {"prompt_token_ids": prompt(number)}}
        engine.submit(intake.accept(engine_pb2.EngineRequest(inputs=inputs, config=_CONFIG), number))
    with torch.inference_mode():
        for _ in range(NEW_TOKENS):
            start = time.perf_counter()
            engine.step()
            if resources.host.load == SEQUENCES:
                times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def streamed_tokens_a_second(folder: str) -> float:
    """A stream for each sequence, through both hops, read by one thread of this process."""
    serving = services.serve(folder, device="cpu", threads=1, cache_tokens=_CACHE_TOKENS, step_tokens=2048)
    with serving as address, services.channel(address) as channel:
        stub, rates = generation_pb2_grpc.GenerationServiceStub(channel), []
        for _ in range(5):
            start = time.perf_counter()
            calls = [
                stub.GenerateStream(
                    generation_pb2.GenerateRequest(prompt={"tokens": {"ids": prompt(number)}}, config=_CONFIG)
                )
                for number in range(SEQUENCES)
            ]
            tokens = sum(len(output.token_ids) for call in calls for chunk in call for output in chunk.outputs)
            rates.append(tokens / (time.perf_counter() - start))
            if tokens != SEQUENCES * NEW_TOKENS:
                raise RuntimeError(f"got {tokens} tokens")
    return statistics.median(rates)


def measure() -> dict[str, float]:
    with empty_model() as folder:
        return {
            f"Host time for a step of {SEQUENCES} sequences (ms)": step_milliseconds(folder),
            f"Tokens/s through both hops, on {SEQUENCES} streams": streamed_tokens_a_second(folder),
        }
