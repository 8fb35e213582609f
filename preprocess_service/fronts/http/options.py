"""The decoding fields that the endpoints share: OpenAI's, and Tandem's own under their usual names."""

import json
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import Message

from preprocess_service.fronts.http.fields import Fields
from tandem.errors import FieldError
from tandem.v1.config_pb2 import GenerationConfig
from tandem.v1.generation_pb2 import GenerateRequest

ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "n": "num_return_sequences",
    "stop": "stop_strings",
    "logit_bias": "sequence_bias",
}
_CONSTRAINTS = ("json_schema", "regex", "grammar", "choices")
_EARLY_STOPPING = {True: "WHEN_FULL", False: "HEURISTIC", "never": "NEVER"}
_OWN = GenerationConfig.DESCRIPTOR.fields_by_name


def read_config(body: Fields, config: GenerationConfig) -> None:
    given: dict[str, str] = {}
    if body.take("ignore_eos", bool):
        config.eos_token_id.SetInParent()
        given["eos_token_id"] = "ignore_eos"
    for name in [name for name in body.left if name in (*_CONSTRAINTS, *ALIASES) or name in _OWN]:
        own = "constraint" if name in _CONSTRAINTS else ALIASES.get(name, name)
        if given.setdefault(own, name) != name:
            raise FieldError(name, f"cannot be combined with {given[own]}")
        value = body.left.pop(name)
        try:
            assign(config, own, _as_proto_json(name, own, value), name)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise FieldError(name, f"got {value!r:.80}, which is not of the form that it takes") from None


def read_options(body: Fields, request: GenerateRequest) -> None:
    config, prompt = request.config, request.prompt
    request.model = body.take("model", str) or ""
    read_config(body, config)
    _read_response_format(body.inside("response_format"), config)
    # OpenAI's defaults, in place of the model's.
    if config.do_sample or not config.HasField("do_sample"):
        for name, value in (("do_sample", True), ("temperature", 1.0), ("top_p", 1.0), ("top_k", 0)):
            if not config.HasField(name):
                setattr(config, name, value)
    if (negative := body.take("negative_prompt", str)) is not None:
        request.negative_prompt.text = negative
    if (salt := body.take("cache_salt", str)) is not None:
        for each in (prompt, request.negative_prompt) if negative is not None else (prompt,):
            each.cache_salt = salt
    for name in body.left.keys() & {"truncate_to", "add_special_tokens"}:
        assign(prompt.tokenization, name, body.left.pop(name), name)
    for name in body.left.keys() & {"include_stop_string", "keep_special_tokens"}:
        assign(request.output, name, body.left.pop(name), name)
    if (settings := body.take("mm_processor_kwargs", dict)) is not None:
        prompt.mm_processor_kwargs = json.dumps(settings)
    # It names the caller's own user, and asks nothing of the answer.
    body.take("user", str)


def assign(message: Message, name: str, value: Any, field: str) -> None:
    try:
        ParseDict({name: value}, message)
    except (ParseError, OverflowError) as error:
        raise FieldError(field, f"got {value!r:.80}: {str(error).rpartition('field: ')[2]:.200}") from None


def _as_proto_json(name: str, own: str, value: Any) -> Any:
    listed = value if isinstance(value, list) else [value]
    if name == "logit_bias":
        return {"values": [{"ids": [token], "bias": bias} for token, bias in value.items()]}
    if name == "choices":
        return {name: {"values": listed}}
    if name in _CONSTRAINTS:
        return {name: json.dumps(value) if isinstance(value, dict) else value}
    if name == "seed" and type(value) is int:
        return value % 2**32
    if name == "early_stopping":
        return f"EARLY_STOPPING_{_EARLY_STOPPING[value]}"
    kind = _OWN[own].message_type
    match kind.name if kind else None:
        case "TokenIds":
            return {"ids": listed}
        case "Strings":
            return {"values": listed}
        case "TokenSequences":
            return {"values": [{"ids": ids} for ids in value]}
        case "SequenceBiases":
            return {"values": [{"ids": ids, "bias": bias} for ids, bias in value]}
        case "DecayPenalty":
            return dict(zip(("start_index", "decay_factor"), value, strict=True))
        case "Plugin":
            return _plugin(value) if name == "custom_generate" else [_plugin(each) for each in listed]
    return value


def _plugin(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value | {"arguments": json.dumps(value.get("arguments", {}))}


def _read_response_format(form: Fields, config: GenerationConfig) -> None:
    kind = form.one_of("type", "text", "json_object", "json_schema")
    if kind != "text":
        if config.HasField("constraint"):
            raise FieldError("response_format", "cannot be combined with another constraint")
        schema = form.inside("json_schema").need("schema", dict) if kind == "json_schema" else {"type": "object"}
        config.constraint.json_schema = json.dumps(schema)
    form.finish()
