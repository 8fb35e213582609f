"""The decoding fields that the endpoints share: OpenAI's, and Tandem's own under their usual names."""

import json
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import Message

from preprocess_service.fronts.http.fields import Fields
from tandem.errors import FieldError
from tandem.options import codec
from tandem.options.keywords import CONSTRAINTS, KEYWORDS, OPENAI_NAMES, PARTS, set_json_keyword
from tandem.v1.config_pb2 import GenerationConfig
from tandem.v1.generation_pb2 import GenerateRequest

# They apply in place of the model's.
_OPENAI_DEFAULTS = {"do_sample": True, "temperature": 1.0, "top_p": 1.0, "top_k": 0}


def read_config(body: Fields, config: GenerationConfig) -> None:
    values: dict[str, Any] = {}
    # For each option, the field of the body that has set it.
    set_by: dict[str, str] = {}
    if body.take("ignore_eos", bool):
        values["eos_token_id"], set_by["eos_token_id"] = (), "ignore_eos"
    # Beside the keywords for their parts, these are taken whole, as protobuf writes them in JSON.
    for name in body.left.keys() & PARTS.keys():
        assign(config, name, body.left.pop(name), name)
        set_by[name] = name
    values |= codec.read_config(config)
    if config.HasField("constraint") and values["constraint"] is None:
        raise FieldError("constraint", f"is empty; give one of {', '.join(CONSTRAINTS)}")
    for name in [name for name in body.left if name in KEYWORDS or name in OPENAI_NAMES]:
        keyword, value = OPENAI_NAMES.get(name, name), body.left.pop(name)
        option = "constraint" if name in CONSTRAINTS else keyword
        if set_by.setdefault(option, name) != name:
            raise FieldError(name, f"cannot be combined with {set_by[option]}")
        try:
            set_json_keyword(values, keyword, _as_keyword_takes(name, value))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise FieldError(name, str(error).removeprefix(f"{keyword} ")) from None
    config.CopyFrom(codec.write_config(values))


def read_options(body: Fields, request: GenerateRequest) -> None:
    config, prompt = request.config, request.prompt
    request.model = body.take("model", str) or ""
    read_config(body, config)
    _read_response_format(body.inside("response_format"), config)
    if config.do_sample or not config.HasField("do_sample"):
        for name, value in _OPENAI_DEFAULTS.items():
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


def _as_keyword_takes(name: str, value: Any) -> Any:
    """The few forms that only HTTP has."""
    if name == "logit_bias":
        if not isinstance(value, dict):
            raise TypeError(f"got {value!r:.80}; must be an object of token ids and their biases")
        return [[token, bias] for token, bias in value.items()]
    if name == "seed" and type(value) is int:
        return value % 2**32
    if name == "choices":
        return value if isinstance(value, list) else [value]
    if name == "early_stopping" and value in (0, 1):
        return bool(value)
    return json.dumps(value) if name in CONSTRAINTS and isinstance(value, dict) else value


def _read_response_format(form: Fields, config: GenerationConfig) -> None:
    kind = form.one_of("type", "text", "json_object", "json_schema")
    if kind != "text":
        if config.HasField("constraint"):
            raise FieldError("response_format", "cannot be combined with another constraint")
        schema = form.inside("json_schema").need("schema", dict) if kind == "json_schema" else {"type": "object"}
        config.constraint.json_schema = json.dumps(schema)
    form.finish()
