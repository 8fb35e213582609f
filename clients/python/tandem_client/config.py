"""Converts between the keywords of generate() and the GenerationConfig and OutputOptions messages."""

import json
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from tandem.options.codec import read_config, type_of, write_config
from tandem.options.keywords import FORMS, KEYWORDS, OPENAI_NAMES, PARTS, set_keyword
from tandem.options.table import Constraint, PluginCall, Transcription
from tandem.v1 import config_pb2 as pb
from tandem.v1.outputs_pb2 import OutputOptions
from tandem.values import wrong_type
from tandem_client.options import Options

_OUTPUT_FORMS = {field.name: FORMS[type_of(field)] for field in OutputOptions.DESCRIPTOR.fields}
# These ask for what always holds: no output is padded, and the result is an object.
_ALWAYS_MET = ("pad_token_id", "return_dict_in_generate")
_ON_THE_SERVER = "the server's operator decides that"
_AS_A_PLUGIN = "code does not travel; the operator installs it as a plugin, which you name in logits_processor"
_UNSERVED = {
    "assistant_model": "start the server with --assistant-model, and pass use_assistant=True",
    "assistant_tokenizer": "a draft model must have the vocabulary of the model",
    "cache_config": _ON_THE_SERVER,
    "cache_implementation": _ON_THE_SERVER,
    "compile_config": _ON_THE_SERVER,
    "constraints": "use json_schema, regex, grammar or choices",
    "disable_compile": _ON_THE_SERVER,
    "diversity_penalty": "group beam search is a plugin; name it in custom_generate",
    "dola_layers": "the logits of earlier layers are never formed",
    "force_words_ids": "use regex or grammar",
    "input_features": "pass the recording as audio",
    "num_assistant_tokens_schedule": "the draft length follows acceptance and load by itself",
    "num_beam_groups": "group beam search is a plugin; name it in custom_generate",
    "output_logits": "use logprobs=N",
    "output_scores": "use logprobs=N with processed_logprobs=True; each beam's score is always returned",
    "past_key_values": "send the whole prompt; the server reuses what it has cached",
    "penalty_alpha": "contrastive search is not implemented",
    "pixel_values": "pass the pictures as images",
    "prefill_chunk_size": _ON_THE_SERVER,
    "prefix_allowed_tokens_fn": _AS_A_PLUGIN,
    "prompt_ids": "pass the text as initial_prompt",
    "streamer": "use Client.stream",
    "synced_gpus": _ON_THE_SERVER,
    "token_healing": "it is not implemented",
    "tokenizer": "the server has the model's own, for stop_strings too",
    "trust_remote_code": _ON_THE_SERVER,
    "watermarking_config": _AS_A_PLUGIN,
}


def with_generation_config(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drops what is None, and lays the keywords over generation_config."""
    given = {name: value for name, value in options.items() if value is not None}
    base = given.pop("generation_config", {})
    base = base.to_diff_dict() if hasattr(base, "to_diff_dict") else base
    if not isinstance(base, Mapping):
        raise wrong_type("generation_config", base, "a dictionary or a GenerationConfig")
    notes = ("transformers_version", "_from_model_config", "_commit_hash")
    return {name: value for name, value in base.items() if value is not None and name not in notes} | given


def build_config(options: Mapping[str, Any]) -> tuple[pb.GenerationConfig, OutputOptions]:
    if "logits_processor" in options and "logits_processors" in options:
        raise ValueError("logits_processor and logits_processors mean the same; give one")
    config: dict[str, Any] = {}
    output = {}
    for keyword, value in options.items():
        name = "logits_processors" if keyword == "logits_processor" else keyword
        if name == "temperature" and isinstance(value, list | tuple) and "temperatures" not in options:
            # As Whisper's generate() takes them.
            name = "temperatures"
        if name in KEYWORDS:
            set_keyword(config, name, value)
        elif name in _OUTPUT_FORMS:
            output[name] = _OUTPUT_FORMS[name].parse(value, name)
        elif not _asks_for_nothing(name, value):
            raise _refusal(name)
    return write_config(config), OutputOptions(**output)


def config_as_keywords(config: pb.GenerationConfig) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for name, value in read_config(config).items():
        match value:
            case Constraint(kind, allowed):
                keywords[kind] = _plain(allowed)
            case Transcription():
                parts = value._asdict()
                parts["task"] = {True: "translate", False: "transcribe", None: None}[parts.pop("translate")]
                keywords |= {part: _plain(given) for part, given in parts.items() if given is not None}
            case _:
                # transformers has this pair as a tuple, and everything else as lists.
                keywords[name] = value if name == "exponential_decay_length_penalty" else _plain(value)
    return keywords


def _plain(value: Any) -> Any:
    if isinstance(value, PluginCall):
        return {"name": value.name, "arguments": json.loads(value.arguments or "{}")}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _asks_for_nothing(name: str, value: Any) -> bool:
    is_one_group = name == "num_beam_groups" and repr(value) == "1"
    return name in _ALWAYS_MET or (name in _UNSERVED and value is False) or is_one_group


def _refusal(name: str) -> TypeError:
    if name in _UNSERVED:
        return TypeError(f"{name} cannot be served: {_UNSERVED[name]}")
    hints = {option: ", ".join(parts) for option, parts in PARTS.items()} | OPENAI_NAMES
    hint = hints.get(name) or next(iter(get_close_matches(name, Options.__annotations__, 1)), None)
    return TypeError(f"{name} is not an option" + (f"; did you mean {hint}?" if hint else ""))
