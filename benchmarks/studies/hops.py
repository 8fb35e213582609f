"""What the preprocessor and the Python client cost, against driving the engine with its generated stub."""

import time
from typing import Any

import grpc

from benchmarks import comparison
from benchmarks.jobs import Job, Outcome
from benchmarks.systems.catalog import PRECISIONS
from benchmarks.systems.process import SystemFailedError
from benchmarks.systems.tandem import CALL_TIMEOUT_SECONDS, Server, start_server, start_tandem
from benchmarks.workloads import SMOLLM, WORKLOADS
from tandem.v1.engine_pb2 import ConnectRequest
from tandem.v1.engine_pb2_grpc import EngineServiceStub
from tandem.v1.generation_pb2 import GetModelInfoRequest


class BareEngine:
    """Uses Connect, the cheapest way in: one message a step, however many requests there are."""

    about = "tandem engine"

    def __init__(self, server: Server, channel: grpc.Channel) -> None:
        self._server, self._stub = server, EngineServiceStub(channel)

    def run(self, job: Job) -> Outcome:
        with self._server.process.thawed():
            self._stub.GetModelInfo(GetModelInfoRequest(), timeout=CALL_TIMEOUT_SECONDS)
            outcome = Outcome(0.0, [[] for _ in job.prompts], arrivals=[[] for _ in job.prompts])
            unfinished = len(job.prompts)
            start = time.perf_counter()
            requests = (_submission(handle, prompt, job) for handle, prompt in enumerate(job.prompts))
            for reply in self._stub.Connect(requests, timeout=CALL_TIMEOUT_SECONDS):
                outcome.seconds = time.perf_counter() - start
                for update in reply.updates:
                    if update.HasField("failure"):
                        raise SystemFailedError(str(update.failure))
                    tokens = [token for output in update.response.outputs for token in output.token_ids]
                    outcome.token_ids[update.handle] += tokens
                    outcome.arrivals[update.handle] += [outcome.seconds] * len(tokens)
                    outcome.cached_tokens += update.response.usage.cached_tokens
                    unfinished -= update.last
                if not unfinished:
                    break
            return outcome


def measure(rounds: int) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for precision in PRECISIONS:
        with (
            start_tandem(SMOLLM, precision) as pair,
            start_server("engine", SMOLLM, precision) as engine,
            grpc.insecure_channel(engine.address) as channel,
        ):
            routes = {"both hops": pair, "engine": BareEngine(engine, channel)}
            for name in ("single", "batch"):
                entries = comparison.measure(WORKLOADS[name], routes, rounds)
                if any("absent" in entry for entry in entries.values()):
                    raise SystemFailedError(f"{name} failed in {precision}")
                figures[f"{name}, {precision}"] = {route: entry["rates"] for route, entry in entries.items()}
    return figures


def _submission(handle: int, prompt: list[int], job: Job) -> ConnectRequest:
    request = ConnectRequest(handle=handle)
    request.submit.inputs.decoder_only.prompt_token_ids.extend(prompt)
    request.submit.config.max_new_tokens = job.new_tokens
    request.submit.config.eos_token_id.SetInParent()
    return request
