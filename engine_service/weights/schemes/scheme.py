"""What a scheme is given, and what it must answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from engine_service.kernels.quantized import Quantized
from engine_service.weights.schemes.settings import SchemeError

_SCALE_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Module:
    """The stored tensors of one projection or table."""

    name: str
    stored: Container[str]
    read: Callable[[str], Tensor]
    separator: str = "."

    def __contains__(self, part: str) -> bool:
        return self._name_of(part) in self.stored

    def type_of(self, part: str) -> torch.dtype | None:
        return self.read(self._name_of(part)).dtype if part in self else None

    def tensor(self, part: str, types: Collection[torch.dtype], shape: tuple[int | None, ...]) -> Tensor:
        """A size of None is any but zero."""
        if part not in self:
            raise SchemeError(f"its weights lack {self._name_of(part)}")
        tensor = self.read(self._name_of(part))
        if tensor.dtype not in types:
            raise self.refusal(part, f"is stored as {tensor.dtype}, not as {' or '.join(map(str, types))}")
        if tensor.numel() == 1 and set(shape) == {1}:
            # One scale for a whole matrix is saved with no dimension, or with one.
            return tensor.reshape([1] * len(shape))
        sizes = zip(tensor.shape, shape, strict=True)
        if tensor.ndim != len(shape) or not all(size and wanted in (size, None) for size, wanted in sizes):
            expected = ", ".join(str(size or "any") for size in shape)
            raise self.refusal(part, f"has the shape {list(tensor.shape)}, and its scheme calls for [{expected}]")
        return tensor

    def scales(self, part: str, shape: tuple[int, int]) -> Tensor:
        scales = self.tensor(part, _SCALE_TYPES, shape)
        # bfloat16 has the same exponents.
        scales = scales.bfloat16() if scales.dtype == torch.float8_e8m0fnu else scales
        if not scales.isfinite().all():
            raise self.refusal(part, "has values that are not finite")
        return scales

    def groups_of_inputs(self, part: str, inputs: int, group_size: int) -> Tensor:
        """Act-order scatters each group over the inputs."""
        groups = self.tensor(part, (torch.int32, torch.int64), (inputs,)).long()
        in_order = torch.arange(inputs) // group_size
        if groups.min() < 0 or groups.max() > in_order[-1]:
            raise self.refusal(part, f"is out of range: the groups are 0 to {in_order[-1]}")
        if not torch.equal(groups.sort().values, in_order):
            raise self.refusal(part, f"does not put {group_size} inputs in each group")
        return groups

    def refusal(self, part: str, problem: str) -> SchemeError:
        return SchemeError(f"{self._name_of(part)} {problem}")

    def _name_of(self, part: str) -> str:
        return self.name + self.separator + part


class Layout(Protocol):
    """How a module is stored. Its repr goes into the weights' digest."""

    def read(self, module: Module) -> Quantized: ...


class Scheme(ABC):
    """Made from the `Settings` of a quantization_config. It raises SchemeError for what it cannot serve."""

    # A module that has any of these tensors is quantized.
    parts: ClassVar[tuple[str, ...]]
    # What lies between a module's name and a part's, and what follows it in the name of the matrix that they make.
    separator, weight_suffix = ".", ".weight"
    # What else the checkpoint asks to have rounded.
    rounds_activations = False
    rounds_cache = False
    rounds_weights = True

    @abstractmethod
    def layout_of(self, module: str) -> Layout: ...
