"""Random adapters on real checkpoints, against peft."""

import pytest
import transformers

from tandem_client import Audio, Client
from tests.support import services
from tests.support.adapters import AdaptedOracle, apply_adapter, save_adapter

pytestmark = pytest.mark.slow


def test_whisper(speak, tmp_path):
    name, samples = "openai/whisper-tiny", speak("The weather today is cold and clear.")
    kind = transformers.WhisperForConditionalGeneration
    targets = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2", "proj_out", "embed_tokens"]
    save_adapter(kind.from_pretrained(name), tmp_path, spread=0.02, target_modules=targets, use_dora=True)
    inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(samples, sampling_rate=16000, return_tensors="pt")
    oracle, audio = apply_adapter(kind.from_pretrained(name), tmp_path), Audio(samples, sample_rate=16000)
    with (
        services.serve(name, device="cpu", cache_tokens=8192, adapter=f"tuned={tmp_path}") as address,
        Client(address, model="tuned") as tuned,
        Client(address) as bare,
    ):
        for mode in ({}, {"num_beams": 3}):
            (segments,) = oracle.generate(**inputs, max_new_tokens=20, return_segments=True, **mode)["segments"]
            expected = [token for segment in segments for token in segment["tokens"].tolist()]
            tokens = tuned.generate(audio, max_new_tokens=20, **mode).token_ids
            assert [token for token in tokens if token != oracle.config.eos_token_id] == expected
        scores = [client.generate(audio, max_new_tokens=3, logprobs=0).logprobs[0].logprob for client in (tuned, bare)]
        assert scores[0] != pytest.approx(scores[1], abs=1e-3)


def test_a_language_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    save_adapter(name, tmp_path, spread=0.01, r=16, lora_alpha=32, modules_to_save=["lm_head"])
    oracle = AdaptedOracle(name, tmp_path)
    prompt = oracle.tokenizer.encode("The three largest rivers of Europe are")
    with services.serve(tmp_path, device="cpu", cache_tokens=1024) as address, Client(address) as client:
        for mode in ({}, {"num_beams": 3}, {"do_sample": True, "seed": 1}):
            oracle.check(client.generate(prompt, max_new_tokens=12, **mode), prompt, max_new_tokens=12, **mode)
