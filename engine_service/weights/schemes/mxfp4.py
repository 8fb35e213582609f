"""MXFP4, as gpt-oss has its experts: 4-bit floats, with a power of two for each 32."""

from dataclasses import dataclass

import torch
from gguf.quants import MXFP4

from engine_service.kernels.quantized import Blocks, Form, Quantized
from engine_service.weights.schemes.groups import unpack
from engine_service.weights.schemes.scheme import Layout, Module, Scheme
from engine_service.weights.schemes.settings import Settings

_FORM = Form(4, 32, torch.bfloat16, levels=MXFP4.kvalues)
# By the stored exponent. They are halved, since the levels are doubled to be whole.
_SCALES = (2.0 ** torch.arange(-128, 127, dtype=torch.float64)).bfloat16()


@dataclass(frozen=True)
class Mxfp4Layout:
    def read(self, module: Module) -> Quantized:
        """The experts' rows follow one another."""
        pairs = module.tensor("blocks", [torch.uint8], (None, None, None, _FORM.block // 2))
        exponents = module.tensor("scales", [torch.uint8], tuple(pairs.shape[:3])).flatten(0, 1)
        if exponents.max() == 255:
            raise module.refusal("scales", "has values that are not finite")
        pairs = pairs.reshape(len(exponents), -1)

        def read(first: int, end: int) -> Blocks:
            return Blocks(unpack(pairs[first:end], 4), _SCALES[exponents[first:end].int()])

        return Quantized(_FORM, (len(pairs), 2 * pairs.shape[1]), read)


class Mxfp4(Scheme):
    parts = ("blocks", "scales")
    separator, weight_suffix = "_", ""

    def __init__(self, settings: Settings) -> None:
        """Its settings only tell transformers which modules to replace, and whether to widen them."""

    def layout_of(self, module: str) -> Layout:
        return Mxfp4Layout()
