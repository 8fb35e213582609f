"""The engine's RPCs."""

import queue

import grpc
import pytest

from tandem.v1.engine_pb2 import ConnectRequest
from tests.support.engines import joined, start_engine
from tests.support.services import wait_until

PROMPT = [40, 41, 42]
SLOW = {"logits_processor": ("slow", {"seconds": 0.02}), "eos_token_id": []}


@pytest.fixture(scope="module")
def small(tiny):
    with start_engine(tiny("llama"), plugin=["tests.support.plugins"], cache_tokens=512, step_tokens=4) as engine:
        yield engine


def test_generate_streams_and_ends_with_the_summary(llama, oracle):
    request = llama.request(PROMPT, max_new_tokens=6, logits_processor=("slow", {"seconds": 0.02}))
    request.request_id, request.inputs.truncated_tokens = "mine", 4
    chunks = list(llama.stub.Generate(request))
    result = joined(chunks)
    oracle.check(result, PROMPT, max_new_tokens=6)
    assert result.text == oracle.tokenizer.decode(result.token_ids, skip_special_tokens=True)
    assert [chunk.HasField("usage") for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert len(chunks) > 1
    usage = result.usage
    assert (result.request_id, usage.prompt_tokens, usage.generated_tokens, usage.truncated_tokens) == ("mine", 3, 6, 4)
    assert min(result.timings.queue_seconds, result.timings.prefill_seconds, result.timings.decode_seconds) > 0


def test_generate_fails_with_a_status(llama):
    with pytest.raises(grpc.RpcError) as caught:
        list(llama.stub.Generate(llama.request([-1])))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_runtime_says_which_path_runs(llama):
    runtime = llama.info().runtime
    assert (runtime["device"], runtime["precision"], runtime["step"]) == ("cpu", "exact", "native program")
    assert runtime["kernels"].startswith(("avx", "neon"))


def test_requests_of_any_mode_share_their_steps(llama):
    modes = [{}, {"do_sample": True}, {"num_beams": 3}, {"guidance_scale": 2}, {"prompt_lookup_num_tokens": 3}]
    before = llama.info().load.steps
    llama.all([(PROMPT, {"max_new_tokens": 200, "eos_token_id": [], **mode}) for mode in modes])
    assert llama.info().load.steps - before < 2 * 200


def test_a_cancel_frees_blocks_while_queued_in_prefill_or_in_decode(small):
    outgoing = queue.SimpleQueue()
    call = small.stub.Connect(iter(outgoing.get, None))

    def state():
        load = small.info().load
        return load.running_requests, load.waiting_requests

    # The slow request paces the steps: the first long prompt takes many, and the second cannot fit beside it.
    for handle, prompt in enumerate([PROMPT, [5] * 250, [6] * 250]):
        outgoing.put(ConnectRequest(handle=handle, submit=small.request(prompt, **SLOW)))
        wait_until(lambda handle=handle: sum(state()) == handle + 1)
    wait_until(lambda: state() == (2, 1))
    for handle, left in [(2, (2, 0)), (1, (1, 0)), (0, (0, 0))]:
        outgoing.put(ConnectRequest(handle=handle, cancel=True))
        wait_until(lambda left=left: state() == left)
    outgoing.put(None)
    assert {update.handle for message in call for update in message.updates if not update.last} == {0}
    small.assert_no_leak()


@pytest.mark.parametrize(("ending", "code"), [("deadline", "DEADLINE_EXCEEDED"), ("cancel", "CANCELLED")])
def test_a_call_that_ends_stops_its_work(small, ending, code):
    before = small.info().load.steps
    call = small.stub.Generate(small.request(PROMPT, **SLOW), timeout=1 if ending == "deadline" else None)
    next(call)
    if ending == "cancel":
        call.cancel()
    with pytest.raises(grpc.RpcError):
        list(call)
    assert call.code().name == code
    small.assert_no_leak()
    assert small.info().load.steps - before < 200


def test_a_reader_that_stalls_holds_up_no_one(llama):
    stalled = llama.stub.Generate(
        llama.request(PROMPT, eos_token_id=[], logprobs=100, do_sample=True, num_return_sequences=8)
    )
    wait_until(lambda: llama.info().load.running_requests)
    llama.assert_no_leak()
    assert [len(output.token_ids) for output in joined(list(stalled)).outputs] == [253] * 8
