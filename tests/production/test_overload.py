"""Bounded queues and buffers, large messages, cancels, and fair turns."""

import queue

import grpc
import pytest

from preprocess_service.fronts.grpc.batches import UnparsedBatch
from tandem.v1.engine_pb2 import ConnectRequest
from tandem.v1.generation_pb2 import GenerateBatchRequest, GenerateBatchResponse, GenerateRequest, GetModelInfoRequest
from tandem_client import Client, TandemError
from tests.preprocess_service.helpers import fails, refused
from tests.production import cluster
from tests.production.calls import NARROW, Code, engine_request, engine_stub, request, stub
from tests.support import services

HEAVY = {"tokens": 240, "output": {"logprobs": 100}, "do_sample": True, "num_return_sequences": 8}


@pytest.fixture(scope="module")
def small(llama, trap):
    """An engine for 3 requests, behind a preprocessor for 4."""
    with (
        cluster.engine(llama, trap.env, max_engine_requests=3, max_unread_megabytes=1, max_message_megabytes=1) as back,
        cluster.front(llama, back, max_requests=4, max_unread_megabytes=1, max_message_megabytes=2) as front,
    ):
        front.engine = back
        yield front


@pytest.fixture(scope="module")
def narrow_steps(llama, trap):
    with cluster.engine(llama, trap.env, step_tokens=32, no_prefix_cache=True, cache_tokens=4096) as engine:
        yield engine


def fill(front, engine, trap, count):
    trap.arm()
    calls = [stub(front).Generate.future(request(**trap.at(20))) for _ in range(count)]
    trap.caught(engine)
    services.wait_until(lambda: front.metrics()["tandem_requests_in_progress"] == count)
    return calls


def assert_idle(front):
    services.wait_until(lambda: not front.metrics()["tandem_requests_in_progress"])
    services.wait_until(lambda: not front.engine.metrics()["tandem_engine_held_blocks"])
    assert "Traceback" not in front.log() + front.engine.log()


def test_a_full_engine_refuses_at_once_and_says_when_to_return(small, trap):
    calls = fill(small, small.engine, trap, 3)
    services.wait_until(lambda: small.metrics()["tandem_preprocess_seconds_count"] >= 3)
    with pytest.raises(TandemError, match="holds 3 requests") as caught:
        Client(small).generate("a")
    assert caught.value.code == Code.RESOURCE_EXHAUSTED
    assert 0.5 <= caught.value.retry_seconds <= 1.5
    with pytest.raises(grpc.RpcError) as direct:
        list(engine_stub(small.engine).Generate(engine_request()))
    assert 500 <= int(dict(direct.value.trailing_metadata())["grpc-retry-pushback-ms"]) <= 1500
    trap.release()
    assert [call.result().usage.generated_tokens for call in calls] == [40] * 3
    assert_idle(small)


def test_a_full_preprocessor_refuses_all_but_health_and_info(narrow_steps, new_front, trap):
    front = new_front(narrow_steps, max_requests=2)
    calls, client = fill(front, narrow_steps, trap, 2), Client(front)
    for call in (client.generate, client.preprocess, lambda text: client.generate_batch([text])):
        with pytest.raises(TandemError, match="RESOURCE_EXHAUSTED") as caught:
            call("a")
        assert caught.value.retry_seconds
    assert services.is_serving(front)
    assert client.info().context_length == 256
    calls[0].cancel()
    services.wait_until(lambda: front.metrics()["tandem_requests_in_progress"] == 1)
    assert client.preprocess("a").decoder_only.prompt_token_ids
    trap.release()
    assert calls[1].result().usage.generated_tokens == 40
    assert cluster.count(front, "tandem_requests", "RESOURCE_EXHAUSTED") == 2


def test_a_key_that_fills_both_services_does_not_lock_out_another(llama, trap):
    with (
        cluster.engine(llama, trap.env, max_engine_requests=8) as engine,
        cluster.front(llama, engine, max_requests=8, api_key=["greedy", "modest"]) as front,
    ):

        def send(key, **config):
            return stub(front).Generate.future(request(**config), metadata=[("authorization", f"Bearer {key}")])

        trap.arm()
        calls = [send("greedy", **trap.at(20)) for _ in range(8)]
        trap.caught(engine)
        services.wait_until(lambda: front.metrics()["tandem_preprocess_seconds_count"] == 8)
        assert send("greedy").code() == Code.RESOURCE_EXHAUSTED
        calls.append(send("modest"))
        services.wait_until(lambda: front.metrics()["tandem_preprocess_seconds_count"] == 9)
        trap.release()
        assert [call.result().usage.generated_tokens for call in calls] == [40] * 9


def test_the_bytes_of_requests_are_bounded_too(narrow_steps, new_front, trap):
    front = new_front(narrow_steps, max_held_megabytes=1)
    large = request(2)
    large.prompt.tokens.text = "x" * 2**20
    (call,) = fill(front, narrow_steps, trap, 1)
    with fails(Code.RESOURCE_EXHAUSTED, "bytes"):
        stub(front).Generate(large)
    # What waits to be measured counts too. This one would be refused as no message, if it got that far.
    with services.channel(front) as channel, fails(Code.RESOURCE_EXHAUSTED, "bytes"):
        channel.unary_unary("/tandem.v1.GenerationService/Generate")(b"\xff" * 5 * 2**20)
    trap.release()
    call.result()
    assert stub(front).Generate(large).usage.generated_tokens == 2


def test_a_full_engine_is_passed_over_for_one_with_room(small, narrow_steps, new_front, trap):
    calls, front = fill(small, small.engine, trap, 3), new_front(small.engine, narrow_steps)
    refusals = cluster.count(small.engine, "tandem_engine_requests", "RESOURCE_EXHAUSTED")
    for topic in range(10, 34):
        assert stub(front).Generate(request(1, [topic] * 20), timeout=60).usage.generated_tokens == 1
    assert cluster.count(small.engine, "tandem_engine_requests", "RESOURCE_EXHAUSTED") > refusals
    trap.release()
    assert all(call.result() for call in calls)


def test_a_batch_larger_than_the_queue_runs_through_it(small):
    replies = list(stub(small).GenerateBatch(GenerateBatchRequest(requests=[request(2)] * 30)))
    assert sorted(reply.index for reply in replies if reply.HasField("response")) == list(range(30))


def test_a_reader_that_falls_too_far_behind_is_cut_off_by_either_service(small):
    through_front = stub(small, *NARROW).GenerateStream(request(**HEAVY))
    direct = engine_stub(small.engine, *NARROW).Generate(engine_request(**HEAVY))
    next(through_front), next(direct)
    assert stub(small).Generate(request()).usage.generated_tokens == 40
    services.wait_until(lambda: not small.engine.metrics()["tandem_engine_running_requests"])
    for call in (through_front, direct):
        with fails(Code.RESOURCE_EXHAUSTED, "reader"):
            list(call)
    with fails(Code.RESOURCE_EXHAUSTED, "stream it"):
        stub(small).Generate(request(**HEAVY))
    assert_idle(small)


def test_a_message_too_large_for_either_hop_harms_no_other_request(small, trap):
    (other,) = fill(small, small.engine, trap, 1)
    sent = request(2)
    sent.prompt.tokens.text = "x" * 3 * 2**20
    with fails(Code.RESOURCE_EXHAUSTED, "larger than max"):
        stub(small).Generate(sent)
    sent.prompt.tokens.text = "x" * 3 * 2**19
    with refused("prompt", "at most 1048576"):
        stub(small).Generate(sent)
    trap.release()
    assert other.result().usage.generated_tokens == 40


def test_30_megabytes_pass_both_hops(narrow_steps, new_front):
    sent = request(2)
    sent.prompt.tokens.text = "x" * 30 * 2**20
    assert stub(new_front(narrow_steps)).Generate(sent).usage.generated_tokens == 2


@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_a_cancel_frees_its_blocks_by_the_next_step(narrow_steps, trap, stage):
    """A witness stops the engine in a known step, the victim is cancelled, and the witness stops it in the next."""
    connection, outbox = engine_stub(narrow_steps), queue.SimpleQueue()
    call = connection.Connect(iter(outbox.get, None))

    def load():
        return connection.GetModelInfo(GetModelInfoRequest()).load

    def send(*messages):
        # The refusal of a last, empty request shows that the engine has read those before it.
        for message in (*messages, ConnectRequest(handle=99, submit={})):
            outbox.put(message)
        while not any(update.handle == 99 for update in next(call).updates):
            pass

    def step():
        trap.arm()
        trap.caught(narrow_steps)

    trap.arm()
    send(ConnectRequest(handle=1, submit=engine_request(12, [5, 6], **trap.at(1))))
    trap.caught(narrow_steps)
    victim = engine_request(200, [7] * 20) if stage == "decode" else engine_request(1, [7] * 200)
    blockers = [engine_request(1, [8] * 200)] * 2 if stage == "queued" else []
    send(*(ConnectRequest(handle=at, submit=each) for at, each in enumerate([*blockers, victim], 2)))
    step(), step()
    before = load()
    assert (before.waiting_requests, before.held_blocks > 1) == (stage == "queued", True)
    send(ConnectRequest(handle=2 + len(blockers), cancel=True))
    step()
    after = load()
    assert (after.steps, after.waiting_requests) == (before.steps + 1, 0)
    assert after.held_blocks == (before.held_blocks if blockers else 1)
    trap.release()
    call.cancel()
    outbox.put(None)
    services.wait_until(lambda: not load().held_blocks)


def finishing_order(engine, requests):
    submits = (ConnectRequest(handle=at, submit=each) for at, each in enumerate(requests.values()))
    updates = [update for message in engine_stub(engine).Connect(submits) for update in message.updates]
    assert not any(update.HasField("failure") for update in updates)
    return [list(requests)[update.handle] for update in updates if update.last]


def test_long_prompts_and_wide_beams_neither_starve_nor_are_starved(narrow_steps):
    """A step takes 32 rows, so the beams alone, or the prompt alone, could fill every one."""
    endless = {f"decoder {at}": engine_request(240) for at in range(6)}
    beams, prompt = {"num_beams": 40}, [7] * 240
    assert finishing_order(narrow_steps, endless | {"beams": engine_request(8, **beams)})[0] == "beams"
    assert finishing_order(narrow_steps, endless | {"prompt": engine_request(1, prompt)})[0] == "prompt"
    wide = {"beams": engine_request(120, **beams)}
    others = {"prompt": engine_request(1, prompt), "decoder": engine_request(20)}
    assert finishing_order(narrow_steps, wide | others)[-1] == "beams"
    prompts = {f"prompt {at}": engine_request(1, prompt) for at in range(12)}
    first = {"decoder": engine_request(20), "beams": engine_request(4, **beams)}
    assert set(first) <= set(finishing_order(narrow_steps, first | prompts)[:7])


def test_the_limits_on_a_request_hold_for_each_member_of_a_batch_alone(llama, narrow_steps):
    def member(parts):
        # A string that is given again replaces itself, and counts as a part each time.
        data = request(2).SerializeToString() + GenerateRequest(request_id="a").SerializeToString() * parts
        return UnparsedBatch(requests=[data]).SerializeToString()

    broken = UnparsedBatch(requests=[b"\xff"]).SerializeToString()
    with cluster.front(llama, narrow_steps) as front, services.channel(front) as channel:
        call = channel.unary_stream(
            "/tandem.v1.GenerationService/GenerateBatch", None, GenerateBatchResponse.FromString
        )
        replies = sorted(call(member(1_100_000) * 2 + member(2_000_001) + broken), key=lambda reply: reply.index)
    assert [reply.response.usage.generated_tokens for reply in replies] == [2, 2, 0, 0]
    assert "more than 2000000 nested" in replies[2].failure.message
    assert "is not this method's message" in replies[3].failure.message
