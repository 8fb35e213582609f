"""The forms that log-probabilities take in answers, and where each token lies in the text."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from preprocess_service.fronts.http.bodies import Json
from tandem.v1.outputs_pb2 import TokenLogprob, TokenLogprobs
from tandem.vocabulary import Vocabulary

# JSON has no infinity; this is what OpenAI reports for a token that cannot occur.
_LOWEST_LOGPROB = -9999.0


def spell(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def as_entries(logprobs: Iterable[TokenLogprobs]) -> list[Json]:
    """The form of chat and of Responses."""
    return [_entry(each.token) | {"top_logprobs": list(map(_entry, each.top))} for each in logprobs]


def as_ranked(logprobs: Iterable[TokenLogprobs]) -> list[Json | None]:
    """vLLM's form of prompt_logprobs, by id. A token that is not among the likeliest has no rank."""
    rows: list[Json | None] = [None]
    for each in logprobs:
        ranked = [(None, each.token), *enumerate(each.top, 1)]
        rows.append(
            {
                str(token.id): {"logprob": _finite(token), "rank": rank, "decoded_token": spell(token.piece)}
                for rank, token in ranked
            }
        )
    return rows


class Row(NamedTuple):
    """One token of a completion. A prompt's first has no score."""

    token: str
    logprob: float | None
    top: dict[str, float] | None
    offset: int

    @staticmethod
    def of(scores: TokenLogprobs, offset: int) -> "Row":
        top: dict[str, float] = {}
        # The chosen token is always listed. Of tokens that are spelt alike, the likeliest is.
        for token in (*scores.top, scores.token):
            top.setdefault(spell(token.piece), _finite(token))
        return Row(spell(scores.token.piece), _finite(scores.token), top, offset)


def as_columns(rows: Sequence[Row]) -> Json:
    """The form of completions."""
    names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    return {name: [row[column] for row in rows] for column, name in enumerate(names)}


class Offsets:
    """Counts characters over the bytes that each token adds to a text. Several tokens can share a character."""

    def __init__(self, start: int = 0) -> None:
        self._count, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, data: bytes) -> int:
        """Returns the offset of the character that holds the first byte."""
        if not data:
            return self._count
        self._count += len(self._decoder.decode(data[:1]))
        is_unfinished = bool(self._decoder.getstate()[0])
        offset = self._count if is_unfinished else self._count - 1
        self._count += len(self._decoder.decode(data[1:]))
        return offset


def find_in_text(text: str, token_ids: Iterable[int], vocabulary: Vocabulary) -> Iterator[bytes]:
    """The bytes of a text that each of its tokens stands for. A tokenizer may have added tokens, or a space."""
    data, start = text.encode(), 0
    for token in token_ids:
        piece = vocabulary.pieces[token]
        found = (form for form in (piece, piece.removeprefix(b" ")) if data.startswith(form, start))
        # What is not found was added or, if it is no special token, changed by the tokenizer's normalizer.
        length = len(next(found, b"" if token in vocabulary.special_ids else piece))
        yield data[start : start + length]
        start += length


def _entry(token: TokenLogprob) -> Json:
    return {"token": spell(token.piece), "logprob": _finite(token), "bytes": list(token.piece)}


def _finite(token: TokenLogprob) -> float:
    return max(_LOWEST_LOGPROB, token.logprob)
