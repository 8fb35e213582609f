"""A replay must repeat what was sent, however the two runs cut it into messages."""

import random

import pytest

from preprocess_service.engines.replay import Replay
from tandem.errors import RequestError
from tandem.v1.outputs_pb2 import GenerateResponse
from tests.preprocess_service.helpers import fails
from tests.preprocess_service.scripted_engine import ScriptedEngine
from tests.production import cluster
from tests.production.calls import Code, joined, request, stub

DONE = {"finish_reason": "FINISH_REASON_EOS"}


def run(rng):
    """One fixed answer of two outputs, in messages of random sizes."""
    events = [{"prompt_logprobs": [{"token": {"id": at}}]} for at in range(3)]
    for at in range(12):
        for index in (0, 1) if at < 7 else (0,):
            output = {"index": index, "token_ids": [at], "text_bytes": b"ab"[: at % 3], "logprobs": [{"token": {}}]}
            output |= {"language": "en"} if at == 0 else {"segments": [{"text": str(at)}]} if at % 4 == 0 else {}
            events.append({"outputs": [output | (DONE if (index, at) in ((1, 6), (0, 11)) else {})]})
    messages = []
    for event in events:
        if not messages or rng.random() < 0.4:
            messages.append(GenerateResponse())
        messages[-1].prompt_logprobs.extend(GenerateResponse(**event).prompt_logprobs)
        for new in GenerateResponse(**event).outputs:
            known = [output for output in messages[-1].outputs if output.index == new.index]
            target = known[0] if known else messages[-1].outputs.add()
            new.text_bytes = target.text_bytes + new.text_bytes
            target.MergeFrom(new)
    return messages


def replayed(sent, second):
    replay = Replay(b"".join(message.SerializeToString() for message in sent))
    return [message for message in second if replay.trim(message, message is second[-1])]


def test_hidden_states_follow_an_output_that_the_caller_has_seen_end():
    ended, states = {"token_ids": [5]} | DONE, {"hidden_states": [{"layer": 1}]}
    second = [GenerateResponse(outputs=[ended | states])]
    assert replayed([GenerateResponse(outputs=[ended])], second) == [GenerateResponse(outputs=[states])]


def test_nothing_is_lost_or_repeated_wherever_the_first_run_broke():
    rng = random.Random(0)
    for _ in range(200):
        first = run(rng)
        sent = first[: rng.randrange(len(first))]
        assert joined(sent + replayed(sent, run(rng))) == joined(first)


@pytest.mark.parametrize(
    "second",
    [
        [{"token_ids": [1, 9, 3], "text_bytes": b"abc"}],
        [{"token_ids": [1, 2, 3], "text_bytes": b"aXc"}],
        [{"token_ids": [1], "text_bytes": b"a", **DONE}],
        [{"index": 1, "token_ids": [7, 8]}, {"token_ids": [1, 2], "text_bytes": b"ab"}],
        [{"token_ids": [1, 2], "text_bytes": b"ab"}],
    ],
    ids=["token", "text", "ends early", "goes on after its end", "lacks an output"],
)
def test_any_difference_is_caught(second):
    sent = GenerateResponse(
        outputs=[{"token_ids": [1, 2], "text_bytes": b"ab"}, {"index": 1, "token_ids": [7], **DONE}]
    )
    with pytest.raises(RequestError, match="did not repeat"):
        replayed([sent], [GenerateResponse(outputs=second)])


def test_a_stream_whose_replay_differs_fails_and_shows_none_of_it(front, start, text_model):
    engines = [ScriptedEngine(front.engine.info.fingerprint) for _ in range(2)]
    submissions = []
    for engine in engines:
        engine.script = lambda submission, engine=engine: (
            submissions.append((engine, submission)),
            submission.send({"token_ids": [len(submissions)] * len(submissions)}),
        )
        engine.start()
    call = stub(start(cluster.front(text_model, *(engine.address for engine in engines)))).GenerateStream(request())
    assert next(call).outputs[0].token_ids == [1]
    submissions[0][0].stop()
    with fails(Code.UNAVAILABLE, "did not repeat"):
        next(call)
    assert submissions[1][1].request == submissions[0][1].request
    assert submissions[1][1].cancelled.wait(30)
    submissions[1][0].stop()
