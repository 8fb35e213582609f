import asyncio
import random

import pytest

from tandem.errors import FieldError
from tandem.security.keys import Caller
from tandem.serving import parsing
from tandem.serving.parsing import Parser, measure
from tandem.v1.generation_pb2 import GenerateRequest

CHAT = {"messages": [{"role": "user", "content": "\n\0" * 200}, {}]}
CONFIG = {"top_p": 0.5, "eos_token_id": {"ids": [10, 0, 70_000, -1]}}
DATA = GenerateRequest(prompt={"chat": CHAT}, config=CONFIG).SerializeToString()


def parse(data):
    return asyncio.run(Parser().parse(data, GenerateRequest.FromString, Caller()))


def test_it_counts_messages_strings_lists_and_their_numbers():
    assert measure(DATA, GenerateRequest.DESCRIPTOR, 100) == (9, 4)


def test_too_many_parts_are_refused(monkeypatch):
    monkeypatch.setattr(parsing, "MOST_PARTS", 9)
    assert parse(DATA).config.top_p == 0.5
    with pytest.raises(FieldError, match="more than 9 nested"):
        parse(DATA * 2)


def test_too_many_numbers_are_refused_even_in_several_lists():
    million = GenerateRequest(prompt={"tokens": {"ids": [1] * 10**6}}).SerializeToString()
    with pytest.raises(FieldError, match="more than 40000000 numbers"):
        parse(million * 41)


def test_damaged_bytes_are_left_to_the_parser():
    rng = random.Random(0)
    for _ in range(2000):
        at = rng.randrange(30)
        assert measure(DATA[:at] + rng.randbytes(12) + DATA[at + 1 :], GenerateRequest.DESCRIPTOR, 50).parts <= 50


def test_an_unknown_group_hides_nothing_that_follows_it():
    # As a prompt, these bytes would say that a string of 256 MB comes next.
    group = b"\x7b" + bytes([GenerateRequest.PROMPT_FIELD_NUMBER << 3 | 2, 5]) + b"\x7a\xff\xff\xff\x7f" + b"\x7c"
    assert parse(group + DATA).config.top_p == 0.5
    assert measure(group + DATA, GenerateRequest.DESCRIPTOR, 100) == (10, 4)
