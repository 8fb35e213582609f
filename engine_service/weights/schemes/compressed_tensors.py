"""compressed-tensors, as llm-compressor saves it. Its integers are signed."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from engine_service.kernels.quantized import Quantized
from engine_service.weights.schemes.groups import ReadCodes, float8_codes, in_groups, unpack
from engine_service.weights.schemes.scheme import Layout, Module, Scheme
from engine_service.weights.schemes.settings import SchemeError, Settings

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
# A target may name a class of module, which a checkpoint does not record. These names are of tables.
_EMBEDDING = re.compile(r"(.*\.)?(embed_(tokens|positions|in)|\w*embeddings?|wte|wpe|shared|relative_attention_bias)")


@dataclass(frozen=True)
class CompressedLayout:
    bits: int
    is_float8: bool
    is_packed: bool
    symmetric: bool
    act_order: bool
    # Outputs and inputs that share a scale. None for all.
    height: int | None
    width: int | None

    def read(self, module: Module) -> Quantized:
        (outputs, inputs), read_codes = self._packed(module) if self.is_packed else self._unpacked(module)
        height, width = self.height or outputs, self.width or inputs
        grid = -(-outputs // height), -(-inputs // width)
        has_order = "weight_g_idx" in module or self.act_order
        return in_groups(
            read_codes,
            (outputs, inputs),
            self.bits,
            module.scales("weight_scale", grid),
            width,
            zero_points=self._zero_points(module, grid),
            groups_of_inputs=module.groups_of_inputs("weight_g_idx", inputs, width) if has_order else None,
            height=height,
            is_float8=self.is_float8,
        )

    def _packed(self, module: Module) -> tuple[tuple[int, int], ReadCodes]:
        """A word holds neighbouring inputs, which have been made unsigned."""
        outputs, inputs = module.tensor("weight_shape", [torch.int64, torch.int32], (2,)).tolist()
        words = module.tensor("weight_packed", [torch.int32], (outputs, -(-inputs * self.bits // 32)))
        return (outputs, inputs), lambda first, end: unpack(words[first:end], self.bits)[:, :inputs]

    def _unpacked(self, module: Module) -> tuple[tuple[int, int], ReadCodes]:
        weight = module.tensor("weight", [torch.float8_e4m3fn if self.is_float8 else torch.int8], (None, None))

        def read_integers(first: int, end: int) -> Tensor:
            return self._unsigned(module, "weight", weight[first:end])

        return (len(weight), weight.shape[1]), float8_codes(module, weight) if self.is_float8 else read_integers

    def _zero_points(self, module: Module, grid: tuple[int, int]) -> Tensor | None:
        part = "weight_zero_point"
        if self.symmetric and part not in module:
            return None
        if self.is_float8:
            if module.tensor(part, [torch.float8_e4m3fn, torch.int8], grid).float().any():
                raise module.refusal(part, "is not zero, and Tandem serves only symmetric 8-bit floats")
            return None
        # Older releases did not pack them. In newer ones, a word holds neighbouring outputs.
        if module.type_of(part) != torch.int32:
            return self._unsigned(module, part, module.tensor(part, [torch.int8], grid))
        words = module.tensor(part, [torch.int32], (-(-grid[0] * self.bits // 32), grid[1]))
        return unpack(words.T, self.bits).T[: grid[0]]

    def _unsigned(self, module: Module, part: str, signed: Tensor) -> Tensor:
        codes: Tensor = signed.view(torch.uint8) + 2 ** (self.bits - 1)
        if int(codes.max()) >= 2**self.bits:
            raise module.refusal(part, f"has values that do not fit in {self.bits} bits")
        return codes


class CompressedTensors(Scheme):
    parts = ("weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx")

    def __init__(self, settings: Settings) -> None:
        settings.part("transform_config").forbid("config_groups", "transforms")
        settings.forbid("moe_sparsity_config", "pruned experts")
        # Pruned weights that are stored with their zeros are like any others.
        settings.part("sparsity_config").choice("format", ["dense"], "dense")
        self.rounds_cache = bool(settings.values.get("kv_cache_scheme"))
        self._ignored = [_pattern(settings, target) for target in settings.names("ignore")]
        groups, layouts = settings.part("config_groups"), dict[str, CompressedLayout]()
        for group in map(groups.part, groups.values):
            if group.values.get("input_activations") or group.values.get("output_activations"):
                self.rounds_activations = True
            if group.values.get("weights"):
                stored_as = (group if group.values.get("format") else settings).choice("format", _FORMATS)
                layouts |= dict.fromkeys(group.names("targets"), _layout(group.part("weights"), stored_as))
        self.rounds_weights = bool(layouts)
        # The library's order of precedence: a name, then a regular expression, and last a class.
        targets = sorted(layouts, key=lambda target: (target.startswith("re:"), target))
        self._targets = [(_pattern(settings, target), layouts[target]) for target in targets]

    def layout_of(self, module: str) -> Layout:
        names = module, "Embedding" if _EMBEDDING.fullmatch(module) else "Linear"
        if any(pattern.match(module) for pattern in self._ignored):
            raise SchemeError(f"{module} is stored quantized, but is on the ignore list of its configuration")
        for name in names:
            for pattern, layout in self._targets:
                if pattern.match(name):
                    return layout
        raise SchemeError(f"{module} is stored quantized, but none of its config_groups has it as a target")


def _pattern(settings: Settings, target: str) -> re.Pattern[str]:
    return settings.pattern(target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$")


def _layout(weights: Settings, stored_as: str) -> CompressedLayout:
    weights.forbid("dynamic", "weights that are rounded as they are used")
    kinds = {"float-quantized": ["float"], "naive-quantized": ["int", "float"]}.get(stored_as, ["int"])
    is_float8 = weights.choice("type", kinds, "int") == "float"
    height, width = _sharing_a_scale(weights)
    return CompressedLayout(
        bits=weights.choice("num_bits", [8] if is_float8 else [4, 8], 8),
        is_float8=is_float8,
        is_packed=stored_as == "pack-quantized",
        symmetric=weights.get("symmetric", bool, True),
        # The other kind, `weight` or `static`, leaves the groups in order.
        act_order=weights.values.get("actorder") in (True, "group", "dynamic"),
        height=height,
        width=width,
    )


def _sharing_a_scale(weights: Settings) -> tuple[int | None, int | None]:
    implied = "tensor" if weights.values.get("group_size") is None else "group"
    match weights.choice("strategy", ["tensor", "channel", "group", "block"], implied):
        case "tensor":
            return None, None
        case "channel":
            return 1, None
        case "group":
            return 1, weights.group_size()
    return weights.block_size("block_structure")
