"""Particular cases of decoding."""

import itertools
import math

import grpc
import pytest
import torch

from tests.support.engines import joined, start_engine
from tests.support.oracle import Oracle
from tests.support.tiny import BOS, CONTEXT, EOS, PAD, VOCAB_SIZE, with_generation_config

PROMPT = [40, 41, 42, 270, 43, 44]
LOOPING = [50, 51, 52, 53] * 5
DRAFTS = [{"use_assistant": True, "assistant_confidence_threshold": 0.0}, {"prompt_lookup_num_tokens": 6}]


def same_as_oracle(engine, oracle, prompt=PROMPT, **options):
    result = engine.generate(prompt, **options)
    oracle.check(result, prompt, **options)
    return result


def test_the_mode_follows_from_the_options(llama):
    modes = {
        "greedy": {},
        "sample": {"do_sample": True},
        "beam_search": {"num_beams": 2},
        "beam_sample": {"num_beams": 2, "do_sample": True},
        "assisted": {"use_assistant": True},
        "custom": {"custom_generate": "second_best"},
    }
    results = llama.all([(PROMPT, {"max_new_tokens": 2, **options}) for options in modes.values()])
    assert [result.mode for result in results] == list(modes)


def test_pad_and_end_tokens_inside_the_prompt_are_ordinary(llama, oracle):
    same_as_oracle(llama, oracle, [PAD, 40, EOS, PAD, 41, PAD], max_new_tokens=8, eos_token_id=PAD)


def test_any_end_token_ends_the_output(llama):
    tokens = llama.generate(PROMPT, max_new_tokens=8).token_ids
    for ids in ([tokens[4], 300], [300, tokens[4]]):
        result = llama.generate(PROMPT, max_new_tokens=8, eos_token_id=ids)
        assert (result.token_ids, result.finish_reason) == (tokens[: tokens.index(tokens[4]) + 1], "eos")


def test_the_four_length_fields(llama, oracle):
    first = llama.generate(PROMPT, max_new_tokens=1).token_ids
    assert len(same_as_oracle(llama, oracle, max_length=11).token_ids) == 5
    assert len(same_as_oracle(llama, oracle, max_new_tokens=9, eos_token_id=first).token_ids) == 1
    assert len(same_as_oracle(llama, oracle, max_length=20, min_length=9, eos_token_id=first).token_ids) > 3
    assert len(same_as_oracle(llama, oracle, max_new_tokens=9, min_new_tokens=4, eos_token_id=first).token_ids) > 4


@pytest.mark.parametrize("options", [{}, {"max_new_tokens": 10**6}, {"num_beams": 2}, *DRAFTS])
def test_a_full_context_ends_with_length(llama, options):
    for room in (1, 9):
        result = llama.generate([7] * (CONTEXT - room), eos_token_id=[], **options)
        assert (len(result.token_ids), result.finish_reason) == (room, "length")


def test_the_models_defaults_apply_unless_refused(tiny, tmp_path):
    model = with_generation_config(tiny("llama"), tmp_path, max_new_tokens=7, repetition_penalty=1.6, num_beams=2)
    with start_engine(model) as engine:
        result = same_as_oracle(engine, Oracle(model))
        assert (result.config["num_beams"], result.config["top_k"], engine.info().defaults.max_new_tokens) == (2, 50, 7)
        assert engine.generate(PROMPT, **result.config).token_ids == result.token_ids
        assert len(engine.generate(PROMPT, max_length=9).token_ids) == 3
        plain = engine.generate(PROMPT, use_model_defaults=False, max_new_tokens=9)
        Oracle(tiny("llama")).check(plain, PROMPT, max_new_tokens=9)
        assert plain.config["eos_token_id"] == [EOS]


def test_zeros_are_zeros(llama, oracle):
    greedy = llama.generate(PROMPT, max_new_tokens=12)
    cold = llama.generate(PROMPT, max_new_tokens=12, do_sample=True, temperature=0)
    assert (cold.token_ids, cold.mode) == (greedy.token_ids, "greedy")
    hot = {"max_new_tokens": 12, "do_sample": True, "temperature": 5.0, "seed": 0}
    assert same_as_oracle(llama, oracle, **hot, top_k=0).token_ids != same_as_oracle(llama, oracle, **hot).token_ids


@pytest.mark.parametrize("seed", [{}, {"seed": 1}])
@pytest.mark.parametrize("tight", [{"temperature": 1e-6}, {"top_p": 1e-6}, {"top_p": 0.0}, {"min_p": 1.0}])
def test_the_tightest_sampling_is_greedy(llama, tight, seed):
    result = llama.generate(
        PROMPT, max_new_tokens=8, do_sample=True, logprobs=1, processed_logprobs=True, **tight, **seed
    )
    assert result.token_ids == llama.generate(PROMPT, max_new_tokens=8).token_ids
    assert [entry.logprob for entry in result.logprobs] == [0.0] * 8


@pytest.mark.parametrize("mode", [{}, {"do_sample": True}, {"do_sample": True, "seed": 1}, {"num_beams": 2}])
def test_forbidding_every_token_fails_that_request_alone(llama, oracle, mode):
    options = {"max_new_tokens": 5, **mode}
    stuck, fine = llama.all(
        [(PROMPT, options | {"suppress_tokens": list(range(VOCAB_SIZE))}), (PROMPT, {"max_new_tokens": 5})]
    )
    assert (stuck.code, stuck.message) == (
        grpc.StatusCode.INVALID_ARGUMENT,
        "config: the logits processors forbid every token",
    )
    oracle.check(fine, PROMPT, max_new_tokens=5)


def test_a_seeded_request_is_unmoved_by_unseeded_ones(llama, oracle):
    free = {"max_new_tokens": 12, "do_sample": True, "eos_token_id": []}
    *others, seeded = llama.all([(PROMPT, free)] * 4 + [(PROMPT, {"max_new_tokens": 12, "do_sample": True, "seed": 9})])
    oracle.check(seeded, PROMPT, max_new_tokens=12, do_sample=True, seed=9)
    assert len({tuple(result.token_ids) for result in others}) == 4


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("length_penalty", [-1.0, 0.5, 2.0])
def test_length_penalty_with_a_long_prompt(llama, oracle, early_stopping, length_penalty):
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 25, "eos_token_id": list(range(3, 30))}
    same_as_oracle(llama, oracle, PROMPT * 30, early_stopping=early_stopping, length_penalty=length_penalty, **options)


def test_cold_beam_sampling(llama, oracle):
    same_as_oracle(llama, oracle, num_beams=4, do_sample=True, temperature=0.2, seed=3, max_new_tokens=40)


def test_each_beam_stops_by_itself(llama, oracle):
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 14, "length_penalty": 0.0}
    result = same_as_oracle(llama, oracle, stop_strings=list("aeinost"), **options)
    stopped = [output for output in result.outputs if output.finish_reason == "stop_string"]
    assert len({len(output.token_ids) for output in stopped}) > 1
    assert not any(set("aeinost") & set(output.text) for output in result.outputs)


def test_beams_stream_what_they_agree_on_with_its_logprobs(llama):
    request = llama.request(
        PROMPT, num_beams=3, num_return_sequences=2, max_new_tokens=120, eos_token_id=[], logprobs=1
    )
    (chunks,) = llama.chunks([request])
    assert {output.index for output in chunks[0].outputs if output.token_ids and not output.finish_reason} == {0, 1}
    for output in joined(chunks).outputs:
        assert [entry.id for entry in output.logprobs] == output.token_ids
        assert sum(entry.logprob for entry in output.logprobs) / 120 == pytest.approx(output.score, rel=1e-5)


def test_too_few_possible_outputs_give_fewer(llama):
    allowed = {"suppress_tokens": [token for token in range(VOCAB_SIZE) if token not in (7, 8)]}
    result = llama.generate(PROMPT, num_beams=4, num_return_sequences=4, max_new_tokens=1, **allowed)
    assert sorted(output.token_ids for output in result.outputs) == [[7], [8]]


@pytest.mark.parametrize("draft", DRAFTS)
def test_an_output_ends_inside_a_run_of_accepted_drafts(llama, oracle, draft):
    # The bias makes the model go round the prompt's loop, which lookup then foresees.
    loop = [[[a, b], 30.0] for a, b in itertools.pairwise(LOOPING[:5])]
    base = {"max_new_tokens": 19} if "use_assistant" in draft else {"max_new_tokens": 19, "sequence_bias": loop}
    plain = llama.generate(LOOPING, **base)
    whole = llama.generate(LOOPING, **base, **draft)
    assert whole.token_ids == plain.token_ids
    assert whole.usage.drafted_tokens >= whole.usage.accepted_tokens >= 8
    pieces = oracle.tokenizer.batch_decode([[token] for token in plain.token_ids])
    ends = [{"max_new_tokens": count} for count in range(1, 9)]
    ends += [{"eos_token_id": token} for token in plain.token_ids[:6]]
    stops = [{"stop_strings": piece} for piece in pieces[:9] if piece.isascii() and piece]
    assert stops
    for end in ends + stops:
        ours, theirs = llama.all([(LOOPING, base | end | draft), (LOOPING, base | end)])
        assert ours.outputs == theirs.outputs


def test_drafts_shorten_when_they_fail_or_the_load_is_high(tiny):
    options = {"use_assistant": True, "assistant_confidence_threshold": 0.0, "max_new_tokens": 60, "eos_token_id": []}
    with start_engine(tiny("llama"), assistant_model=str(tiny("llama-draft"))) as engine:
        assert 0 < engine.generate(PROMPT, **options).usage.drafted_tokens < 30
    with start_engine(tiny("llama"), assistant_model=str(tiny("llama"))) as engine:
        alone = engine.generate(PROMPT, **options).usage
        assert alone.drafted_tokens == alone.accepted_tokens > 45
        crowded = engine.all([(PROMPT, options)] * 64)
        assert sorted(result.usage.drafted_tokens for result in crowded)[32] < alone.drafted_tokens / 2


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}, *DRAFTS])
def test_max_time_returns_what_there_is(llama, mode):
    result = llama.generate(PROMPT, max_time=0, eos_token_id=[], **mode)
    assert (len(result.token_ids), result.finish_reason) == (1, "time")


def test_openai_penalties_count_generated_tokens_only(llama, oracle):
    def penalize(input_ids, scores):
        counts = torch.bincount(input_ids[0, len(LOOPING) :], minlength=VOCAB_SIZE)
        return scores - (-2.0 * (counts > 0) + 0.75 * counts)

    result = llama.generate(LOOPING, max_new_tokens=25, presence_penalty=-2, frequency_penalty=0.75)
    oracle.check(result, LOOPING, max_new_tokens=25, logits_processor=[penalize])
    assert result.token_ids != llama.generate(LOOPING, max_new_tokens=25).token_ids


def test_guidance_agrees_with_transformers_own_processor(llama, oracle):
    for negative in (None, [9, 10, 11]):
        given = {} if negative is None else {"negative_prompt_ids": torch.tensor([negative])}
        expected = oracle.model.generate(torch.tensor([PROMPT]), guidance_scale=2.5, max_new_tokens=12, **given)
        result = llama.generate(PROMPT, guidance_scale=2.5, max_new_tokens=12, negative_prompt_ids=negative)
        assert result.token_ids == expected[0, len(PROMPT) :].tolist()


def test_scoring_a_prompt(llama, oracle):
    prompt = [(7 * index) % VOCAB_SIZE for index in range(200)]
    result = llama.generate(prompt, max_new_tokens=0, prompt_logprobs=2)
    expected = oracle.logits(prompt[:-1]).log_softmax(-1)
    assert (result.token_ids, result.finish_reason, result.usage.prompt_tokens) == ([], "length", 200)
    assert [entry.id for entry in result.prompt_logprobs] == prompt[1:]
    assert [entry.logprob for entry in result.prompt_logprobs] == pytest.approx(
        expected[range(199), prompt[1:]], abs=2e-4
    )
    assert [[other.id for other in entry.top] for entry in result.prompt_logprobs] == expected.topk(2).indices.tolist()


def test_logprobs_are_the_models_unless_processed(llama):
    options = {"max_new_tokens": 1, "logprobs": 3}
    best, second, _ = llama.generate(PROMPT, **options).logprobs[0].top
    (raw,) = llama.generate(PROMPT, suppress_tokens=[best.id], **options).logprobs
    (processed,) = llama.generate(PROMPT, suppress_tokens=[best.id], processed_logprobs=True, **options).logprobs
    assert (raw.id, raw.logprob, raw.top[0].id) == (second.id, second.logprob, best.id)
    assert processed.logprob == pytest.approx(second.logprob - math.log1p(-math.exp(best.logprob)), abs=1e-5)


@pytest.mark.parametrize(
    "mode", [{}, {"num_beams": 2}, {"do_sample": True, "seed": 1, "num_return_sequences": 2}, *DRAFTS]
)
def test_a_request_that_fills_the_pool_alone_ends_with_capacity(tiny, mode):
    with start_engine(tiny("llama"), assistant_model=str(tiny("llama")), cache_tokens=64) as engine:
        alone = engine.generate(PROMPT, eos_token_id=[], **mode)
        assert {output.finish_reason for output in alone.outputs} == {"capacity"}
        if mode in DRAFTS or not mode:
            assert len(alone.token_ids) == 64 - len(PROMPT) + 1
        assert [result.outputs for result in engine.all([(PROMPT, {"eos_token_id": [], **mode})] * 3)] == [
            alone.outputs
        ] * 3
        assert "could never fit this engine's cache of 64" in engine.refusal([5] * 65)
        engine.assert_no_leak()


def test_bart_honours_its_forced_bos_and_its_start_token(tiny, tmp_path):
    model = with_generation_config(tiny("bart"), tmp_path, forced_bos_token_id=BOS, max_length=9, num_beams=2)
    with start_engine(model) as engine:
        result = same_as_oracle(engine, Oracle(model))
        assert (result.token_ids[0], result.token_ids[-1], len(result.token_ids)) == (BOS, EOS, 8)
        assert engine.generate(PROMPT, choices=["fox"]).text == "fox"


@pytest.mark.parametrize("name", ["gemma2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("t5", "lfm2"))])
def test_the_outputs_of_one_request_share_the_drafts_prompt(tiny, name):
    prompt = list(range(5, 75))
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 3, "max_new_tokens": 30, "eos_token_id": []}
    with start_engine(tiny(name), assistant_model=str(tiny(name))) as engine:
        drafted = engine.generate(prompt, use_assistant=True, assistant_confidence_threshold=0.0, **options)
        assert drafted.outputs == engine.generate(prompt, **options).outputs
        assert drafted.usage.accepted_tokens == drafted.usage.drafted_tokens > 0
        engine.assert_no_leak()


# Under a load that preempts, drafts would not be worth their cost.
ALWAYS_DRAFTS = """
from engine_service.strategies import drafting


def register(plugins):
    drafting.worthwhile_length = lambda chance, host, most, cost=0: min(most, 4)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "t5", "lfm2"])
def test_outputs_that_share_the_drafts_prompt_may_end_apart_and_be_preempted(tiny, name, tmp_path):
    (plugin := tmp_path / "always_drafts.py").write_text(ALWAYS_DRAFTS)
    options = {"do_sample": True, "top_k": 2, "num_return_sequences": 3, "max_new_tokens": 30}
    cases = [
        (list(range(5 + seed, 5 + seed + length)), options | {"seed": seed, "eos_token_id": list(range(seed, 300, 30))})
        for seed, length in enumerate([1, 15, 16, 17, 50, 70] * 2)
    ]
    with start_engine(tiny(name), assistant_model=str(tiny(name)), cache_tokens=512, plugin=[str(plugin)]) as engine:
        drafted = engine.all([(prompt, own | DRAFTS[0]) for prompt, own in cases])
        assert engine.info().load.preemptions and sum(each.usage.accepted_tokens for each in drafted)
        assert [each.outputs for each in drafted] == [each.outputs for each in engine.all(cases)]
        engine.assert_no_leak()
