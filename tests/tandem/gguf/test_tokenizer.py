"""The tokenizer that a file describes gives the ids of the one that it was converted from."""

import io
import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.tokenization_utils_base import generate_merges

from tandem.gguf.header import Header
from tandem.gguf.tokenizer import build_tokenizer
from tandem.gguf.tokens import end_token_ids
from tests.support.tiny_gguf import TEXTS, byte_level_metadata

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def built(metadata):
    stated = {key: value for key, value in metadata.items() if value is not None}
    return build_tokenizer(Header([Path("model.gguf")], {"general.architecture": "llama", **stated}, {}))


def sentencepiece_metadata(model, kind, fillers=0):
    """As llama.cpp's converter describes it. The types of the two formats have the same numbers."""
    proto = ModelProto.FromString(model)
    pieces, normalizer = proto.pieces, proto.normalizer_spec
    values = {
        "model": kind,
        "tokens": [each.piece for each in pieces] + [f"[PAD{len(pieces) + index}]" for index in range(fillers)],
        "scores": [each.score for each in pieces] + [-1e4] * fillers,
        "token_type": [int(each.type) for each in pieces] + [5] * fillers,
        "add_space_prefix": normalizer.add_dummy_prefix,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
        "precompiled_charsmap": list(normalizer.precompiled_charsmap) or None,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def trained(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS * 3),
        model_writer=model,
        model_type="bpe",
        vocab_size=520,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


@pytest.fixture(scope="module")
def smollm2():
    file = hf_hub_download(SMOLLM2, "tokenizer.json")
    return transformers.PreTrainedTokenizerFast(tokenizer_file=file, bos_token="<|im_start|>", eos_token="<|im_end|>")


def test_smollm2(smollm2):
    ours = built(byte_level_metadata(smollm2, "smollm", size=len(smollm2) + 9))
    assert ours(TEXTS).input_ids == smollm2(TEXTS).input_ids
    assert ours.get_vocab() == smollm2.get_vocab()
    assert ours.added_tokens_decoder == smollm2.added_tokens_decoder


@pytest.mark.parametrize("pre", ["gpt-2", "qwen2", "qwen35", "llama-bpe", "lfm2"])
def test_other_ways_to_split_text(smollm2, pre):
    """One vocabulary serves for all. Without its last merges, it has words that no merges lead to."""
    metadata = byte_level_metadata(smollm2, pre)
    del metadata["tokenizer.ggml.merges"][3000:]
    vocab, merges = smollm2.get_vocab(), [tuple(each.split(" ")) for each in metadata["tokenizer.ggml.merges"]]
    kinds = {"qwen2": transformers.Qwen2Tokenizer, "qwen35": transformers.Qwen3_5Tokenizer}
    kind = kinds.get(pre, transformers.GPT2Tokenizer)
    original = kind(vocab=vocab, merges=merges, bos_token="<|im_start|>", eos_token="<|im_end|>")
    if pre in ("llama-bpe", "lfm2"):
        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
        to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        original.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, to_bytes])
        original.backend_tokenizer.model.ignore_merges = original.add_bos_token = True
    assert built(metadata)(TEXTS).input_ids == original(TEXTS).input_ids


def test_gpt_4o_splits_at_capitals_and_keeps_endings():
    """With no merges, a word is one token only because it is in the vocabulary."""
    words = ["camel", "Case", " it's", " THEY'RE", " ", "123", "456", "7", " cafe\u0301", ".\n/", "path"]
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens = ["<|startoftext|>", *(to_bytes.pre_tokenize_str(word)[0][0] for word in words)]
    values = {"model": "gpt2", "pre": "gpt-4o", "tokens": tokens, "merges": [], "bos_token_id": 0}
    ours = built({f"tokenizer.ggml.{key}": value for key, value in values.items()})
    assert ours.encode("".join(words)) == list(range(1, len(tokens)))


def test_the_flags_for_each_end_and_named_templates(smollm2):
    metadata = byte_level_metadata(smollm2, "llama-bpe")
    metadata |= {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True}
    ours = built(metadata | {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"})
    assert ours.encode("fox") == [*smollm2.encode("fox"), smollm2.eos_token_id]
    assert ours.chat_template == {"default": "plain", "tool_use": "tools"}


def test_a_stated_normalizer_wins(smollm2):
    ours = built(byte_level_metadata(smollm2, "smollm") | {"tokenizer.ggml.normalizer.nfc": True})
    assert ours.encode("cafe\u0301") == smollm2.encode("caf\u00e9") != smollm2.encode("cafe\u0301")


def test_an_end_token_that_is_typed_as_text_is_special(smollm2):
    metadata = byte_level_metadata(smollm2, "smollm")
    metadata["tokenizer.ggml.token_type"][smollm2.convert_tokens_to_ids("<|endoftext|>")] = 1
    ours, text = built(metadata), "one<|endoftext|>"
    assert ours.encode(text) == smollm2.encode(text)
    assert ours.decode(ours.encode(text), skip_special_tokens=True) == "one"


@pytest.mark.parametrize(("scheme", "text"), [("first", " a</s>b"), ("always", " a</s> b"), ("never", "a</s>b")])
def test_where_sentencepiece_puts_a_space(scheme, text):
    stated = {"tokenizer.ggml.metaspace.prepend_scheme": scheme, "tokenizer.ggml.add_space_prefix": None}
    ours = built(sentencepiece_metadata(trained(), "llama") | stated)
    assert "".join(ours.tokenize("a</s>b")).replace("▁", " ") == text


@pytest.mark.parametrize("has_scores", [True, False])
def test_llama_2_and_mistral(tmp_path, has_scores):
    model = trained()
    (tmp_path / "tokenizer.model").write_bytes(model)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": True}))
    original, metadata = transformers.LlamaTokenizer.from_pretrained(tmp_path), sentencepiece_metadata(model, "llama")
    if not has_scores:
        metadata["tokenizer.ggml.scores"] = [-1000.0] * len(original)
    ours, texts = built(metadata), [*TEXTS, "<s>one</s> two"]
    assert ours(texts).input_ids == original(texts).input_ids
    assert ours.encode(TEXTS[0]) == sentencepiece.SentencePieceProcessor(model_proto=model).encode(
        TEXTS[0], add_bos=True
    )


def test_gemma():
    model = trained(add_dummy_prefix=False, user_defined_symbols=["\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁", "<table>"])
    metadata = sentencepiece_metadata(model, "llama")
    for index, kind in enumerate(metadata["tokenizer.ggml.token_type"]):
        if kind == 4:
            metadata["tokenizer.ggml.tokens"][index] = metadata["tokenizer.ggml.tokens"][index].replace("▁", " ")
            metadata["tokenizer.ggml.scores"][index] = -1000.0
    original, texts = sentencepiece.SentencePieceProcessor(model_proto=model), [*TEXTS, "a<table>b"]
    assert built(metadata)(texts).input_ids == original.encode(texts, add_bos=True)


def test_gemma4():
    model = trained(add_dummy_prefix=False, user_defined_symbols=["\n", "\n\n", "<table>"])
    metadata = sentencepiece_metadata(model, "gemma4")
    tokens, scores = metadata["tokenizer.ggml.tokens"], metadata.pop("tokenizer.ggml.scores")
    merges = generate_merges({text: at for at, text in enumerate(tokens)}, dict(zip(tokens, scores, strict=True)))
    metadata["tokenizer.ggml.merges"] = [" ".join(merge) for merge in merges]
    metadata |= {f"tokenizer.ggml.{role}_token_id": at for at, role in enumerate(("unknown", "bos", "eos"))}
    original, texts = sentencepiece.SentencePieceProcessor(model_proto=model), [*TEXTS, "a<table>b"]
    ours = built(metadata)
    assert ours(texts).input_ids == original.encode(texts, add_bos=True)
    assert len(ours) == len(tokens)


@pytest.mark.parametrize(
    ("tokens", "ends"), [(["a", "<|end|>", "<|call|>"], [1]), (["a", "<|end|>", "<|call|>", "<|return|>"], [2, 3])]
)
def test_the_end_of_a_message_does_not_end_an_answer_of_gpt_oss(tokens, ends):
    assert end_token_ids(Header([Path("model.gguf")], {"tokenizer.ggml.tokens": tokens}, {})) == ends


def test_t5():
    model = Path(hf_hub_download("google-t5/t5-small", "spiece.model")).read_bytes()
    original = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    ours, texts = built(sentencepiece_metadata(model, "t5", 128)), [*TEXTS, "a <extra_id_0> b<extra_id_99></s>"]
    assert ours(texts).input_ids == original(texts).input_ids
    assert ours.get_vocab() == original.get_vocab()
