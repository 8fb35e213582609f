"""Tiny random-weight checkpoints, made without a download. Their odd widths catch kernels that assume round ones."""

import importlib
import json
import shutil
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

BOS, EOS, PAD = 0, 1, 2
VOCAB_SIZE = 331
IMAGE = 330
CONTEXT = 256
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_CORPUS = "the quick brown fox jumps over the lazy dog and then the other dogs run into the green hills with true joy"

_SPECIAL = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
DECODER = _SPECIAL | {
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,
}


def _rope(kind, **values):
    return DECODER | {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, "factor": 4.0, **values}}


_SHORT = {"original_max_position_embeddings": 64}
_GPT = _SPECIAL | {"n_embd": 60, "n_layer": 2, "n_head": 3, "n_positions": CONTEXT, "initializer_range": 0.2}
_MIXED = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = DECODER | _MIXED | {"head_dim": 18, "query_pre_attn_scalar": 24}
_GEMMA3_LAYERS = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
}
# name: (model type, configuration, the type that the weights are stored in)
CAUSAL = {
    "llama": ("llama", DECODER | {"tie_word_embeddings": True}, torch.bfloat16),
    "llama-draft": ("llama", DECODER | {"num_hidden_layers": 1, "hidden_size": 48}, torch.float32),
    "llama-biased": ("llama", DECODER | {"attention_bias": True, "mlp_bias": True}, torch.float16),
    "llama3-rope": ("llama", _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT), torch.float32),
    "yarn-rope": ("llama", _rope("yarn", **_SHORT), torch.bfloat16),
    "linear-rope": ("llama", _rope("linear"), torch.bfloat16),
    "dynamic-rope": ("llama", _rope("dynamic"), torch.bfloat16),
    "mistral": ("mistral", DECODER | {"sliding_window": 21, "head_dim": 80}, torch.bfloat16),
    "qwen2": (
        "qwen2",
        DECODER | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        torch.bfloat16,
    ),
    "qwen3": ("qwen3", DECODER | {"head_dim": 22, "num_key_value_heads": 6}, torch.bfloat16),
    # Saved with the model type `mistral`, which transformers reads as this one.
    "ministral": ("ministral", DECODER | _MIXED | {"head_dim": 12}, torch.float32),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 7.0}, torch.float32),
    "gemma3": ("gemma3_text", _GEMMA | _GEMMA3_LAYERS, torch.bfloat16),
    "gpt2": ("gpt2", _GPT, torch.float32),
}


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 41}
_FALCON = _SPECIAL | {"hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 6, "initializer_range": 0.2}
# Families with no file of their own.
GENERIC = {
    "gpt-neox": ("gpt_neox", DECODER, torch.float16),
    "gpt-j": ("gptj", _GPT | {"rotary_dim": 8}, torch.float32),
    "gpt-bigcode": ("gpt_bigcode", _GPT, torch.float32),
    "phi": ("phi", DECODER, torch.float16),
    "phi3": ("phi3", DECODER | {"sliding_window": 13}, torch.bfloat16),
    "olmo2": ("olmo2", DECODER, torch.bfloat16),
    "granite": ("granite", DECODER | {"embedding_multiplier": 3.0, "logits_scaling": 0.5}, torch.bfloat16),
    "granitemoe": ("granitemoe", DECODER | {"num_experts_per_tok": 2, "num_local_experts": 4}, torch.bfloat16),
    "qwen2-moe": ("qwen2_moe", DECODER | _EXPERTS | {"shared_expert_intermediate_size": 29}, torch.float32),
}
_T5 = _SPECIAL | {"d_model": 52, "d_kv": 10, "d_ff": 75, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 3}
_T5 |= {"decoder_start_token_id": PAD, "relative_attention_max_distance": 40, "n_positions": CONTEXT}
_BART = _SPECIAL | {"d_model": 60, "encoder_layers": 3, "decoder_layers": 2, "init_std": 0.2}
_BART |= {"encoder_attention_heads": 3, "decoder_attention_heads": 3, "encoder_ffn_dim": 77, "decoder_ffn_dim": 85}
_POSITIONS = {"max_position_embeddings": CONTEXT}
ENCODER_DECODER = {
    "t5": ("t5", _T5 | {"initializer_factor": 2.0}, torch.float32),
    "flan-t5": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, torch.bfloat16),
    "bart": ("bart", _BART | _POSITIONS | {"decoder_start_token_id": EOS, "forced_eos_token_id": EOS}, torch.float32),
    "marian": (
        "marian",
        _BART | _POSITIONS | {"decoder_start_token_id": PAD, "scale_embedding": True, "activation_function": "swish"},
        torch.float32,
    ),
}
_OTHERS = {
    "t5-draft": ("t5", _T5 | {"num_layers": 1, "num_decoder_layers": 1}, torch.float32),
    # Wide enough for sampling to narrow its rows.
    "llama-wide": ("llama", DECODER | {"vocab_size": 4099}, torch.bfloat16),
    # Its KV heads do not divide evenly between two ranks.
    "llama-uneven": (
        "llama",
        DECODER | {"num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True},
        torch.float32,
    ),
    "llama-long": ("llama", DECODER | {"max_position_embeddings": 1024}, torch.bfloat16),
    # As in the real ones, five layers in six have a window.
    "gemma3-long": (
        "gemma3_text",
        DECODER | {"head_dim": 16, "num_hidden_layers": 6, "sliding_window": 64, "max_position_embeddings": 2048},
        torch.bfloat16,
    ),
    "idefics3": (
        "idefics3",
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 16}
            | {"num_attention_heads": 2, "patch_size": 4},
            "image_token_id": IMAGE,
            "pad_token_id": PAD,
        },
        torch.float32,
    ),
    "mamba": ("mamba", _SPECIAL | {"hidden_size": 16, "num_hidden_layers": 1}, torch.float32),
    "falcon-alibi": ("falcon", _FALCON | {"alibi": True}, torch.float32),
    "bert": ("bert", DECODER, torch.float32),
    "bloom": ("bloom", _SPECIAL | {"hidden_size": 16, "n_layer": 1, "n_head": 2}, torch.float32),
}


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 20,
        special_tokens=["<s>", "</s>", "<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=CHAT_TEMPLATE
    )


def randomize(model):
    """Biases start at zero and norms at one, which would hide a kernel that forgot them."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
        # So does the pad token's embedding, after which all logits would tie.
        table = model.get_input_embeddings().weight
        table[PAD] = table.std() * torch.randn_like(table[PAD])
    return model


def save_tiny(name, folder):
    """`name` is in one of the tables above, or in the SHAPES of a file in shapes/, which may have its own `save`."""
    for path in sorted((Path(__file__).parent / "shapes").glob("*.py")):
        module = importlib.import_module(f"tests.support.shapes.{path.stem}")
        if name in module.SHAPES:
            return getattr(module, "save", save_shape)(name, module.SHAPES[name], folder)
    return save_shape(name, (CAUSAL | GENERIC | ENCODER_DECODER | _OTHERS)[name], folder)


def save_shape(name, shape, folder, adjust=lambda model: None):
    model_type, values, dtype = shape
    config = transformers.AutoConfig.for_model(model_type, **values)
    has_encoder = getattr(config, "is_encoder_decoder", False)
    torch.manual_seed(0)
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = (transformers.AutoModelForImageTextToText if name == "idefics3" else kind).from_config(config)
    if name == "marian":
        model.final_logits_bias.normal_()
    adjust(model)
    # The small shard size spreads every model over several files.
    randomize(model).to(dtype).save_pretrained(folder, max_shard_size="100KB")
    byte_level_tokenizer().save_pretrained(folder)
    if name == "ministral":
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "mistral"}))
    return folder


def with_generation_config(source, folder, **values):
    """A copy of a checkpoint whose generation_config.json has these values too."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values | {"_from_model_config": False}))
    return folder
