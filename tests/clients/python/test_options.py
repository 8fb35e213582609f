"""The keywords of generate(), as the engine receives them."""

import numpy as np
import pytest
import torch
import transformers

from tandem.options.codec import TYPES
from tandem.v1.config_pb2 import GenerationConfig
from tandem.v1.outputs_pb2 import OutputOptions
from tandem_client import Client, Options, Plugin

SCALARS = {
    **dict.fromkeys(["max_new_tokens", "min_new_tokens", "max_length", "min_length", "top_k", "seed"], 0),
    **dict.fromkeys(["num_return_sequences", "num_beams", "num_assistant_tokens", "prompt_lookup_num_tokens"], 2),
    **dict.fromkeys(["max_matching_ngram_size", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 3),
    **dict.fromkeys(["max_time", "temperature", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff"], 0.25),
    **dict.fromkeys(["eta_cutoff", "length_penalty", "assistant_confidence_threshold", "guidance_scale"], 0.5),
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty", "presence_penalty", "frequency_penalty"], 1),
    **dict.fromkeys(["do_sample", "use_assistant", "renormalize_logits"], True),
    **dict.fromkeys(["remove_invalid_values", "use_cache", "use_model_defaults"], False),
    "decoder_start_token_id": 4,
}
BIASES = {"values": [{"ids": [1, 2], "bias": -1.5}, {"ids": [3], "bias": float("-inf")}]}
PLUGINS = [{"name": "a"}, {"name": "b", "arguments": '{"z": 10, "a": 1}'}]


class Schema:
    @staticmethod
    def model_json_schema():
        return {"type": "integer"}


# (keywords, the config that they make)
FORMS = [
    ({"target_language": "de"}, {"target_language": "de"}),
    (SCALARS, SCALARS),
    ({"top_k": None, "pad_token_id": 2, "output_scores": False, "return_dict_in_generate": True}, {}),
    (
        {"top_k": np.int64(4), "top_p": np.float32(0.5), "seed": 2**32 - 1},
        {"top_k": 4, "top_p": 0.5, "seed": 2**32 - 1},
    ),
    ({"eos_token_id": 7}, {"eos_token_id": {"ids": [7]}}),
    ({"eos_token_id": torch.tensor([7, 8])}, {"eos_token_id": {"ids": [7, 8]}}),
    ({"eos_token_id": [], "stop_strings": []}, {"eos_token_id": {}, "stop_strings": {}}),
    ({"stop_strings": "end"}, {"stop_strings": {"values": ["end"]}}),
    ({"early_stopping": True}, {"early_stopping": "EARLY_STOPPING_WHEN_FULL"}),
    ({"early_stopping": False}, {"early_stopping": "EARLY_STOPPING_HEURISTIC"}),
    ({"early_stopping": "never"}, {"early_stopping": "EARLY_STOPPING_NEVER"}),
    ({"sequence_bias": {(1, 2): -1.5, 3: float("-inf")}}, {"sequence_bias": BIASES}),
    ({"sequence_bias": [[[1, 2], -1.5], [[3], float("-inf")]]}, {"sequence_bias": BIASES}),
    ({"bad_words_ids": [[1], [2, 3]]}, {"bad_words_ids": {"values": [{"ids": [1]}, {"ids": [2, 3]}]}}),
    (
        {
            "suppress_tokens": range(2),
            "begin_suppress_tokens": (4,),
            "forced_bos_token_id": 0,
            "forced_eos_token_id": [1],
        },
        {
            "suppress_tokens": {"ids": [0, 1]},
            "begin_suppress_tokens": {"ids": [4]},
            "forced_bos_token_id": {"ids": [0]},
            "forced_eos_token_id": {"ids": [1]},
        },
    ),
    (
        {"exponential_decay_length_penalty": (3, 1.5)},
        {"exponential_decay_length_penalty": {"start_index": 3, "decay_factor": 1.5}},
    ),
    ({"json_schema": {"type": "integer"}}, {"constraint": {"json_schema": '{"type": "integer"}'}}),
    ({"json_schema": Schema}, {"constraint": {"json_schema": '{"type": "integer"}'}}),
    ({"regex": ""}, {"constraint": {"regex": ""}}),
    ({"grammar": 'start: "a"'}, {"constraint": {"grammar": 'start: "a"'}}),
    ({"choices": ["a", "b"]}, {"constraint": {"choices": {"values": ["a", "b"]}}}),
    ({"logits_processor": ["a", Plugin("b", {"z": 10, "a": 1})]}, {"logits_processors": PLUGINS}),
    ({"stopping_criteria": ("b", {"z": 10, "a": 1})}, {"stopping_criteria": PLUGINS[1:]}),
    ({"custom_generate": "a"}, {"custom_generate": PLUGINS[0]}),
    (
        {"language": "de", "task": "translate", "return_timestamps": True},
        {"transcription": {"language": "de", "translate": True, "return_timestamps": True}},
    ),
    (
        {"language": "de"},
        {"transcription": {"language": "de", "use_default_task": True, "use_default_timestamps": True}},
    ),
    ({"task": "transcribe", "return_timestamps": False}, {"transcription": {}}),
    (
        {"generation_config": transformers.GenerationConfig(num_beams=3, max_length=9, bos_token_id=1), "num_beams": 2},
        {"num_beams": 2, "max_length": 9},
    ),
]


@pytest.fixture
def client(front):
    with Client(front) as connected:
        yield connected


def test_the_forms_and_the_types_cover_the_schema():
    fields = set(GenerationConfig.DESCRIPTOR.fields_by_name)
    assert {TYPES[name] for _, config in FORMS for name in config} == set(TYPES.values())
    fields |= set(OutputOptions.DESCRIPTOR.fields_by_name)
    assert fields - set(Options.__annotations__) == {"constraint", "transcription"}


@pytest.mark.parametrize(("keywords", "config"), FORMS, ids=[next(iter(keywords)) for keywords, _ in FORMS])
def test_keywords_reach_the_engine_and_the_results_config_can_be_sent_again(client, engine, keywords, config):
    result = client.generate("the fox", **keywords)
    assert engine.next().request.config == GenerationConfig(**config)
    client.generate("the fox", **result.config)
    assert engine.next().request.config == GenerationConfig(**config)


def test_output_options(client, engine):
    options = {"logprobs": 0, "prompt_logprobs": 2}
    options |= dict.fromkeys(["include_stop_string", "keep_special_tokens", "processed_logprobs"], True)
    assert client.generate("the fox", request_id="mine", **options).request_id == "mine"
    assert engine.next().request.output == OutputOptions(**options)


def test_negative_prompts(client, engine):
    dog = client.preprocess("dog", cache_salt="s")
    ids = list(dog.decoder_only.prompt_token_ids)
    padded = {"negative_prompt_ids": [[2, *ids]], "negative_prompt_attention_mask": [[0] + [1] * len(ids)]}
    for keywords in ({"negative_prompt": "dog"}, {"negative_prompt": dog}, {"negative_prompt_ids": ids}, padded):
        client.generate("the fox", cache_salt="s", **keywords)
        assert engine.next().request.negative_inputs.decoder_only == dog.decoder_only


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"temprature": 1}, TypeError, "did you mean temperature"),
        ({"max_tokens": 1}, TypeError, "did you mean max_new_tokens"),
        ({"token_healing": True}, TypeError, "cannot be served"),
        ({"assistant_model": object()}, TypeError, "--assistant-model"),
        ({"logits_processor": [lambda ids, scores: scores]}, TypeError, "name of a plugin"),
        ({"generation_config": {"penalty_alpha": 0.6}}, TypeError, "penalty_alpha"),
        ({"top_k": 1.5}, TypeError, "top_k must be an integer"),
        ({"top_k": True}, TypeError, "top_k must be an integer"),
        ({"do_sample": "no"}, TypeError, "do_sample must be True or False"),
        ({"seed": -1}, ValueError, "seed must be 0 to 4294967295"),
        ({"max_new_tokens": 2**31}, ValueError, "max_new_tokens"),
        ({"early_stopping": "always"}, ValueError, "never"),
        ({"bad_words_ids": [1, 2]}, TypeError, "bad_words_ids"),
        ({"sequence_bias": [1, 2]}, TypeError, "sequence_bias"),
        ({"choices": "abc"}, TypeError, "list of strings"),
        ({"regex": "a", "choices": ["a"]}, ValueError, "one constraint"),
        ({"task": "sing"}, ValueError, "translate"),
        ({"stop_strings": "\ud800"}, ValueError, "surrogate"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"negative_prompt": "a", "negative_prompt_ids": [1]}, ValueError, "one of"),
    ],
)
def test_bad_keywords_raise_before_anything_is_sent(client, keywords, error, words):
    with pytest.raises(error, match=words):
        client.generate("the fox", **keywords)
