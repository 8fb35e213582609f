"""Measures a serialized message before it is parsed: two bytes of it can become a hundred."""

import asyncio
from collections.abc import Callable
from typing import Any

from tandem.errors import FieldError

MAX_PARTS = 2_000_000
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


async def check_parts(data: bytes, deserialize: Callable[[bytes], Any]) -> None:
    """`deserialize` is a message's `FromString`. Each part takes two bytes, so a short message needs no look."""
    if len(data) > 2 * MAX_PARTS:
        descriptor = deserialize(b"").DESCRIPTOR
        if await asyncio.to_thread(count_parts, data, descriptor, MAX_PARTS + 1) > MAX_PARTS:
            raise FieldError("request", f"has more than {MAX_PARTS} nested messages, strings and lists")


def count_parts(data: bytes, descriptor: Any, most: int) -> int:
    """Its nested messages, strings and packed lists, up to `most`. What is malformed is left to the parser."""
    count, at, open_messages = 0, 0, [(len(data), descriptor)]
    try:
        # Numbers take no room, but they take time.
        for _ in range(8 * most):
            if at >= len(data) or count >= most:
                return count
            while at >= open_messages[-1][0]:
                open_messages.pop()
            tag, at = _varint(data, at)
            kind = tag & 7
            if kind == _DELIMITED:
                size, at = _varint(data, at)
                count += 1
                field = open_messages[-1][1].fields_by_number.get(tag >> 3) if tag < 2**32 else None
                if field is not None and field.message_type is not None:
                    open_messages.append((at + size, field.message_type))
                else:
                    at += size
            elif kind == _VARINT:
                _, at = _varint(data, at)
            else:
                at += {_FIXED64: 8, _FIXED32: 4}.get(kind, 0)
    except IndexError:
        return count
    return most


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value, at
