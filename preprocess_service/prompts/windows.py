"""Tokenizes a very long text a window at a time, since a tokenizer takes over a hundred bytes for each character."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from tokenizers.models import BPE

WINDOW_CHARACTERS = 2**17
_OVERLAP = 2**13
# Two windows are joined only where they agree on this many tokens in a row, in the middle of their overlap.
_AGREED = 16
# In a run of one character, a window's tokens may be out of step with the text's, and a later start mends that.
_SHIFTS = 4


class _Token(NamedTuple):
    start: int
    end: int
    id: int
    opens_word: bool


def ids_of_long_text(backend: Any, text: str) -> list[int]:
    """`backend` is a tokenizers.Tokenizer. It adds no special tokens."""
    ids: list[int] = []
    # One object for each id, or each would take four times its place in the list.
    known: dict[int, int] = {}
    start, size, done = 0, WINDOW_CHARACTERS, 0
    window = _encode(backend, text, start, size)
    while (end := start + size) < len(text):
        joint = _find_joint(backend, text, window, start, end)
        if joint is None:
            size *= 2
            window = _encode(backend, text, start, size)
            continue
        start, following, last, first = joint
        ids += [known.setdefault(token, token) for token in window.ids[done:last]]
        window, size, done = following, WINDOW_CHARACTERS, first
    ids += window.ids[done:]
    return ids


def _encode(backend: Any, text: str, start: int, size: int) -> Any:
    # The form for a batch releases the GIL.
    return backend.encode_batch([text[start : start + size]], add_special_tokens=False)[0]


def _find_joint(backend: Any, text: str, window: Any, start: int, end: int) -> tuple[int, Any, int, int] | None:
    """Where the next window starts, that window, and the place of one same token in this window and in that."""
    first = len(window)
    while first and start + window.token_to_chars(first - 1)[0] >= end - _OVERLAP:
        first -= 1
    ours = list(_placed(window, start, first))
    # Merges are settled between neighbours. Other models choose for a whole word at once.
    within_words = isinstance(backend.model, BPE)
    may_join = (token.start >= end - _OVERLAP // 2 and (within_words or token.opens_word) for token in ours)
    middle = next((place for place, may in enumerate(may_join) if may), len(ours))
    run = ours[middle : middle + _AGREED]
    if len(run) < _AGREED or run[-1].end > end - _OVERLAP // 8:
        return None
    for later in range(ours[0].start, ours[0].start + _SHIFTS):
        following = _encode(backend, text, later, WINDOW_CHARACTERS)
        theirs = list(islice(_placed(following, later, 0), 2 * len(ours)))
        if run[0] in theirs and theirs[(place := theirs.index(run[0])) :][:_AGREED] == run:
            return later, following, first + middle, place
    return None


def _placed(window: Any, start: int, first: int) -> Iterator[_Token]:
    """The window's tokens from the `first` on, with their places in the whole text."""
    ids, words = window.ids, window.word_ids
    for place in range(first, len(ids)):
        left, right = window.token_to_chars(place)
        yield _Token(start + left, start + right, ids[place], not place or words[place] != words[place - 1])
