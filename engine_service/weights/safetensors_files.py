"""Weights in safetensors files."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine_service.weights.source import WeightSource, damaged


class SafetensorsFiles(WeightSource):
    filename = "model.safetensors"

    def _names_in(self, file: Path) -> list[str]:
        try:
            with safe_open(file, "pt") as tensors:
                return list(tensors.keys())
        except SafetensorError as error:
            raise damaged(file, error) from error

    def _read(self, file: Path, name: str) -> Tensor:
        # Opened anew each time: pages of a file that stays mapped would count as resident memory.
        with safe_open(file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        return tensor
