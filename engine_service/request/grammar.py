"""Constraints on the output, enforced by llguidance."""

import json
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark
from numpy.typing import NDArray

from engine_service.options.options import Constraint, Ids
from tandem.errors import FieldError
from tandem.vocabulary import Vocabulary

# llguidance takes a token that begins with this byte, which no UTF-8 text holds, for a special one.
_SPECIAL_MARK = b"\xff"


class Grammar:
    """Where one branch stands in its constraint."""

    def __init__(self, matcher: LLMatcher, field: str, eos_ids: Ids) -> None:
        self._matcher, self._field, self._eos_ids = matcher, field, eos_ids

    def fork(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._field, self._eos_ids)

    def advance(self, token: int) -> None:
        if token not in self._eos_ids:
            self._matcher.consume_token(token)

    def forbidden(self, vocab_size: int) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise FieldError(self._field, " ".join(self._matcher.get_error().split()))
        forbidden: NDArray[np.bool_] = np.unpackbits(bits, count=vocab_size, bitorder="little") == 0
        forbidden[list(self._eos_ids)] = not self._matcher.is_accepting()
        return forbidden


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary, tokenizer: Any) -> None:
        self._tokens = _TokenTable(vocabulary, tokenizer)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._tokens))

    def compile(self, constraint: Constraint, eos_ids: Ids, max_bytes: int) -> Grammar:
        """May take long, and releases the GIL meanwhile, so it belongs on a thread of its own."""
        field, value = f"config.constraint.{constraint.kind}", constraint.value
        size = sum(len(part.encode()) for part in ((value,) if isinstance(value, str) else value))
        if size > max_bytes:
            raise FieldError(field, f"got {size} bytes; the limit is {max_bytes}")
        try:
            source = _source(constraint)
        except (ValueError, RecursionError) as error:
            raise FieldError(field, str(error)) from error
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        grammar = Grammar(matcher, field, eos_ids)
        # Reports a faulty grammar now, and builds the lexer's first states away from the batch.
        grammar.forbidden(len(self._tokens.tokens))
        return grammar


def _source(constraint: Constraint) -> str:
    kind, value = constraint
    if not value:
        raise ValueError("is empty; it must allow some output")
    if not isinstance(value, str):
        return LLMatcher.grammar_from_lark(
            "start: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in value)
        )
    if kind == "json_schema":
        if not isinstance(json.loads(value), dict):
            raise ValueError("must be a JSON object")
        # Free whitespace would let a model pad for ever.
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
        return LLMatcher.grammar_from_json_schema(value, defaults=spacing)
    if kind == "gbnf":
        value = gbnf_to_lark(value)
    return LLMatcher.grammar_from_regex(value) if kind == "regex" else LLMatcher.grammar_from_lark(value)


class _TokenTable:
    """A tokenizer, as llguidance's wrapper wants one."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.tokens = [
            _SPECIAL_MARK + (piece or b"<[%d]>" % token) if token in vocabulary.special_ids or not piece else piece
            for token, piece in enumerate(vocabulary.pieces)
        ]
        # Past the model's vocabulary: each request has its own end tokens.
        self.eos_token_id = len(self.tokens)
        self.tokens.append(_SPECIAL_MARK + b"<end of grammar>")
        self._id_of = {piece: token for token, piece in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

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
