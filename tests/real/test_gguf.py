"""Files from llama.cpp's own converter and quantizer, which the benchmark's setup fetches and builds."""

import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks.peers import setup
from tandem.checkpoint import find_checkpoint
from tandem.vocabulary import load_vocabulary
from tandem_client import Client
from tests.engine_service.weights.gguf.test_families import LINEAR, LLAMA3, YARN, assert_same_logprobs, cases_for
from tests.support import services, tiny
from tests.support.calls import generate_at_once
from tests.support.engines import start_engine
from tests.support.family_checks import check_all
from tests.support.oracle import Oracle
from tests.support.tiny_gguf import TEXTS, GgufOracle

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def convert(folder, file):
    script = setup._llama_cpp_source() / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, script, folder, "--outtype", "f32", "--outfile", file], check=True)
    return file


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "Q2_K", "IQ4_XS", "IQ3_S"])
def test_exact_gives_the_tokens_of_transformers_on_the_same_file(kind):
    file = Path(setup.gguf_file(SMOLLM2, kind))
    oracle = GgufOracle(file, transformers.AutoTokenizer.from_pretrained(SMOLLM2))
    prompt, ends = oracle.tokenizer.encode(TEXTS[0]), {"eos_token_id": [2, 0]}
    modes = [{}, {"do_sample": True, "seed": 3}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}]
    with start_engine(file, precision="exact") as engine:
        check_all(engine, oracle, [(prompt, {"max_new_tokens": 10, **ends, **mode}) for mode in modes])
        assert_same_logprobs(engine, oracle, prompt)


def test_the_default_answers_a_chat_with_the_same_bits_in_any_batch():
    file, original = setup.gguf_file(SMOLLM2, "Q4_K_M"), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    options = {"max_new_tokens": 60, "logprobs": 2, "use_cache": False}
    with services.serve(file, device="cpu", cache_tokens=2048) as server, Client(server) as client:
        alone = client.generate(CHAT, **options)
        assert "Paris" in alone.text
        assert alone.usage.prompt_tokens == len(
            original.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
        )
        together = generate_at_once(client, [(prompt, options) for prompt in (*TEXTS[:3], CHAT)])
        assert together[-1].outputs == alone.outputs


def test_a_file_has_the_vocabulary_of_its_original():
    both = [find_checkpoint(name, weights=False) for name in (setup.gguf_file(SMOLLM2, "F16"), SMOLLM2)]
    ours, theirs = (load_vocabulary(each, each.load_tokenizer()) for each in both)
    assert ours == theirs


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "distilbert/distilgpt2"])
def test_a_converted_model_gives_the_tokens_of_its_original(name, tmp_path):
    oracle = Oracle(name)
    if oracle.has_encoder:
        folder = Path(hf_hub_download(name, "spiece.model")).parent
    else:
        # The converter fails on the attention masks that the hub's copy holds.
        oracle.model.save_pretrained(folder := tmp_path / "model")
        oracle.tokenizer.save_pretrained(folder)
    file = convert(folder, tmp_path / "model.gguf")
    assert (
        find_checkpoint(str(file), weights=False).load_tokenizer()(TEXTS).input_ids == oracle.tokenizer(TEXTS).input_ids
    )
    prompt = oracle.tokenizer.encode(f"translate English to German: {TEXTS[0]}")
    with start_engine(file) as engine:
        check_all(engine, oracle, [(prompt, {"max_new_tokens": 12, "num_beams": beams}) for beams in (1, 3)])
        assert_same_logprobs(engine, oracle, prompt)


_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 11}
_GEMMA3_ROPE = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 2e3}}
RANDOM = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "head_dim": 16},
    "mistral": {"sliding_window": None, "head_dim": 32},
    "qwen2": {"rope_parameters": YARN | {"attention_factor": 1.3}},
    "qwen3": {"head_dim": 22, "tie_word_embeddings": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 7.0},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 7, "rope_parameters": _GEMMA3_ROPE},
}


@pytest.mark.parametrize("model_type", RANDOM)
def test_a_converted_family_gives_the_logits_of_its_original(model_type, tmp_path):
    """The converter, and not these tests, decides how each convention and setting is written."""
    config, folder = transformers.AutoConfig.for_model(model_type, **tiny.DECODER | RANDOM[model_type]), tmp_path / "m"
    torch.manual_seed(0)
    tiny.randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tiny.byte_level_tokenizer().save_pretrained(folder)
    oracle = Oracle(folder)
    # The converter refuses a byte-level tokenizer that it does not know.
    for file in folder.glob("tokenizer*"):
        file.unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix=folder / "tokenizer", model_type="bpe", vocab_size=tiny.VOCAB_SIZE
    )
    file = convert(folder, tmp_path / "model.gguf")
    oracle.tokenizer.save_pretrained(tmp_path / "tokenizer")
    with start_engine(file, tokenizer=str(tmp_path / "tokenizer")) as engine:
        assert_same_logprobs(engine, oracle, cases_for(oracle)[-1][0])


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm", "qwen2", "refact", "starcoder"])
def test_the_vocabularies_that_llama_cpp_is_tested_on(name):
    file = setup._llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    cases = dict(zip(texts, Path(f"{file}.out").read_text().split("\n"), strict=True))
    tokenizer = find_checkpoint(str(file), weights=False).load_tokenizer()
    assert len(cases) > 40
    for text, ids in cases.items():
        # transformers puts no space before a text that has one, and SentencePiece does.
        if not (name == "llama-spm" and text.startswith(" ")):
            assert tokenizer.encode(text, add_special_tokens=False) == [int(each) for each in ids.split()], text
