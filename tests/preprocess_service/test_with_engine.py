"""Text through both real services."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tandem_client import Client, TandemError
from tests.preprocess_service.helpers import byte_fallback_tokenizer
from tests.support import services
from tests.support.tiny import CONTEXT

TEXT = "ď🔥日本 the end"


@pytest.fixture
def client(pair):
    with Client(pair) as connected:
        yield connected


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny("llama"))


def forcing(prompt, ids):
    """Options under which the model writes exactly `ids`."""
    whole = prompt + ids
    biases = {tuple(whole[1 : end + 1]): 100.0 * end for end in range(len(prompt), len(whole))}
    return {"sequence_bias": biases, "max_new_tokens": len(ids), "eos_token_id": []}


def test_chunks_join_to_the_unary_answer_and_to_the_tokenizers_text(client, tokenizer):
    for seed in range(8):
        options = {"do_sample": True, "seed": seed, "top_k": 0, "max_new_tokens": 40, "num_return_sequences": 2}
        whole = client.generate("the fox", **options)
        assert client.stream("the fox", **options).result().outputs == whole.outputs
        for output in whole.outputs:
            expected = tokenizer.backend_tokenizer.decode(output.token_ids)
            assert output.text == client.detokenize(output.token_ids) == expected


def test_no_chunk_holds_half_a_character(client, tokenizer):
    chunks = [chunk.text for chunk in client.stream([5, 6], **forcing([5, 6], tokenizer(TEXT).input_ids))]
    assert "".join(chunks) == TEXT


def test_a_prompt_that_ends_inside_a_character_leaks_nothing(client, tokenizer):
    ids = tokenizer("ab日c").input_ids
    assert client.stream(ids[:3], **forcing(ids[:3], ids[3:])).result().text == "\ufffd\ufffdc"


@pytest.mark.parametrize(
    ("stop", "expected", "reason"),
    [
        ("🔥日", "ď", "stop_string"),
        ("本 th", "ď🔥日", "stop_string"),
        ("end of it", TEXT, "length"),
        ("fox", TEXT, "length"),
    ],
)
def test_stop_strings(client, tokenizer, stop, expected, reason):
    prompt = tokenizer("the quick fox").input_ids
    result = client.stream(prompt, stop_strings=stop, **forcing(prompt, tokenizer(TEXT).input_ids)).result()
    assert (result.text, result.finish_reason) == (expected, reason)


def test_sentencepiece_spaces_are_those_of_a_decode_of_the_whole(tiny, tmp_path):
    tokenizer = byte_fallback_tokenizer()
    tokenizer.save_pretrained(shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True))
    whole = [tokenizer.bos_token_id] * 2 + tokenizer("the fox  日本 the").input_ids
    with services.serve(tmp_path, eager=True, threads=1, cache_tokens=512) as server, Client(server) as client:
        # The prompt ends before any text, before a space, and inside a word.
        for cut in (2, 3, 5):
            text = client.stream(whole[:cut], **forcing(whole[:cut], whole[cut:])).result().text
            assert tokenizer.decode(whole[:cut], skip_special_tokens=True) + text == "the fox  日本 the"


def test_the_longest_prompt_and_truncation(client):
    result = client.generate([5] * 999, truncate_to=CONTEXT - 1, max_new_tokens=9, eos_token_id=[])
    assert (len(result.token_ids), result.finish_reason) == (1, "length")
    assert (result.usage.prompt_tokens, result.usage.truncated_tokens) == (CONTEXT - 1, 999 - (CONTEXT - 1))


def test_max_length_and_min_length_count_padding_as_generate_does(client, tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"), dtype=torch.float32)
    padded = {"input_ids": torch.tensor([[2, 2, 2, 40, 41]]), "attention_mask": torch.tensor([[0, 0, 0, 1, 1]])}
    # With this bias, the end token comes as soon as it may.
    ends_early = {"eos_token_id": 9, "sequence_bias": {(9,): 100.0}, "min_length": 8, "max_length": 20}
    for options in ({"max_length": 9}, ends_early):
        expected = model.generate(**padded, **options)[0, 5:].tolist()
        assert client.generate(**padded, **options).token_ids == expected
        assert len(expected) == 4
    inputs = client.preprocess(**padded)
    inputs.padding_tokens = -1
    with pytest.raises(TandemError, match=r"inputs\.padding_tokens: got -1"):
        client.generate(inputs)


def test_bad_requests_fail_alone(client):
    options = {"max_new_tokens": 20, "eos_token_id": []}
    prompts = ["the fox", {"prompt_token_ids": [999]}, {"prompt_embeds": np.zeros((1, 3))}, "the dog"]
    first, *bad, last = client.generate_batch(prompts, return_exceptions=True, **options)
    assert [error.field for error in bad] == ["prompt.tokens.ids[0]", "prompt.embeds.shape"]
    assert [first.text, last.text] == [client.generate(text, **options).text for text in ("the fox", "the dog")]
    with pytest.raises(TandemError) as caught:
        client.generate("the fox", do_sample=True, temperature=float("nan"))
    assert caught.value.field == "config.temperature"


def test_stored_inputs_and_no_prompt(client):
    inputs, info = client.preprocess("the fox"), client.info()
    assert inputs.fingerprint == info.fingerprint
    assert client.generate(inputs, max_new_tokens=5).outputs == client.generate("the fox", max_new_tokens=5).outputs
    assert client.generate(max_new_tokens=5).outputs == client.generate([info.bos_token_id], max_new_tokens=5).outputs
    inputs.fingerprint = "another"
    with pytest.raises(TandemError, match="FAILED_PRECONDITION"):
        client.generate(inputs)


def test_the_demo(tiny):
    demo = [sys.executable, Path(__file__).parents[2] / "scripts/demo.py", tiny("llama")]
    env = services.environment({"TANDEM_EAGER": "1", "TANDEM_CACHE_TOKENS": "512"})
    lines = subprocess.run(demo, capture_output=True, env=env, check=True).stdout.splitlines()
    assert b" tokens in " in lines[-4]
    assert b"tandem serve" in lines[-2]
