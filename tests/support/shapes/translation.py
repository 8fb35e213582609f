"""mT5, mBART, M2M100 and Pegasus."""

import torch
import transformers

from tests.support.tiny import ENCODER_DECODER, byte_level_tokenizer, randomize

_T5 = {name: value for name, value in ENCODER_DECODER["t5"][1].items() if name != "n_positions"}
_BART = ENCODER_DECODER["bart"][1] | {"scale_embedding": True, "activation_function": "relu", "init_std": 0.1}
_ODD = {"d_model": 57}
SHAPES = {
    "mt5": ("mt5", _T5 | {"initializer_factor": 1.0}, torch.float32),
    "mbart": ("mbart", _BART | {"activation_function": "gelu"}, torch.float16),
    "mbart-untied": ("mbart", _BART | {"tie_word_embeddings": False}, torch.float32),
    "m2m-100": ("m2m_100", _BART | _ODD, torch.float32),
    "pegasus": ("pegasus", _BART | _ODD, torch.bfloat16),
}


def save(name, shape, folder):
    model_type, values, dtype = shape
    torch.manual_seed(0)
    model = randomize(
        transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(model_type, **values))
    )
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    # The published mT5s have a head of their own, which transformers' configuration calls tied. A tied head
    # would also make a random model repeat its last token.
    if name != "pegasus":
        model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.lm_head.weight))
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB")
    byte_level_tokenizer().save_pretrained(folder)
    return folder
