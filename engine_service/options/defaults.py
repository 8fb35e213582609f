"""Reads a model's own generation options."""

import logging
from typing import Any

from engine_service.options.options import Options
from engine_service.options.ranges import check_values
from tandem.checkpoint import Checkpoint
from tandem.errors import FieldError, StartupError
from tandem.options.keywords import set_json_keyword
from tandem.options.table import ENTRIES
from tandem.settings.limits import RequestLimits

logger = logging.getLogger(__name__)

SPECIAL_TOKENS = ("eos_token_id", "decoder_start_token_id")
# Each of these changes the tokens of generate().
_UNSERVED = (
    *("penalty_alpha", "dola_layers", "diversity_penalty", "force_words_ids", "constraints"),
    *("watermarking_config", "token_healing", "assistant_ensemble_weight"),
    "force_unique_generate_call",
)


def generation_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """generation_config.json or, as transformers does for a model without one, config.json."""
    layers = [checkpoint.read_json("generation_config.json")]
    if not layers[0]:
        config = checkpoint.read_json("config.json")
        tokens = {name: getattr(checkpoint.text_config, name, None) for name in ("bos_token_id", *SPECIAL_TOKENS)}
        layers = [tokens, config.get("text_config") or {}, config]
    return {name: value for layer in layers for name, value in layer.items() if value is not None}


def model_defaults(settings: dict[str, Any], vocab_size: int, *, has_encoder: bool) -> Options:
    for name in _unserved(settings):
        logger.warning("The model's generation_config.json sets %s, which is not served", name)
    given = {name: value for name, value in settings.items() if name in ENTRIES and ENTRIES[name].inherited}
    if not has_encoder:
        given.pop("decoder_start_token_id", None)
    elif "bos_token_id" in settings:
        given.setdefault("decoder_start_token_id", settings["bos_token_id"])
    values: dict[str, Any] = {}
    try:
        for name, value in given.items():
            # generate() goes by the truth of a flag, whatever its type.
            is_flag = isinstance(ENTRIES[name].default, bool)
            set_json_keyword(values, name, bool(value) if is_flag and value != "never" else value)
        if "top_k" in values:
            # Some checkpoints write -1 for "off", as other servers do.
            values["top_k"] = max(values["top_k"], 0)
        check_values(values, vocab_size, RequestLimits())
    except (FieldError, TypeError, ValueError) as error:
        raise StartupError(f"The model's generation_config.json is not valid: {error}") from error
    return Options(**values)


def _unserved(settings: dict[str, Any]) -> list[str]:
    names = [name for name in _UNSERVED if settings.get(name)]
    if settings.get("num_beam_groups", 1) != 1:
        names.append("num_beam_groups")
    if settings.get("cache_implementation") == "quantized":
        names.append("cache_implementation")
    return names
