"""The parts of a configuration that most decoders share."""

import logging

from tandem.gguf.settings import Settings, Values

logger = logging.getLogger(__name__)

DEFAULT_ROPE_BASE = 10000.0


def decoder(settings: Settings) -> Values:
    """Of a model whose layers are all alike."""
    return attention(settings) | {
        "intermediate_size": settings.positive("feed_forward_length"),
        "num_hidden_layers": settings.layers(),
    }


def attention(settings: Settings, kv_heads: int = 0, *, partial: bool = False) -> Values:
    """`kv_heads` is for a file that lists them by layer. `partial` is for a family that can rotate part of a head."""
    width, heads = settings.positive("embedding_length"), settings.positive("attention.head_count")
    head_dim = settings.positive("attention.key_length", int, settings.get("rope.dimension_count", int, width // heads))
    settings.require("attention.value_length", head_dim, "the size of its keys is")
    kv_heads = kv_heads or settings.positive("attention.head_count_kv", int, heads)
    if heads % kv_heads or head_dim % 2:
        raise settings.header.refusal(f"{heads} heads of size {head_dim} cannot rotate and share {kv_heads} KV heads")
    rotation = rope(settings)
    if partial:
        rotated = settings.positive("rope.dimension_count", int, head_dim)
        rotation["partial_rotary_factor"] = share = rotated / head_dim
        if rotated % 2 or share > 1 or int(head_dim * share) != rotated:
            raise settings.refusal("rope.dimension_count", f"is {rotated}, which heads of {head_dim} cannot rotate")
    else:
        settings.require("rope.dimension_count", head_dim, "whole heads are rotated, and their size is")
    return {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": settings.positive("context_length"),
        "rms_norm_eps": settings.positive("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rotation,
    }


def layer_types(settings: Settings, layers: int, period: int) -> list[str]:
    """A file lists the layers that slide, or says how often one does not. If it does neither, that is `period`."""
    key = "attention.sliding_window_pattern"
    if settings.is_list(key):
        slides = settings.each_layer(key, bool, layers)
    else:
        period = settings.positive(key, int, period)
        slides = [(layer + 1) % period != 0 for layer in range(layers)]
    return ["sliding_attention" if each else "full_attention" for each in slides]


def rope(settings: Settings) -> Values:
    """Llama 3's scaling is not here: it comes as a tensor."""
    plain = {"rope_type": "default", "rope_theta": settings.positive("rope.freq_base", float, DEFAULT_ROPE_BASE)}
    # The second key is the older name. Zero means no scaling.
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 0.0)) or 1.0
    kind = settings.get("rope.scaling.type", str, "linear")
    if kind == "none" or (kind == "linear" and factor == 1):
        return plain
    if kind not in ("linear", "yarn"):
        raise settings.header.refusal(f"its RoPE scaling {kind!r} is not one of none, linear, yarn")
    if kind == "yarn" and plain["rope_theta"] <= 1:
        raise settings.refusal("rope.freq_base", f"is {plain['rope_theta']}, and YaRN needs more than 1")
    scaled = plain | {"rope_type": kind, "factor": settings.positive("rope.scaling.factor", float, factor)}
    return scaled | _yarn(settings) if kind == "yarn" else scaled


def _yarn(settings: Settings) -> Values:
    context = settings.positive("rope.scaling.original_context_length", int, settings.positive("context_length"))
    attention_factor = settings.positive_or_off("rope.scaling.yarn_attn_factor", float)
    if attention_factor is not None and attention_factor < 1:
        # The converter writes two settings under this key. transformers' attention_factor is a scale, which YaRN
        # raises above 1. So this is attn_factor, a correction to that scale which neither library applies.
        name = settings.header.files[0].name
        logger.warning("%s sets yarn_attn_factor below 1, which is not applied, as in llama.cpp", name)
        attention_factor = None
    values = {
        "original_max_position_embeddings": context,
        "attention_factor": attention_factor,
        "beta_fast": settings.positive_or_off("rope.scaling.yarn_beta_fast", float),
        "beta_slow": settings.positive_or_off("rope.scaling.yarn_beta_slow", float),
        "truncate": settings.get("rope.scaling.yarn_truncate", bool, None),
    }
    return {name: value for name, value in values.items() if value is not None}


def experts(settings: Settings, count: str = "num_local_experts", chosen: str = "num_experts_per_tok") -> Values:
    """Under the names that the family has for them."""
    return {count: settings.positive("expert_count"), chosen: settings.positive("expert_used_count")}
