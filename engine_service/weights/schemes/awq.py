"""AWQ, in AutoAWQ's gemm layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine_service.kernels.quantized import Quantized
from engine_service.weights.schemes.groups import in_groups
from engine_service.weights.schemes.scheme import Layout, Module, Scheme
from engine_service.weights.schemes.settings import SchemeError, Settings

# Where each of a word's eight outputs starts: the even ones fill its low half.
_SHIFTS = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32)


@dataclass(frozen=True)
class AwqLayout:
    group_size: int | None
    has_zero_points: bool

    def read(self, module: Module) -> Quantized:
        if "qweight" not in module and module.name.rpartition(".")[2] in ("act", "gelu_impl"):
            raise SchemeError(f"{module.name}.scales rescales an activation, which Tandem does not serve")
        words = module.tensor("qweight", [torch.int32], (None, None))
        inputs, outputs = len(words), words.shape[1] * 8
        group_size = self.group_size or inputs
        groups = -(-inputs // group_size)
        scales, zero_points = module.scales("scales", (groups, outputs)), None
        if "qzeros" in module or self.has_zero_points:
            zero_points = _unpack_outputs(module.tensor("qzeros", [torch.int32], (groups, outputs // 8)))

        def read_codes(first: int, end: int) -> Tensor:
            return _unpack_outputs(words[:, first // 8 : -(-end // 8)])[first % 8 :][: end - first]

        return in_groups(read_codes, (outputs, inputs), 4, scales.T, group_size, zero_points=zero_points)


class Awq(Scheme):
    parts = ("qweight", "qzeros", "scales")

    def __init__(self, settings: Settings) -> None:
        settings.choice("bits", [4], 4)
        for key in ("version", "format", "checkpoint_format"):
            settings.choice(key, ["gemm"], "gemm")
        if settings.values.get("backend") == "llm-awq":
            raise settings.refusal("backend", "Tandem serves only the gemm layout")
        settings.forbid("dynamic", "AWQ with settings for single modules")
        settings.forbid("rotation", "rotated weights")
        settings.forbid("adapter", "adapters")
        self._layout = AwqLayout(settings.group_size(), settings.get("zero_point", bool, True))

    def layout_of(self, module: str) -> Layout:
        return self._layout


def _unpack_outputs(words: Tensor) -> Tensor:
    """From int32 [columns, outputs / 8] to uint8 [outputs, columns]."""
    shifted = words.T.contiguous()[:, None] >> _SHIFTS[:, None]
    return shifted.to(torch.uint8).bitwise_and_(15).flatten(0, 1)
