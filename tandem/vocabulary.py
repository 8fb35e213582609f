"""The bytes of each token, from which both services build text."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tandem.checkpoint import Checkpoint

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    # By id, as each token reads in the middle of a text. Ids that the model has and the tokenizer lacks are empty.
    pieces: list[bytes]
    special_ids: frozenset[int]
    # SentencePiece decoders drop the space that opens a text.
    strips_leading_space: bool
    # Names the meaning of ProcessorInputs: the tokens' ids, and the media processor's settings.
    fingerprint: str

    def opens_text(self, earlier_ids: Iterable[int]) -> bool:
        """Whether what follows these tokens is the start of the text."""
        return all(token in self.special_ids for token in earlier_ids)


def load_vocabulary(checkpoint: Checkpoint, tokenizer: Any) -> Vocabulary:
    # Some Marian models write with another vocabulary than they read with.
    ids: dict[str, int] = (
        tokenizer.get_tgt_vocab() if getattr(tokenizer, "separate_vocabs", False) else tokenizer.get_vocab()
    )
    added = tokenizer.added_tokens_decoder
    steps = _decoder_steps(tokenizer)
    if "ByteLevel" in steps:
        by_id, strips = _byte_level_pieces(ids), False
        by_id |= {index: token.content.encode() for index, token in added.items()}
    else:
        by_id, strips = _decoded_pieces(tokenizer, ids, byte_fallback="ByteFallback" in steps)
    size = max(max(by_id) + 1, checkpoint.text_config.vocab_size)
    special = {index for index, token in added.items() if token.special} | set(tokenizer.all_special_ids)
    return Vocabulary(
        pieces=[by_id.get(index, b"") for index in range(size)],
        special_ids=frozenset(special),
        strips_leading_space=strips,
        fingerprint=_fingerprint(checkpoint, ids),
    )


def _fingerprint(checkpoint: Checkpoint, ids: dict[str, int]) -> str:
    # Stored ProcessorInputs carry this, so it reads nothing that varies with a library's version.
    media = [checkpoint.read_json(name) for name in ("preprocessor_config.json", "processor_config.json")]
    if "video" in checkpoint.media_kinds:
        media.append(checkpoint.read_json("video_preprocessor_config.json"))
    return hashlib.sha256(json.dumps([ids, media], sort_keys=True).encode()).hexdigest()[:32]


def _decoder_steps(tokenizer: Any) -> set[str]:
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    if decoder is None:
        return set()
    spec = json.loads(decoder.__getstate__())
    return {step["type"] for step in spec.get("decoders", [spec])}


def _byte_level_pieces(ids: dict[str, int]) -> dict[int, bytes]:
    # Byte-level vocabularies spell printable bytes as themselves, and the rest as U+0100 onwards.
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}
    return {
        index: bytes(map(byte_of.__getitem__, token)) if byte_of.keys() >= set(token) else token.encode()
        for token, index in ids.items()
    }


def _decoded_pieces(tokenizer: Any, ids: dict[str, int], *, byte_fallback: bool) -> tuple[dict[int, bytes], bool]:
    """Asks the tokenizer what each token adds between two others, which holds for any kind of decoder."""
    decode = tokenizer.convert_tokens_to_string
    anchor = min((token for token in ids if token.isascii() and token.isalpha()), key=ids.__getitem__)
    before = len(decode([anchor]))
    after = len(decode([anchor, anchor])) - before
    pieces = {}
    for token, index in ids.items():
        byte = _BYTE_TOKEN.fullmatch(token) if byte_fallback else None
        pieces[index] = bytes.fromhex(byte[1]) if byte else decode([anchor, token, anchor])[before:-after].encode()
    spaced = (token for token, index in ids.items() if pieces[index][:1] == b" " and pieces[index][1:].isalpha())
    word = next(spaced, None)
    return pieces, word is not None and not decode([word]).startswith(" ")
