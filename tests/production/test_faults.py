"""Engines that hang, crash, freeze or drain, and preprocessors that drain."""

import os
import signal

import pytest

from tandem.v1.generation_pb2 import GenerateBatchRequest
from tests.preprocess_service.helpers import fails
from tests.production import cluster
from tests.production.calls import Code, engine_request, engine_stub, joined, request, stub
from tests.support import services


@pytest.fixture(scope="module")
def steady(llama, trap):
    with cluster.engine(llama, trap.env) as engine:
        yield engine


def held_stream(front, trap, action="block", **options):
    """A stream that has begun and whose engine is in the trap, and the answer that it is to give."""
    sent = request(**trap.at(30), **options)
    calm = joined(stub(front).GenerateStream(sent))
    trap.arm(action)
    call = stub(front).GenerateStream(sent, timeout=120)
    return call, [next(call)], calm


def test_engines_that_hang_or_crash_exit_and_their_streams_go_on(new_engine, new_front, trap):
    engines = [new_engine(max_blocked_seconds=1, max_step_seconds=2) for _ in range(3)]
    front = new_front(*engines)
    for action, logged in (("block", "--max-blocked-seconds"), ("spin", "--max-step-seconds")):
        call, chunks, calm = held_stream(front, trap, action)
        victim = trap.caught(*engines)
        assert joined([*chunks, *call]) == calm
        assert cluster.exit_status(victim) == 1
        assert logged in victim.log()
    assert front.metrics()["tandem_moved_requests_total"] == 2

    call, _, _ = held_stream(front, trap, "crash")
    last = trap.caught(*engines)
    with fails(Code.UNAVAILABLE, last):
        list(call)
    assert cluster.exit_status(last) == 1
    assert "loop has died" in last.log()
    services.wait_until(lambda: not services.is_serving(front))
    assert services.is_serving(front, "liveness")


def test_a_slow_step_is_no_hang(new_engine, new_front, trap):
    front = new_front(new_engine(max_blocked_seconds=1), engine_timeout_seconds=2)
    call, chunks, calm = held_stream(front, trap, "toil")
    assert joined([*chunks, *call]) == calm
    assert cluster.moved_ids(front) == []


def test_a_frozen_engine_loses_its_requests_and_is_taken_back(new_engine, new_front, trap):
    engines = [new_engine(), new_engine()]
    front = new_front(*engines, engine_timeout_seconds=2)
    sent = request(**trap.at(30))
    calm = stub(front).Generate(sent)
    trap.arm()
    call = stub(front).Generate.future(sent)
    victim = trap.caught(*engines)
    os.kill(victim.process.pid, signal.SIGSTOP)
    assert call.result().outputs == calm.outputs
    assert "no answer in 2 s" in front.log()
    trap.release()
    os.kill(victim.process.pid, signal.SIGCONT)
    services.wait_until(lambda: front.metrics()[f'tandem_link_up{{engine="{victim}"}}'])
    services.wait_until(lambda: victim.metrics()["tandem_engine_held_blocks"] == 0)


def test_a_request_moves_no_more_often_than_allowed(new_engine, new_front, trap):
    engines = [new_engine(), new_engine()]
    front = new_front(*engines, max_moves=0)
    call, _, _ = held_stream(front, trap)
    trap.caught(*engines).process.kill()
    with fails(Code.UNAVAILABLE):
        list(call)
    assert stub(front).Generate(request(2)).usage.generated_tokens == 2


def test_a_draining_engine_finishes_its_requests_and_takes_no_more(new_engine, new_front, trap):
    engines = [new_engine(), new_engine()]
    front = new_front(*engines)
    call, chunks, calm = held_stream(front, trap)
    leaving = trap.caught(*engines)
    leaving.process.terminate()
    services.wait_until(lambda: not services.is_serving(leaving))
    assert services.is_serving(leaving, "liveness")
    with fails(Code.UNAVAILABLE, "shutting down"):
        list(engine_stub(leaving).Generate(engine_request()))
    for _ in range(4):
        assert stub(front).Generate(request(2)).usage.generated_tokens == 2
    services.wait_until(lambda: "is shutting down" in front.log())
    trap.release()
    assert joined([*chunks, *call]) == calm
    assert cluster.exit_status(leaving) == 0
    assert cluster.moved_ids(front) == []


def test_a_draining_preprocessor_finishes_streams_and_whole_batches(steady, new_front, trap):
    front = new_front(steady, batch_concurrency=1)
    call, chunks, calm = held_stream(front, trap)
    trap.caught(steady)
    batch = stub(front).GenerateBatch(GenerateBatchRequest(requests=[request(2)] * 3))
    services.wait_until(lambda: front.metrics()["tandem_requests_in_progress"] == 2)
    front.process.terminate()
    services.wait_until(lambda: not services.is_serving(front))
    with fails(Code.UNAVAILABLE, "shutting down"):
        stub(front).Generate(request())
    trap.release()
    assert joined([*chunks, *call]) == calm
    assert [reply.response.usage.generated_tokens for reply in batch] == [2, 2, 2]
    assert cluster.exit_status(front) == 0


def test_draining_has_an_end(steady, new_front, trap):
    front = new_front(steady, drain_seconds=0.2)
    call, _, _ = held_stream(front, trap)
    trap.caught(steady)
    front.process.terminate()
    with fails(Code.UNAVAILABLE, "shutting down"):
        list(call)
    trap.release()
    assert cluster.exit_status(front) == 0
