"""Reads the two files that peft saves."""

import hashlib
import io
import pickle
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from engine_service.adapters.settings import LoraSettings, Unservable, read_settings
from engine_service.kernels.host_memory import available_host_bytes
from tandem.checkpoint import ADAPTER_WEIGHTS, Checkpoint
from tandem.errors import first_line

# The file, its tensors, and those as the kernels want them.
_COPIES_WHILE_LOADING = 3


@dataclass(frozen=True)
class AdapterFiles:
    settings: LoraSettings
    tensors: dict[str, Tensor]
    # Of all that it computes with, so it changes when the adapter does.
    digest: bytes


def weights_file(folder: Path) -> Path:
    """The first in order of preference, if there is none."""
    paths = [folder / name for name in ADAPTER_WEIGHTS]
    return next(filter(Path.exists, paths), paths[0])


def read_files(adapter: Checkpoint) -> AdapterFiles:
    settings, file = read_settings(adapter), weights_file(adapter.folder)
    try:
        if (size := file.stat().st_size * _COPIES_WHILE_LOADING) > (free := available_host_bytes()):
            raise Unservable(f"loading it takes {size / 1e9:.2f} GB of memory, and {free / 1e9:.2f} GB is free")
        # Not mapped: a trainer may write over it at any time, which would kill a process that reads the mapping.
        content = file.read_bytes()
    except OSError as error:
        raise Unservable(f"its {file.name} cannot be read: {error.strerror}") from error
    digest = hashlib.sha256(settings.model_dump_json(include=set(LoraSettings.model_fields)).encode())
    digest.update(content)
    return AdapterFiles(settings, _parse(content, file), digest.digest())


def _parse(content: bytes, file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load(content)
        tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Unservable(f"its {file.name} is damaged, or holds more than tensors, which could run code") from error
    except Exception as error:
        raise Unservable(f"its {file.name} is damaged, or is still being written: {first_line(error)}") from error
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise Unservable(f"its {file.name} must hold a state_dict, and nothing else")
    return {str(name): tensor.detach() for name, tensor in tensors.items()}
