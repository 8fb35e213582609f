"""Weights saved by torch.save. They are pickles, so nothing but tensors is let out of them."""

import pickle
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from engine_service.weights.source import WeightSource, damaged
from tandem.errors import StartupError, first_line


class TorchFiles(WeightSource):
    filename = "pytorch_model.bin"
    # Listing a file's tensors takes as long as loading it, so the latest stays open.
    _open: tuple[Path, dict[str, Tensor]] | None = None

    def _names_in(self, file: Path) -> list[str]:
        return list(self._tensors_in(file))

    def _read(self, file: Path, name: str) -> Tensor:
        return self._tensors_in(file)[name]

    def _tensors_in(self, file: Path) -> dict[str, Tensor]:
        if self._open is None or self._open[0] != file:
            self._open = file, _load(file)
        return self._open[1]


def _load(file: Path) -> dict[str, Tensor]:
    try:
        # Files from before torch 1.6 are not archives, and cannot be mapped.
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise StartupError(f"{file} is damaged, or holds more than tensors, which could run code") from error
    except Exception as error:
        raise damaged(file, first_line(error)) from error
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise StartupError(f"{file} must hold a model's state_dict, and nothing else")
    return tensors
