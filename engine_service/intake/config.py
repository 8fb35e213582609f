"""Converts between GenerationConfig messages and options."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from engine_service.options.options import Constraint, Options, OutputOptions, PluginCall, Transcription
from engine_service.options.ranges import check_between
from tandem.errors import FieldError
from tandem.settings.limits import RequestLimits
from tandem.v1 import config_pb2 as pb
from tandem.v1 import outputs_pb2

_EARLY_STOPPING: dict[int, bool | str] = {
    pb.EARLY_STOPPING_WHEN_FULL: True,
    pb.EARLY_STOPPING_HEURISTIC: False,
    pb.EARLY_STOPPING_NEVER: "never",
}


class _Codec(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any], Any]


def _read_early_stopping(value: int) -> bool | str:
    if value not in _EARLY_STOPPING:
        raise FieldError("config.early_stopping", f"got {value}; must be WHEN_FULL, HEURISTIC or NEVER")
    return _EARLY_STOPPING[value]


def _read_constraint(message: pb.Constraint) -> Constraint:
    kind: Any = message.WhichOneof("kind")
    if kind is None:
        raise FieldError("config.constraint", "is empty; set json_schema, regex, grammar or choices")
    return Constraint(kind, tuple(message.choices.values) if kind == "choices" else getattr(message, kind))


def _read_transcription(message: pb.Transcription) -> Transcription:
    language = message.language if message.HasField("language") else None
    return Transcription(language, message.translate, message.return_timestamps)


_SCALAR = _Codec(lambda value: value, lambda value: value)
_IDS = _Codec(lambda message: tuple(message.ids), lambda ids: {"ids": ids})
_PLUGIN = _Codec(lambda message: PluginCall(message.name, message.arguments), lambda call: call._asdict())
_PLUGINS = _Codec(lambda messages: tuple(map(_PLUGIN.read, messages)), lambda calls: list(map(_PLUGIN.write, calls)))
_CODECS = {
    **dict.fromkeys(("eos_token_id", "suppress_tokens", "begin_suppress_tokens"), _IDS),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), _IDS),
    **dict.fromkeys(("logits_processors", "stopping_criteria"), _PLUGINS),
    "custom_generate": _PLUGIN,
    "stop_strings": _Codec(lambda message: tuple(message.values), lambda strings: {"values": strings}),
    "early_stopping": _Codec(_read_early_stopping, {value: code for code, value in _EARLY_STOPPING.items()}.get),
    "bad_words_ids": _Codec(
        lambda message: tuple(map(_IDS.read, message.values)), lambda words: {"values": list(map(_IDS.write, words))}
    ),
    "sequence_bias": _Codec(
        lambda message: tuple((tuple(entry.ids), entry.bias) for entry in message.values),
        lambda entries: {"values": [{"ids": ids, "bias": bias} for ids, bias in entries]},
    ),
    "exponential_decay_length_penalty": _Codec(
        lambda message: (message.start_index, message.decay_factor),
        lambda pair: {"start_index": pair[0], "decay_factor": pair[1]},
    ),
    "constraint": _Codec(
        _read_constraint,
        lambda found: {found.kind: {"values": found.value} if found.kind == "choices" else found.value},
    ),
    "transcription": _Codec(_read_transcription, lambda wanted: wanted._asdict()),
}
_FIELDS = [field.name for field in dataclasses.fields(Options)]


def read_config(message: pb.GenerationConfig) -> dict[str, Any]:
    """The options that the message sets."""
    return {field.name: _CODECS.get(field.name, _SCALAR).read(value) for field, value in message.ListFields()}


def write_config(options: Options) -> pb.GenerationConfig:
    values = ((name, getattr(options, name)) for name in _FIELDS)
    return pb.GenerationConfig(
        **{name: _CODECS.get(name, _SCALAR).write(value) for name, value in values if value is not None}
    )


def read_output_options(message: outputs_pb2.OutputOptions, limits: RequestLimits) -> OutputOptions:
    options = OutputOptions(**{field.name: value for field, value in message.ListFields()})
    for name in ("logprobs", "prompt_logprobs"):
        check_between(f"output.{name}", getattr(options, name) or 0, 0, limits.max_logprobs)
    if options.processed_logprobs and options.logprobs is None:
        raise FieldError("output.processed_logprobs", "is set, but it needs logprobs")
    return options
