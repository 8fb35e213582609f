"""Reads options as people write them: as the keywords of generate(), in Python or in JSON.

A value of the wrong form raises TypeError or ValueError, with its keyword. Ranges are the engine's to check.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tandem.options.codec import TYPES
from tandem.options.table import Constraint, Ids, PluginCall, Transcription
from tandem.values import is_int, shown, to_bool, to_float, to_ids, to_int, to_json, to_list, to_str, wrong_type


@dataclass(frozen=True)
class Plugin:
    """Code that the server's operator installed, and the arguments to build it with."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


class Form(NamedTuple):
    """What a keyword takes."""

    # Its type, as the client declares it.
    hint: str
    # From the value and the keyword to the value that the table declares.
    parse: Callable[[Any, str], Any]
    holds_numbers: bool = False


def set_keyword(values: dict[str, Any], keyword: str, value: Any) -> None:
    """Adds one of KEYWORDS to `values`, which are by option."""
    parsed = KEYWORDS[keyword].parse(value, keyword)
    if keyword in CONSTRAINTS:
        if "constraint" in values:
            raise ValueError(f"A request takes one constraint; got {values['constraint'].kind} and {keyword}")
        values["constraint"] = Constraint._make((keyword, parsed))
    elif keyword in TRANSCRIPTION:
        part = "translate" if keyword == "task" else keyword
        parts = {part: parsed}
        if keyword == "return_timestamps" and value == "word":
            parts["return_token_timestamps"] = True
        values["transcription"] = values.get("transcription", Transcription())._replace(**parts)
    else:
        values[keyword] = parsed


def set_json_keyword(values: dict[str, Any], keyword: str, value: Any) -> None:
    set_keyword(values, keyword, as_numbers(value) if KEYWORDS[keyword].holds_numbers else value)


def as_numbers(value: Any) -> Any:
    """As in protobuf's JSON, a number may be quoted, and an integer may have a point."""
    if isinstance(value, list):
        return value if all(type(each) is int for each in value) else [as_numbers(each) for each in value]
    if isinstance(value, bool):
        return float(value)
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _token_ids(value: Any, name: str) -> Ids:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(to_ids([value] if is_int(value) else value, name))


def _token_sequences(value: Any, name: str) -> tuple[Ids, ...]:
    rows = to_list(value, name, "a list of lists of token ids")
    return tuple(tuple(to_ids(row, f"{name}[{at}]")) for at, row in enumerate(rows))


def _strings(value: Any, name: str) -> tuple[str, ...]:
    return tuple(to_str(each, f"each of {name}") for each in to_list(value, name, "a list of strings"))


def _one_or_more_strings(value: Any, name: str) -> tuple[str, ...]:
    return _strings([value] if isinstance(value, str) else value, name)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _biases(value: Any, name: str) -> tuple[tuple[Ids, float], ...]:
    allowed = "{(id, ...): bias} or [[[id, ...], bias], ...]"
    pairs = value.items() if isinstance(value, Mapping) else to_list(value, name, allowed)
    if not all(map(_is_pair, pairs)):
        raise wrong_type(name, value, allowed)
    return tuple((_token_ids(ids, name), to_float(bias, f"each bias of {name}")) for ids, bias in pairs)


def _decay(value: Any, name: str) -> tuple[int, float]:
    if not _is_pair(value):
        raise wrong_type(name, value, "(start_index, decay_factor)")
    return to_int(value[0], f"{name}[0]"), to_float(value[1], f"{name}[1]")


def _early_stopping(value: Any, name: str) -> bool | str:
    if not isinstance(value, bool | str) or value not in (True, False, "never"):
        raise ValueError(f'{name} must be True, False or "never"; got {shown(value)}')
    return value


def _is_name_and_arguments(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], Mapping)


def _plugin(value: Any, name: str) -> PluginCall:
    if isinstance(value, str):
        value = Plugin(value)
    elif _is_name_and_arguments(value):
        value = Plugin(*value)
    elif isinstance(value, Mapping) and "name" in value and value.keys() <= {"name", "arguments"}:
        value = Plugin(**value)
    if not isinstance(value, Plugin):
        raise wrong_type(name, value, "the name of a plugin installed on the server, or Plugin(name, arguments)")
    arguments = to_json(value.arguments, f"The arguments of {value.name}") if value.arguments else ""
    return PluginCall(to_str(value.name, name), arguments)


def _plugins(value: Any, name: str) -> tuple[PluginCall, ...]:
    several = isinstance(value, list | tuple) and not _is_name_and_arguments(value)
    return tuple(_plugin(each, name) for each in (value if several else [value]))


def _schema(value: Any, name: str) -> str:
    return to_json(value.model_json_schema() if hasattr(value, "model_json_schema") else value, name)


def _translates(task: Any, name: str) -> bool:
    if task not in ("transcribe", "translate"):
        raise ValueError(f'{name} must be "transcribe" or "translate"; got {shown(task)}')
    return bool(task == "translate")


def _timestamps(value: Any, name: str) -> bool:
    return value in ("segment", "word") or to_bool(value, name)


def _temperatures(value: Any, name: str) -> tuple[float, ...]:
    return tuple(to_float(each, f"each of {name}") for each in to_list(value, name, "a list of temperatures"))


def _layers(value: Any, name: str) -> dict[str, list[int]] | None:
    if isinstance(value, bool):
        return {"indexes": []} if value else None
    chosen = [value] if is_int(value) else to_list(value, name, "True, a layer's index or a list of them")
    # In the schema an empty list means every layer.
    return {"indexes": [to_int(each, f"each of {name}") for each in chosen]} if chosen else None


# By the type of a field in the schema.
FORMS = {
    "bool": Form("bool", to_bool),
    "string": Form("str", to_str),
    "double": Form("float", to_float, holds_numbers=True),
    "int32": Form("int", to_int, holds_numbers=True),
    "uint32": Form("int", lambda value, name: to_int(value, name, range(2**32)), holds_numbers=True),
    "TokenIds": Form("int | Ids", _token_ids, holds_numbers=True),
    "TokenSequences": Form("Sequence[Ids]", _token_sequences, holds_numbers=True),
    "SequenceBiases": Form("Mapping[Any, float] | Sequence[Sequence[Any]]", _biases, holds_numbers=True),
    "DecayPenalty": Form("tuple[int, float]", _decay, holds_numbers=True),
    "Strings": Form("str | Sequence[str]", _one_or_more_strings),
    "EarlyStopping": Form('bool | Literal["never"]', _early_stopping),
    "Layers": Form("bool | int | Sequence[int]", _layers),
    "Plugin": Form("PluginLike", _plugin),
    "repeated Plugin": Form("PluginLike | Sequence[PluginLike]", _plugins),
}
# Two options have no keyword of their own, but one for each of their parts.
CONSTRAINTS = {
    "json_schema": Form("Any", _schema),
    "regex": FORMS["string"],
    "grammar": FORMS["string"],
    "gbnf": FORMS["string"],
    "choices": Form("Sequence[str]", _strings),
}
TRANSCRIPTION = {
    "language": FORMS["string"],
    "task": Form('Literal["transcribe", "translate"]', _translates),
    "return_timestamps": Form('bool | Literal["segment", "word"]', _timestamps),
    "return_token_timestamps": FORMS["bool"],
    "initial_prompt": FORMS["string"],
    "condition_on_prev_tokens": FORMS["bool"],
    "compression_ratio_threshold": FORMS["double"],
    "logprob_threshold": FORMS["double"],
    "no_speech_threshold": FORMS["double"],
    "temperatures": Form("Sequence[float]", _temperatures, holds_numbers=True),
    "skip_silence": FORMS["bool"],
    "split_at_silences": FORMS["bool"],
}
OPENAI_NAMES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "n": "num_return_sequences",
    "stop": "stop_strings",
    "logit_bias": "sequence_bias",
}
PARTS = {"constraint": CONSTRAINTS, "transcription": TRANSCRIPTION}
KEYWORDS = {name: FORMS[kind] for name, kind in TYPES.items() if name not in PARTS} | CONSTRAINTS | TRANSCRIPTION
