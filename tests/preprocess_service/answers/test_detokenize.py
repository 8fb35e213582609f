"""Vocabulary and the detokenizers, against the decode of the tokenizers library."""

import functools
import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
import transformers

from preprocess_service.answers.text import StreamDecoder, detokenize
from tandem.v1.outputs_pb2 import GenerateResponse
from tandem.vocabulary import load_vocabulary
from tests.preprocess_service.helpers import SMOLLM, T5, byte_fallback_tokenizer
from tests.support.tiny import byte_level_tokenizer

FRAGMENTS = [
    "the",
    " the",
    "fox",
    " ",
    "  ",
    "\n",
    "\t",
    "ď",
    "🔥",
    "日本",
    "é",
    "e\u0301",
    "\ufffd",
    ".",
    " ,",
    "</s>",
]


TOKENIZERS = {
    "byte-level": byte_level_tokenizer,
    "smollm": lambda: transformers.AutoTokenizer.from_pretrained(SMOLLM),
    "byte-fallback": byte_fallback_tokenizer,
    "t5": lambda: transformers.AutoTokenizer.from_pretrained(T5),
}


@functools.cache
def load(name):
    tokenizer = TOKENIZERS[name]()
    checkpoint = SimpleNamespace(
        text_config=SimpleNamespace(vocab_size=len(tokenizer) + 3), media_kinds=(), read_json=lambda _: {}
    )
    return tokenizer.backend_tokenizer, load_vocabulary(checkpoint, tokenizer)


def streamed(data, rng):
    """The texts of `data` cut at random, while a second output is interleaved with it."""
    cuts = [0, *sorted(rng.choices(range(len(data) + 1), k=rng.randrange(8))), len(data)]
    decoder, texts = StreamDecoder(), []
    for number, (start, end) in enumerate(pairwise(cuts)):
        response = GenerateResponse(outputs=[{"index": 1, "text_bytes": b"\xe6"}, {"text_bytes": data[start:end]}])
        decoder.decode(response, last=number == len(cuts) - 2)
        assert not any(output.text_bytes for output in response.outputs)
        texts.append(response.outputs[1].text)
    return texts


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("keep", [False, True])
def test_any_text_decodes_as_the_tokenizer_has_it(name, keep):
    tokenizer, vocabulary = load(name)
    rng = random.Random(0)
    for _ in range(500):
        ids = tokenizer.encode("".join(rng.choices(FRAGMENTS, k=rng.randrange(12)))).ids
        expected = tokenizer.decode(ids, skip_special_tokens=not keep)
        assert detokenize(vocabulary, ids, keep_special_tokens=keep) == expected, ids
        assert "".join(streamed(expected.encode(), rng)) == expected


@pytest.mark.parametrize("name", ["byte-level", "smollm", "t5"])
def test_any_tokens_decode_as_the_tokenizer_has_them(name):
    """Byte fallback is left out: for broken UTF-8 it also replaces the good characters around the fault."""
    tokenizer, vocabulary = load(name)
    rng = random.Random(1)
    for _ in range(1000):
        ids = rng.choices(range(rng.choice([300, len(vocabulary.pieces)])), k=rng.randrange(12))
        expected = tokenizer.decode(ids, skip_special_tokens=False)
        assert detokenize(vocabulary, ids, keep_special_tokens=True) == expected, ids


def test_broken_bytes_stream_as_they_decode_whole():
    rng = random.Random(2)
    for _ in range(2000):
        data = bytes(rng.choices("aď🔥日\ud7ff".encode() + b"\xff\xc0\xa0", k=rng.randrange(10)))
        assert "".join(streamed(data, rng)) == data.decode(errors="replace"), data
