"""LFM2: a short gated convolution in most layers, and attention in the rest."""

from typing import Any

from torch import Tensor

from engine_service.kernels.interface import Kernels
from engine_service.kernels.operands import Activation, Norm
from engine_service.kernels.paging import PagedRows
from engine_service.models import hybrids
from engine_service.models.base import Model
from engine_service.models.registry import family
from engine_service.models.rotary import rotation_table
from engine_service.models.stacks import decoder_of
from engine_service.weights.reader import Weights


class ShortConvolution:
    def __init__(self, config: Any, weights: Weights) -> None:
        width = config.hidden_size
        weights = hybrids.splitting(weights, width)
        before, after, x = (part.own(weights.shard, width) for part in weights.projection("in_proj").split([width] * 3))
        self.gated_input, self.output_gate = weights.stacked([before, x], gated=True), weights.stacked([after])
        channels = hybrids.own_channels(weights.shard, [width], width)
        self.convolution = hybrids.load_convolution(weights.under("conv"), channels, Activation.NONE)
        self.outward = weights.joining_linear("out_proj", split=width)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows, norm: Norm, residual: Tensor | None) -> Tensor:
        y = ops.convolve(ops.linear(x, self.gated_input, norm=norm), self.convolution, rows)
        y = ops.multiply(ops.linear(x, self.output_gate, norm=norm), y)
        return ops.linear(y, self.outward, residual=residual)


class Block:
    def __init__(self, config: Any, weights: Weights, kind: str, rotation: Tensor) -> None:
        eps, attention, mlp = config.norm_eps, weights.under("self_attn"), weights.under("feed_forward")
        self.mixer_norm = weights.norm("operator_norm", eps)
        self.mixer: hybrids.Mixer
        if kind == "conv":
            self.mixer = ShortConvolution(config, weights.under("conv"))
        else:
            query_norm, key_norm = attention.norm("q_layernorm", eps), attention.norm("k_layernorm", eps)
            self.mixer = hybrids.SelfAttention(
                config, attention, "out_proj", rotation=rotation, query_norm=query_norm, key_norm=key_norm
            )

        self.mlp_norm = weights.norm("ffn_norm", eps)
        # The configuration has only a recipe for this number.
        neurons = len(mlp.matrix("w1.weight"))
        self.gate_and_up = mlp.linear("w1", "w3", activation=Activation.SILU, gated=True, split=neurons)
        self.down = mlp.joining_linear("w2", split=neurons)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        x = self.mixer.forward(ops, x, rows, self.mixer_norm, residual=x)
        return ops.linear(ops.linear(x, self.gate_and_up, norm=self.mlp_norm), self.down, residual=x)


@family("lfm2", splits=True)
def load(weights: Weights) -> Model:
    config, body = weights.checkpoint.text_config, weights.body("model")
    hybrids.check_layers(weights, ["conv"])
    rotation = rotation_table(weights)
    blocks = [
        Block(config, body.under(f"layers.{index}"), kind, rotation) for index, kind in enumerate(config.layer_types)
    ]
    last_norm = body.norm("embedding_norm", config.norm_eps)
    return Model(decoder_of(weights, body.matrix("embed_tokens.weight"), blocks, last_norm))
