"""Plans an answer: tells the engine how it is laid out, and makes the parser that will take it apart."""

from collections.abc import Iterable

from preprocess_service.answers.conventions import Conventions, ThoughtMarks
from preprocess_service.answers.formats import harmony
from preprocess_service.answers.lark import Lark
from preprocess_service.answers.parser import AnswerParser, Expected
from preprocess_service.answers.tools import ToolUse
from tandem.errors import FieldError
from tandem.v1.engine_pb2 import EngineRequest
from tandem.v1.inputs_pb2 import Chat, ProcessorInputs
from tandem.vocabulary import Vocabulary

# Enough of a prompt's end to hold a mark and the space after it.
_TAIL_TOKENS = 48


class AnswerPlanner:
    def __init__(self, conventions: Conventions, vocabulary: Vocabulary) -> None:
        self._conventions, self._vocabulary = conventions, vocabulary
        calls = conventions.calls
        self._call_tokens = self._special_tokens_in([*calls.openings, calls.closing, *calls.marks])
        self._thought_tokens = self._special_tokens_in(conventions.thought or ())
        if conventions.has_channels:
            self._thought_tokens |= self._call_tokens

    def plan(self, request: EngineRequest, chat: Chat, use: ToolUse | None) -> AnswerParser | None:
        """Completes the request. An answer that is only text needs no parser."""
        config, output, layout = request.config, request.output, request.layout
        self._end_unwanted_thought(request, chat)
        has_budget = config.HasField("max_reasoning_tokens")
        if not (use or output.separate_reasoning or has_budget):
            return None
        if use:
            try:
                self._plan_calls(request, use)
            except RecursionError:
                raise FieldError("prompt.chat.tools", "have parameters that are nested too deeply") from None
        is_constrained = config.HasField("constraint")
        marks, is_open = self._thought(request.inputs, chat)
        # A caller who says nothing of reasoning gets a constraint from the first token on.
        awaits_thought = output.separate_reasoning or has_budget
        if is_constrained and not (awaits_thought and (is_open or self._conventions.is_known_to_think)):
            marks, is_open = None, False
        if marks is None:
            config.ClearField("max_reasoning_tokens")
        elif is_constrained or has_budget or layout.triggers:
            layout.thought.opening, layout.thought.closing, layout.thought.sequel = marks
            layout.thought.is_open = is_open
            # Without it, gpt-oss would write no channel before a constrained answer, or think again past its budget.
            needs_header = not (use and use.is_forced) if is_constrained else has_budget and not use
            if self._conventions.has_channels and needs_header:
                layout.header = f"{harmony.CHANNEL}final{harmony.MESSAGE}"

        shown = (self._call_tokens if use else {}) | (self._thought_tokens if marks else {})
        layout.shown_token_ids.extend(shown.values())
        expected = Expected(
            self._conventions,
            use.tools if use else {},
            marks,
            is_open,
            is_constrained,
            output.separate_reasoning,
            output.tool_call_fragments,
            hidden=() if output.keep_special_tokens else tuple(shown),
        )
        return AnswerParser(expected, self._vocabulary.pieces)

    def _end_unwanted_thought(self, request: EngineRequest, chat: Chat) -> None:
        """Some templates have no switch for thinking, so a budget of nothing stands in for one."""
        if self._conventions.thought is None and request.config.HasField("max_reasoning_tokens"):
            raise FieldError("config.max_reasoning_tokens", "is set, but this server has --reasoning-format none")
        if (budget := request.config.max_reasoning_tokens) < 0:
            raise FieldError("config.max_reasoning_tokens", f"got {budget}; must be at least 0")
        if self._conventions.is_known_to_think and thinking_switch(chat) is False:
            request.config.max_reasoning_tokens = 0

    def _plan_calls(self, request: EngineRequest, use: ToolUse) -> None:
        config, calls, tools = request.config, self._conventions.calls, list(use.tools.values())
        lark, constraint = Lark(self._call_tokens), config.constraint.WhichOneof("kind")
        if use.is_forced:
            config.constraint.grammar = lark.grammar(calls.forced(lark, tools, once=use.once))
        elif constraint == "json_schema":
            request.layout.calls = lark.grammar(calls.forced(lark, tools, once=use.once))
        elif constraint is None:
            self._plan_triggers(request, use, lark)
        elif use.once and calls.closing:
            # The caller's own constraint may allow several calls.
            config.stop_strings.values.append(calls.closing)

    def _plan_triggers(self, request: EngineRequest, use: ToolUse, lark: Lark) -> None:
        calls, tools, config = self._conventions.calls, list(use.tools.values()), request.config
        is_strict = any(tool.is_enforced for tool in tools)
        if not (is_strict or use.once):
            return
        if not is_strict and calls.closing and calls.separator is not None:
            # Each call has a closing of its own, so the model can write the one call as it likes.
            request.layout.triggers.add(mark=calls.closing, ends_output=True)
            return
        grammar = lark.grammar(calls.after_opening(lark, tools, once=use.once))
        ignores_eos = config.HasField("eos_token_id") and not config.eos_token_id.ids
        ends_output = use.once or (calls.separator is None and not ignores_eos)
        for mark in calls.openings:
            request.layout.triggers.add(mark=mark, at_start=calls.at_start, grammar=grammar, ends_output=ends_output)

    def _thought(self, inputs: ProcessorInputs, chat: Chat) -> tuple[ThoughtMarks | None, bool]:
        """The marks of the thought that the output may have, and whether the prompt has opened it."""
        marks = self._conventions.thought
        if marks is None:
            return None, False
        if chat.continue_final_message and chat.messages:
            final = chat.messages[-1]
            if begun := (final.content + "".join(part.text for part in final.parts)).lstrip():
                is_open = begun.startswith(marks.opening) and marks.closing not in begun
                return marks if is_open else None, is_open
        ids = inputs.decoder_only.prompt_token_ids or inputs.encoder_decoder.decoder_prompt_token_ids
        pieces = self._vocabulary.pieces
        # The engine refuses ids that are out of range.
        tail = b"".join(pieces[token] for token in ids[-_TAIL_TOKENS:] if 0 <= token < len(pieces)).rstrip()
        if tail.endswith(marks.closing.encode()) and not self._conventions.has_channels:
            return None, False
        return marks, tail.endswith(marks.opening.encode())

    def _special_tokens_in(self, marks: Iterable[str]) -> dict[str, int]:
        text, pieces = "\0".join(marks).encode(), self._vocabulary.pieces
        found = (token for token in sorted(self._vocabulary.special_ids) if pieces[token] and pieces[token] in text)
        return {pieces[token].decode(): token for token in found}


def thinking_switch(chat: Chat) -> bool | None:
    """Whether the caller has turned thinking on or off."""
    if chat.HasField("enable_thinking"):
        return chat.enable_thinking
    return chat.reasoning_effort != "none" if chat.reasoning_effort else None
