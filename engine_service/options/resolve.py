"""Joins a request's options to the model's, and refuses those that contradict each other or their mode."""

import dataclasses
from typing import Any, NamedTuple

from engine_service.cache.prompt import Prompt
from engine_service.options.defaults import SPECIAL_TOKENS
from engine_service.options.options import Mode, Options
from tandem.errors import FieldError

_LIBRARY = Options()
# The values, beside the library's defaults, under which an option changes nothing.
_ALSO_NEUTRAL = {"temperature": 0.0, "top_k": 0, "top_h": 1.0}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


class Lengths(NamedTuple):
    """In generated tokens."""

    least: int
    most: int
    # `most` before the context cut it. Forced end tokens and beam search reckon with this one.
    asked: int


def resolve_options(requested: dict[str, Any], defaults: Options) -> Options:
    if requested.get("use_model_defaults") is False:
        defaults = Options(**{name: getattr(defaults, name) for name in SPECIAL_TOKENS})
    # A request's length replaces the model's, in whichever of the two ways each gives it.
    implied: dict[str, Any] = {}
    for total, new in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
        if new in requested:
            implied[total] = getattr(_LIBRARY, total)
        elif total in requested:
            implied[new] = None
    options = dataclasses.replace(defaults, **implied | requested)

    def refuse(names: tuple[str, ...], remedy: str) -> None:
        for name in names:
            harmless = (getattr(defaults, name), getattr(_LIBRARY, name), _ALSO_NEUTRAL.get(name))
            if name in requested and requested[name] not in harmless:
                raise FieldError(f"config.{name}", f"got {requested[name]}; {name} {remedy}")

    if not options.do_sample:
        refuse(_SAMPLING, "needs do_sample")
    if options.num_beams == 1 and options.custom_generate is None:
        refuse(("length_penalty", "early_stopping"), "needs num_beams above 1")
    if not options.use_assistant:
        refuse(("num_assistant_tokens", "assistant_confidence_threshold"), "needs use_assistant")
    if not options.prompt_lookup_num_tokens:
        refuse(("max_matching_ngram_size",), "needs prompt_lookup_num_tokens")
    if options.use_assistant:
        refuse(("prompt_lookup_num_tokens",), "cannot be combined with use_assistant")
    if options.mode is Mode.CUSTOM:
        refuse(("use_assistant", "prompt_lookup_num_tokens"), "cannot be combined with custom_generate")
    elif options.num_beams > 1:
        refuse(("use_assistant", "prompt_lookup_num_tokens"), f"needs num_beams 1, not {options.num_beams}")
    if not options.eos_token_id:
        refuse(("exponential_decay_length_penalty",), "needs an eos_token_id")
        if options.constraint is not None:
            raise FieldError("config.constraint", "needs an eos_token_id, to end the output once it is complete")

    if options.num_beams > 1 or not (options.samples or options.mode is Mode.CUSTOM):
        if requested.get("num_return_sequences", 1) > options.num_beams:
            remedy = "needs do_sample with a temperature above 0, or at least as many num_beams"
            raise FieldError("config.num_return_sequences", f"got {options.num_return_sequences}; that many {remedy}")
        if options.num_return_sequences > options.num_beams:
            options = dataclasses.replace(options, num_return_sequences=options.num_beams)
    return options


def resolve_lengths(options: Options, requested: dict[str, Any], prompt: Prompt, room: int) -> Lengths:
    """`room` is how many tokens the context has left."""
    length = len(prompt.tokens)
    asked = options.max_new_tokens
    if options.max_length is not None:
        by_total = options.max_length - length
        if asked is None:
            if by_total < 1:
                problem = f"got {options.max_length}; must be above the prompt's {length} tokens, or set max_new_tokens"
                raise FieldError("config.max_length", problem)
            asked = by_total
        elif "max_length" in requested and by_total < asked:
            problem = (
                f"got {options.max_length}, less than the prompt's {length} tokens and max_new_tokens; set only one"
            )
            raise FieldError("config.max_length", problem)

    least, name = options.min_new_tokens, "min_new_tokens"
    if least is None:
        least, name = max(options.min_length - length, 0), "min_length"
    elif "min_length" in requested and options.min_length - length > least:
        problem = f"got {options.min_length}, more than the prompt's {length} tokens and min_new_tokens; set only one"
        raise FieldError("config.min_length", problem)
    if name in requested and asked is not None and least > asked:
        raise FieldError(
            f"config.{name}", f"got {requested[name]}, which is {least} new tokens; at most {asked} may be made"
        )
    return Lengths(least, room if asked is None else min(asked, room), room if asked is None else asked)
