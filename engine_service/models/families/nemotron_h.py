"""Nemotron-H: each layer is one of Mamba-2, attention with no rotation, an MLP, or a mixture of experts."""

from typing import Any

from torch import Tensor

from engine_service.kernels.experts import Neurons
from engine_service.kernels.interface import Kernels
from engine_service.kernels.operands import Norm
from engine_service.kernels.paging import PagedRows
from engine_service.models import hybrids
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.mixture import Mixture, grouped_routing
from engine_service.models.registry import family
from engine_service.models.stacks import decoder_of
from engine_service.weights.reader import Weights


class Mlp:
    def __init__(self, config: Any, weights: Weights, neurons: int) -> None:
        self.up = weights.linear("up_proj", activation=activation_named(config.mlp_hidden_act), split=neurons)
        self.down = weights.joining_linear("down_proj", split=neurons)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows, norm: Norm, residual: Tensor | None) -> Tensor:
        return ops.linear(ops.linear(x, self.up, norm=norm), self.down, residual=residual)


class SharedMixture:
    """Routed experts, which may work on narrower rows, and one that every token uses."""

    def __init__(self, config: Any, weights: Weights) -> None:
        routing = grouped_routing(config, weights)
        neurons = Neurons(activation_named(config.mlp_hidden_act), gated=False)
        self.routed = Mixture(
            weights, count=config.n_routed_experts, size=config.moe_intermediate_size, routing=routing, neurons=neurons
        )
        self.shared = Mlp(config, weights.under("shared_experts"), config.moe_shared_expert_intermediate_size)
        self.latent = None
        if config.moe_latent_size is not None:
            whole = weights.unsplit()
            self.latent = whole.linear("fc1_latent_proj"), whole.linear("fc2_latent_proj")

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows, norm: Norm, residual: Tensor | None) -> Tensor:
        y = ops.normalize(x, norm)
        residual = self.shared.forward(ops, x, rows, norm, residual)
        if self.latent is None:
            return self.routed.forward(ops, y, residual=residual)
        narrow, widen = self.latent
        mixed = ops.experts(ops.linear(y, narrow), ops.route(y, self.routed.router), self.routed.experts)
        return ops.linear(mixed, widen, residual=residual)


class Block:
    def __init__(self, config: Any, weights: Weights, kind: str) -> None:
        self.norm = weights.norm("norm", config.layer_norm_epsilon)
        self.mixer = _load_mixer(config, weights.under("mixer"), kind)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        return self.mixer.forward(ops, x, rows, self.norm, residual=x)


@family("nemotron_h", splits=True)
def load(weights: Weights) -> Model:
    config = weights.checkpoint.text_config
    hybrids.check_layers(weights, ["linear_attention", "mlp", "moe"])
    body = weights.body("backbone" if "backbone.norm_f.weight" in weights else "model")
    blocks = [Block(config, body.under(f"layers.{index}"), kind) for index, kind in enumerate(config.layer_types)]
    last_norm = body.norm("norm_f", config.layer_norm_epsilon)
    return Model(decoder_of(weights, body.matrix("embeddings.weight"), blocks, last_norm))


def _load_mixer(config: Any, weights: Weights, kind: str) -> hybrids.Mixer:
    if kind == "linear_attention":
        shape = hybrids.MambaShape(
            config.mamba_num_heads, config.mamba_head_dim, config.n_groups, config.ssm_state_size
        )
        return hybrids.Mamba(
            config, weights, shape, activation_named(config.mamba_hidden_act), config.layer_norm_epsilon
        )
    if kind == "full_attention":
        return hybrids.SelfAttention(config, weights)
    return Mlp(config, weights, config.intermediate_size) if kind == "mlp" else SharedMixture(config, weights)
