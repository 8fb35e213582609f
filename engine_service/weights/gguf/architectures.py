"""The tensors that each architecture has, under transformers' names, and how a GGUF file stores them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gguf import MODEL_ARCH_NAMES, TensorNameMap

from tandem.gguf.header import Header


class Expected(NamedTuple):
    # As stored.
    shape: tuple[int, ...]
    is_optional: bool = False
    # If not zero, the size of a head whose rows alternate between the two halves that transformers rotates.
    interleaved: int = 0
    # Gemma's norms are stored with the 1 that its layers add to them.
    has_one_added: bool = False
    # transformers holds GPT-2's projections as [inputs, outputs].
    is_transposed: bool = False


Tensors = dict[str, Expected]

# The gguf package lacks the first for Gemma 2, and transformers has no name for the second.
_OWN_NAMES = {"lm_head.weight": "output.weight", "rope_freqs.weight": "rope_freqs.weight"}
# The first T5 checkpoints carry it, and no implementation reads it.
_UNUSED = {"dec.blk.0.cross_attn_rel_b.weight"}


def match_tensors(header: Header, config: Any) -> dict[str, tuple[str, Expected]]:
    """For each name of transformers', the file's. Refuses a tensor that is missing, misshapen, or has no use."""
    architecture = next(key for key, name in MODEL_ARCH_NAMES.items() if name == header.architecture)
    names = TensorNameMap(architecture, max(config.num_hidden_layers, getattr(config, "num_decoder_layers", 0)))
    matched = {}
    for name, expected in _ARCHITECTURES[header.architecture](config).items():
        # In transformers, stacked experts have no suffix.
        suffixed = f"{name}.weight" if len(expected.shape) == 3 and ".experts." in name else name
        stored_name = _OWN_NAMES.get(name) or names.get_name(suffixed, try_suffixes=(".weight", ".bias"))
        assert stored_name is not None, name
        if stored := header.tensors.get(stored_name):
            if stored.shape != expected.shape:
                shapes = f"{list(stored.shape)}, but its metadata implies {list(expected.shape)}"
                raise header.refusal(f"{stored_name} has the shape {shapes}")
            matched[name] = stored_name, expected
        elif not expected.is_optional:
            raise header.refusal(f"it lacks the tensor {stored_name}")
    if others := header.tensors.keys() - {stored_name for stored_name, _ in matched.values()} - _UNUSED:
        raise header.refusal(f"it has the tensor {min(others)}, for which {header.architecture} has no use")
    return matched


def _linear(name: str, outputs: int, inputs: int, *, interleaved: int = 0) -> Tensors:
    return {
        f"{name}.weight": Expected((outputs, inputs), interleaved=interleaved),
        f"{name}.bias": Expected((outputs,), is_optional=True, interleaved=interleaved),
    }


def _ends(config: Any, embedding: str) -> Tensors:
    shape = config.vocab_size, config.hidden_size
    return {f"{embedding}.weight": Expected(shape), "lm_head.weight": Expected(shape, is_optional=True)}


def _mlp(config: Any) -> Tensors:
    width, neurons = config.hidden_size, config.intermediate_size
    inward = _linear("mlp.gate_proj", neurons, width) | _linear("mlp.up_proj", neurons, width)
    return inward | _linear("mlp.down_proj", width, neurons)


def _mixture(config: Any) -> Tensors:
    count, width = config.num_local_experts, config.hidden_size
    neurons = getattr(config, "moe_intermediate_size", config.intermediate_size)
    return {
        "mlp.gate.weight": Expected((count, width)),
        "mlp.experts.gate_proj": Expected((count, neurons, width)),
        "mlp.experts.up_proj": Expected((count, neurons, width)),
        "mlp.experts.down_proj": Expected((count, width, neurons)),
    }


def _decoder(config: Any, *, interleaves: bool = False, norms_heads: bool = False, is_gemma: bool = False) -> Tensors:
    width, head_dim = config.hidden_size, config.head_dim
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    norm = Expected((width,), has_one_added=is_gemma)
    layer = {
        **_linear("self_attn.q_proj", queries, width, interleaved=head_dim * interleaves),
        **_linear("self_attn.k_proj", keys, width, interleaved=head_dim * interleaves),
        **_linear("self_attn.v_proj", keys, width),
        **_linear("self_attn.o_proj", width, queries),
        **(_mixture(config) if hasattr(config, "num_local_experts") else _mlp(config)),
        "input_layernorm.weight": norm,
        "post_attention_layernorm.weight": norm,
    }
    if is_gemma:
        layer |= {f"{side}_feedforward_layernorm.weight": norm for side in ("pre", "post")}
    if norms_heads:
        layer |= {f"self_attn.{part}_norm.weight": norm._replace(shape=(head_dim,)) for part in "qk"}
    layers = _repeated(layer, "model.layers", config.num_hidden_layers)
    return _ends(config, "model.embed_tokens") | layers | {"model.norm.weight": norm}


def _llama(config: Any) -> Tensors:
    divisors = Expected((config.head_dim // 2,), is_optional=True)
    return _decoder(config, interleaves=True) | {"rope_freqs.weight": divisors}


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


_ARCHITECTURES: dict[str, Callable[[Any], Tensors]] = {
    "llama": _llama,
    "qwen2": _decoder,
    "qwen3": lambda config: _decoder(config, norms_heads=True),
    "qwen3moe": lambda config: _decoder(config, norms_heads=True),
    "gemma2": lambda config: _decoder(config, is_gemma=True),
    "gemma3": lambda config: _decoder(config, is_gemma=True, norms_heads=True),
    "gpt2": _gpt2,
    "t5": _t5,
}
