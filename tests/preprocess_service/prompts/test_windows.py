"""A long text in windows, against the tokenizer's own answer for all of it."""

import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from preprocess_service.prompts import tokenize, windows

WORDS = ["the", "quick", "brown", "aaaaaaaa", "1234567", "naïve", "日本語", "🙂", "\n\n", "   ", "<s>", "fox,"]


def trained(kind):
    special = {"special_tokens": ["<unk>", "<s>", "</s>"], "vocab_size": 300, "show_progress": False}
    if kind == "wordpiece":
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**special)
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    elif kind == "unigram":
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **special)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        tokenizer, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**special)
        unsplit = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "bytes" else unsplit
    tokenizer.train_from_iterator([" ".join(WORDS)] * 3, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("kind", ["bytes", "unsplit", "unigram", "wordpiece"])
def test_windows_give_the_ids_of_the_whole(kind, monkeypatch):
    for module in (windows, tokenize):
        monkeypatch.setattr(module, "WINDOW_CHARACTERS", 4096)
    monkeypatch.setattr(windows, "_OVERLAP", 1024)
    sizes, encode = [], windows._encode
    monkeypatch.setattr(windows, "_encode", lambda *given: sizes.append(given[-1]) or encode(*given))
    library, rng = trained(kind), random.Random(0)
    ours, prose = tokenize.TextTokenizer(library, 10**6), " ".join(rng.choices(WORDS, k=6000))
    assert ours.ids(prose) == library.encode(prose, add_special_tokens=False)
    assert max(sizes) == 4096
    for text in (prose, "".join(rng.choices(WORDS, k=6000)), prose[:3001] + "a" * 9001 + " " * 5000 + prose[:9000]):
        assert ours.tokenize(text, "text", None, add_special_tokens=True).ids == library.encode(text)
