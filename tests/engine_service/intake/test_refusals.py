"""A bad request gets an error that names the field, and harms no other."""

import math

import grpc
import numpy as np
import pytest

from tandem.tensors import encode_tensor
from tandem.v1.config_pb2 import GenerationConfig
from tandem.v1.inputs_pb2 import MODALITY_IMAGE, ProcessorInputs, Tensor
from tests.support.engines import token_inputs
from tests.support.tiny import CONTEXT, VOCAB_SIZE

PROMPT = [40, 41, 42]
IDS = "inputs.decoder_only.prompt_token_ids"
EMBEDS = "inputs.decoder_only.prompt_embeds"
SAMPLE = {"do_sample": True}


def embeds(array, **fields):
    tensor = array if isinstance(array, Tensor) else encode_tensor(np.asarray(array))
    return ProcessorInputs(decoder_only={"prompt_embeds": tensor, **fields})


ROWS = embeds(np.ones((3, 72)))
BAD_INPUTS = [
    (ProcessorInputs(), "inputs: got no inputs"),
    ([], f"{IDS}: got 0 tokens"),
    ([5, -1], f"{IDS}: got token id -1; ids must be from 0 to {VOCAB_SIZE - 1}"),
    ([VOCAB_SIZE], f"{IDS}: got token id {VOCAB_SIZE}"),
    ([5] * CONTEXT, f"{IDS}: got {CONTEXT} tokens; must be from 1 to {CONTEXT - 1}"),
    (token_inputs(PROMPT, position_ids=[0, 1]), "inputs.decoder_only.position_ids: got 2 values"),
    (token_inputs(PROMPT, position_ids=[0, 1, CONTEXT]), f"inputs.decoder_only.position_ids: got {CONTEXT}"),
    (token_inputs(PROMPT, position_ids=[0, -1, 2]), "inputs.decoder_only.position_ids: got -1"),
    (token_inputs(PROMPT, token_type_ids=[0, 1, 1]), "inputs.decoder_only.token_type_ids: are set, but"),
    (token_inputs(PROMPT, multi_modal_data=[{"modality": MODALITY_IMAGE}]), "inputs.decoder_only.multi_modal_data"),
    (token_inputs(PROMPT, has_encoder=True), "inputs: got encoder_decoder; this model takes decoder_only"),
    (embeds(np.ones(72)), f"{EMBEDS}: got float32 of shape [72]; must be floats of shape [length, 72]"),
    (embeds(np.ones((3, 71))), f"{EMBEDS}: got float32 of shape [3, 71]"),
    (embeds(np.ones((3, 72), np.int32)), f"{EMBEDS}: got int32"),
    (embeds(np.ones((CONTEXT, 72))), f"{EMBEDS}: got {CONTEXT} tokens"),
    (embeds(np.full((3, 72), np.nan)), f"{EMBEDS}.data: holds NaN or infinity"),
    (embeds(Tensor(dtype="DATA_TYPE_FLOAT32", shape=[3, 72], data=b"1234")), f"{EMBEDS}.data: got 4 bytes"),
    (embeds(np.ones((3, 72)), prompt_token_ids=PROMPT), f"{EMBEDS}: cannot be combined"),
]
BAD_OPTIONS = [
    *(
        ({name: [wrong]}, f"config.{name}: got token id {wrong}")
        for wrong in (-1, VOCAB_SIZE)
        for name in (
            "eos_token_id",
            "suppress_tokens",
            "begin_suppress_tokens",
            "forced_bos_token_id",
            "forced_eos_token_id",
        )
    ),
    ({"bad_words_ids": [[4, -1]]}, "config.bad_words_ids: got token id -1"),
    ({"bad_words_ids": [[]]}, "config.bad_words_ids: got an empty sequence"),
    ({"sequence_bias": [[[VOCAB_SIZE], 1.0]]}, "config.sequence_bias: got token id"),
    ({"sequence_bias": [[[4], math.inf]]}, "config.sequence_bias.bias: got inf"),
    (
        {"exponential_decay_length_penalty": (1, math.nan)},
        "config.exponential_decay_length_penalty.decay_factor: got nan",
    ),
    (
        {"guidance_scale": 2, "negative_prompt_ids": [-1]},
        "negative_inputs.decoder_only.prompt_token_ids: got token id -1",
    ),
    ({"max_new_tokens": -1}, "config.max_new_tokens: got -1; must be at least 0"),
    ({**SAMPLE, "top_p": 1.5}, "config.top_p: got 1.5; must be at least 0 and at most 1"),
    ({"repetition_penalty": 0}, "config.repetition_penalty: got 0"),
    ({"num_beams": 0}, "config.num_beams: got 0"),
    ({"num_beams": 129}, "config.num_beams: got 129; must be at least 1 and at most 128"),
    ({"logprobs": 101}, "output.logprobs: got 101"),
    ({"stop_strings": [""]}, "config.stop_strings: got an empty string"),
    ({"stop_strings": ["x"] * 65}, "config.stop_strings: got 65 strings; the limit is 64"),
    ({"temperature": 0.5}, "config.temperature: got 0.5; temperature needs do_sample"),
    ({"top_k": 3}, "config.top_k: got 3; top_k needs do_sample"),
    ({"length_penalty": 2}, "config.length_penalty: got 2.0; length_penalty needs num_beams"),
    ({"early_stopping": True}, "config.early_stopping"),
    ({"num_return_sequences": 2}, "config.num_return_sequences: got 2; that many needs do_sample"),
    ({"num_return_sequences": 3, "num_beams": 2}, "config.num_return_sequences: got 3"),
    (
        {"num_beams": 2, "prompt_lookup_num_tokens": 3},
        "config.prompt_lookup_num_tokens: got 3; prompt_lookup_num_tokens needs num_beams 1",
    ),
    ({"num_beams": 2, "use_assistant": True}, "config.use_assistant"),
    ({"use_assistant": True, "prompt_lookup_num_tokens": 3}, "config.prompt_lookup_num_tokens"),
    ({"num_assistant_tokens": 3}, "config.num_assistant_tokens: got 3; num_assistant_tokens needs use_assistant"),
    ({"max_matching_ngram_size": 3}, "config.max_matching_ngram_size"),
    ({"max_length": 3}, "config.max_length: got 3; must be above the prompt's 3 tokens"),
    ({"max_length": 5, "max_new_tokens": 9}, "config.max_length: got 5"),
    ({"min_new_tokens": 5, "max_new_tokens": 4}, "config.min_new_tokens: got 5"),
    ({"min_length": 9, "max_length": 8}, "config.min_length: got 9"),
    ({"negative_prompt_ids": [4]}, "negative_inputs: a negative prompt needs config.guidance_scale"),
    ({"decoder_start_token_id": 4}, "config.decoder_start_token_id: is set, but this model has no encoder"),
    ({"language": "en"}, "config.transcription: is set, but this is not a speech model"),
    ({"processed_logprobs": True}, "output.processed_logprobs"),
    ({"regex": "a", "eos_token_id": []}, "config.constraint: needs an eos_token_id"),
]
BAD_WITH_EMBEDS = [
    ({"guidance_scale": 2}, "negative_inputs: guidance needs a negative prompt"),
    ({"prompt_logprobs": 0}, "output.prompt_logprobs"),
    ({"encoder_no_repeat_ngram_size": 2}, "config.encoder_no_repeat_ngram_size"),
]


def test_bad_requests_are_refused_beside_a_good_one(llama, oracle):
    bad = [(prompt, {}, message) for prompt, message in BAD_INPUTS]
    bad += [(PROMPT, *case) for case in BAD_OPTIONS] + [(ROWS, *case) for case in BAD_WITH_EMBEDS]
    good, *errors = llama.all([(PROMPT, {"max_new_tokens": 30})] + [(prompt, options) for prompt, options, _ in bad])
    oracle.check(good, PROMPT, max_new_tokens=30)
    for error, (_, _, message) in zip(errors, bad, strict=True):
        assert (error.code, error.message[: len(message)]) == (grpc.StatusCode.INVALID_ARGUMENT, message)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_no_number_may_be_nan_or_infinite(llama, value):
    names = [field.name for field in GenerationConfig.DESCRIPTOR.fields if field.type == field.TYPE_DOUBLE]
    requests = [llama.request(PROMPT) for _ in names]
    for request, name in zip(requests, names, strict=True):
        setattr(request.config, name, value)
    assert [error.message.split(";")[0] for error in llama.chunks(requests)] == [
        f"config.{name}: got {value}" for name in names
    ]


def test_neutral_options_need_no_mode(llama):
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "length_penalty": 1, "early_stopping": False, "seed": 4}
    assert llama.generate(PROMPT, max_new_tokens=3, **neutral).mode == "greedy"


def test_inputs_of_another_tokenizer_are_refused(llama):
    inputs = token_inputs(PROMPT)
    inputs.fingerprint = "other"
    assert llama.refusal(inputs, grpc.StatusCode.FAILED_PRECONDITION).startswith("inputs.fingerprint")


def test_embeddings_that_overflow_harm_no_later_request(llama, oracle):
    huge = embeds(np.full((40, 72), 3e38) * np.resize([1, -1], 72))
    llama.all([(huge, {"max_new_tokens": 3, "use_cache": False})] * 3)
    oracle.check(llama.generate(PROMPT, max_new_tokens=30), PROMPT, max_new_tokens=30)
