"""Follows what a sequence repeats, a token at a time: for the bans on n-grams, for DRY and for lookup."""

import bisect
import copy
import math
import secrets
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_service.options.options import Options

# A run of tokens is known by its hash, so that a step's cost does not grow with n.
_MODULUS = 2**127 - 1
# Drawn at start, so that whatever the tokens, two runs of n collide with a chance below n / 2**127.
_BASE = secrets.randbelow(_MODULUS)
_NO_TOKENS = array("q")
_LOG_FLOAT32_MAX = math.log(np.finfo(np.float32).max)


class Ngrams:
    """Finds the tokens that would complete an n-gram of a fixed text or, if it `learns`, one generated since."""

    __slots__ = ("_fixed", "_hash", "_learned", "_learns", "_oldest_weight", "_run")

    def __init__(self, size: int, text: list[int], history: list[int], *, learns: bool) -> None:
        self._run, self._learns = size - 1, learns
        self._oldest_weight = pow(_BASE, self._run, _MODULUS)
        # The tokens that follow each run of size - 1.
        self._fixed: defaultdict[int, array[int]] = defaultdict(partial(array, "q"))
        self._learned: dict[int, array[int]] = {}
        followers = zip(self._hashes(text), text, strict=False)
        for run, token in dict.fromkeys(pair for end, pair in enumerate(followers) if end >= self._run):
            self._fixed[run].append(token)
        *_, self._hash = self._hashes(history[max(len(history) - self._run, 0) :])

    def add(self, history: list[int]) -> None:
        """`history` has grown by a token."""
        if self._learns and len(history) > self._run:
            self._learned[self._hash] = self._learned.get(self._hash, _NO_TOKENS) + array("q", history[-1:])
        self._hash = self._rolled(self._hash, history, len(history) - 1)

    def banned(self, history: list[int]) -> Sequence[int]:
        if len(history) < self._run:
            return ()
        learned, fixed = self._learned.get(self._hash, _NO_TOKENS), self._fixed.get(self._hash)
        return fixed + learned if fixed else learned

    def fork(self) -> "Ngrams":
        twin = copy.copy(self)
        twin._learned = self._learned.copy()
        return twin

    def _hashes(self, tokens: list[int]) -> Iterator[int]:
        """Of the run before each token, and then of the last run."""
        value = 0
        for index in range(len(tokens)):
            yield value
            value = self._rolled(value, tokens, index)
        yield value

    def _rolled(self, value: int, tokens: list[int], index: int) -> int:
        leaving = tokens[index - self._run] if index >= self._run else 0
        return (value * _BASE + tokens[index] - leaving * self._oldest_weight) % _MODULUS


class Matches:
    """For each token of a text but the last: how long a run ends both with it and with the last.

    It is never changed, so forks share it.
    """

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = np.array(tokens, np.int32)
        self.lengths = np.array(_prefix_matches(tokens[::-1])[:0:-1], np.int32)

    def after(self, token: int) -> "Matches":
        twin, longer = copy.copy(self), np.append(np.int32(1), self.lengths + 1)
        twin.lengths = np.where(self.tokens == token, longer[: len(self.tokens)], 0)
        twin.tokens = np.append(self.tokens, np.int32(token))
        return twin


class Dry:
    """Penalizes each token that would extend a repetition, and the more the longer that is."""

    def __init__(self, options: Options, pieces: Sequence[bytes], history: list[int]) -> None:
        self._options, self._pieces = options, pieces
        self._breakers = [breaker.encode() for breaker in options.dry_sequence_breakers if breaker]
        self._overlap = max(map(len, self._breakers), default=1) - 1
        # For each token, 1 or 0, and -1 until it is first asked about.
        self._holds_breaker = np.full(len(pieces), -1, np.int8)
        # The last bytes, in which a breaker may have begun, and how many tokens have come since one ended.
        self._tail, self._unbroken = b"", 0
        self._matches = Matches(history)
        self._note_bytes(history)

    def add(self, history: list[int]) -> None:
        self._matches = self._matches.after(history[-1])
        self._note_bytes(history[-1:])

    def fork(self) -> "Dry":
        return copy.copy(self)

    def biases(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Tokens, and what is added to each."""
        options, text = self._options, self._matches.tokens
        window = options.dry_penalty_last_n if options.dry_penalty_last_n >= 0 else len(text)
        first = max(len(text) - window, 0)
        matches = self._matches.lengths[first:]
        lengths = np.minimum(matches, np.arange(1, len(matches) + 1, dtype=np.int32)).clip(max=self._unbroken)
        (ends,) = (lengths >= options.dry_allowed_length).nonzero()
        longest = np.full(len(self._pieces) if len(ends) else 0, -1, np.int32)
        np.maximum.at(longest, text[first + ends + 1], lengths[ends])
        tokens = self._without_breakers((longest >= 0).nonzero()[0])
        excess = longest[tokens] - options.dry_allowed_length
        powers = math.log(options.dry_multiplier) + excess * math.log(options.dry_base)
        # It stays finite, so that DRY alone never forbids a token.
        return tokens, -np.exp(np.minimum(powers, _LOG_FLOAT32_MAX - 1))

    def _without_breakers(self, tokens: NDArray[Any]) -> NDArray[Any]:
        for token in tokens[self._holds_breaker[tokens] < 0].tolist():
            self._holds_breaker[token] = any(map(self._pieces[token].__contains__, self._breakers))
        kept: NDArray[Any] = tokens[self._holds_breaker[tokens] == 0]
        return kept

    def _note_bytes(self, tokens: list[int]) -> None:
        pieces = [self._pieces[token] for token in tokens]
        text, known = self._tail + b"".join(pieces), len(self._tail)
        places = ((text.rfind(each, max(known - len(each) + 1, 0)), len(each)) for each in self._breakers)
        if end := max((place + length for place, length in places if place >= 0), default=0):
            last_broken = bisect.bisect_left(list(accumulate(map(len, pieces))), end - known)
            self._unbroken = len(tokens) - 1 - last_broken
        else:
            self._unbroken += len(tokens)
        self._tail = text[max(len(text) - self._overlap, 0) :]


def _prefix_matches(tokens: list[int]) -> list[int]:
    """For each place after the first, how many tokens from there on equal the list's first ones (the Z-algorithm)."""
    lengths, start, end = [0] * len(tokens), 0, 0
    for place in range(1, len(tokens)):
        # Up to `end`, the tokens from `start` on are known to equal the first ones.
        length = min(lengths[place - start], end - place) if place < end else 0
        while place + length < len(tokens) and tokens[length] == tokens[place + length]:
            length += 1
        lengths[place] = length
        if place + length > end:
            start, end = place, place + length
    return lengths
