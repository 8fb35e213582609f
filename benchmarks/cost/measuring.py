"""Makes one call, and watches the server's processes and a bystander meanwhile."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import grpc
import psutil

from benchmarks.cost.cases import Call
from tandem.v1 import generation_pb2 as pb
from tandem.v1.embeddings_pb2 import EmbedRequest, RerankRequest
from tandem.v1.generation_pb2_grpc import GenerationServiceStub
from tests.preprocess_service.media_files import audio_file, tones
from tests.support import agents, services

_SERVICE = pb.DESCRIPTOR.services_by_name["GenerationService"].full_name
_CALL_SECONDS, _SAMPLE_SECONDS = 300, 0.005


class Cost(NamedTuple):
    # Empty if the call was answered.
    refusal: str
    answer_bytes: int
    # Of the preprocessor, and of the engine.
    grown_bytes: tuple[int, ...]
    cpu_seconds: float


class Stall(NamedTuple):
    # Of the call that the bystander stood beside.
    refusal: str
    seconds: float


def processes(server: Any) -> list[psutil.Process]:
    return [psutil.Process(each.process.pid) for each in (server, server.engine)]


def resident(server: Any) -> list[int]:
    return [each.memory_info().rss for each in processes(server)]


def send(server: Any, call: Call) -> tuple[str, int]:
    """The refusal, if any, and the size of the answer. That is not parsed, which would hold up the watchers."""
    if call.target.startswith("/"):
        answer = agents.call(server, call.target, call.body)
        return "" if answer.status == 200 else f"{answer.status} {answer.data[:200]!r}", len(answer.data)
    size, failure = 0, ""
    with services.channel(server) as channel:
        try:
            for reply in channel.unary_stream(f"/{_SERVICE}/{call.target}")(call.body, timeout=_CALL_SECONDS):
                size += len(reply)
                if call.target == "GenerateBatch":
                    failure = failure or pb.GenerateBatchResponse.FromString(reply).failure.message
        except grpc.RpcError as error:
            failure = f"{error.code().name} {error.details()[:200]}"
    return failure, size


def cost_of(server: Any, call: Call) -> Cost:
    watched = processes(server)
    before = resident(server)
    peaks = before.copy()

    def sample() -> None:
        peaks[:] = map(max, peaks, (each.memory_info().rss for each in watched))
        time.sleep(_SAMPLE_SECONDS)

    def cpu_seconds() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in watched)

    started = cpu_seconds()
    with _repeating(sample):
        refusal, size = send(server, call)
    grown = tuple(peak - first for peak, first in zip(peaks, before, strict=True))
    return Cost(refusal, size, grown, cpu_seconds() - started)


def stall_of(server: Any, model: str, call: Call) -> Stall:
    """The longest that another caller waits for its next token or, of a model that makes none, its next answer."""
    heard = [time.monotonic()]
    # Channels to one address otherwise share a connection, and the server would see one caller.
    with services.channel(server, ("grpc.use_local_subchannel_pool", 1)) as channel:

        def listen() -> None:
            heard.extend(time.monotonic() for _ in bystander(GenerationServiceStub(channel), model))

        with _repeating(listen):
            refusal, _ = send(server, call)
    return Stall(refusal, max(later - earlier for earlier, later in pairwise(heard)))


def bystander(stub: GenerationServiceStub, model: str) -> Any:
    if model == "embedder":
        return [stub.Embed(EmbedRequest(inputs=[{"text": "the fox"}]), timeout=_CALL_SECONDS)]
    if model == "reranker":
        return [stub.Rerank(RerankRequest(query="the", documents=["fox"]), timeout=_CALL_SECONDS)]
    prompt = {"media": [{"data": audio_file(tones(1, 16_000), 16_000)}]} if model == "speech" else {"text": "the fox"}
    request = pb.GenerateRequest(prompt=prompt, config={"max_new_tokens": 50, "min_new_tokens": 50})
    return stub.GenerateStream(request, timeout=_CALL_SECONDS)


@contextmanager
def _repeating(work: Callable[[], None]) -> Iterator[None]:
    """On another thread, from the start of a block until after its end."""
    done = threading.Event()

    def repeat() -> None:
        work()
        while not done.is_set():
            work()

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(repeat)
        try:
            yield
        finally:
            done.set()
        running.result()
