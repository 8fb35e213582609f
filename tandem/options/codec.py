"""Converts between the options' values and GenerationConfig. A field's type in the schema decides how."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from tandem.options.table import Constraint, PluginCall, Transcription
from tandem.v1 import config_pb2 as pb

_EARLY_STOPPING: dict[int, bool | str] = {
    pb.EARLY_STOPPING_WHEN_FULL: True,
    pb.EARLY_STOPPING_HEURISTIC: False,
    pb.EARLY_STOPPING_NEVER: "never",
}


class _Codec(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any], Any]


def read_config(message: pb.GenerationConfig, known: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The options that the message sets. An enum or a oneof that holds none of its choices reads as None.

    Those that are `known` are not read again.
    """
    return {
        field.name: known[field.name] if known and field.name in known else _BY_OPTION[field.name].read(value)
        for field, value in message.ListFields()
    }


def write_config(values: Mapping[str, Any]) -> pb.GenerationConfig:
    """None leaves a field unset."""
    fields = {name: _BY_OPTION[name].write(value) for name, value in values.items() if value is not None}
    return pb.GenerationConfig(**fields)


def type_of(field: Any) -> str:
    """As the schema writes it: "double", "TokenIds" or "repeated Plugin"."""
    if field.message_type:
        # Of fields that hold messages, only a repeated one cannot tell whether it is set.
        return f"{'' if field.has_presence else 'repeated '}{field.message_type.name}"
    if field.enum_type:
        return str(field.enum_type.name)
    return FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()


def _read_constraint(message: pb.Constraint) -> Constraint | None:
    kind: Any = message.WhichOneof("kind")
    if kind is None:
        return None
    return Constraint(kind, tuple(message.choices.values) if kind == "choices" else getattr(message, kind))


def _write_constraint(constraint: Constraint) -> dict[str, Any]:
    return {constraint.kind: {"values": constraint.value} if constraint.kind == "choices" else constraint.value}


def _read_transcription(message: pb.Transcription) -> Transcription:
    given = {field.name: value for field, value in message.ListFields() if field.has_presence}
    return Transcription(
        **given,
        temperatures=tuple(message.temperatures) or None,
        translate=None if message.use_default_task else message.translate,
        return_timestamps=None if message.use_default_timestamps else message.return_timestamps,
    )


def _write_transcription(wanted: Transcription) -> dict[str, Any]:
    unset = {"use_default_task": wanted.translate is None, "use_default_timestamps": wanted.return_timestamps is None}
    return wanted._asdict() | unset


TYPES = {field.name: type_of(field) for field in pb.GenerationConfig.DESCRIPTOR.fields}
_SCALAR = _Codec(lambda value: value, lambda value: value)
_BY_TYPE = {
    "TokenIds": _Codec(lambda message: tuple(message.ids), lambda ids: {"ids": ids}),
    "Strings": _Codec(lambda message: tuple(message.values), lambda strings: {"values": strings}),
    "TokenSequences": _Codec(
        lambda message: tuple(tuple(each.ids) for each in message.values),
        lambda sequences: {"values": ({"ids": ids} for ids in sequences)},
    ),
    "SequenceBiases": _Codec(
        lambda message: tuple((tuple(each.ids), each.bias) for each in message.values),
        lambda pairs: {"values": ({"ids": ids, "bias": bias} for ids, bias in pairs)},
    ),
    "DecayPenalty": _Codec(
        lambda message: (message.start_index, message.decay_factor),
        lambda pair: {"start_index": pair[0], "decay_factor": pair[1]},
    ),
    "Plugin": _Codec(lambda message: PluginCall(message.name, message.arguments), PluginCall._asdict),
    "repeated Plugin": _Codec(
        lambda messages: tuple(PluginCall(each.name, each.arguments) for each in messages),
        lambda calls: [call._asdict() for call in calls],
    ),
    "EarlyStopping": _Codec(_EARLY_STOPPING.get, {value: code for code, value in _EARLY_STOPPING.items()}.get),
    "Constraint": _Codec(_read_constraint, _write_constraint),
    "Transcription": _Codec(_read_transcription, _write_transcription),
}
_BY_OPTION = {name: _BY_TYPE.get(kind, _SCALAR) for name, kind in TYPES.items()}
