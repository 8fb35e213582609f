"""Tiny random-weight checkpoints, made without a download. Their odd widths catch kernels that assume round ones."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

BOS, EOS, PAD = 0, 1, 2
VOCAB_SIZE = 331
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
    "gpt2": (
        "gpt2",
        _SPECIAL | {"n_embd": 60, "n_layer": 2, "n_head": 3, "n_positions": CONTEXT, "initializer_range": 0.2},
        torch.float32,
    ),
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
    return model


def save_causal(name, folder):
    model_type, values, dtype = CAUSAL[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **values))
    # The small shard size spreads every model over several files.
    randomize(model).to(dtype).save_pretrained(folder, max_shard_size="100KB")
    byte_level_tokenizer().save_pretrained(folder)
    return folder
