"""Receives a body. aiohttp's own ways keep it until the answer ends, and decode a form on the event loop."""

import binascii
import codecs
import io
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aiohttp import BodyPartReader, web

from tandem.errors import FieldError

# A form's fields in their order: text, or a file's bytes.
Form = list[tuple[str, str | bytes]]

_MOST_PARTS = 1000
_CHUNK_BYTES = 2**18
_AS_SENT = ("", "binary", "8bit", "7bit")
_TRANSFER_DECODERS: dict[str, Callable[[bytes], bytes]] = {
    "base64": binascii.a2b_base64,
    "quoted-printable": binascii.a2b_qp,
}
# Python has them among its character sets, and their time is the square of a text's length.
_SLOW_CODECS = ("punycode", "idna")


class Part(NamedTuple):
    """A field of a multipart form, as it was sent."""

    name: str
    data: bytes
    transfer_encoding: str
    # None for a file.
    charset: str | None


async def receive_bytes(request: web.Request) -> bytes:
    return await _collect(request, request.content.readany)


async def receive_parts(request: web.Request) -> list[Part]:
    """Only a multipart form can hold a file, so any other body has no parts."""
    parts: list[Part] = []
    if request.content_type != "multipart/form-data":
        return parts
    reader = await request.multipart()
    while (part := await reader.next()) is not None:
        if len(parts) == _MOST_PARTS:
            raise ValueError(f"it has more than {_MOST_PARTS} fields")
        if not isinstance(part, BodyPartReader):
            raise ValueError("it has another form inside")
        parts.append(await _receive_part(request, part))
    return parts


def decode_parts(parts: list[Part]) -> Form:
    try:
        return [(part.name, _decode(part)) for part in parts]
    except (ValueError, LookupError) as error:
        raise FieldError("body", f"is not a valid multipart form: {error}") from None


async def _receive_part(request: web.Request, part: BodyPartReader) -> Part:
    if part.name is None:
        raise ValueError("a field has no name")
    data = await _collect(request, lambda: part.read_chunk(_CHUNK_BYTES))
    encoding = part.headers.get("Content-Transfer-Encoding", "").lower()
    is_text = not part.filename and part.headers.get("Content-Type", "text/plain").startswith("text/")
    return Part(part.name, data, encoding, part.get_charset("utf-8") if is_text else None)


async def _collect(request: web.Request, read: Callable[[], Awaitable[bytes]]) -> bytes:
    # Unlike a bytearray, it gives up its bytes without a copy.
    collected = io.BytesIO()
    while chunk := await read():
        if (size := request.content.total_bytes) > request.client_max_size:
            raise web.HTTPRequestEntityTooLarge(request.client_max_size, size)
        collected.write(chunk)
    return collected.getvalue()


def _decode(part: Part) -> str | bytes:
    data = part.data
    if part.transfer_encoding in _TRANSFER_DECODERS:
        data = _TRANSFER_DECODERS[part.transfer_encoding](data)
    elif part.transfer_encoding not in _AS_SENT:
        raise LookupError(f"unknown transfer encoding: {part.transfer_encoding}")
    if part.charset is None:
        return data
    if codecs.lookup(part.charset).name in _SLOW_CODECS:
        raise LookupError(f"unknown encoding: {part.charset}")
    return data.decode(part.charset)
