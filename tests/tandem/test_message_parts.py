import asyncio
import random

import pytest

from tandem import message_parts
from tandem.errors import FieldError
from tandem.message_parts import check_parts, count_parts
from tandem.v1.generation_pb2 import GenerateRequest

CHAT = {"messages": [{"role": "user", "content": "\n\0" * 200}, {}]}
DATA = GenerateRequest(
    prompt={"chat": CHAT}, config={"top_p": 0.5, "eos_token_id": {"ids": [10, 0]}}
).SerializeToString()


def test_it_counts_messages_strings_and_lists_but_not_what_they_hold(monkeypatch):
    assert count_parts(DATA, GenerateRequest.DESCRIPTOR, 100) == 9
    monkeypatch.setattr(message_parts, "MAX_PARTS", 9)
    asyncio.run(check_parts(DATA, GenerateRequest.FromString))
    with pytest.raises(FieldError, match="more than 9 nested"):
        asyncio.run(check_parts(DATA * 2, GenerateRequest.FromString))


def test_damaged_bytes_are_left_to_the_parser():
    rng = random.Random(0)
    for _ in range(2000):
        at = rng.randrange(30)
        assert count_parts(DATA[:at] + rng.randbytes(12) + DATA[at + 1 :], GenerateRequest.DESCRIPTOR, 50) <= 50
