"""Parses a gRPC request, once it has been measured: two bytes of it can become a hundred."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from tandem.errors import FieldError
from tandem.security.keys import Caller
from tandem.serving.threads import off_loop
from tandem.settings.preprocess import PreprocessSettings

T = TypeVar("T")

MOST_PARTS = 2_000_000
_VARINT, _FIXED64, _DELIMITED, _OPENS_GROUP, _CLOSES_GROUP, _FIXED32 = range(6)
_OPAQUE = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
# A number with a tag of its own takes little room, but as much time as a part.
_TAGGED_NUMBERS_A_PART = 8
_last_parsed_bytes = ContextVar("last_parsed_bytes", default=0)


class Contents(NamedTuple):
    # Nested messages, strings and packed lists.
    parts: int
    # In the packed lists.
    numbers: int


class Parser:
    def __init__(self, max_prompt_length: int = PreprocessSettings.max_prompt_length) -> None:
        longest = max(max_prompt_length, PreprocessSettings.max_prompt_length)
        # A prompt's ids with their mask, positions and types, and a negative prompt's ids.
        self._most = Contents(MOST_PARTS, 5 * longest)

    def must_measure(self, size: int) -> bool:
        # A part takes two bytes at least, and a number one.
        return size > min(2 * self._most.parts, self._most.numbers)

    async def parse(self, data: bytes, deserialize: Callable[[bytes], T], caller: Caller) -> T:
        """`deserialize` is a message's `FromString`."""
        if excess := await self.find_excess([data], deserialize, caller):
            raise FieldError("request", f"has more than {excess}")
        return parse(data, deserialize)

    async def find_excess(
        self, messages: Sequence[bytes], deserialize: Callable[[bytes], Any], caller: Caller
    ) -> str | None:
        """The limit that these pass between them, if any."""
        if not self.must_measure(sum(map(len, messages))):
            return None
        return await off_loop(lambda: self._find_excess(messages, deserialize(b"").DESCRIPTOR), caller)

    def _find_excess(self, messages: Sequence[bytes], descriptor: Any) -> str | None:
        parts_left, numbers_left = self._most
        for data in messages:
            found = measure(data, descriptor, parts_left + 1)
            parts_left, numbers_left = parts_left - found.parts, numbers_left - found.numbers
            if parts_left < 0:
                return f"{self._most.parts} nested messages, strings and lists"
            if numbers_left < 0:
                return f"{self._most.numbers} numbers in its lists"
        return None


def size_as_sent(request: Message) -> int:
    """Of the request that this task is serving. `ByteSize` would serialize it, so only an HTTP call's is asked."""
    return _last_parsed_bytes.get() or request.ByteSize()


def parse(data: bytes, deserialize: Callable[[bytes], T]) -> T:
    _last_parsed_bytes.set(len(data))
    try:
        return deserialize(data)
    except DecodeError as error:
        raise FieldError("request", f"is not this method's message, or has text that is not UTF-8: {error}") from None


def measure(data: bytes, descriptor: Any, most_parts: int) -> Contents:
    """It stops at `most_parts`. What is malformed is left to `parse`."""
    signed = np.frombuffer(data, np.int8)
    parts, numbers, at, open_messages = 0, 0, 0, [(len(data), descriptor)]
    # No message here has a group, so protobuf keeps what is in one as bytes, whatever its tags say.
    open_groups = 0
    try:
        for _ in range(_TAGGED_NUMBERS_A_PART * most_parts):
            if at >= len(data) or parts >= most_parts:
                return Contents(parts, numbers)
            while at >= open_messages[-1][0]:
                open_messages.pop()
            tag, at = _varint(data, at)
            kind = tag & 7
            if kind == _DELIMITED:
                size, at = _varint(data, at)
                parts += 1
                may_be_known = tag < 2**32 and not open_groups
                field = open_messages[-1][1].fields_by_number.get(tag >> 3) if may_be_known else None
                if field is not None and field.message_type is not None:
                    open_messages.append((at + size, field.message_type))
                    continue
                if field is not None and field.type not in _OPAQUE:
                    # Only a number's last byte has its top bit clear.
                    numbers += int(np.count_nonzero(signed[at : at + size] >= 0))
                at += size
            elif kind == _VARINT:
                _, at = _varint(data, at)
            elif kind in (_OPENS_GROUP, _CLOSES_GROUP):
                open_groups += 1 if kind == _OPENS_GROUP else -1
            else:
                at += {_FIXED64: 8, _FIXED32: 4}.get(kind, 0)
    except IndexError:
        return Contents(parts, numbers)
    return Contents(most_parts, numbers)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value, at
