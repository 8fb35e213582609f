"""Weights in safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine_service.weights.source import WeightSource, damaged


class SafetensorsFiles(WeightSource):
    filename = "model.safetensors"

    def _names_in(self, file: Path) -> list[str]:
        with _opened(file) as tensors:
            return list(tensors.keys())

    def _read(self, file: Path, name: str) -> Tensor:
        # Opened anew each time: pages of a file that stays mapped would count as resident memory.
        with _opened(file) as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        return tensor


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    """A sound header may still name a type that torch lacks, which shows only once that tensor is read."""
    try:
        with safe_open(file, "pt") as tensors:
            yield tensors
    except SafetensorError as error:
        raise damaged(file, error) from error
