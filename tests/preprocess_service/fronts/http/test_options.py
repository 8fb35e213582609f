"""The decoding fields of a JSON body."""

import pytest

from preprocess_service.fronts.http.bodies import validate
from preprocess_service.fronts.http.options import DecodingBody
from preprocess_service.fronts.http.translation import Translation
from tandem.errors import FieldError
from tandem.v1.config_pb2 import GenerationConfig


def config_of(body):
    validate(DecodingBody, body).read_config(translation := Translation())
    return translation.request.config


@pytest.mark.parametrize(
    ("body", "config"),
    [
        ({"max_tokens": 5.0, "top_k": "7", "top_p": "0.5"}, {"max_new_tokens": 5, "top_k": 7, "top_p": 0.5}),
        ({"seed": -1, "early_stopping": 1}, {"seed": 2**32 - 1, "early_stopping": "EARLY_STOPPING_WHEN_FULL"}),
        ({"logit_bias": {"4": -100}}, {"sequence_bias": {"values": [{"ids": [4], "bias": -100}]}}),
        ({"stop": "7", "ignore_eos": True}, {"stop_strings": {"values": ["7"]}, "eos_token_id": {}}),
        ({"choices": "a"}, {"constraint": {"choices": {"values": ["a"]}}}),
        ({"json_schema": {"type": "null"}}, {"constraint": {"json_schema": '{"type": "null"}'}}),
        ({"constraint": {"regex": "a"}}, {"constraint": {"regex": "a"}}),
        ({"constraint": {"choices": {"values": ["a"]}}}, {"constraint": {"choices": {"values": ["a"]}}}),
        (
            {"task": "transcribe", "transcription": {"translate": True}},
            {"transcription": {}},
        ),
        (
            {"logits_processors": ["a", {"name": "b", "arguments": {"c": 1}}]},
            {"logits_processors": [{"name": "a"}, {"name": "b", "arguments": '{"c": 1}'}]},
        ),
        (
            {"language": "de", "transcription": {"translate": True}},
            {"transcription": {"language": "de", "translate": True}},
        ),
        ({"task": "transcribe"}, {"transcription": {"use_default_timestamps": True}}),
    ],
)
def test_forms(body, config):
    assert config_of(body) == GenerationConfig(**config)


@pytest.mark.parametrize(
    "body",
    [
        {"top_k": True},
        {"top_k": 1.5},
        {"top_p": 10**400},
        {"do_sample": 1},
        {"logit_bias": {"a": 1}},
        {"early_stopping": []},
        {"custom_generate": {"arguments": {}}},
        {"constraint": {"regex": "a"}, "grammar": "b"},
        {"constraint": {}},
        {"regex": "a", "choices": ["b"]},
        {"ignore_eos": True, "eos_token_id": 1},
    ],
)
def test_a_fault_names_the_last_field(body):
    with pytest.raises(FieldError) as caught:
        config_of(body)
    assert caught.value.field == list(body)[-1]
