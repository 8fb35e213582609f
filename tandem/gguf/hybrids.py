"""The configurations of the families with recurrent layers."""

from tandem.gguf.decoders import attention, experts
from tandem.gguf.settings import Settings, Values


def qwen3_5(settings: Settings) -> Values:
    size = settings.positive("feed_forward_length")
    return _delta_rule(settings) | {"model_type": "qwen3_5_text", "intermediate_size": size}


def qwen3_5_moe(settings: Settings) -> Values:
    # Some files state the size of an MLP, though no layer has one.
    settings.get("feed_forward_length", int, 0)
    return _delta_rule(settings) | {
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": settings.positive("expert_feed_forward_length"),
        "shared_expert_intermediate_size": settings.positive("expert_shared_feed_forward_length"),
        **experts(settings, "num_experts"),
    }


def _delta_rule(settings: Settings) -> Values:
    # These predict further tokens. As in transformers, they are not run.
    predicting = settings.get("nextn_predict_layers", int, 0)
    if not 0 <= predicting < (stated := settings.positive("block_count")):
        raise settings.refusal("nextn_predict_layers", f"is {predicting}, of {stated} layers")
    layers = settings.layers(spare=predicting)
    interval = settings.positive("full_attention_interval", int, 4)
    recurs = [(layer + 1) % interval != 0 for layer in range(layers)]
    if settings.is_list("attention.recurrent_layers"):
        recurs = settings.each_layer("attention.recurrent_layers", bool, layers + predicting)[:layers]

    groups, heads, width = map(settings.positive, ("ssm.group_count", "ssm.time_step_rank", "ssm.inner_size"))
    if heads % groups or width % heads:
        raise settings.refusal("ssm.time_step_rank", f"is {heads}, for {groups} key heads and {width} values")
    sections = settings.get_list("rope.dimension_sections", int)
    if len(sections) < 3 or min(sections) < 0 or any(sections[3:]):
        raise settings.refusal("rope.dimension_sections", f"is {sections!r:.60}, and must have three axes")
    values = attention(settings, partial=True)
    return values | {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
        "rope_parameters": values["rope_parameters"] | {"mrope_section": sections[:3], "mrope_interleaved": True},
        "linear_conv_kernel_dim": settings.positive("ssm.conv_kernel"),
        "linear_num_key_heads": groups,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": settings.positive("ssm.state_size"),
        "linear_value_head_dim": width // heads,
    }


def lfm2(settings: Settings) -> Values:
    """A layer with no KV heads is a convolution."""
    layers = settings.layers()
    kv_heads = settings.each_layer("attention.head_count_kv", int, layers)
    values = attention(settings, settings.only("attention.head_count_kv", filter(None, kv_heads), "attention"))
    values["norm_eps"] = values.pop("rms_norm_eps")
    return values | {
        "model_type": "lfm2",
        "num_hidden_layers": layers,
        "layer_types": ["full_attention" if each else "conv" for each in kv_heads],
        "intermediate_size": settings.positive("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": settings.positive("shortconv.l_cache"),
    }
