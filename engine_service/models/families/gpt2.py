"""GPT-2."""

from typing import Any

from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.paging import PagedRows
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.registry import family
from engine_service.models.stacks import decoder_of
from engine_service.weights.reader import Weights


class _Projections(Weights):
    is_transposed = True


class Block:
    def __init__(self, config: Any, weights: Weights, index: int) -> None:
        heads, neurons, eps = config.n_head, config.n_inner or 4 * config.n_embd, config.layer_norm_epsilon
        head_dim, own_heads = config.n_embd // heads, weights.shard.count(heads)
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        self.attention_norm = weights.norm("ln_1", eps, centered=True)
        parts = weights.projection("attn.c_attn").split([config.n_embd] * 3)
        self.qkv = weights.stacked([part.own(weights.shard, heads) for part in parts])
        self.attention = Attention(LayerCache(own_heads, head_dim), own_heads, scale)
        self.output = weights.joining_linear("attn.c_proj", split=heads)

        self.mlp_norm = weights.norm("ln_2", eps, centered=True)
        self.up = weights.linear("mlp.c_fc", activation=activation_named(config.activation_function), split=neurons)
        self.down = weights.joining_linear("mlp.c_proj", split=neurons)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        qkv = ops.linear(x, self.qkv, norm=self.attention_norm)
        x = ops.linear(ops.attention(qkv, self.attention, rows), self.output, residual=x)
        return ops.linear(ops.linear(x, self.up, norm=self.mlp_norm), self.down, residual=x)


@family("gpt2", splits=True)
def load(weights: Weights) -> Model:
    config, body = weights.checkpoint.config, weights.body("transformer")
    layers = _Projections(**vars(body.under("h")))
    blocks = [Block(config, layers.under(str(index)), index) for index in range(config.n_layer)]
    last_norm = body.norm("ln_f", config.layer_norm_epsilon, centered=True)
    decoder = decoder_of(weights, body.matrix("wte.weight"), blocks, last_norm)
    decoder.positions = body.table("wpe.weight")
    return Model(decoder, takes_token_types=True)
