"""Tiny random-weight GGUF files of the families with recurrent layers."""

import numpy as np

from tests.support.tiny_gguf import HEAD, MIXED, NEURONS, WIDTH, contents, random_rows, with_experts

# A block of 256 inputs holds several value heads, of several groups.
GROUPS, HEADS, KEY, VALUE = 2, 8, 24, 32
# transformers reads these files in fewer types, and needs an expert's gates and values in the same one.
_TYPES = MIXED | {"up": MIXED["gate"], "down": ["Q8_0", "IQ4_NL", "Q4_0"]}


def _add(made, layer, shapes):
    """Each is a type and a shape."""
    rng = np.random.default_rng(layer)
    for name, (kind, *shape) in shapes.items():
        if len(shape) == 2:
            rows = random_rows(rng, kind, *shape)
        else:
            rows = rng.normal("norm" in name, 0.2, shape).astype(np.float32)
        made.tensors[f"blk.{layer}.{name}"] = kind, rows


def _drop_attention(made, layer):
    for part in ("q", "k", "v", "output", "q_norm", "k_norm"):
        del made.tensors[f"blk.{layer}.attn_{part}.weight"]


def qwen3_5(*, has_experts=False):
    """Its second layer has attention. A fourth one predicts further tokens."""
    made = contents("qwen35moe" if has_experts else "qwen35", layers=4, tied=not has_experts, types=_TYPES)
    values, channels = HEADS * VALUE, 2 * GROUPS * KEY + HEADS * VALUE
    for layer in range(4):
        made.tensors[f"blk.{layer}.post_attention_norm.weight"] = made.tensors.pop(f"blk.{layer}.ffn_norm.weight")
        if layer % 2:
            _add(made, layer, {"attn_q.weight": ("Q4_K", 8 * HEAD, WIDTH)})
            continue
        _drop_attention(made, layer)
        kind = "F16" if layer else "Q5_K"
        shapes = {"attn_qkv.weight": (kind, channels, WIDTH), "attn_gate.weight": (kind, values, WIDTH)}
        shapes |= {f"ssm_{part}.weight": ("Q8_0", HEADS, WIDTH) for part in ("alpha", "beta")}
        shapes |= {"ssm_conv1d.weight": ("F32", channels, 4), "ssm_out.weight": (kind, WIDTH, values)}
        _add(made, layer, shapes | {"ssm_dt.bias": ("F32", HEADS), "ssm_norm.weight": ("F32", VALUE)})
        made.tensors[f"blk.{layer}.ssm_a"] = "F32", -np.exp(np.linspace(-5, 0, HEADS, dtype=np.float32))
    _add(made, 3, {"nextn.eh_proj.weight": ("Q8_0", WIDTH, 2 * WIDTH)})
    made.set({"nextn_predict_layers": 1, "full_attention_interval": 2})
    made.set({"rope.dimension_count": HEAD // 4, "rope.dimension_sections": [3, 3, 2, 0]})
    made.set({"ssm.conv_kernel": 4, "ssm.state_size": KEY, "ssm.group_count": GROUPS})
    made.set({"ssm.time_step_rank": HEADS, "ssm.inner_size": values})
    return _with_shared_expert(with_experts(made)) if has_experts else made


def _with_shared_expert(made):
    shapes = {f"ffn_{part}_shexp.weight": ("Q6_K", 64, WIDTH) for part in ("gate", "up")}
    shapes |= {"ffn_down_shexp.weight": ("Q8_0", WIDTH, 64)}
    for layer in range(4):
        # As the converter writes it, or as the quantizer does.
        gate = ("F32", 1, WIDTH) if layer else ("F32", WIDTH)
        _add(made, layer, shapes | {"ffn_gate_inp_shexp.weight": gate})
    sizes = {"expert_feed_forward_length": NEURONS, "expert_shared_feed_forward_length": 64}
    return made.set(sizes | {"feed_forward_length": None})


def lfm2():
    made = contents("lfm2", layers=3, types=_TYPES)
    made.set({"attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 3})
    made.tensors["token_embd_norm.weight"] = made.tensors.pop("output_norm.weight")
    shapes = {"in_proj": ("Q4_K", 3 * WIDTH, WIDTH), "out_proj": ("Q6_K", WIDTH, WIDTH), "conv": ("F32", WIDTH, 3)}
    for layer in (0, 2):
        _drop_attention(made, layer)
        _add(made, layer, {f"shortconv.{name}.weight": each for name, each in shapes.items()})
    return made
