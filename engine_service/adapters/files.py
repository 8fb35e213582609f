"""Reads the two files that peft saves, and refuses any setting whose effect is not served."""

import hashlib
import io
import math
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveInt, ValidationError
from torch import Tensor

from engine_service.kernels.host_memory import available_host_bytes
from tandem.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint
from tandem.errors import StartupError, first_line

# They bear on training alone, or on which tensors the file has, which the file itself tells.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("bias", "lora_bias", "use_dora", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    *("lora_dropout", "eva_config", "velora_config", "megatron_core", "qalora_group_size"),
    # These count only with their own `init_lora_weights`.
    *("corda_config", "astra_config", "lora_ga_config", "loftq_config"),
}
# The others change the base's weights too, so the adapter alone does not give the trained model.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")
# The file, its tensors, and those as the kernels want them.
_COPIES_WHILE_LOADING = 3


class Unservable(Exception):
    """Why an adapter cannot be served. It names no folder, as callers read it."""


class LoraSettings(BaseModel):
    """The defaults are peft's."""

    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION", "SEQ_CLS"] | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    modules_to_save: list[str] | None = None
    init_lora_weights: bool | str = True

    def rank_of(self, module: str) -> int:
        return int(_matched(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _matched(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, module: str) -> bool:
        """Whether the adapter has a copy of this module that is its own, and so is tied to no other."""
        return any(module.endswith(name) for name in self.modules_to_save or ())


def _matched(patterns: dict[re.Pattern[str], Any] | None, module: str, default: float) -> float:
    """The first pattern that covers the end of the name, from a dot on, counts."""
    found = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
    return float(next(found, default))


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
    settings, file = _read_settings(adapter), weights_file(adapter.folder)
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


def _read_settings(adapter: Checkpoint) -> LoraSettings:
    try:
        settings = LoraSettings.model_validate(adapter.read_json(ADAPTER_CONFIG))
    except OSError as error:
        raise Unservable(f"its {ADAPTER_CONFIG} cannot be read: {error.strerror}") from error
    except StartupError as error:
        raise Unservable(str(error).replace(str(adapter.folder / ADAPTER_CONFIG), f"its {ADAPTER_CONFIG}")) from error
    except ValidationError as error:
        fault = error.errors()[0]
        given = "not set" if fault["type"] == "missing" else repr(fault["input"])[:100]
        raise Unservable(f"its {fault['loc'][0]} is {given}: {fault['msg']}") from error
    for name, value in (settings.model_extra or {}).items():
        if value and name not in _WITHOUT_EFFECT:
            raise Unservable(f"it sets {name}, which is not served")
    if settings.init_lora_weights not in _PLAIN_STARTS:
        raise Unservable(
            f"its init_lora_weights is {settings.init_lora_weights!r}, which changes the base's weights or the method. "
            "Where peft can, convert it with save_pretrained(path_initial_model_for_weight_conversion=...)"
        )
    return settings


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
