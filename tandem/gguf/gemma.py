"""The configurations of Gemma's text models."""

from tandem.gguf.decoders import DEFAULT_ROPE_BASE, attention, decoder, experts, layer_types
from tandem.gguf.settings import Settings, Values


def _gemma(settings: Settings, *, window: int, period: int, layers_of_27b: int) -> Values:
    """No file says how queries are scaled, and most do not say which layers slide. This follows llama.cpp."""
    values = decoder(settings)
    layers = values["num_hidden_layers"]
    window = settings.positive_or_off("attention.sliding_window", int, window)
    kinds = layer_types(settings, layers, period)
    share_of_width = values["hidden_size"] // values["num_attention_heads"]
    return values | {
        "sliding_window": window or values["max_position_embeddings"],
        "layer_types": kinds if window else ["full_attention"] * layers,
        "query_pre_attn_scalar": share_of_width if layers == layers_of_27b else values["head_dim"],
    }


def gemma2(settings: Settings) -> Values:
    values = _gemma(settings, window=4096, period=2, layers_of_27b=46)
    settings.require("rope.freq_base_swa", values["rope_parameters"]["rope_theta"], "all its layers have the base")
    return values | {
        "model_type": "gemma2",
        "attn_logit_softcapping": settings.positive_or_off("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": settings.positive_or_off("final_logit_softcapping", float, 30.0),
    }


def gemma3(settings: Settings) -> Values:
    values = _gemma(settings, window=0, period=6, layers_of_27b=62)
    return values | {
        "model_type": "gemma3_text",
        "rope_parameters": _rope_by_type(settings, values["rope_parameters"]),
        "final_logit_softcapping": settings.positive_or_off("final_logit_softcapping", float),
    }


def gemma4(settings: Settings) -> Values:
    """Its full layers rotate only part of each head, which a file says with the tensor rope_freqs."""
    layers = settings.layers()
    kinds = layer_types(settings, layers, 6)
    if kinds[-1] != "full_attention":
        raise settings.refusal("attention.sliding_window_pattern", "lets the last layer slide")
    near_heads, full_heads = (_kv_heads(settings, kinds, kind) for kind in ("sliding_attention", "full_attention"))
    values, near_dim = attention(settings, near_heads), settings.positive("attention.key_length_swa")
    settings.require("attention.value_length_swa", near_dim, "the size of its keys is")
    settings.require("rope.dimension_count_swa", near_dim, "whole heads are rotated, and their size is")
    if values["num_attention_heads"] % full_heads or near_dim % 2:
        heads = f"{values['num_attention_heads']} heads of size {near_dim}"
        raise settings.header.refusal(f"{heads} cannot rotate and share {full_heads} KV heads")
    full = {"head_dim": values["head_dim"], "num_key_value_heads": full_heads}
    tensors, first_full = settings.header.tensors, f"blk.{kinds.index('full_attention')}"
    return values | {
        "model_type": "gemma4_text",
        "num_hidden_layers": layers,
        "layer_types": kinds,
        "sliding_window": settings.positive("attention.sliding_window"),
        "head_dim": near_dim,
        "per_layer_config": {layer: full for layer, kind in enumerate(kinds) if kind == "full_attention"},
        "attention_k_eq_v": f"{first_full}.attn_v.weight" not in tensors,
        "rope_parameters": _rope_by_type(settings, values["rope_parameters"]),
        "hidden_size_per_layer_input": settings.positive_or_off("embedding_length_per_layer_input", int) or 0,
        "vocab_size_per_layer_input": tensors["token_embd.weight"].rows,
        "final_logit_softcapping": settings.positive_or_off("final_logit_softcapping", float),
        **_sharing_and_mlps(settings, layers),
        **_gemma4_experts(settings),
    }


def _kv_heads(settings: Settings, kinds: list[str], kind: str) -> int:
    key = "attention.head_count_kv"
    counts = zip(kinds, settings.each_layer(key, int, len(kinds)), strict=True)
    return settings.only(key, (count for each, count in counts if each == kind), kind)


def _sharing_and_mlps(settings: Settings, layers: int) -> Values:
    """The last layers may share the keys of earlier ones, and then have MLPs twice as wide."""
    sharing = settings.get("attention.shared_kv_layers", int, 0)
    if not 0 <= sharing < layers:
        raise settings.refusal("attention.shared_kv_layers", f"is {sharing}, of {layers} layers")
    sizes = settings.each_layer("feed_forward_length", int, layers)
    size = settings.only("feed_forward_length", sizes[: layers - sharing], "first")
    if set(sizes[layers - sharing :]) not in (set(), {size}, {2 * size}):
        raise settings.refusal("feed_forward_length", f"must be {size} or {2 * size} in all layers that share keys")
    return {"num_kv_shared_layers": sharing, "intermediate_size": size, "use_double_wide_mlp": sizes[-1] != size}


def _gemma4_experts(settings: Settings) -> Values:
    if not settings.get("expert_count", int, 0):
        # A file may state the size of experts that it does not have.
        settings.get("expert_feed_forward_length", int, 0)
        return {}
    size = settings.positive("expert_feed_forward_length")
    return experts(settings, "num_experts", "top_k_experts") | {"enable_moe_block": True, "moe_intermediate_size": size}


def _rope_by_type(settings: Settings, full: Values) -> Values:
    near = {"rope_type": "default", "rope_theta": settings.positive("rope.freq_base_swa", float, DEFAULT_ROPE_BASE)}
    return {"full_attention": full, "sliding_attention": near}
