"""Granite 4: Mamba-2 or attention, then a shared MLP and perhaps experts, each scaled before it is added."""

from typing import Any, NamedTuple

from torch import Tensor

from engine_service.kernels.experts import Neurons, Routing
from engine_service.kernels.interface import Kernels
from engine_service.kernels.paging import PagedRows
from engine_service.models import hybrids
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.mixture import Mixture, Names
from engine_service.models.registry import family
from engine_service.models.rotary import rotation_table
from engine_service.models.stacks import decoder_of
from engine_service.weights.reader import Weights

_EXPERT_NAMES = Names(router="router.layer", fused=("input_linear.weight", "output_linear.weight"))


class Scaling(NamedTuple):
    """A block, and not the embedding's scale, as it applies to given embeddings too."""

    factor: float

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        return ops.columns(x, 0, x.shape[1], self.factor)


class Block:
    def __init__(self, config: Any, weights: Weights, kind: str, rotation: Tensor | None) -> None:
        eps, activation = config.rms_norm_eps, activation_named(config.hidden_act)
        self.scale = config.residual_multiplier
        self.mixer_norm = weights.norm("input_layernorm", eps)
        self.mixer: hybrids.Mixer
        if kind == "full_attention":
            scale = config.attention_multiplier
            self.mixer = hybrids.SelfAttention(config, weights.under("self_attn"), scale=scale, rotation=rotation)
        else:
            shape = hybrids.MambaShape(
                config.mamba_n_heads, config.mamba_d_head, config.mamba_n_groups, config.mamba_d_state
            )
            self.mixer = hybrids.Mamba(config, weights.under("mamba"), shape, activation, eps)

        self.mlp_norm = weights.norm("post_attention_layernorm", eps)
        mlp, neurons = weights.under("shared_mlp"), config.shared_intermediate_size
        halves = [half.own(mlp.shard, neurons) for half in mlp.projection("input_linear").split([neurons] * 2)]
        self.gate_and_up = mlp.stacked(halves, activation=activation, gated=True)
        self.down = mlp.joining_linear("output_linear", split=neurons)
        self.mixture = None
        if config.num_local_experts > 0:
            experts = weights.under("block_sparse_moe")
            self.mixture = Mixture(
                experts,
                count=config.num_local_experts,
                size=config.intermediate_size,
                routing=Routing(config.num_experts_per_tok),
                neurons=Neurons(activation),
                names=_EXPERT_NAMES._replace(router="router") if "router.weight" in experts else _EXPERT_NAMES,
            )

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        x = ops.add(self.mixer.forward(ops, x, rows, self.mixer_norm, residual=None), x, self.scale)
        y = ops.linear(ops.linear(x, self.gate_and_up, norm=self.mlp_norm), self.down)
        if self.mixture is not None:
            y = self.mixture.forward(ops, x, norm=self.mlp_norm, residual=y)
        return ops.add(y, x, self.scale)


@family("granitemoehybrid", splits=True)
def load(weights: Weights) -> Model:
    config, body = weights.checkpoint.text_config, weights.body("model")
    hybrids.check_layers(weights, ["linear_attention"])
    rotation = rotation_table(weights) if config.position_embedding_type == "rope" else None
    blocks = [
        Block(config, body.under(f"layers.{index}"), kind, rotation) for index, kind in enumerate(config.layer_types)
    ]
    table, last_norm = body.matrix("embed_tokens.weight"), body.norm("norm", config.rms_norm_eps)
    decoder = decoder_of(weights, table, [Scaling(config.embedding_multiplier), *blocks], last_norm)
    decoder.leading_blocks, decoder.logit_scale = 1, 1 / config.logits_scaling
    return Model(decoder)
