"""Tiny translation models whose tokenizers are of the real classes, read from SentencePiece files as published."""

import io
import json
import shutil

import sentencepiece
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M100_CODES
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

from tests.support.tiny import with_generation_config

_CORPUS = ["the house is very wonderful", "das Haus ist sehr schön", "la maison est très belle", "дом очень красивый"]
_FAIRSEQ_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
# name: (the tiny checkpoint, its tokenizer_config.json, the file of its SentencePiece model)
KINDS = {
    "mbart-25": ("mbart", {"tokenizer_class": "MBartTokenizer"}, "sentencepiece.bpe.model"),
    "mbart-50": ("mbart", {"tokenizer_class": "MBart50Tokenizer"}, "sentencepiece.bpe.model"),
    "m2m100": ("m2m-100", {"tokenizer_class": "M2M100Tokenizer"}, "sentencepiece.bpe.model"),
    "nllb": ("m2m-100", {"tokenizer_class": "NllbTokenizer"}, "sentencepiece.bpe.model"),
    "nllb-legacy": (
        "m2m-100",
        {"tokenizer_class": "NllbTokenizer", "legacy_behaviour": True},
        "sentencepiece.bpe.model",
    ),
    "mt5": ("mt5", {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}, "spiece.model"),
    "pegasus": ("pegasus", {"tokenizer_class": "PegasusTokenizer"}, "spiece.model"),
}


def save_multilingual(kind, tiny, folder):
    name, settings, filename = KINDS[kind]
    shutil.copytree(tiny(name), folder / "weights", ignore=shutil.ignore_patterns("tokenizer*", "chat_template*"))
    is_fairseq = filename != "spiece.model"
    ids = _FAIRSEQ_IDS if is_fairseq else {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    folder = with_generation_config(folder / "weights", folder / kind, **ids, forced_eos_token_id=None)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | ids))
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS * 9),
        model_writer=pieces,
        vocab_size=100,
        hard_vocab_limit=False,
        model_type="bpe" if name == "m2m-100" else "unigram",
        minloglevel=2,
        **({} if is_fairseq else {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}),
    )
    (folder / filename).write_bytes(pieces.getvalue())
    if kind == "m2m100":
        trained = sentencepiece.SentencePieceProcessor(model_proto=pieces.getvalue())
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *map(trained.id_to_piece, range(3, len(trained)))]
        (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
        settings = settings | {"additional_special_tokens": [f"__{code}__" for code in M2M100_CODES["m2m100"]]}
    elif name == "m2m-100":
        settings = settings | {"additional_special_tokens": NLLB_CODES}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
