"""Reads and checks the layout of an answer."""

from engine_service.options.layout import CallTrigger, Layout, Thought
from engine_service.options.options import Options
from engine_service.options.ranges import check_ids
from tandem.errors import FieldError
from tandem.options.table import Range
from tandem.v1.engine_pb2 import AnswerLayout

# Marks are searched for in every step.
_MARK_BYTES = Range(1, 256)
_TEXT_BYTES = Range(0, 256)
_MAX_TRIGGERS = 8


def read_layout(message: AnswerLayout, options: Options, vocab_size: int) -> Layout:
    def text(value: str, field: str, sizes: Range) -> bytes:
        data = value.encode()
        if not sizes.holds(len(data)):
            raise FieldError(f"layout.{field}", f"got {len(data)} bytes; must be {sizes.low} to {sizes.high}")
        return data

    thought = None
    if message.HasField("thought"):
        thought = Thought(
            text(message.thought.opening, "thought.opening", _MARK_BYTES),
            text(message.thought.closing, "thought.closing", _MARK_BYTES),
            text(message.thought.sequel, "thought.sequel", _TEXT_BYTES),
            message.thought.is_open,
        )
    elif options.max_reasoning_tokens is not None:
        raise FieldError("config.max_reasoning_tokens", "is set, but layout.thought does not say how a thought ends")
    if len(message.triggers) > _MAX_TRIGGERS:
        raise FieldError("layout.triggers", f"got {len(message.triggers)}; at most {_MAX_TRIGGERS} are allowed")
    if message.triggers and options.constraint is not None:
        raise FieldError("layout.triggers", "is set beside a constraint; use layout.calls")
    if message.calls and options.constraint is None:
        raise FieldError("layout.calls", "is set without a constraint; use layout.triggers")
    triggers = tuple(
        CallTrigger(text(each.mark, "triggers.mark", _MARK_BYTES), each.at_start, each.grammar, each.ends_output)
        for each in message.triggers
    )
    check_ids("layout.shown_token_ids", message.shown_token_ids, vocab_size)
    header = text(message.header, "header", _TEXT_BYTES)
    return Layout(thought, header, triggers, message.calls, frozenset(message.shown_token_ids))
