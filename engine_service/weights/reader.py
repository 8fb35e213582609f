"""Reads a checkpoint's tensors and hands them to the kernels."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine_service.kernels.interface import Activation, Kernels, Linear, Norm
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError

_ACTIVATIONS = {
    "relu": Activation.RELU,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}
_ALL = slice(None)
_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise StartupError(
            f"The model cannot be served: its activation {name!r} is not one of {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def weight_files(checkpoint: Checkpoint) -> list[Path]:
    shards = sorted(set(checkpoint.read_json("model.safetensors.index.json").get("weight_map", {}).values()))
    single = checkpoint.folder / "model.safetensors"
    files = [single] if single.is_file() or not shards else [checkpoint.folder / shard for shard in shards]
    for file in files:
        if not file.is_file():
            raise StartupError(f"{checkpoint.name} has no {file.name}; only safetensors weights can be served")
    return files


class Shard(NamedTuple):
    """Which of the tensor-parallel ranks this is."""

    rank: int = 0
    ranks: int = 1

    def part(self, count: int, width: int = 1) -> slice:
        """This rank's share of `count` things that are each `width` wide. Lower ranks take any that are left over."""
        first, end = (-(-rank * count // self.ranks) for rank in (self.rank, self.rank + 1))
        return slice(first * width, end * width)


class Weights:
    """The tensors under one prefix of their names."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, shard: Shard) -> None:
        self.kernels, self.shard = kernels, shard
        self._model, self._prefix = checkpoint.name, ""
        self._files: dict[str, Path] = {}
        for file in weight_files(checkpoint):
            try:
                with safe_open(file, "pt") as tensors:
                    self._files |= dict.fromkeys(tensors.keys(), file)
            except SafetensorError as error:
                raise StartupError(f"{file} is damaged: {error}") from error

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._files

    def under(self, prefix: str) -> "Weights":
        part = copy.copy(self)
        part._prefix = f"{self._prefix}{prefix}."
        return part

    def body(self, prefix: str) -> "Weights":
        """A checkpoint saved without its head lacks the body's prefix."""
        part = self.under(prefix)
        return part if part.names() else self

    def names(self) -> list[str]:
        return [name.removeprefix(self._prefix) for name in self._files if name.startswith(self._prefix)]

    def tensor(self, name: str) -> Tensor:
        if name not in self:
            raise StartupError(f"{self._model} cannot be served: its weights lack {self._prefix}{name}")
        # Opened anew each time: pages of a file that stays mapped would count as resident memory.
        with safe_open(self._files[self._prefix + name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(self._prefix + name)
        if tensor.dtype not in _FLOAT_TYPES:
            raise StartupError(f"{self._model} cannot be served: {name} is stored as {tensor.dtype}, not as floats")
        return tensor

    def floats(self, name: str) -> Tensor:
        return self.tensor(name).to(self.kernels.device, torch.float32, copy=True)

    def table(self, name: str) -> Tensor:
        """Rows to add to activations, such as position embeddings."""
        return self.tensor(name).to(self.kernels.device, self.kernels.dtype, copy=True)

    def norm(self, name: str, eps: float, *, centered: bool = False) -> Norm:
        bias = self.floats(f"{name}.bias") if f"{name}.bias" in self else None
        return Norm(self.floats(f"{name}.weight"), eps, bias, centered)

    def linear(
        self,
        *names: str,
        activation: Activation = Activation.NONE,
        gated: bool = False,
        transposed: bool = False,
        outputs: Sequence[slice] | None = None,
        inputs: slice = _ALL,
    ) -> Linear:
        """Projections of one input become one product. A rank takes some `outputs` of each, or some `inputs`."""
        parts, biases = [], []
        for name, rows in zip(names, outputs or [_ALL] * len(names), strict=True):
            weight = self.tensor(f"{name}.weight")
            parts.append((weight.T if transposed else weight)[rows, inputs])
            # The ranks' shares of the inputs are summed, so only the first may add the bias.
            has_bias = f"{name}.bias" in self and not inputs.start
            biases.append(self.tensor(f"{name}.bias")[rows].float() if has_bias else torch.zeros(len(parts[-1])))
        bias = torch.cat(biases)
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self.kernels.pack(weight, bias if bias.any() else None, activation, gated)

    def embedding_and_head(
        self, table: Tensor, *, tied: bool, bias: Tensor | None = None, name: str = "lm_head"
    ) -> tuple[Linear, Linear]:
        """As in transformers, a head of its own wins over a configuration that calls it tied."""
        head = self.tensor(f"{name}.weight") if not tied or f"{name}.weight" in self else table
        embedding = self.kernels.pack_embedding(table)
        if bias is None and self.kernels.packs_as_embedding and (head is table or torch.equal(head, table)):
            return embedding, embedding
        return embedding, self.kernels.pack(head, bias)
