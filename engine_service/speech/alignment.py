"""Times tokens by where the model's alignment heads look while it reads them, and joins them into words."""

import codecs
import unicodedata
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from engine_service.cache.prompt import Prompt
from engine_service.output.stream import Word

_UNSPACED_LANGUAGES = ("zh", "ja", "th", "lo", "my", "yue")
_OPENING_MARKS = ("Ps", "Pi")


class HeadWatcher(Protocol):
    """Makes the prompts of the tapped lanes, which keep the cross-attention weights of the alignment heads."""

    def source(self, prompt: Prompt) -> Prompt: ...

    def decoder(self, prompt: Prompt) -> Prompt:
        """Its source is from `source`."""

    def weights(self, prompt: Prompt) -> list[NDArray[np.float32]]:
        """Once a prompt from `decoder` has run: [rows, the source's rows] for each head."""


def align(heads: list[NDArray[np.float32]], filter_width: int) -> list[int]:
    """Given each head's weights as [tokens, the source's rows], returns the row at which each token is first heard."""
    with np.errstate(all="ignore"):
        standard = (np.nan_to_num((each - each.mean(axis=0)) / each.std(axis=0)) for each in heads)
        likeness = np.mean([_median_filter(each, filter_width) for each in standard], axis=0)
    return _first_columns(-likeness)


def _median_filter(values: NDArray[Any], width: int) -> NDArray[Any]:
    half, count = width // 2, values.shape[1]
    if count <= half:
        return values
    padded = np.pad(values, ((0, 0), (half, half)), "reflect")
    shifted = [padded[:, at : at + count] for at in range(width)]
    # Half a bubble sort of whole arrays is many times quicker than sorting each entry's few neighbours.
    for last in range(width - 1, half - 1, -1):
        for at in range(last):
            pair = shifted[at : at + 2]
            shifted[at : at + 2] = np.minimum(*pair), np.maximum(*pair)
    return shifted[half]


def _first_columns(costs: NDArray[Any]) -> list[int]:
    """Dynamic time warping: where the cheapest path from corner to corner enters each row.

    Ties fall as in transformers. The cell in row r and column c is held at [r + c, r], counting from 1, so that each
    antidiagonal is one operation.
    """
    rows, columns = costs.shape
    totals = np.full((rows + columns + 1, rows + 1), np.inf, np.float32)
    for row in range(1, rows + 1):
        totals[row + 1 : row + 1 + columns, row] = costs[row - 1]
    totals[0, 0] = 0
    for line in range(2, len(totals)):
        both, above, before = totals[line - 2, :-1], totals[line - 1, :-1], totals[line - 1, 1:]
        totals[line, 1:] += np.where(both == above, before, np.minimum(np.minimum(both, above), before))

    firsts, row, column = [0] * rows, rows, columns
    while row and column:
        firsts[row - 1], line = column - 1, row + column
        both, above, before = totals[line - 2, row - 1], totals[line - 1, row - 1], totals[line - 1, row]
        if both < above and both < before:
            row, column = row - 1, column - 1
        elif above < both and above < before:
            row -= 1
        else:
            column -= 1
    return firsts


def join_words(tokens: Iterable[tuple[bytes, float, float]], language: str) -> list[Word]:
    """From each token's bytes, start and end. Where no spaces part the words, whole characters do."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    words: list[Word] = []
    text, start = "", None
    for piece, token_start, end in tokens:
        text += decoder.decode(piece)
        start = token_start if start is None else start
        if decoder.getstate()[0] or not text:
            continue
        if words and _goes_on(words[-1].text, text, language):
            words[-1] = Word(words[-1].start_seconds, end, words[-1].text + text)
        else:
            words.append(Word(start, end, text))
        text, start = "", None
    return words


def _goes_on(word: str, text: str, language: str) -> bool:
    if word.isspace() or unicodedata.category(word[-1]) == "Ps":
        return True
    if text[0].isspace():
        return False
    kind = unicodedata.category(text[0])
    return language not in _UNSPACED_LANGUAGES or (kind[0] in "PM" and kind not in _OPENING_MARKS)
