"""8-bit floats with a scale for each block, as in DeepSeek's and Qwen's checkpoints, or one for the whole matrix."""

from dataclasses import dataclass

import torch

from engine_service.kernels.quantized import Quantized
from engine_service.weights.schemes.groups import float8_codes, in_groups
from engine_service.weights.schemes.scheme import Layout, Module, Scheme
from engine_service.weights.schemes.settings import Settings


@dataclass(frozen=True)
class Fp8Layout:
    # Outputs and inputs that share a scale. None for all.
    block: tuple[int, int] | None

    def read(self, module: Module) -> Quantized:
        weight = module.tensor("weight", [torch.float8_e4m3fn], (None, None))
        outputs, inputs = weight.shape
        height, width = self.block or (outputs, inputs)
        # Under either name, it multiplies.
        part = "weight_scale" if "weight_scale" in module else "weight_scale_inv"
        scales = module.scales(part, (-(-outputs // height), -(-inputs // width)))
        codes = float8_codes(module, weight)
        return in_groups(codes, (outputs, inputs), 8, scales, width, height=height, is_float8=True)


class Fp8(Scheme):
    parts = ("weight_scale_inv", "weight_scale")
    rounds_activations = True

    def __init__(self, settings: Settings) -> None:
        settings.choice("fmt", ["e4m3"], "e4m3")
        settings.choice("expert_dtype", ["fp8"], "fp8")
        # Some releases of GPTQModel save scales that divide, under the same name as those that multiply.
        settings.choice("weight_scale_semantics", ["multiplier"], "multiplier")
        self.rounds_cache = bool(settings.values.get("kv_cache_scheme"))
        has_blocks = settings.values.get("weight_block_size") is not None
        self._layout = Fp8Layout(settings.block_size("weight_block_size") if has_blocks else None)

    def layout_of(self, module: str) -> Layout:
        return self._layout
