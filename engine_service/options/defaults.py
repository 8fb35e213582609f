"""Reads a model's own generation options."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from engine_service.options.options import Ids, Options
from engine_service.options.ranges import check_values
from tandem.checkpoint import Checkpoint
from tandem.errors import FieldError, StartupError
from tandem.settings.limits import RequestLimits

logger = logging.getLogger(__name__)

SPECIAL_TOKENS = ("eos_token_id", "decoder_start_token_id")
# A checkpoint does not get to choose code, or to make every request draw alike.
_REQUEST_ONLY = {"seed", "constraint", "logits_processors", "stopping_criteria", "custom_generate", "transcription"}
# use_cache means something else here, and many checkpoints are saved with it off after training.
_NOT_INHERITED = _REQUEST_ONLY | {"use_cache", "use_model_defaults", "use_assistant"}
_UNSERVED = ("penalty_alpha", "dola_layers", "diversity_penalty", "force_words_ids", "watermarking_config")


def _ids(value: Any) -> Ids:
    return (value,) if isinstance(value, int) else tuple(value)


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("eos_token_id", "forced_bos_token_id", "forced_eos_token_id"), _ids),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), _ids),
    # Some checkpoints write -1 for "off", as other servers do.
    "top_k": lambda value: max(value, 0),
    "stop_strings": lambda value: (value,) if isinstance(value, str) else tuple(value),
    "bad_words_ids": lambda value: tuple(map(tuple, value)),
    "sequence_bias": lambda value: tuple((tuple(ids), bias) for ids, bias in value),
    "exponential_decay_length_penalty": tuple,
}


def generation_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """generation_config.json or, as transformers does for a model without one, config.json."""
    values = checkpoint.read_json("generation_config.json")
    if not values:
        tokens = {name: getattr(checkpoint.text_config, name, None) for name in ("bos_token_id", *SPECIAL_TOKENS)}
        values = tokens | {
            name: value for name, value in checkpoint.read_json("config.json").items() if value is not None
        }
    return {name: value for name, value in values.items() if value is not None}


def model_defaults(settings: dict[str, Any], vocab_size: int, *, has_encoder: bool) -> Options:
    for name in _UNSERVED:
        if settings.get(name):
            logger.warning("The model's generation_config.json sets %s, which is not served", name)
    names = {field.name for field in dataclasses.fields(Options)} - _NOT_INHERITED
    start = {"decoder_start_token_id": settings["bos_token_id"]} if "bos_token_id" in settings else {}
    given = {name: value for name, value in (start | settings).items() if name in names}
    if not has_encoder:
        given.pop("decoder_start_token_id", None)
    try:
        values = {name: _READERS.get(name, lambda value: value)(value) for name, value in given.items()}
        check_values(values, vocab_size, RequestLimits())
    except (FieldError, TypeError, ValueError) as error:
        raise StartupError(f"The model's generation_config.json is not valid: {error}") from error
    return Options(**values)
