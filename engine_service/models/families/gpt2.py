"""GPT-2."""

from engine_service.kernels.interface import Attention
from engine_service.models.base import Model
from engine_service.models.layers import Sublayer
from engine_service.models.stacks import Decoder
from engine_service.weights.reader import Weights, activation_named
from tandem.checkpoint import Checkpoint


def load(checkpoint: Checkpoint, weights: Weights) -> Model:
    config, body = checkpoint.config, weights.body("transformer")
    heads, head_dim, eps = config.n_head, config.n_embd // config.n_head, config.layer_norm_epsilon
    activation = activation_named(config.activation_function)
    sublayers = []
    for index in range(config.n_layer):
        layer = body.under(f"h.{index}")
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        sublayers += [
            Sublayer(
                layer.norm("ln_1", eps, centered=True),
                layer.linear("attn.c_attn", transposed=True),
                layer.linear("attn.c_proj", transposed=True),
                Attention(index, heads, heads, head_dim, scale),
            ),
            Sublayer(
                layer.norm("ln_2", eps, centered=True),
                layer.linear("mlp.c_fc", activation=activation, transposed=True),
                layer.linear("mlp.c_proj", transposed=True),
            ),
        ]
    embedding, head = weights.embedding_and_head(body.tensor("wte.weight"), tied=config.tie_word_embeddings)
    decoder = Decoder(
        kernels=weights.kernels,
        width=config.n_embd,
        embedding=embedding,
        positions=body.table("wpe.weight"),
        sublayers=sublayers,
        last_norm=body.norm("ln_f", eps, centered=True),
        head=head,
    )
    return Model(decoder, config.n_layer, heads, heads, head_dim, takes_token_types=True)
