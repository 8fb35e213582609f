"""The mm_processor_kwargs that a request may set. None is passed on unchecked, as some would take all memory."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from preprocess_service.json_fields import parse_json_object
from tandem.errors import FieldError

# What transformers scales any larger image down to.
_LONGEST_EDGE = 4096

# name: (what is allowed, in words; the test)
Rules = dict[str, tuple[str, Callable[[Any], bool]]]


@dataclass(frozen=True)
class MediaOptions:
    """None leaves the checkpoint's own setting."""

    do_image_splitting: bool | None = None
    longest_edge: int | None = None
    resample: int | None = None
    num_frames: int | None = None
    fps: float | None = None
    do_normalize: bool | None = None


def _is_int(value: Any, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high


def _is_size(value: Any) -> bool:
    return type(value) is dict and list(value) == ["longest_edge"] and _is_int(value["longest_edge"], 1, _LONGEST_EDGE)


_FLAG = ("true or false", lambda value: type(value) is bool)
SPEECH_RULES: Rules = {"do_normalize": _FLAG}


def vision_rules(max_frames: int) -> Rules:
    return {
        "do_image_splitting": _FLAG,
        "size": (f'{{"longest_edge": 1 to {_LONGEST_EDGE}}}', _is_size),
        "resample": ("one of Pillow's filters, 0 to 5", lambda value: _is_int(value, 0, 5)),
        "num_frames": (f"1 to {max_frames}", lambda value: _is_int(value, 1, max_frames)),
        "fps": ("0.001 to 1000", lambda value: type(value) in (int, float) and 0.001 <= value <= 1000),
    }


def read_options(text: str, field: str, rules: Rules) -> MediaOptions:
    values = parse_json_object(text, field)
    for name, value in values.items():
        if name not in rules:
            allowed = f"the options are {', '.join(rules)}" if rules else "this model takes no media"
            raise FieldError(field, f"got {name[:80]!r}; {allowed}")
        allowed, accepts = rules[name]
        if not accepts(value):
            raise FieldError(f"{field}.{name}", f"got {json.dumps(value)[:80]}; must be {allowed}")
    longest_edge = values.pop("size", {}).get("longest_edge")
    return MediaOptions(longest_edge=longest_edge, **values)
