"""Tiny embedders and rerankers, saved by sentence-transformers itself, and texts for them."""

import random

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.tiny import DECODER, byte_level_tokenizer, randomize

WORDS = ["the", "Fox", "jumps", "over", "a", "lazy", "dog", "and", "runs", "into", "green", "Hills", "naïve", "雨", "?"]
POSITIONS = 300
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
_ENCODER = {"hidden_size": 54, "intermediate_size": 71, "num_hidden_layers": 2, "num_attention_heads": 3}
_ENCODER |= {"vocab_size": 40, "pad_token_id": 1, "initializer_range": 0.2}


def texts(count, longest=60, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, longest))) for _ in range(count)]


def word_tokenizer(*, has_types, **settings):
    words = dict.fromkeys([*_SPECIAL, *WORDS, *map(str.lower, WORDS), "query", ":"])
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1" if has_types else "<s> $A </s> </s> $B </s>",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * has_types],
        **dict(zip(("cls_token", "pad_token", "sep_token", "unk_token"), _SPECIAL, strict=True)),
        **{"model_max_length": POSITIONS} | settings,
    )


def save_encoder(folder, model_type, kind=transformers.AutoModel, **values):
    """As transformers alone saves it."""
    positions = POSITIONS if model_type == "bert" else POSITIONS + 2
    config = transformers.AutoConfig.for_model(model_type, **_ENCODER | {"max_position_embeddings": positions} | values)
    torch.manual_seed(0)
    randomize(kind.from_config(config)).save_pretrained(folder)
    word_tokenizer(has_types=model_type == "bert").save_pretrained(folder)
    return folder


def save_decoder(folder, model_type, **values):
    """With no head."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **DECODER | values)
    randomize(transformers.AutoModel.from_config(config)).save_pretrained(folder)
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


def as_embedder(folder, mode="mean", *, dense=None, normalize=True, include_prompt=True, max_length=None, **settings):
    body = modules.Transformer(str(folder), max_seq_length=max_length)
    parts = [body, modules.Pooling(body.get_embedding_dimension(), mode, include_prompt)]
    if dense:
        parts.append(modules.Dense(parts[1].get_embedding_dimension(), dense))
    parts += [modules.Normalize()] * normalize
    SentenceTransformer(modules=parts, device="cpu", **settings).save(str(folder), create_model_card=False)
    return folder


def save_reranker(folder, model_type, **settings):
    """With `settings`, sentence-transformers saves it again with its own files."""
    save_encoder(folder, model_type, transformers.AutoModelForSequenceClassification, num_labels=1)
    if settings:
        CrossEncoder(str(folder), device="cpu", **settings).save(str(folder), create_model_card=False)
    return folder


def embedder(model):
    return SentenceTransformer(str(model), device="cpu")


def reranker(model):
    return CrossEncoder(str(model), device="cpu")
