"""Joins a request's options to the model's, and refuses those that contradict each other or their mode."""

import dataclasses
from typing import Any, NamedTuple

from engine_service.options.defaults import SPECIAL_TOKENS
from engine_service.options.options import Mode, Options
from tandem.errors import FieldError
from tandem.options.table import ENTRIES


class Lengths(NamedTuple):
    """In generated tokens."""

    least: int
    most: int
    # `most` before the context cut it. Forced end tokens and beam search reckon with this one.
    asked: int


def resolve_options(requested: dict[str, Any], defaults: Options) -> Options:
    if requested.get("use_model_defaults") is False:
        defaults = Options(**{name: getattr(defaults, name) for name in SPECIAL_TOKENS})
    options = dataclasses.replace(defaults, **_replaced_lengths(requested) | requested)
    _check_needs(requested, defaults, options)

    returns_at_most_its_beams = options.num_beams > 1 or not (options.do_sample or options.mode is Mode.CUSTOM)
    if returns_at_most_its_beams and options.num_return_sequences > options.num_beams:
        if "num_return_sequences" in requested:
            remedy = "needs do_sample, or at least as many num_beams"
            raise FieldError("config.num_return_sequences", f"got {options.num_return_sequences}; that many {remedy}")
        options = dataclasses.replace(options, num_return_sequences=options.num_beams)
    return options


def resolve_lengths(options: Options, requested: dict[str, Any], length: int, room: int) -> Lengths:
    """`length` is the prompt's, with any padding that it had. `room` is how many tokens the context has left."""
    asked = _most_new_tokens(options, requested, length)
    least = _least_new_tokens(options, requested, length)
    if asked is None:
        return Lengths(least, room, room)
    name = "min_length" if options.min_new_tokens is None else "min_new_tokens"
    if name in requested and least > asked:
        problem = f"got {requested[name]}, which is {least} new tokens; at most {asked} may be made"
        raise FieldError(f"config.{name}", problem)
    return Lengths(least, min(asked, room), asked)


def _replaced_lengths(requested: dict[str, Any]) -> dict[str, Any]:
    """A request's length replaces the model's, in whichever of the two ways each gives it."""
    replaced: dict[str, Any] = {}
    for total, new in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
        if total in requested or new in requested:
            replaced |= {total: ENTRIES[total].default, new: None}
    return replaced


def _check_needs(requested: dict[str, Any], defaults: Options, options: Options) -> None:
    for name, value in requested.items():
        entry = ENTRIES[name]
        for need in entry.needs:
            is_harmless = value in (getattr(defaults, name), entry.default, entry.neutral)
            if not is_harmless and not need.is_met(options):
                raise FieldError(f"config.{name}", f"got {value}; {name} {need.remedy}")
    if options.constraint is not None and not options.eos_token_id:
        raise FieldError("config.constraint", "needs an eos_token_id, to end the output once it is complete")


def _most_new_tokens(options: Options, requested: dict[str, Any], length: int) -> int | None:
    total, new = options.max_length, options.max_new_tokens
    if total is None:
        return new
    if new is None and total <= length:
        problem = f"got {total}; must be above the prompt's {length} tokens, or set max_new_tokens"
        raise FieldError("config.max_length", problem)
    if new is not None and "max_length" in requested and total < length + new:
        problem = f"got {total}, less than the prompt's {length} tokens and max_new_tokens; set only one"
        raise FieldError("config.max_length", problem)
    return total - length if new is None else new


def _least_new_tokens(options: Options, requested: dict[str, Any], length: int) -> int:
    total, new = options.min_length, options.min_new_tokens
    if new is not None and "min_length" in requested and total > length + new:
        problem = f"got {total}, more than the prompt's {length} tokens and min_new_tokens; set only one"
        raise FieldError("config.min_length", problem)
    return max(total - length, 0) if new is None else new
