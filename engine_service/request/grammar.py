"""What an output may be: a constraint that llguidance enforces, with any thought before it and tool calls in it."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from engine_service.options.layout import Layout
from engine_service.options.options import Constraint, Ids, Options
from engine_service.request.gbnf import gbnf_as_lark
from engine_service.request.spelling import Spelling, TokenTable
from engine_service.request.stages import (
    Either,
    Ended,
    Free,
    Mask,
    Matching,
    MayThink,
    Stage,
    Thinking,
    Trigger,
    Watching,
    forced,
)
from tandem.errors import FieldError
from tandem.json_schemas import SPACING, enforceable
from tandem.vocabulary import Vocabulary

# The grammars of a layout are made from this field of the caller's request.
_TOOLS = "prompt.chat.tools"
# llguidance recurses along a chain of rules, with up to 1.2 kB of stack for each character, and an overflow would end
# the process. A stack takes memory only where it is used.
_LEAST_STACK_MEGABYTES, _STACK_BYTES_A_CHARACTER = 8, 4096
_stack_size_lock = threading.Lock()


class Grammar:
    """Where one branch stands in its constraint."""

    def __init__(self, stage: Stage, eos_ids: Ids, *, may_end_output: bool) -> None:
        self._stage, self._eos_ids, self._may_end_output = stage, eos_ids, may_end_output

    def fork(self) -> "Grammar":
        return Grammar(self._stage.fork(), self._eos_ids, may_end_output=self._may_end_output)

    def advance(self, token: int) -> None:
        if token not in self._eos_ids:
            self._stage = self._stage.advance(token)

    def ends_at(self, token: int) -> bool:
        """Whether this token would complete a call that ends the output."""
        return self._may_end_output and isinstance(self._stage.fork().advance(token), Ended)

    def forbidden(self, vocab_size: int) -> Mask:
        """None if nothing is."""
        return self._stage.forbidden(vocab_size)


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary, tokenizer: Any) -> None:
        self._tokens = TokenTable(vocabulary, tokenizer)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._tokens))

    def compile(self, options: Options, layout: Layout, max_bytes: int) -> Grammar | None:
        """May take long, and releases the GIL meanwhile, so it belongs on a thread of its own."""
        if options.constraint is None and not (layout.thought or layout.header or layout.triggers):
            return None
        spelling = Spelling(self._tokens, layout.shown_tokens)
        stage = self._answer(options, layout, spelling, max_bytes)
        if thought := layout.thought:
            is_bound = options.constraint is not None or bool(layout.header)
            after_sequel = forced(spelling, thought.sequel, stage)
            thinking = Thinking(
                spelling,
                thought.closing,
                then=after_sequel if is_bound else stage,
                then_if_cut=after_sequel,
                withheld=options.eos_token_id if options.constraint else (),
                tokens_left=options.max_reasoning_tokens,
            ).within_budget()
            stage = thinking if thought.is_open else MayThink(spelling, thought.opening, thinking, stage.fork())
        # A search of the whole vocabulary, which is remembered, and so stays off the engine's thread.
        for mark in [trigger.mark for trigger in layout.triggers] + ([thought.closing] if thought else []):
            spelling.overrunning(mark)
        return Grammar(stage, options.eos_token_id, may_end_output=any(each.ends_output for each in layout.triggers))

    def _answer(self, options: Options, layout: Layout, spelling: Spelling, max_bytes: int) -> Stage:
        eos_ids = options.eos_token_id

        def calls(grammar: str) -> Matching:
            return self._matching(Constraint("grammar", grammar), _TOOLS, eos_ids, max_bytes)

        if constraint := options.constraint:
            matching = self._matching(constraint, f"config.constraint.{constraint.kind}", eos_ids, max_bytes)
            answer = forced(spelling, layout.header, matching)
            return Either(answer, calls(layout.calls)) if layout.calls else answer
        triggers = tuple(
            Trigger(
                each.mark,
                each.at_start,
                calls(each.grammar) if each.grammar else None,
                Ended(eos_ids) if each.ends_output else None,
            )
            for each in layout.triggers
        )
        return forced(spelling, layout.header, Watching(spelling, triggers) if triggers else Free())

    def _matching(self, constraint: Constraint, field: str, eos_ids: Ids, max_bytes: int) -> Matching:
        value = constraint.value
        size = sum(len(part.encode()) for part in ((value,) if isinstance(value, str) else value))
        if size > max_bytes:
            raise FieldError(field, f"got {size} bytes; the limit is {max_bytes}")
        try:
            source = _source(constraint)
        except (ValueError, RecursionError) as error:
            raise FieldError(field, str(error)) from error

        def build() -> Matching:
            matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
            stage = Matching(matcher, field, eos_ids)
            # Reports a faulty grammar now, and builds the lexer's first states away from the batch.
            stage.forbidden(len(self._tokens.tokens))
            return stage

        return _on_own_stack(build, _LEAST_STACK_MEGABYTES + len(source) * _STACK_BYTES_A_CHARACTER // 2**20)


def _on_own_stack(build: Callable[[], Matching], megabytes: int) -> Matching:
    with ThreadPoolExecutor(1, "grammar") as thread:
        # The setting is the whole process's, and counts when a thread starts.
        with _stack_size_lock:
            usual = threading.stack_size(megabytes * 2**20)
            try:
                built = thread.submit(build)
            finally:
                threading.stack_size(usual)
        return built.result()


def _source(constraint: Constraint) -> str:
    kind, value = constraint
    if not value:
        raise ValueError("is empty; it must allow some output")
    if not isinstance(value, str):
        # One terminal, because the parser takes at most 2,000 alternatives in a rule.
        choices = " | ".join(json.dumps(text, ensure_ascii=False) for text in value)
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
    if kind == "json_schema":
        if not isinstance(schema := json.loads(value), dict):
            raise ValueError("must be a JSON object")
        return LLMatcher.grammar_from_json_schema(json.dumps(enforceable(schema)), defaults=SPACING)
    if kind == "gbnf":
        value = gbnf_as_lark(value)
    return LLMatcher.grammar_from_regex(value) if kind == "regex" else LLMatcher.grammar_from_lark(value)
