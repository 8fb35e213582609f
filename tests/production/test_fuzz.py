"""No request gets INTERNAL or UNKNOWN, or brings a service down. TANDEM_FUZZ_SEED and _SCALE search further."""

import io
import os
import random
import wave
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from PIL import Image

from tandem.errors import RequestError
from tandem.tensors import encode_tensor
from tandem.v1 import engine_pb2, generation_pb2
from tests.preprocess_service.helpers import WHISPER, refused
from tests.production import cluster
from tests.production.calls import Code, request, stub
from tests.production.fuzzing import variants
from tests.support import services

SEED, SCALE = int(os.environ.get("TANDEM_FUZZ_SEED", 0)), float(os.environ.get("TANDEM_FUZZ_SCALE", 1))
FRONT, ENGINE = "/tandem.v1.GenerationService/", "/tandem.v1.EngineService/"
ALLOWED = {Code.OK, Code.INVALID_ARGUMENT, Code.NOT_FOUND, Code.FAILED_PRECONDITION}
CONFIGS = [
    {"max_new_tokens": 4, **each}
    for each in (
        {},
        {"do_sample": True},
        {"do_sample": True, "seed": 1, "num_return_sequences": 2},
        {"num_beams": 2},
        {"num_beams": 2, "do_sample": True},
        {"use_assistant": True},
        {"prompt_lookup_num_tokens": 2},
        {"guidance_scale": 2},
        {"constraint": {"regex": "[a-z]+"}},
        {
            "sequence_bias": {"values": [{"ids": [5], "bias": 1}]},
            "exponential_decay_length_penalty": {"decay_factor": 2},
        },
    )
]


def failures_in(method, replies):
    if method.endswith("Batch"):
        return [generation_pb2.GenerateBatchResponse.FromString(reply).failure for reply in replies]
    messages = map(engine_pb2.ConnectResponse.FromString, replies if method.endswith("Connect") else [])
    return [update.failure for message in messages for update in message.updates]


def fuzz(address, method, seeds, count):
    def send(variant):
        try:
            failures = failures_in(method, list(channel.unary_stream(method)(variant[1], timeout=120)))
        except grpc.RpcError as error:
            return error.code(), error.details(), variant[0]
        errors = [RequestError.from_failure(failure) for failure in failures if failure.code]
        worst = min(errors, key=lambda error: error.code in ALLOWED, default=RequestError(Code.OK, ""))
        return worst.code, worst.message, variant[0]

    with services.channel(address) as channel, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(send, variants(seeds, random.Random(SEED), int(count * SCALE))))
    faults = {f"{code.name} {text}": str(sent)[-700:] for code, text, sent in results if code not in ALLOWED}
    assert not faults, "\n".join(f"{fault}\n{sent}" for fault, sent in faults.items())
    # Both show that the requests are near enough to valid ones to reach the code behind the checks.
    codes = Counter(code for code, _, _ in results)
    assert min(codes[Code.OK], codes[Code.INVALID_ARGUMENT]) > len(results) / 20, codes
    assert services.is_serving(address)
    assert "Traceback" not in address.log()


@pytest.fixture(scope="module", params=["llama", "t5"])
def target(request, tiny):
    model, draft = tiny(request.param), str(tiny(f"{request.param}-draft"))
    with (
        cluster.engine(model, assistant_model=draft, plugin=None, max_sequences=5, cache_tokens=2048) as engine,
        cluster.front(model, engine) as front,
    ):
        embeds = encode_tensor(np.ones((3, 72 if request.param == "llama" else 52), np.float32))
        chat = {"messages": [{"role": "user", "content": "the fox"}]}
        front.prompts = [
            {"text": "the fox the fox"},
            {"tokens": {"ids": [5, 6, 5]}},
            {"embeds": embeds},
            {"chat": chat},
        ]
        if request.param == "t5":
            front.prompts.append({"encoder_decoder": {"encoder_outputs": embeds, "decoder": {"text": "the"}}})
        front.engine = engine
        yield front
        services.wait_until(lambda: not engine.metrics()["tandem_engine_held_blocks"])


def test_the_preprocessor(target):
    seeds = [
        generation_pb2.GenerateRequest(
            prompt=prompt, config=config, negative_prompt={"text": "a"} if "guidance_scale" in config else None
        )
        for prompt in target.prompts
        for config in CONFIGS
    ]
    batches = [generation_pb2.GenerateBatchRequest(requests=[seed], config={"max_new_tokens": 2}) for seed in seeds]
    fuzz(target, FRONT + "Generate", seeds, 300)
    fuzz(target, FRONT + "GenerateStream", seeds, 200)
    fuzz(target, FRONT + "GenerateBatch", batches, 100)
    fuzz(target, FRONT + "Preprocess", [generation_pb2.PreprocessRequest(prompt=each) for each in target.prompts], 300)
    fuzz(target, FRONT + "Detokenize", [generation_pb2.DetokenizeRequest(token_ids=[5, 6])], 60)
    assert stub(target).Generate(request(2)).usage.generated_tokens == 2


def test_the_engine(target):
    inputs = [stub(target).Preprocess(generation_pb2.PreprocessRequest(prompt=each)).inputs for each in target.prompts]
    seeds = [
        engine_pb2.EngineRequest(
            inputs=each, config=config, negative_inputs=inputs[0] if "guidance_scale" in config else None, random_key=1
        )
        for each in inputs
        for config in CONFIGS
    ]
    fuzz(target.engine, ENGINE + "Generate", seeds, 600)
    fuzz(target.engine, ENGINE + "Connect", [engine_pb2.ConnectRequest(submit=seed) for seed in seeds], 200)


def test_media(vision, speech):
    pixels, files = np.random.default_rng(0).integers(0, 255, (9, 11, 3), np.uint8), []
    for kind in ("PNG", "JPEG", "GIF", "TIFF", "WEBP"):
        Image.fromarray(pixels).save(file := io.BytesIO(), kind)
        files.append({"data": file.getvalue()})
    small = {"text": "<image>", "mm_processor_kwargs": '{"do_image_splitting": false, "size": {"longest_edge": 512}}'}
    pictures = [small | {"media": [each]} for each in (*files, {"tensor": encode_tensor(pixels)})]
    with wave.open(sound := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(pixels.tobytes()[:200])
    raw = {"tensor": encode_tensor(np.zeros(100, np.float32)), "sample_rate": 8000}
    for front, prompts in ((vision, pictures), (speech, [{"media": [{"data": sound.getvalue()}]}, {"media": [raw]}])):
        fuzz(front, FRONT + "Preprocess", [generation_pb2.PreprocessRequest(prompt=each) for each in prompts], 200)


@pytest.mark.slow
def test_the_engine_of_a_speech_model(speech, start):
    prompt = {"media": [{"tensor": encode_tensor(np.zeros(1600, np.float32)), "sample_rate": 16000}]}
    inputs = stub(speech).Preprocess(generation_pb2.PreprocessRequest(prompt=prompt)).inputs
    configs = [{}, {"num_beams": 2}, {"transcription": {"language": "en", "return_timestamps": True}}]
    seeds = [engine_pb2.EngineRequest(inputs=inputs, config={"max_new_tokens": 3, **each}) for each in configs]
    fuzz(start(cluster.engine(WHISPER, plugin=None, max_sequences=3)), ENGINE + "Generate", seeds, 150)


def test_bytes_that_are_no_message_are_refused_by_name(target):
    for address, method in ((target, FRONT + "Generate"), (target.engine, ENGINE + "Connect")):
        with services.channel(address) as channel, refused("request", "not this method's message"):
            list(channel.unary_stream(method)(b"\xff\xff"))
