"""GPTQ, as AutoGPTQ and GPTQModel save it."""

import re
from dataclasses import dataclass

import torch

from engine_service.kernels.quantized import Quantized
from engine_service.weights.schemes.groups import in_groups, unpack
from engine_service.weights.schemes.scheme import Layout, Module, Scheme
from engine_service.weights.schemes.settings import SchemeError, Settings


@dataclass(frozen=True)
class GptqLayout:
    """A word of `qweight` holds neighbouring inputs, and a word of `qzeros` neighbouring outputs."""

    bits: int
    group_size: int | None
    symmetric: bool
    act_order: bool
    # The first version of the format stores each zero point less one.
    is_v1: bool

    def read(self, module: Module) -> Quantized:
        per_word, middle = 32 // self.bits, 2 ** (self.bits - 1)
        words = module.tensor("qweight", [torch.int32], (None, None))
        inputs, outputs = len(words) * per_word, words.shape[1]
        group_size = self.group_size or inputs
        groups = -(-inputs // group_size)
        groups_of_inputs = None
        if "g_idx" in module or self.act_order:
            groups_of_inputs = module.groups_of_inputs("g_idx", inputs, group_size)
        scales = module.scales("scales", (groups, outputs))
        zero_words = module.tensor("qzeros", [torch.int32], (groups, -(-outputs // per_word)))
        if self.is_v1:
            # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
            zero_words = zero_words + (0x11111111 if self.bits == 4 else 0x01010101)
        zero_points = unpack(zero_words, self.bits)[:, :outputs]
        if self.symmetric and any((zero_points == middle + error).all() for error in (-1, 1)):
            raise module.refusal("qzeros", "is off by one: checkpoint_format names the wrong one of gptq and gptq_v2")
        return in_groups(
            lambda first, end: unpack(words[:, first:end].T, self.bits),
            (outputs, inputs),
            self.bits,
            scales.T,
            group_size,
            zero_points=zero_points.T,
            groups_of_inputs=groups_of_inputs,
        )


class Gptq(Scheme):
    parts = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: Settings) -> None:
        self._layout = _layout(settings)
        self.rounds_activations = bool(settings.values.get("activation"))
        # The first that matches a module decides. With no layout, the module is not quantized.
        self._rules: list[tuple[re.Pattern[str], GptqLayout | None]] = []
        dynamic = settings.part("dynamic")
        for rule in dynamic.values:
            if rule.startswith("-:"):
                self._rules.append((dynamic.pattern(rule.removeprefix("-:")), None))
            else:
                changes = dynamic.part(rule)
                layout = _layout(Settings(settings.values | changes.values, changes.path))
                self._rules.append((dynamic.pattern(rule.removeprefix("+:")), layout))

    def layout_of(self, module: str) -> Layout:
        layout = next((layout for pattern, layout in self._rules if pattern.match(module)), self._layout)
        if layout is None:
            raise SchemeError(f"{module} is stored quantized, but the dynamic rules of its configuration leave it out")
        return layout


def _layout(settings: Settings) -> GptqLayout:
    settings.forbid("is_marlin_format", "Marlin's layout")
    settings.forbid("rotation", "rotated weights")
    settings.forbid("adapter", "adapters")
    settings.choice("pack_dtype", ["int32"], "int32")
    key = "checkpoint_format" if settings.values.get("checkpoint_format") else "format"
    return GptqLayout(
        bits=settings.choice("bits", [4, 8]),
        group_size=settings.group_size(),
        symmetric=settings.get("sym", bool, True),
        act_order=settings.get("desc_act", bool, False),
        is_v1=settings.choice(key, ["gptq", "gptq_v2"], "gptq") == "gptq",
    )
