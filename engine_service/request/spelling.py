"""Turns text into the tokens that spell it, and finds the tokens that run past the end of a mark."""

import re
from functools import lru_cache
from typing import Any

from tandem.vocabulary import Vocabulary

# llguidance takes a token that begins with this byte, which no UTF-8 text holds, for a special one.
_SPECIAL_MARK = b"\xff"


class TokenTable:
    """A tokenizer, as llguidance's wrapper wants one."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, tokenizer: Any) -> None:
        self.vocabulary, self._tokenizer = vocabulary, tokenizer
        self.tokens = [
            _SPECIAL_MARK + (piece or b"<[%d]>" % token) if token in vocabulary.special_ids or not piece else piece
            for token, piece in enumerate(vocabulary.pieces)
        ]
        # Past the model's vocabulary: each request has its own end tokens.
        self.eos_token_id = len(self.tokens)
        self.tokens.append(_SPECIAL_MARK + b"<end of grammar>")
        self._id_of = {piece: token for token, piece in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))
        self.overrunning = lru_cache(64)(self._overrunning)

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes text that the grammar forces, as it stands in the middle of an output."""
        ids: list[int] = self._tokenizer.encode(text.decode(errors="ignore"), add_special_tokens=False)
        if b"".join(self.tokens[token] for token in ids) == text:
            return ids
        # The tokenizer added a space or normalised something.
        ids = []
        while text:
            size = next((size for size in range(self._longest, 0, -1) if text[:size] in self._id_of), 0)
            if not size:
                break
            ids.append(self._id_of[text[:size]])
            text = text[size:]
        return ids

    def _overrunning(self, mark: bytes) -> list[list[int]]:
        """For each count of the mark's bytes that are written, the tokens that hold its rest and more."""
        last = mark[-1:]
        candidates = [(token, piece) for token, piece in enumerate(self.tokens) if last in piece[:-1]]
        return [
            [token for token, piece in candidates if (piece[:-1].startswith(mark[at:]) if at else mark in piece[:-1])]
            for at in range(len(mark))
        ]


class Spelling:
    """Tokens as one request's answer shows them: a special token reads as nothing, unless it is part of a mark."""

    def __init__(self, table: TokenTable, shown: frozenset[int]) -> None:
        self.overrunning = table.overrunning
        self._table, self._pieces = table, table.vocabulary.pieces
        self._hidden = table.vocabulary.special_ids - shown
        self._shown = {self._pieces[token]: token for token in shown if self._pieces[token]}
        longest_first = sorted(self._shown, key=len, reverse=True)
        self._splitter = re.compile(b"(%s)" % b"|".join(map(re.escape, longest_first))) if self._shown else None

    def piece(self, token: int) -> bytes:
        return b"" if token in self._hidden else self._pieces[token]

    def tokens(self, text: bytes) -> list[int]:
        tokens = []
        for part in filter(None, self._splitter.split(text) if self._splitter else [text]):
            tokens += [self._shown[part]] if part in self._shown else self._table(part)
        return tokens
