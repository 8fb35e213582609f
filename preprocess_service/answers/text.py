"""Turns tokens, and the bytes that the engine makes of them, into text."""

import io
from codecs import utf_8_decode
from collections.abc import Iterable

from tandem.v1.outputs_pb2 import GenerateResponse
from tandem.vocabulary import Vocabulary


def detokenize(vocabulary: Vocabulary, token_ids: Iterable[int], *, keep_special_tokens: bool) -> str:
    skipped = frozenset() if keep_special_tokens else vocabulary.special_ids
    data = join_pieces(vocabulary.pieces[token] for token in token_ids if token not in skipped)
    if vocabulary.strips_leading_space:
        data = data.removeprefix(b" ")
    return data.decode(errors="replace")


def join_pieces(pieces: Iterable[bytes]) -> bytes:
    """`bytes.join` would take 80 bytes for each piece."""
    joined = io.BytesIO()
    joined.writelines(pieces)
    return joined.getvalue()


class StreamDecoder:
    """Replaces each output's `text_bytes` with `text`, holding back a character until all of it has come."""

    def __init__(self) -> None:
        self._held: dict[int, bytes] = {}

    def decode(self, response: GenerateResponse, *, last: bool) -> None:
        held = self._held
        for output in response.outputs:
            data = output.text_bytes
            if held:
                data = held.pop(output.index, b"") + data
            output.text, used = utf_8_decode(data, "replace", last or bool(output.finish_reason))
            output.text_bytes = b""
            if used < len(data):
                held[output.index] = data[used:]
        if last:
            for index, data in held.items():
                response.outputs.add(index=index, text=data.decode(errors="replace"))
