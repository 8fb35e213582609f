"""Converts between the keywords of generate() and the GenerationConfig and OutputOptions messages."""

import json
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from tandem.v1 import config_pb2 as pb
from tandem.v1.outputs_pb2 import OutputOptions
from tandem_client.options import Options, Plugin
from tandem_client.values import is_int, to_bool, to_float, to_ids, to_int, to_json, to_list, to_str, wrong_type

_CONFIG_FIELDS = pb.GenerationConfig.DESCRIPTOR.fields_by_name
_OUTPUT_FIELDS = OutputOptions.DESCRIPTOR.fields_by_name
_CONSTRAINTS = ("json_schema", "regex", "grammar", "choices")
_TRANSCRIPTION = ("language", "task", "return_timestamps")
_EARLY_STOPPING = {
    True: pb.EARLY_STOPPING_WHEN_FULL,
    False: pb.EARLY_STOPPING_HEURISTIC,
    "never": pb.EARLY_STOPPING_NEVER,
}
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
    "dola_layers": "hidden states are not served",
    "force_words_ids": "use regex or grammar",
    "input_features": "pass the recording as audio",
    "num_assistant_tokens_schedule": "the draft length follows acceptance and load by itself",
    "num_beam_groups": "group beam search is a plugin; name it in custom_generate",
    "output_attentions": "attention weights are never formed",
    "output_hidden_states": "hidden states are not served",
    "output_logits": "use logprobs=N",
    "output_scores": "use logprobs=N with processed_logprobs=True; each beam's score is always returned",
    "past_key_values": "send the whole prompt; the server reuses what it has cached",
    "penalty_alpha": "contrastive search needs hidden states, which are not served",
    "pixel_values": "pass the pictures as images",
    "prefill_chunk_size": _ON_THE_SERVER,
    "prefix_allowed_tokens_fn": _AS_A_PLUGIN,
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
    config: dict[str, Any] = {"constraint": _constraint(options), "transcription": _transcription(options)}
    output = {}
    for keyword, value in options.items():
        name = "logits_processors" if keyword == "logits_processor" else keyword
        if name in (*_CONSTRAINTS, *_TRANSCRIPTION, *_ALWAYS_MET):
            continue
        if name in _OUTPUT_FIELDS:
            output[name] = _convert(_OUTPUT_FIELDS[name], value, keyword)
        elif name in _CONFIG_FIELDS and name not in ("constraint", "transcription"):
            config[name] = _convert(_CONFIG_FIELDS[name], value, keyword)
        elif not (name in _UNSERVED and value is False) and (name, repr(value)) != ("num_beam_groups", "1"):
            raise _refusal(name)
    return pb.GenerationConfig(**config), OutputOptions(**output)


def config_as_keywords(config: pb.GenerationConfig) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for field, value in config.ListFields():
        if isinstance(value, pb.Constraint):
            keywords |= {kind.name: _plain(text) for kind, text in value.ListFields()}
        elif isinstance(value, pb.Transcription):
            keywords |= {"language": value.language} if value.HasField("language") else {}
            keywords |= {"task": "translate" if value.translate else "transcribe"}
            keywords |= {"return_timestamps": value.return_timestamps}
        elif field.name == "early_stopping":
            keywords[field.name] = next((key for key, code in _EARLY_STOPPING.items() if code == value), None)
        else:
            keywords[field.name] = _plain(value)
    return keywords


def _plain(value: Any) -> Any:
    match value:
        case str() | int() | float():
            return value
        case pb.TokenIds():
            return list(value.ids)
        case pb.Strings() | pb.TokenSequences() | pb.SequenceBiases():
            return _plain(value.values)
        case pb.SequenceBias():
            return [list(value.ids), value.bias]
        case pb.DecayPenalty():
            return (value.start_index, value.decay_factor)
        case pb.Plugin():
            return {"name": value.name, "arguments": json.loads(value.arguments or "{}")}
    return [_plain(item) for item in value]


def _refusal(name: str) -> TypeError:
    if name in _UNSERVED:
        return TypeError(f"{name} cannot be served: {_UNSERVED[name]}")
    hints = {"constraint": ", ".join(_CONSTRAINTS), "transcription": ", ".join(_TRANSCRIPTION), "stop": "stop_strings"}
    hints |= {"max_tokens": "max_new_tokens", "n": "num_return_sequences", "logit_bias": "sequence_bias"}
    hint = hints.get(name) or next(iter(get_close_matches(name, Options.__annotations__, 1)), None)
    return TypeError(f"{name} is not an option" + (f"; did you mean {hint}?" if hint else ""))


def _convert(field: Any, value: Any, name: str) -> Any:
    if field.name == "early_stopping":
        if not isinstance(value, bool | str) or value not in _EARLY_STOPPING:
            raise ValueError(f'{name} must be True, False or "never"; got {value!r}')
        return _EARLY_STOPPING[value]
    if field.name in ("logits_processors", "stopping_criteria"):
        several = isinstance(value, list | tuple) and not _is_name_and_arguments(value)
        return [_plugin(each, name) for each in (value if several else [value])]
    convert = _MESSAGES[field.message_type.name] if field.message_type else _SCALARS[field.type]
    return convert(value, name)


def _token_ids(value: Any, name: str) -> pb.TokenIds:
    value = value.tolist() if hasattr(value, "tolist") else value
    return pb.TokenIds(ids=to_ids([value] if is_int(value) else value, name))


def _token_sequences(value: Any, name: str) -> pb.TokenSequences:
    rows = to_list(value, name, "a list of lists of token ids")
    return pb.TokenSequences(values=[pb.TokenIds(ids=to_ids(row, f"{name}[{at}]")) for at, row in enumerate(rows)])


def _strings(value: Any, name: str) -> pb.Strings:
    values = [value] if isinstance(value, str) else to_list(value, name, "a string or a list of strings")
    return pb.Strings(values=[to_str(each, f"each of {name}") for each in values])


def _biases(value: Any, name: str) -> pb.SequenceBiases:
    allowed = "{(id, ...): bias} or [[[id, ...], bias], ...]"
    biases = pb.SequenceBiases()
    for pair in value.items() if isinstance(value, Mapping) else to_list(value, name, allowed):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise wrong_type(name, value, allowed)
        biases.values.add(ids=_token_ids(pair[0], name).ids, bias=to_float(pair[1], f"each bias of {name}"))
    return biases


def _decay(value: Any, name: str) -> pb.DecayPenalty:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise wrong_type(name, value, "(start_index, decay_factor)")
    return pb.DecayPenalty(start_index=to_int(value[0], f"{name}[0]"), decay_factor=to_float(value[1], f"{name}[1]"))


def _is_name_and_arguments(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], Mapping)


def _plugin(value: Any, name: str) -> pb.Plugin:
    if isinstance(value, str):
        value = Plugin(value)
    elif _is_name_and_arguments(value):
        value = Plugin(*value)
    elif isinstance(value, Mapping) and "name" in value and value.keys() <= {"name", "arguments"}:
        value = Plugin(**value)
    if not isinstance(value, Plugin):
        raise wrong_type(name, value, "the name of a plugin installed on the server, or Plugin(name, arguments)")
    arguments = to_json(value.arguments, f"The arguments of {value.name}") if value.arguments else ""
    return pb.Plugin(name=to_str(value.name, name), arguments=arguments)


def _constraint(options: Mapping[str, Any]) -> pb.Constraint | None:
    given = [name for name in _CONSTRAINTS if name in options]
    if len(given) > 1:
        raise ValueError(f"A request takes one constraint; got {' and '.join(given)}")
    if not given:
        return None
    name, value = given[0], options[given[0]]
    if name == "choices":
        return pb.Constraint(choices=_strings(to_list(value, name, "a list of strings"), name))
    if name == "json_schema":
        schema = value.model_json_schema() if hasattr(value, "model_json_schema") else value
        return pb.Constraint(json_schema=to_json(schema, name))
    return pb.Constraint(regex=to_str(value, name)) if name == "regex" else pb.Constraint(grammar=to_str(value, name))


def _transcription(options: Mapping[str, Any]) -> pb.Transcription | None:
    if options.keys().isdisjoint(_TRANSCRIPTION):
        return None
    task = options.get("task", "transcribe")
    if task not in ("transcribe", "translate"):
        raise ValueError(f'task must be "transcribe" or "translate"; got {task!r}')
    timestamps = options.get("return_timestamps", False)
    return pb.Transcription(
        language=to_str(options["language"], "language") if "language" in options else None,
        translate=task == "translate",
        return_timestamps=timestamps == "segment" or to_bool(timestamps, "return_timestamps"),
    )


_Converter = Callable[[Any, str], Any]
_SCALARS: dict[int, _Converter] = {
    FieldDescriptor.TYPE_BOOL: to_bool,
    FieldDescriptor.TYPE_DOUBLE: to_float,
    FieldDescriptor.TYPE_INT32: to_int,
    FieldDescriptor.TYPE_STRING: to_str,
    FieldDescriptor.TYPE_UINT32: lambda value, name: to_int(value, name, range(2**32)),
}
_MESSAGES: dict[str, _Converter] = {
    "DecayPenalty": _decay,
    "Plugin": _plugin,
    "SequenceBiases": _biases,
    "Strings": _strings,
    "TokenIds": _token_ids,
    "TokenSequences": _token_sequences,
}
