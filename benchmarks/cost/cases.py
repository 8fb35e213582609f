"""The calls that are measured: options alone and in pairs, bodies, batches, long texts and media."""

import json
import random
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.cost.options import KNOWN_PAIRS, LIMITS, LONGEST_PROMPT, OPTIONS, Fields, Size, request_with
from benchmarks.cost.servers import VOCAB_SIZE
from tandem.settings.preprocess import PreprocessSettings
from tandem.v1 import generation_pb2 as pb
from tandem.v1.embeddings_pb2 import EmbedRequest, RerankRequest
from tests.preprocess_service.media_files import audio_file, image_file, tones, video_file

_SETTINGS = PreprocessSettings()
_ONE_TOKEN = {"max_new_tokens": 1}


class Call(NamedTuple):
    # A gRPC method, or an HTTP path.
    target: str
    body: bytes
    # What its media take once they are decoded, and once they are processed for the model.
    decoded_bytes: int = 0


class Case(NamedTuple):
    name: str
    build: Callable[[Size], Call]
    model: str = "text"
    # Otherwise a refusal fails the run, since it would measure nothing.
    may_be_refused: bool = False
    # They are printed, and do not fail the run. docs/limits.md gives their causes.
    known_faults: tuple[str, ...] = ()


def _generate(**fields: Any) -> Call:
    return Call("GenerateStream", pb.GenerateRequest(**fields).SerializeToString())


def prompt_alone(size: Size) -> Call:
    return _generate(prompt={"tokens": {"ids": size.prompt}}, config=_ONE_TOKEN)


def _options(names: tuple[str, ...], size: Size) -> Call:
    return _generate(**request_with(names, size))


def _post(path: str, **body: Any) -> Call:
    return Call(path, json.dumps(body, separators=(",", ":")).encode())


def _prose(size: Size, characters: int = _SETTINGS.max_prompt_length - 1000) -> str:
    return " ".join(size.random.choices(["the", "quick", "brown", "foxes"], k=size.of(characters) // 6))


def _batch(size: Size) -> Call:
    requests = [{"prompt": {"text": str(number)}} for number in range(size.of(300))]
    config = OPTIONS["bad words"](Size(1, size.random.getrandbits(32)))["config"] | _ONE_TOKEN
    return Call("GenerateBatch", pb.GenerateBatchRequest(requests=requests, config=config).SerializeToString())


def _prompts(size: Size) -> Call:
    words = [[token] for token in Size(1, size.random.getrandbits(32)).ids(LIMITS.max_listed_tokens)]
    return _post("/v1/completions", prompt=["a"] * size.of(300), bad_words_ids=words, max_tokens=1)


def _empty_messages(size: Size) -> Call:
    # Messages that follow one another are merged, and so their lists are joined.
    some = pb.GenerateRequest(prompt={"chat": {"messages": [{}] * 1000}}).SerializeToString()
    return Call("Generate", some * size.of(100_000))


def _many_ids(size: Size) -> Call:
    some = pb.GenerateRequest(prompt={"tokens": {"ids": [5] * 10**6}}).SerializeToString()
    return Call("Generate", some * size.of(250))


def _large_file(size: Size) -> Call:
    """A small picture, with as much after its end as a message can hold."""
    return _shown(image_file(Image.new("RGB", (64, 64))) + size.random.randbytes(size.of(250_000_000)), 0)


def _longest_ids(size: Size) -> list[int]:
    return size.random.choices(range(300, VOCAB_SIZE), k=size.of(_SETTINGS.max_prompt_length))


def _turns(size: Size) -> list[Fields]:
    return [{"role": role, "content": "a b"} for _ in range(size.of(50_000)) for role in ("user", "assistant")]


def _cut(kind: str, value: Any) -> Call:
    return _generate(prompt={kind: value, "tokenization": {"truncate_to": 100}}, config=_ONE_TOKEN)


def _shown(file: bytes, decoded_bytes: int, **options: int) -> Call:
    chat = {"messages": [{"role": "user", "parts": [{"media": {"data": file}}]}]}
    call = _generate(prompt={"chat": chat, "mm_processor_kwargs": json.dumps(options)}, config=_ONE_TOKEN)
    return call._replace(decoded_bytes=decoded_bytes)


def _picture(mode: str, size: Size) -> Call:
    side = int(size.of(_SETTINGS.max_pixels) ** 0.5)
    picture = Image.new(mode, (side, side), tuple(size.random.randbytes(len(mode))))
    return _shown(image_file(picture, compress_level=1), 4 * side**2)


def _enlarged(pixels: int, size: Size, *, is_video: bool) -> Call:
    frame, area = Image.new("RGB", (64, 64), tuple(size.random.randbytes(3))), size.of(pixels)
    file = video_file(64, 2, size=frame.size, picture=frame) if is_video else image_file(frame)
    return _shown(file, 3 * area, min_pixels=area, max_pixels=area)


def _recording(size: Size) -> Call:
    seconds = size.of(_SETTINGS.max_audio_seconds) - 1
    file = audio_file(np.tile(tones(1, 16_000) * size.random.random(), seconds), 16_000)
    prompt = {"media": [{"data": file}], "mm_processor_kwargs": '{"do_normalize": true}'}
    config = {"max_new_tokens": 1, "transcription": {"language": "en", "return_timestamps": True}}
    # Each second is 16,000 samples, and 100 frames of 80 bands.
    return _generate(prompt=prompt, config=config)._replace(decoded_bytes=4 * (16_000 + 8000) * seconds)


def _transcription(size: Size) -> Call:
    """No window reaches the threshold, so each is tried at every temperature."""
    file = audio_file(np.tile(tones(1, 16_000) * size.random.uniform(0.5, 1), size.of(300)), 16_000)
    wanted = {"language": "en", "initial_prompt": _prose(size, 16_000), "temperatures": [0.1] * 16}
    wanted |= {"logprob_threshold": 1, "return_token_timestamps": True, "split_at_silences": True}
    return _generate(prompt={"media": [{"data": file}]}, config={"max_new_tokens": 4, "transcription": wanted})


def _embed(texts: list[str]) -> Call:
    return Call("Embed", EmbedRequest(inputs=[{"text": text} for text in texts]).SerializeToString())


def _rerank(size: Size) -> Call:
    request = RerankRequest(query=_prose(size, 4_000_000), documents=["the fox"] * size.of(_SETTINGS.max_batch_size))
    return Call("Rerank", request.SerializeToString())


def _refusable(name: str, build: Callable[[Size], Call], model: str = "text") -> Case:
    return Case(name, build, model, may_be_refused=True)


# grpcio and protobuf copy a whole message several times, and no other thread runs while they do.
_COPIED = ("memory", "stall")
# Where the copies are most of the work, it shows that large ones are slower a byte: they need fresh pages.
_ONLY_COPIED = (*_COPIED, "growth")
_COMPLETIONS, _LONG_ANSWER = "/v1/completions", {"n": LIMITS.max_sequences, "max_tokens": 1, "echo": True}
OTHERS = [
    Case("batch with bad words", _batch),
    Case("prompts with bad words", _prompts),
    Case("long text, cut", lambda size: _cut("text", _prose(size))),
    Case("one long word, cut", lambda size: _cut("text", "a" * size.of(_SETTINGS.max_prompt_length))),
    Case("long ids, cut", lambda size: _cut("tokens", {"ids": _longest_ids(size)})),
    Case("JSON of ids, cut", lambda size: _post(_COMPLETIONS, prompt=_longest_ids(size), truncate_to=9, max_tokens=1)),
    Case("long chat, cut", lambda size: _cut("chat", {"messages": _turns(size)})),
    Case("/tokenize", lambda size: _post("/tokenize", prompt=_prose(size))),
    Case("/detokenize", lambda size: _post("/detokenize", tokens=[300] * size.of(_SETTINGS.max_prompt_length))),
    Case("empty messages", _empty_messages, may_be_refused=True, known_faults=_COPIED),
    Case("message of ids", _many_ids, may_be_refused=True, known_faults=_COPIED),
    _refusable("JSON of numbers", lambda size: _post(_COMPLETIONS, prompt=[1] * size.of(10**7))),
    _refusable("JSON of fractions", lambda size: _post(_COMPLETIONS, prompt=[0.5] * size.of(10**7))),
    _refusable("JSON of arrays", lambda size: _post(_COMPLETIONS, prompt="a", bad_words_ids=[[1]] * size.of(990_000))),
    _refusable("echo", lambda size: _post(_COMPLETIONS, prompt=_prose(size, 1_900_000), truncate_to=9, **_LONG_ANSWER)),
    _refusable(
        "echo with logprobs",
        lambda size: _post(_COMPLETIONS, prompt=[5] * size.of(LONGEST_PROMPT), logprobs=5, **_LONG_ANSWER),
    ),
    _refusable("chat of many turns", lambda size: _post("/v1/chat/completions", messages=_turns(size))),
    _refusable("response of many turns", lambda size: _post("/v1/responses", input=_turns(size))),
    _refusable("message of many turns", lambda size: _post("/v1/messages", messages=_turns(size), max_tokens=1)),
    Case("large file", _large_file, "gemma", known_faults=_ONLY_COPIED),
    Case("large PNG", partial(_picture, "RGB"), "gemma"),
    Case("large PNG with alpha", partial(_picture, "RGBA"), "qwen"),
    Case("enlarged picture", partial(_enlarged, 2**21, is_video=False), "qwen"),
    Case("enlarged video", partial(_enlarged, 2**24, is_video=True), "qwen"),
    _refusable("video enlarged past a message", lambda size: _enlarged(2**28, Size(1, 0), is_video=True), "qwen"),
    Case("transcription options", _transcription, "speech"),
    Case("an hour of WAV", _recording, "speech", known_faults=_COPIED),
    Case("many texts to embed", lambda size: _embed([_prose(Size(1, 0), 900)] * size.of(4096)), "embedder"),
    Case("a long text to embed", lambda size: _embed([_prose(size)]), "embedder"),
    Case("a long query", _rerank, "reranker"),
]


def _options_case(names: tuple[str, ...], *, may_be_refused: bool) -> Case:
    # Attentions are answered in one message, as large as an answer may be.
    known = _ONLY_COPIED if "attentions" in names else ()
    return Case(" + ".join(names), partial(_options, names), may_be_refused=may_be_refused, known_faults=known)


def all_cases(pairs: int, seed: int) -> list[Case]:
    """Options that contradict each other are refused, which is a fair answer to a seeded pair."""
    drawn = random.Random(seed).sample(sorted(set(combinations(OPTIONS, 2)) - set(KNOWN_PAIRS)), pairs)
    chosen = [*((name,) for name in OPTIONS), *KNOWN_PAIRS, *drawn]
    return [_options_case(names, may_be_refused=names in drawn) for names in chosen] + OTHERS
