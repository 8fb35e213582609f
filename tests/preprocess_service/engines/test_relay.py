"""What passes between a caller and the engine, with a scripted engine."""

from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from preprocess_service.engines.mailbox import Mailbox
from tandem.errors import FieldError
from tandem.tensors import encode_tensor
from tandem.v1 import generation_pb2, generation_pb2_grpc, outputs_pb2
from tests.preprocess_service.helpers import fails, preprocess, refused, request, stub
from tests.preprocess_service.scripted_engine import WAIT_SECONDS, ScriptedEngine, answer_ok
from tests.support import services
from tests.support.tiny import CONTEXT, VOCAB_SIZE

Code = grpc.StatusCode
DONE = {"finish_reason": "FINISH_REASON_EOS"}


def open_stream(front, **options):
    front.engine.script = None
    call = stub(front).GenerateStream(request(), **options)
    return call, front.engine.next()


def test_a_request_reaches_the_engine_whole(front, engine):
    config, output = {"top_k": 0, "eos_token_id": {}}, {"logprobs": 0}
    sent = request(config=config, output=output, negative_prompt={"text": "dog"}, request_id="mine", model="scripted")
    response = stub(front).Generate(sent)
    received = engine.next().request
    assert (received.config, received.output, received.request_id) == (sent.config, sent.output, "mine")
    assert received.inputs == preprocess(front, text="the fox")
    assert received.inputs.fingerprint == engine.info.fingerprint
    assert received.negative_inputs == preprocess(front, text="dog")
    assert list(response.outputs) == [outputs_pb2.Output(text="ok", token_ids=[5, 6], **DONE)]
    assert response.request_id == "mine"
    assert response.timings.preprocess_seconds > 0


def test_each_request_gets_an_id_and_a_random_key(front, engine):
    streams = [list(stub(front).GenerateStream(request())) for _ in range(2)]
    first, second = engine.next().request, engine.next().request
    assert first.random_key != second.random_key
    assert first.request_id != second.request_id
    assert not first.HasField("negative_inputs")
    assert {chunk.request_id for chunk in streams[0]} == {first.request_id}


def test_preprocessed_inputs_pass_untouched_even_at_30_megabytes(front, engine):
    embeds = encode_tensor(np.ones((2000, 4000), np.float32))
    sent = generation_pb2.GenerateRequest(inputs={"decoder_only": {"prompt_embeds": embeds}, "fingerprint": "theirs"})
    assert stub(front).Generate(sent).outputs[0].text == "ok"
    assert engine.next().request.inputs == sent.inputs


def test_no_chunk_holds_half_a_character(front):
    call, submission = open_stream(front)
    texts = []
    for byte in "ď🔥日本".encode():
        submission.send({"text_bytes": bytes([byte]), "token_ids": [byte]})
        output = next(call).outputs[0]
        assert (output.token_ids, output.text_bytes) == ([byte], b"")
        texts.append(output.text)
    assert texts == ["", "ď", "", "", "", "🔥", "", "", "日", "", "", "本"]
    call.cancel()


def test_an_output_that_ends_inside_a_character_says_so(front):
    call, submission = open_stream(front)
    submission.send({"index": 0, "text_bytes": b"a\xe6\x97", **DONE}, {"index": 1, "text_bytes": b"b\xe6"})
    assert [output.text for output in next(call).outputs] == ["a\ufffd", "b"]
    submission.finish()
    assert [(output.index, output.text) for output in next(call).outputs] == [(1, "\ufffd")]


def test_a_unary_answer_joins_its_chunks_by_index(front, engine):
    def script(submission):
        logprobs = [{"token": {"id": 1}}]
        submission.send(
            {"index": 1, "text_bytes": b"\xe6", "token_ids": [1], "logprobs": logprobs}, prompt_logprobs=logprobs
        )
        submission.send({"text_bytes": b"x", "token_ids": [2], "score": -1, "language": "en", **DONE})
        submission.finish({"index": 1, "text_bytes": b"\x97\xa5", "token_ids": [3], "logprobs": logprobs, **DONE})

    engine.script = script
    response = stub(front).Generate(request())
    assert list(response.outputs) == [
        outputs_pb2.Output(text="x", token_ids=[2], score=-1, language="en", **DONE),
        outputs_pb2.Output(index=1, text="日", token_ids=[1, 3], logprobs=[{"token": {"id": 1}}] * 2, **DONE),
    ]
    assert len(response.prompt_logprobs) == 1


def test_a_failure_follows_the_chunks_before_it(front):
    call, submission = open_stream(front)
    submission.send({"text_bytes": b"so far"})
    submission.fail(FieldError("config.top_k", "got -1"))
    assert next(call).outputs[0].text == "so far"
    with refused("config.top_k", "got -1"):
        next(call)


def test_cancels_and_deadlines_reach_the_engine(front, engine):
    call, submission = open_stream(front)
    call.cancel()
    assert submission.cancelled.wait(WAIT_SECONDS)
    # An update that was already on its way harms nothing.
    submission.send({"text_bytes": b"late"})
    with fails(Code.DEADLINE_EXCEEDED):
        stub(front).Generate(request(), timeout=1)
    assert engine.next().cancelled.wait(WAIT_SECONDS)
    batch = stub(front).GenerateBatch(generation_pb2.GenerateBatchRequest(requests=[request(), request()]))
    members = [engine.next(), engine.next()]
    batch.cancel()
    assert all(member.cancelled.wait(WAIT_SECONDS) for member in members)
    assert "Traceback" not in front.log()


def test_a_stalled_reader_blocks_nobody_and_its_chunks_are_merged(front, engine):
    engine.script = None
    with services.channel(front, ("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)) as channel:
        call = generation_pb2_grpc.GenerationServiceStub(channel).GenerateStream(request())
        submission = engine.next()
        for number in range(3000):
            submission.send({"text_bytes": b"x" * 2000, "token_ids": [number]})
        submission.finish(DONE)
        engine.script = answer_ok
        # This answer comes behind all of those on the one stream from the engine.
        assert stub(front).Generate(request()).outputs[0].text == "ok"
        chunks = [chunk.outputs[0] for chunk in call]
    assert len(chunks) < 1500
    assert [token for chunk in chunks for token in chunk.token_ids] == list(range(3000))
    assert "".join(chunk.text for chunk in chunks) == "x" * 6_000_000


async def test_merging_takes_memory_in_proportion_to_the_answer():
    mailbox, process = Mailbox(streaming=True, max_bytes=10**6), psutil.Process()
    before = process.memory_info().rss
    for _ in range(20_000):
        mailbox.put(outputs_pb2.GenerateResponse(outputs=[{"text_bytes": b"0123456789"}]), last=False)
    # Appending to the message's own field would keep 2 GB of earlier values.
    assert process.memory_info().rss - before < 100e6
    assert (await mailbox.take())[0].outputs[0].text_bytes == b"0123456789" * 20_000


def test_a_5_megabyte_prompt_is_refused_while_others_stream(front):
    call, submission = open_stream(front)
    huge = stub(front).Generate.future(request("the fox, " * 560_000))
    while True:
        submission.send({"text_bytes": b"a"})
        assert next(call).outputs[0].text == "a"
        if huge.done():
            break
    # "The first" shows that only its beginning was tokenized.
    with refused("prompt.text", "5040000 characters, of which the first", f"at most {CONTEXT - 1} tokens"):
        huge.result()
    call.cancel()


def test_batch_results_come_when_ready_and_fail_alone(front, engine):
    engine.script = None
    members = [request(request_id="slow"), request(""), request(request_id="fast")]
    call = stub(front).GenerateBatch(generation_pb2.GenerateBatchRequest(requests=members))
    running = {each.request.request_id: each for each in (engine.next(), engine.next())}
    failed = next(call)
    assert (failed.index, failed.failure.code) == (1, Code.INVALID_ARGUMENT.value[0])
    assert failed.failure.message.startswith("prompt.text: ")
    for name, index in (("fast", 2), ("slow", 0)):
        answer_ok(running[name])
        reply = next(call)
        assert (reply.index, reply.response.outputs[0].text) == (index, "ok")
    assert list(call) == []


def test_a_batch_config_fills_only_what_a_request_leaves_unset(front, engine):
    shared = {"top_k": 5, "seed": 0, "eos_token_id": {"ids": [1]}, "logits_processors": [{"name": "a"}]}
    own = {"top_k": 0, "eos_token_id": {}, "logits_processors": [{"name": "b"}]}
    for config, expected in (({}, shared), (own, own | {"seed": 0})):
        batch = generation_pb2.GenerateBatchRequest(requests=[request(config=config)], config=shared)
        list(stub(front).GenerateBatch(batch))
        assert engine.next().request.config == request(config=expected).config


def test_bad_calls_are_refused_by_name(front):
    with refused("prompt", "not set"):
        stub(front).Generate(generation_pb2.GenerateRequest())
    with refused("negative_prompt.tokens.ids[0]", -1):
        stub(front).Generate(request(negative_prompt={"tokens": {"ids": [-1]}}))
    with refused("model", "other", "scripted", code=Code.NOT_FOUND):
        list(stub(front).GenerateStream(request(model="other")))
    with refused("request_id", 257, 256):
        stub(front).Generate(request(request_id="a" * 257))
    for count in (0, 65):
        with refused("requests", f"got {count}", "1 to 64"):
            list(stub(front).GenerateBatch(generation_pb2.GenerateBatchRequest(requests=[request()] * count)))
    for token in (-1, VOCAB_SIZE):
        with refused("token_ids[1]", token):
            stub(front).Detokenize(generation_pb2.DetokenizeRequest(token_ids=[5, token]))


def test_keepalive_pings_on_a_silent_call_are_welcome(front, engine):
    """gRPC's default hangs up at the third ping that comes within five minutes, so faster pings stand for 10 s."""
    engine.script = None
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with services.channel(front, *pings) as channel:
        call = generation_pb2_grpc.GenerationServiceStub(channel).Generate.future(request())
        submission = engine.next()
        assert not submission.cancelled.wait(5)
        answer_ok(submission)
        assert call.result().outputs[0].text == "ok"


def test_health_reflection_and_model_info(front, engine):
    assert services.is_serving(front, "tandem.v1.GenerationService")
    info = stub(front).GetModelInfo(generation_pb2.GetModelInfoRequest())
    assert info.models.pop() == "scripted"
    assert info == engine.info
    with services.channel(front) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"tandem.v1.GenerationService", "grpc.health.v1.Health"} <= set(database.get_services())
        assert database.FindFileContainingSymbol("tandem.v1.Prompt").name == "tandem/v1/inputs.proto"


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
@pytest.mark.parametrize("service", ["front", "vision", "speech"])
def test_torch_is_never_loaded(request, service):
    maps = Path(f"/proc/{request.getfixturevalue(service).process.pid}/maps").read_text()
    assert "tokenizers" in maps
    assert "libtorch" not in maps


def test_the_engine_may_come_late_mismatch_die_and_return(front, text_model):
    engine = ScriptedEngine("another")
    engine.port = services.free_port()
    with services.preprocess(text_model, engine=f"127.0.0.1:{engine.port}") as late:
        late.engine = engine
        with fails(Code.UNAVAILABLE, f"127.0.0.1:{engine.port}"):
            stub(late).Generate(request())
        engine.start()
        services.wait_until(lambda: "another tokenizer" in late.log())
        assert not services.is_serving(late)
        with fails(Code.UNAVAILABLE, "fingerprint"):
            stub(late).Generate(request())

        engine.info.fingerprint = preprocess(front, text="a").fingerprint
        services.wait_until(lambda: services.is_serving(late))
        call, _ = open_stream(late)
        engine.stop()
        with fails(Code.UNAVAILABLE):
            next(call)
        assert not services.is_serving(late)
        assert preprocess(late, text="a") == preprocess(front, text="a")

        engine.reset()
        engine.start()
        services.wait_until(lambda: services.is_serving(late))
        assert stub(late).Generate(request()).outputs[0].text == "ok"
        assert "Traceback" not in late.log()
    engine.stop()
