"""A checkpoint's tensors under transformers' names, whatever files hold them."""

import hashlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

import torch
import xxhash
from torch import Tensor

from engine_service.kernels.quantized import Matrix
from tandem.errors import StartupError

# What torch.compile adds to the names of a model that is saved while compiled.
_COMPILED = "_orig_mod."


class WeightSource(ABC):
    """A file format. It gives one tensor at a time, so that loading need not hold two copies of a model."""

    # The name of a model's only file. Several are listed in an index of this name plus `.index.json`.
    filename: ClassVar[str]
    # Whether its weights have been rounded already, which makes lossy arithmetic the default.
    is_quantized = False
    # How many weights of a quantized model come as floats, because no kernel reads the form that they are stored in.
    widened_weights = 0

    def __init__(self, files: list[Path]) -> None:
        self.stored_bytes = sum(file.stat().st_size for file in files)
        # The file and the stored name of each tensor.
        self.places = {name.replace(_COMPILED, ""): (file, name) for file in files for name in self._names_in(file)}
        self._name_of_hash: dict[str, str] = {}

    def read(self, name: str) -> Matrix:
        file, stored_name = self.places[name]
        tensor = self._read(file, stored_name).detach().contiguous()
        self._name_of_hash.setdefault(xxhash.xxh3_128_hexdigest(tensor.flatten().view(torch.uint8).numpy().data), name)
        return tensor

    def digest(self) -> str:
        """Names the tensors that have been read. A tied one counts once, as only some formats repeat it."""
        return hashlib.sha256(repr(sorted(self._name_of_hash.items())).encode()).hexdigest()[:32]

    @abstractmethod
    def _names_in(self, file: Path) -> list[str]:
        """Raises `damaged` if it cannot tell."""

    @abstractmethod
    def _read(self, file: Path, name: str) -> Tensor: ...


def damaged(file: Path, reason: object) -> StartupError:
    return StartupError(f"{file} is damaged: {reason}")
