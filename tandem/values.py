"""Checks and converts plain values. Arrays of numpy and torch are recognised without importing torch."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

_INT32 = range(-(2**31), 2**31)
_SHOWN_CHARACTERS = 80
_BRIEF = reprlib.Repr()
_BRIEF.maxlist = _BRIEF.maxtuple = _BRIEF.maxdict = _SHOWN_CHARACTERS // 3
_BRIEF.maxstring = _BRIEF.maxlong = _BRIEF.maxother = 3 * _SHOWN_CHARACTERS


class Array(Protocol):
    """A numpy array or a torch tensor."""

    @property
    def shape(self) -> Any: ...

    def tolist(self) -> Any: ...


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "tolist")


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)


def is_int(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def shown(value: object) -> str:
    """Its beginning, for a message. `repr` would spend seconds on a large one, while no other thread can run."""
    return _BRIEF.repr(value)[:_SHOWN_CHARACTERS]


def wrong_type(name: str, value: object, allowed: str) -> TypeError:
    return TypeError(f"{name} must be {allowed}; got {type(value).__name__} {shown(value)}")


def to_numpy(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # numpy has no bfloat16.
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    return np.asarray(value)


def to_int(value: Any, name: str, allowed: range = _INT32) -> int:
    if not is_int(value):
        raise wrong_type(name, value, "an integer")
    if int(value) not in allowed:
        raise ValueError(f"{name} must be {allowed.start} to {allowed.stop - 1}; got {value}")
    return int(value)


def to_float(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise wrong_type(name, value, "a number")
    return float(value)


def to_bool(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise wrong_type(name, value, "True or False")
    return bool(value)


def to_str(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: it has a lone surrogate at {error.start}") from None
    return value


def to_list(value: Any, name: str, allowed: str) -> list[Any]:
    value = value.tolist() if is_array(value) else value
    if not is_list(value):
        raise wrong_type(name, value, allowed)
    return list(value)


def to_ids(value: Any, name: str) -> list[int]:
    """Also takes a batch of one, as a tokenizer returns it."""
    values = to_list(value, name, "a list of integers")
    if values and (is_list(values[0]) or getattr(values[0], "ndim", 0) > 0):
        if len(values) > 1:
            raise ValueError(f"{name} has {len(values)} rows; one request takes one, and generate_batch several")
        values = to_list(values[0], name, "a list of integers")
    return [to_int(item, f"each of {name}") for item in values]


def to_json(value: Any, name: str) -> str:
    """A string is taken to be JSON already."""
    if isinstance(value, str):
        return to_str(value, name)
    if not isinstance(value, Mapping):
        raise wrong_type(name, value, "a dictionary or JSON text")
    try:
        return to_str(json.dumps(dict(value), allow_nan=False, ensure_ascii=False), name)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be written as JSON: {error}") from None
