"""The generation_config.json that a GGUF file's metadata stands for."""

import logging
from typing import Any

from tandem.gguf.header import Header
from tandem.gguf.tokenizer import token_id

logger = logging.getLogger(__name__)

# Most files state one end token, and leave their readers to know the others by name, as llama.cpp does.
_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>"),
    *("<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>"),
}
_SAMPLING = "general.sampling."
_OPTIONS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def generation_config(header: Header) -> dict[str, Any]:
    tokens = header.get_list("tokenizer.ggml.tokens", str, [])
    ends = [token_id(header, name) for name in ("eos", "eot", "eom")]
    ends += [index for index, token in enumerate(tokens) if token in _END_TOKENS]
    values = {
        "bos_token_id": token_id(header, "bos"),
        "eos_token_id": [index for index in dict.fromkeys(ends) if index is not None],
    }
    for key, value in header.metadata.items():
        if option := _OPTIONS.get(key.removeprefix(_SAMPLING)):
            values[option] = value
        elif key.startswith(_SAMPLING):
            logger.warning("%s sets %s, which is not served", header.files[0].name, key)
    if values.get("temperature") == 0:
        # It asks for greedy decoding, which is the default.
        del values["temperature"]
    return {name: value for name, value in values.items() if value is not None}
