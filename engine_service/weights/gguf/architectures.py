"""The tensors that each architecture has, under transformers' names, and how a GGUF file stores them."""

from collections.abc import Callable
from typing import Any

from engine_service.weights.gguf.expected import Expected, Order, Tensors, interleaved, tiled

_NORMS = ("input_layernorm", "post_attention_layernorm")
_GEMMA_NORMS = (*_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def _linear(name: str, outputs: int, inputs: int, order: Order | None = None) -> Tensors:
    return {
        f"{name}.weight": Expected((outputs, inputs), row_order=order),
        f"{name}.bias": Expected((outputs,), is_optional=True, row_order=order),
    }


def _ends(config: Any, embedding: str) -> Tensors:
    shape = config.vocab_size, config.hidden_size
    return {f"{embedding}.weight": Expected(shape), "lm_head.weight": Expected(shape, is_optional=True)}


def _mlp(width: int, neurons: int, prefix: str = "mlp") -> Tensors:
    inward = _linear(f"{prefix}.gate_proj", neurons, width) | _linear(f"{prefix}.up_proj", neurons, width)
    return inward | _linear(f"{prefix}.down_proj", width, neurons)


def _experts(count: int, width: int, neurons: int, prefix: str = "mlp.experts") -> Tensors:
    inward = {f"{prefix}.{part}_proj": Expected((count, neurons, width)) for part in ("gate", "up")}
    return inward | {f"{prefix}.down_proj": Expected((count, width, neurons))}


def _mlp_or_mixture(config: Any) -> Tensors:
    width, count = config.hidden_size, getattr(config, "num_experts", getattr(config, "num_local_experts", 0))
    if not count:
        return _mlp(width, config.intermediate_size)
    neurons = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    return {"mlp.gate.weight": Expected((count, width))} | _experts(count, width, neurons)


def _attention(config: Any, order: Order | None = None, output: str = "o_proj") -> Tensors:
    width, head_dim = config.hidden_size, config.head_dim
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    return {
        **_linear("self_attn.q_proj", queries, width, order),
        **_linear("self_attn.k_proj", keys, width, order),
        **_linear("self_attn.v_proj", keys, width),
        **_linear(f"self_attn.{output}", width, queries),
    }


def _norms(size: int, *names: str, has_one_added: bool = False) -> Tensors:
    return {f"{name}.weight": Expected((size,), has_one_added=has_one_added) for name in names}


def _stack(config: Any, layers: list[Tensors], last_norm: str = "norm", *, has_one_added: bool = False) -> Tensors:
    tensors = _ends(config, "model.embed_tokens")
    for index, layer in enumerate(layers):
        tensors |= {f"model.layers.{index}.{name}": expected for name, expected in layer.items()}
    return tensors | _norms(config.hidden_size, f"model.{last_norm}", has_one_added=has_one_added)


def _decoder(config: Any, *, interleaves: bool = False, norms_heads: bool = False, is_gemma: bool = False) -> Tensors:
    layer = _attention(config, interleaved(config.head_dim) if interleaves else None) | _mlp_or_mixture(config)
    layer |= _norms(config.hidden_size, *(_GEMMA_NORMS if is_gemma else _NORMS), has_one_added=is_gemma)
    if norms_heads:
        layer |= _norms(config.head_dim, *_HEAD_NORMS, has_one_added=is_gemma)
    return _stack(config, [layer] * config.num_hidden_layers, has_one_added=is_gemma)


def _llama(config: Any) -> Tensors:
    divisors = Expected((config.head_dim // 2,), is_optional=True)
    return _decoder(config, interleaves=True) | {"rope_freqs.weight": divisors}


def _gpt_oss(config: Any) -> Tensors:
    width, count = config.hidden_size, config.num_local_experts
    experts = _experts(count, width, config.intermediate_size)
    layer = _attention(config) | _norms(width, *_NORMS) | _linear("mlp.router", count, width) | experts
    layer |= {f"{name}_bias": Expected(each.shape[:2]) for name, each in experts.items()}
    layer["self_attn.sinks"] = Expected((config.num_attention_heads,))
    return _stack(config, [layer] * config.num_hidden_layers)


def _qwen3_5(config: Any) -> Tensors:
    width = config.hidden_size
    common = _mlp_or_mixture(config) | _norms(width, *_NORMS, has_one_added=True)
    if "mlp.gate.weight" in common:
        common |= _mlp(width, config.shared_expert_intermediate_size, "mlp.shared_expert")
        common["mlp.shared_expert_gate.weight"] = Expected((1, width))
    attention = _attention(config) | _norms(config.head_dim, *_HEAD_NORMS, has_one_added=True)
    # Each head has a gate beside its query.
    attention |= _linear("self_attn.q_proj", 2 * config.num_attention_heads * config.head_dim, width)
    mixers = {"full_attention": attention, "linear_attention": _delta_net(config)}
    return _stack(config, [mixers[kind] | common for kind in config.layer_types], has_one_added=True)


def _delta_net(config: Any) -> Tensors:
    width, groups, heads = config.hidden_size, config.linear_num_key_heads, config.linear_num_value_heads
    head_dim = config.linear_value_head_dim
    keys, values = groups * config.linear_key_head_dim, heads * head_dim
    by_head, by_value = tiled(groups, heads, 1), tiled(groups, heads, head_dim)
    channels, by_channel = 2 * keys + values, tiled(groups, heads, head_dim, start=2 * keys)
    tensors = {
        "in_proj_qkv.weight": Expected((channels, width), row_order=by_channel),
        "in_proj_z.weight": Expected((values, width), row_order=by_value),
        "in_proj_a.weight": Expected((heads, width), row_order=by_head),
        "in_proj_b.weight": Expected((heads, width), row_order=by_head),
        "conv1d.weight": Expected((channels, config.linear_conv_kernel_dim), row_order=by_channel, is_convolution=True),
        "A_log": Expected((heads,), row_order=by_head, is_rate=True),
        "dt_bias": Expected((heads,), row_order=by_head),
        "norm.weight": Expected((head_dim,)),
        "out_proj.weight": Expected((width, values), column_order=by_value),
    }
    return {f"linear_attn.{name}": expected for name, expected in tensors.items()}


def _lfm2(config: Any) -> Tensors:
    width, neurons = config.hidden_size, config.intermediate_size
    common = _linear("feed_forward.w1", neurons, width) | _linear("feed_forward.w3", neurons, width)
    common |= _linear("feed_forward.w2", width, neurons) | _norms(width, "operator_norm", "ffn_norm")
    attention = _attention(config, output="out_proj")
    attention |= _norms(config.head_dim, "self_attn.q_layernorm", "self_attn.k_layernorm")
    convolution = _linear("conv.in_proj", 3 * width, width) | _linear("conv.out_proj", width, width)
    convolution["conv.conv.weight"] = Expected((width, config.conv_L_cache), is_convolution=True)
    convolution["conv.conv.bias"] = Expected((width,), is_optional=True)
    mixers = {"full_attention": attention, "conv": convolution}
    return _stack(config, [mixers[kind] | common for kind in config.layer_types], "embedding_norm")


def _gemma4(config: Any) -> Tensors:
    tensors = _stack(config, [_gemma4_layer(config, index) for index in range(config.num_hidden_layers)])
    # The last layer is a full one.
    tensors["rope_freqs.weight"] = Expected((config.per_layer_config[-1].head_dim // 2,))
    if size := config.hidden_size_per_layer_input:
        inputs = size * config.num_hidden_layers
        tensors["model.embed_tokens_per_layer.weight"] = Expected((config.vocab_size, inputs))
        tensors["model.per_layer_model_projection.weight"] = Expected((inputs, config.hidden_size))
        tensors |= _norms(size, "model.per_layer_projection_norm")
    return tensors


def _gemma4_layer(config: Any, index: int) -> Tensors:
    width, own = config.hidden_size, config.per_layer_config[index]
    layer = _attention(own) | _norms(own.head_dim, *_HEAD_NORMS) | _norms(width, *_GEMMA_NORMS)
    layer["layer_scalar"] = Expected((1,))
    if config.attention_k_eq_v and config.layer_types[index] == "full_attention":
        del layer["self_attn.v_proj.weight"], layer["self_attn.v_proj.bias"]
    if shares_keys := index >= config.num_hidden_layers - config.num_kv_shared_layers:
        # The first checkpoints carry these, which no implementation reads.
        spare = [name for name in layer if name.startswith(("self_attn.k_", "self_attn.v_"))]
        layer |= {name: layer[name]._replace(is_optional=True) for name in spare}
    layer |= _mlp(width, config.intermediate_size * (2 if shares_keys and config.use_double_wide_mlp else 1))
    if size := config.hidden_size_per_layer_input:
        layer |= _linear("per_layer_input_gate", size, width) | _linear("per_layer_projection", width, size)
        layer |= _norms(width, "post_per_layer_input_norm")
    if config.enable_moe_block:
        count = config.num_experts
        layer |= _experts(count, width, config.moe_intermediate_size, "experts") | _linear("router.proj", count, width)
        layer |= {"router.scale": Expected((width,)), "router.per_expert_scale": Expected((count,))}
        layer |= _norms(width, "post_feedforward_layernorm_1", "pre_feedforward_layernorm_2")
        layer |= _norms(width, "post_feedforward_layernorm_2")
    return layer


def _gpt2(config: Any) -> Tensors:
    width, neurons = config.n_embd, config.n_inner
    shapes = {
        "attn.c_attn": (3 * width, width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (neurons, width),
        "mlp.c_proj": (width, neurons),
    }
    layer = {f"{norm}.{part}": Expected((width,)) for norm in ("ln_1", "ln_2") for part in ("weight", "bias")}
    for name, shape in shapes.items():
        layer |= {f"{name}.weight": Expected(shape, is_transposed=True), f"{name}.bias": Expected(shape[:1])}
    return {
        **_ends(config, "transformer.wte"),
        "transformer.wpe.weight": Expected((config.n_positions, width)),
        **_repeated(layer, "transformer.h", config.n_layer),
        **{f"transformer.ln_f.{part}": Expected((width,)) for part in ("weight", "bias")},
    }


def _t5(config: Any) -> Tensors:
    width, heads, norm = config.d_model, config.num_heads * config.d_kv, Expected((config.d_model,))

    def attention(place: int, kind: str) -> Tensors:
        inward = {f"layer.{place}.{kind}.{part}.weight": Expected((heads, width)) for part in "qkv"}
        outward = {f"layer.{place}.{kind}.o.weight": Expected((width, heads))}
        return inward | outward | {f"layer.{place}.layer_norm.weight": norm}

    def feed_forward(place: int) -> Tensors:
        prefix, names = f"layer.{place}.DenseReluDense", ("wi_0", "wi_1") if config.is_gated_act else ("wi",)
        inward = {f"{prefix}.{name}.weight": Expected((config.d_ff, width)) for name in names}
        outward = {f"{prefix}.wo.weight": Expected((width, config.d_ff))}
        return inward | outward | {f"layer.{place}.layer_norm.weight": norm}

    own, tensors = attention(0, "SelfAttention"), _ends(config, "shared")
    tensors |= _repeated(own | feed_forward(1), "encoder.block", config.num_layers)
    decoding = own | attention(1, "EncDecAttention") | feed_forward(2)
    tensors |= _repeated(decoding, "decoder.block", config.num_decoder_layers)
    for stack in ("encoder", "decoder"):
        buckets = Expected((config.relative_attention_num_buckets, config.num_heads))
        tensors[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = buckets
        tensors[f"{stack}.final_layer_norm.weight"] = norm
    return tensors


def _repeated(layer: Tensors, prefix: str, count: int) -> Tensors:
    return {f"{prefix}.{index}.{name}": expected for index in range(count) for name, expected in layer.items()}


ARCHITECTURES: dict[str, Callable[[Any], Tensors]] = {
    "llama": _llama,
    "qwen2": _decoder,
    "qwen3": lambda config: _decoder(config, norms_heads=True),
    "qwen3moe": lambda config: _decoder(config, norms_heads=True),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "lfm2": _lfm2,
    "gemma2": lambda config: _decoder(config, is_gemma=True),
    "gemma3": lambda config: _decoder(config, is_gemma=True, norms_heads=True),
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "t5": _t5,
}
