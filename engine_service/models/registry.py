"""The built-in families, by `model_type`."""

from collections.abc import Callable
from typing import NamedTuple

from engine_service.models.base import Model
from engine_service.weights.reader import Weights

Loader = Callable[[Weights], Model]


class Family(NamedTuple):
    load: Loader
    # Whether it loads only a tensor-parallel rank's share of the weights.
    splits: bool


FAMILIES: dict[str, Family] = {}


def family(*model_types: str, splits: bool = False) -> Callable[[Loader], Loader]:
    def register(load: Loader) -> Loader:
        FAMILIES.update(dict.fromkeys(model_types, Family(load, splits)))
        return load

    return register
