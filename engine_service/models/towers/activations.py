"""Moves a tower's activations into the projections before them. Left to torch, they would have only one thread."""

from torch import nn

from engine_service.kernels.interface import Kernels
from engine_service.kernels.operands import Activation
from engine_service.models.kernel_modules import KernelLinear

# What transformers' feed-forward modules call a projection, and the activation that is all they apply to its result.
_PAIRS = (("fc1", "activation_fn"), ("linear_fc1", "act_fn"), ("gate_proj", "act_fn"))
# By the name of transformers' class.
_ACTIVATIONS = {
    "GELUActivation": Activation.GELU,
    "GELUTanh": Activation.GELU_TANH,
    "NewGELUActivation": Activation.GELU_TANH,
    "SiLUActivation": Activation.SILU,
}


def fuse_activations(root: nn.Module, kernels: Kernels) -> None:
    for parent in list(root.modules()):
        for projection_name, activation_name in _PAIRS:
            projection = getattr(parent, projection_name, None)
            activation = _ACTIVATIONS.get(type(getattr(parent, activation_name, None)).__name__)
            if type(projection) is nn.Linear and activation is not None:
                fused = KernelLinear(projection, kernels, is_head=False, activation=activation)
                setattr(parent, projection_name, fused)
                setattr(parent, activation_name, nn.Identity())
