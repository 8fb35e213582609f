"""The generation_config.json that a GGUF file's metadata stands for."""

import logging
from typing import Any

from tandem.gguf.header import Header
from tandem.gguf.tokens import end_token_ids, token_id

logger = logging.getLogger(__name__)

_SAMPLING = "general.sampling."
_OPTIONS = {
    f"{_SAMPLING}temp": "temperature",
    f"{_SAMPLING}top_k": "top_k",
    f"{_SAMPLING}top_p": "top_p",
    f"{_SAMPLING}min_p": "min_p",
    f"{_SAMPLING}penalty_repeat": "repetition_penalty",
    "tokenizer.ggml.suppress_tokens": "suppress_tokens",
}


def generation_config(header: Header) -> dict[str, Any]:
    values: dict[str, Any] = {"bos_token_id": token_id(header, "bos"), "eos_token_id": end_token_ids(header)}
    for key, value in header.metadata.items():
        if key in _OPTIONS:
            values[_OPTIONS[key]] = value
        elif key.startswith(_SAMPLING):
            logger.warning("%s sets %s, which is not served", header.files[0].name, key)
    if values.get("temperature") == 0:
        # It asks for greedy decoding, which is the default.
        del values["temperature"]
    return {name: value for name, value in values.items() if value is not None}
