"""Makes transformers' own modules compute with the kernels."""

import itertools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from engine_service.kernels.interface import Kernels
from engine_service.kernels.operands import Activation
from engine_service.models.activations import activation_named

_numbers = itertools.count()
_calls: "weakref.WeakValueDictionary[int, OpaqueCall]" = weakref.WeakValueDictionary()


@torch.library.custom_op("tandem::call", mutates_args=())
def _call(inputs: list[Tensor], number: int, width: int) -> Tensor:
    return _calls[number].function(*inputs)


@_call.register_fake
def _call_shape(inputs: list[Tensor], number: int, width: int) -> Tensor:
    return inputs[0].new_empty(inputs[0].shape[0], width)


class OpaqueCall:
    """A function from rows to rows, which torch.compile calls rather than looks into."""

    def __init__(self, function: Callable[..., Tensor], width: int) -> None:
        self.function, self._width, self._number = function, width, next(_numbers)
        _calls[self._number] = self

    def __call__(self, *inputs: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            result: Tensor = _call(list(inputs), self._number, self._width)
            return result
        return self.function(*inputs)


class KernelLinear(nn.Module):
    def __init__(
        self, linear: nn.Linear, kernels: Kernels, *, is_head: bool, activation: Activation = Activation.NONE
    ) -> None:
        super().__init__()
        layer = kernels.pack(linear.weight.detach(), None if linear.bias is None else linear.bias.detach(), activation)
        product = kernels.logits if is_head else kernels.linear
        self._call = OpaqueCall(lambda rows: product(rows.to(kernels.dtype), layer), linear.out_features)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        # Some modules ask their projections' weights for a type or a device.
        self.weight = torch.empty(0, dtype=kernels.dtype, device=kernels.device)

    def forward(self, x: Tensor) -> Tensor:
        return self._call(x.reshape(-1, self.in_features)).view(*x.shape[:-1], self.out_features)


class KernelExperts(nn.Module):
    """In place of transformers' stacked, gated experts."""

    def __init__(self, experts: nn.Module, activation: str, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels
        weights = zip(experts.get_parameter("gate_up_proj"), experts.get_parameter("down_proj"), strict=True)
        self._experts = [
            (kernels.pack(inner.detach(), None, activation_named(activation), gated=True), kernels.pack(outer.detach()))
            for inner, outer in weights
        ]
        self._call = OpaqueCall(self._mix, self._experts[0][1].out_features)

    @staticmethod
    def can_replace(module: nn.Module) -> bool:
        shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
        if shapes.keys() != {"gate_up_proj", "down_proj"} or getattr(module, "is_transposed", False):
            return False
        count, width, inner = shapes["down_proj"]
        return shapes["gate_up_proj"] == (count, 2 * inner, width)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self._call(hidden_states, top_k_index, top_k_weights)

    def _mix(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        mixed = torch.zeros_like(hidden)
        for expert in chosen.unique().tolist():
            rows, ranks = (chosen == expert).nonzero(as_tuple=True)
            inner, outer = self._experts[expert]
            result = self._kernels.linear(self._kernels.linear(hidden[rows], inner), outer)
            mixed.index_add_(0, rows, (result * shares[rows, ranks, None]).to(mixed.dtype))
        return mixed


def use_kernels(root: nn.Module, kernels: Kernels, head: nn.Module | None = None) -> None:
    """Replaces the projections, and moves what is left to the kernels' device and type."""
    for parent in [module for module in root.modules() if next(module.children(), None) is not None]:
        for name, child in list(parent.named_children()):
            # A router is small, and some read their projection's weight instead of calling it.
            if type(child) is nn.Linear and not type(parent).__name__.endswith("Router"):
                setattr(parent, name, KernelLinear(child, kernels, is_head=child is head))
    # Buffers keep their type: rotary frequencies need float32.
    for parameter in root.parameters():
        parameter.requires_grad_(False).data = parameter.data.to(kernels.device, kernels.dtype)
    root.to(kernels.device).eval()
