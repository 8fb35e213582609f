"""The calls of Client and AsyncClient, on a real preprocessor and a scripted engine."""

import asyncio
import inspect
import pickle
import subprocess
import sys

import grpc
import numpy as np
import pytest

from tandem.errors import FieldError
from tandem_client import AsyncClient, Client, FinishReason, Image, Logprob, Output, Segment, TandemError, TokensPrompt
from tandem_client.requests import build_preprocess
from tandem_client.sent_media import SentMedia
from tests.preprocess_service.media_files import image_file, picture
from tests.preprocess_service.scripted_engine import WAIT_SECONDS, answer_ok
from tests.support import services

Code = grpc.StatusCode


class Blocking:
    """Drives an AsyncClient or its stream from plain code, so that each test runs on both clients."""

    def __init__(self, wrapped, runner):
        self._wrapped, self._runner = wrapped, runner

    def __getattr__(self, name):
        async def call(*arguments, **keywords):
            result = getattr(self._wrapped, name)(*arguments, **keywords)
            result = await result if inspect.isawaitable(result) else result
            return Blocking(result, self._runner) if name == "stream" else result

        return lambda *arguments, **keywords: self._runner.run(call(*arguments, **keywords))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.__anext__()
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    with asyncio.Runner() as runner:
        clients = []

        def make(address, **options):
            blocking = request.param == "blocking"
            clients.append(
                Client(address, **options) if blocking else Blocking(AsyncClient(address, **options), runner)
            )
            return clients[-1]

        yield make
        for client in clients:
            client.close()


@pytest.fixture
def client(connect, front):
    return connect(front)


def echo(submission):
    ids = submission.request.inputs.decoder_only.prompt_token_ids
    if 13 in ids:
        submission.fail(FieldError("config.top_k", "unlucky"))
    else:
        submission.finish({"token_ids": ids})


def test_a_result_has_every_field_and_a_stream_joins_to_it(client, engine):
    def script(submission):
        entry = {"token": {"id": 5, "logprob": -0.5, "piece": b"\xe6"}, "top": [{"id": 6, "logprob": -0.25}]}
        submission.send(
            {"index": 1, "text_bytes": b"other"}, {"text_bytes": b"\xe6", "token_ids": [5], "logprobs": [entry]}
        )
        segment = {"start_seconds": 1, "end_seconds": 2, "text": "日"}
        ending = {"finish_reason": "FINISH_REASON_STOP_STRING", "score": 0, "segments": [segment], "language": "ja"}
        submission.finish({"text_bytes": b"\x97\xa5", "token_ids": [6], **ending}, usage={"generated_tokens": 2})

    engine.script = script
    result = client.generate("the fox", top_k=3)
    logprobs = [Logprob(5, -0.5, b"\xe6", [Logprob(6, -0.25, b"")])]
    first = Output(0, "日", [5, 6], FinishReason.STOP_STRING, 0.0, logprobs, [Segment(1, 2, "日")], "ja")
    assert result.outputs == [first, Output(1, "other")]
    assert (result.text, result.token_ids, result.finish_reason) == ("日", [5, 6], "stop_string")
    assert (result.mode, result.usage.generated_tokens, result.config) == ("greedy", 2, {"top_k": 3})
    stream = client.stream("the fox", top_k=3)
    assert "".join(chunk.text for chunk in stream) == "日"
    joined = stream.result()
    assert (joined.outputs, joined.usage, joined.config) == (result.outputs, result.usage, result.config)


def test_chat_info_preprocess_and_detokenize(client, engine):
    messages = [{"role": "user", "content": "the fox"}]
    assert client.chat(messages).text == client.stream(messages).result().text == "ok"
    inputs = client.preprocess(messages)
    assert engine.next().request.inputs == engine.next().request.inputs == inputs
    assert client.detokenize(inputs.decoder_only.prompt_token_ids, keep_special_tokens=True) == inputs.prompt
    client.generate(inputs)
    assert engine.next().request.inputs == inputs
    info = client.info()
    assert (info.models, info.adapters) == ([info.model], [])
    assert (info.model, info.context_length, info.runtime) == ("scripted", 256, {"device": "none"})


def test_no_prompt_starts_from_bos(client, engine):
    engine.script = echo
    assert client.generate().token_ids == client.stream().result().token_ids == [engine.info.bos_token_id]
    assert client.generate(bos_token_id=9).token_ids == [9]


def test_the_forms_of_a_batch(client, engine):
    engine.script = echo
    a, b = (list(client.preprocess(text).decoder_only.prompt_token_ids) for text in ("the", "fox"))
    forms = [
        ("the", [a]),
        (["the", "fox"], [a, b]),
        ([5, 6], [[5, 6]]),
        ([[5], [6, 7]], [[5], [6, 7]]),
        (np.array([[5], [6]]), [[5], [6]]),
        ([TokensPrompt([5]), {"prompt": "fox"}, "the"], [[5], b, a]),
    ]
    for batch, expected in forms:
        assert [result.token_ids for result in client.generate_batch(batch)] == expected
    padded = {"input_ids": np.array([[2, 5], [6, 7]]), "attention_mask": np.array([[0, 1], [1, 1]])}
    assert [result.token_ids for result in client.generate_batch(**padded)] == [[5], [6, 7]]
    for empty in ([], "", [[]], ["a", ""]):
        with pytest.raises(ValueError, match="empty"):
            client.generate_batch(empty)
    for wrong in (None, 5, b"ab", {"a": 1}, [1.5], [True], [None], ["a", 5], ["a", [5]], [["a"]], [[[5]]]):
        with pytest.raises(TypeError, match="A batch must be"):
            client.generate_batch(wrong)


def test_a_failure_in_a_batch(client, engine):
    engine.script = echo
    good, bad = client.generate_batch([[5], [13]], return_exceptions=True)
    assert good.token_ids == [5]
    assert (bad.code, bad.field) == (Code.INVALID_ARGUMENT, "config.top_k")
    engine.reset()
    # Prompt 0 is never answered, and prompt 1 fails once both have arrived.
    arrived = {}

    def script(submission):
        arrived[submission.request.inputs.decoder_only.prompt_token_ids[0]] = submission
        if len(arrived) == 2:
            echo(arrived[13])

    engine.script = script
    with pytest.raises(TandemError, match="unlucky") as caught:
        client.generate_batch([[5], [13]])
    assert "prompt 1" in caught.value.__notes__[0]
    assert arrived[5].cancelled.wait(WAIT_SECONDS)


def test_errors_have_a_code_and_a_field(connect, front, engine):
    for call in (connect(front).generate, lambda ids: list(connect(front).stream(ids))):
        with pytest.raises(TandemError, match=r"INVALID_ARGUMENT: prompt.tokens.ids\[0\]: got 999") as caught:
            call([999])
        assert pickle.loads(pickle.dumps(caught.value)).field == "prompt.tokens.ids[0]"
    with pytest.raises(TandemError, match="NOT_FOUND"):
        connect(front, model="another").generate("a")
    with pytest.raises(TandemError, match="UNAVAILABLE"):
        connect(f"127.0.0.1:{services.free_port()}").generate("a")
    engine.script = None
    with pytest.raises(TandemError, match="DEADLINE_EXCEEDED"):
        connect(front, timeout=0.2).generate("a")
    with pytest.raises(TandemError, match="DEADLINE_EXCEEDED"):
        list(connect(front).stream("a", timeout=0.2))


@pytest.mark.parametrize("how", ["cancel", "drop"])
def test_leaving_a_stream_cancels_its_request(client, engine, how):
    engine.script = lambda submission: submission.send({"text_bytes": b"a"})
    stream = client.stream("the fox")
    assert next(stream).text == "a"
    if how == "cancel":
        stream.cancel()
        assert stream.result().text == "a"
    del stream
    assert engine.next().cancelled.wait(WAIT_SECONDS)


async def test_cancelling_a_task_cancels_its_request(front, engine):
    engine.script = None
    async with AsyncClient(front) as client:
        for call in (client.generate("a"), client.stream("a").result()):
            task = asyncio.create_task(call)
            submission = await asyncio.to_thread(engine.next)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert await asyncio.to_thread(submission.cancelled.wait, WAIT_SECONDS)
        engine.script = answer_ok
        assert {result.text for result in await asyncio.gather(*(client.generate("a") for _ in range(50)))} == {"ok"}


@pytest.mark.parametrize("method", ["generate", "stream", "generate_batch", "preprocess"])
def test_media_are_left_out_while_cached_and_sent_again_when_not(connect, vision, method, request):
    client, other = connect(vision), Client(vision)
    options = {"mm_processor_kwargs": {"size": {"longest_edge": 64}}, "cache_salt": request.node.name}
    mine, theirs = image_file(picture(seed=1)), image_file(picture(seed=2))

    def pixels(inputs):
        return inputs.decoder_only.multi_modal_data[0].features["pixel_values"].data

    def received(data):
        result = getattr(client, method)("<image>", images=Image(data, uuid="u"), **options)
        if method == "stream":
            assert result.result().text == "ok"
        return pixels(result if method == "preprocess" else vision.engine.next().request.inputs)

    first = received(mine)
    # Another client gives the name other content, which this one's next call must not get.
    second = pixels(other.preprocess("<image>", images=Image(theirs, uuid="u"), **options))
    assert received(mine) == first != second
    for seed in range(10, 16):
        other.preprocess("<image>", images=picture(seed=seed), **options)
    assert received(mine) == first
    assert received(theirs) == second
    with pytest.raises(TandemError, match="NOT_FOUND"):
        client.generate("<image>", images=Image(uuid="never sent"), **options)


def test_a_source_travels_once():
    sent = SentMedia()
    requests = [build_preprocess("<image>", {"images": Image(data, uuid="u")}) for data in (b"a", b"a", b"b")]
    sources = [[attempt.prompt.media[0].data for attempt in sent.attempts(request)] for request in requests]
    assert sources == [[b"a"], [b"", b"a"], [b"b"]]


def test_a_failed_call_does_not_bring_back_the_picture_that_a_uuid_had_before(connect, vision, request):
    client, options = connect(vision), {"mm_processor_kwargs": {"size": {"longest_edge": 64}}}
    old, new = (Image(image_file(picture(seed=seed)), uuid=request.node.name) for seed in (1, 2))
    client.generate("<image>", images=old, **options)
    vision.engine.next()
    with pytest.raises(TandemError, match="request_id"):
        client.generate("<image>", images=new, request_id="x" * 999, **options)
    client.generate("<image>", images=new, **options)
    assert vision.engine.next().request.inputs == Client(vision).preprocess("<image>", images=new, **options)


def test_the_client_imports_nothing_heavy():
    code = "import sys, tandem_client; print(sorted({'torch', 'transformers', 'PIL', 'av'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
