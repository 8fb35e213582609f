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
from engine_service.models.stacks import Decoder
from engine_service.weights.reader import Weights


class Block:
    def __init__(self, config: Any, weights: Weights, index: int) -> None:
        head_dim, eps = config.n_embd // config.n_head, config.layer_norm_epsilon
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        self.attention_norm = weights.norm("ln_1", eps, centered=True)
        self.qkv = weights.linear("attn.c_attn", transposed=True)
        self.attention = Attention(LayerCache(config.n_head, head_dim), config.n_head, scale)
        self.output = weights.linear("attn.c_proj", transposed=True)

        self.mlp_norm = weights.norm("ln_2", eps, centered=True)
        self.up = weights.linear("mlp.c_fc", activation=activation_named(config.activation_function), transposed=True)
        self.down = weights.linear("mlp.c_proj", transposed=True)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        qkv = ops.linear(x, self.qkv, norm=self.attention_norm)
        x = ops.linear(ops.attention(qkv, self.attention, rows), self.output, residual=x)
        return ops.linear(ops.linear(x, self.up, norm=self.mlp_norm), self.down, residual=x)


@family("gpt2")
def load(weights: Weights) -> Model:
    config, body = weights.checkpoint.config, weights.body("transformer")
    embedding, head = weights.embedding_and_head(body.matrix("wte.weight"), tied=config.tie_word_embeddings)
    decoder = Decoder(
        kernels=weights.kernels,
        width=config.n_embd,
        embedding=embedding,
        positions=body.table("wpe.weight"),
        blocks=[Block(config, body.under(f"h.{index}"), index) for index in range(config.n_layer)],
        last_norm=body.norm("ln_f", config.layer_norm_epsilon, centered=True),
        head=head,
    )
    return Model(decoder, takes_token_types=True)
