"""The mm_processor_kwargs that a request may set. None is passed on unchecked, as some would take all memory."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from preprocess_service.json_fields import parse_json_object
from tandem.errors import FieldError

# What transformers scales any larger image down to.
_LONGEST_EDGE = 4096
# Qwen3-VL's own limit for a whole video is 25 million.
_LARGEST_AREA = 2**28

# What is allowed, in words; and the test.
Rule = tuple[str, Callable[[Any], bool]]
Rules = dict[str, Rule]


@dataclass(frozen=True)
class MediaOptions:
    """None leaves the checkpoint's own setting."""

    do_image_splitting: bool | None = None
    longest_edge: int | None = None
    resample: int | None = None
    num_frames: int | None = None
    fps: float | None = None
    do_normalize: bool | None = None
    do_pan_and_scan: bool | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    max_soft_tokens: int | None = None

    def resample_or(self, usual: int) -> int:
        return usual if self.resample is None else self.resample

    def for_transformers(self) -> dict[str, Any]:
        """Those that are set, as keywords of an image processor."""
        keywords = {
            "do_image_splitting": self.do_image_splitting,
            "do_pan_and_scan": self.do_pan_and_scan,
            "size": {"longest_edge": self.longest_edge} if self.longest_edge else None,
            "resample": self.resample,
        }
        return {name: value for name, value in keywords.items() if value is not None}


def _is_int(value: Any, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high


def _is_size(value: Any) -> bool:
    return type(value) is dict and list(value) == ["longest_edge"] and _is_int(value["longest_edge"], 1, _LONGEST_EDGE)


def one_of(*values: int) -> Rule:
    return f"one of {', '.join(map(str, values))}", lambda value: type(value) is int and value in values


FLAG: Rule = ("true or false", lambda value: type(value) is bool)
COUNT: Rule = ("a whole number above 0", lambda value: type(value) is int and value > 0)
FPS: Rules = {"fps": ("0.001 to 1000", lambda value: type(value) in (int, float) and 0.001 <= value <= 1000)}
SIZE: Rules = {"size": (f'{{"longest_edge": 1 to {_LONGEST_EDGE}}}', _is_size)}
RESAMPLE: Rules = {"resample": ("one of Pillow's filters, 0 to 5", lambda value: _is_int(value, 0, 5))}
AREA: Rules = dict.fromkeys(
    ("min_pixels", "max_pixels"), (f"1 to {_LARGEST_AREA}", lambda value: _is_int(value, 1, _LARGEST_AREA))
)
SPEECH_RULES: Rules = {"do_normalize": FLAG}


def video_rules(max_frames: int) -> Rules:
    return {"num_frames": (f"1 to {max_frames}", lambda value: _is_int(value, 1, max_frames)), **FPS}


def read_options(text: str, field: str, rules: Rules) -> MediaOptions:
    values = parse_json_object(text, field)
    for name, value in values.items():
        if name not in rules:
            allowed = f"the options are {', '.join(rules)}" if rules else "this model takes no media"
            raise FieldError(field, f"got {name[:80]!r}; {allowed}")
        allowed, accepts = rules[name]
        if not accepts(value):
            raise FieldError(f"{field}.{name}", f"got {json.dumps(value)[:80]}; must be {allowed}")
    if values.get("min_pixels", 0) > values.get("max_pixels", _LARGEST_AREA):
        raise FieldError(f"{field}.min_pixels", f"got {values['min_pixels']}; must be at most max_pixels")
    longest_edge = values.pop("size", {}).get("longest_edge")
    return MediaOptions(longest_edge=longest_edge, **values)
