"""Whisper's thresholds, fallback, prompts, word times and pieces, against generate()."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

from engine_service.cache.prompt import Prompt, Span
from engine_service.speech.recording import Recording
from tandem.tensors import encode_tensor
from tandem.v1.inputs_pb2 import MODALITY_AUDIO, ProcessorInputs
from tests.real.test_whisper import SENTENCES
from tests.support.engines import start_engine

MODEL, RATE, END = "openai/whisper-tiny", 16000, 50257
HINT = "Zoë and Krzysztof are on a trip."
FALLBACK = {"temperature": (0.0, 0.4, 0.8), "seed": 3, "max_new_tokens": 24}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def engine():
    with start_engine(MODEL, cache_tokens=16384, threads=1) as started:
        yield started


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def oracle(processor):
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)

    def generate(clip, seed=0, initial_prompt=None, prompt_lookup_num_tokens=None, **options):
        if initial_prompt:
            options["prompt_ids"] = processor.get_prompt_ids(initial_prompt, return_tensors="pt")
        if clip["input_features"].shape[2] > 3000:
            options["return_timestamps"] = True
        torch.manual_seed(seed)
        return whisper.generate(**clip, return_segments=True, **{"temperature": 0.0} | options)["segments"][0]

    return generate


@pytest.fixture(scope="module")
def clips(speak, processor):
    def features(*parts):
        samples = np.concatenate(parts).astype(np.float32)
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        return processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)

    first, talk = speak(SENTENCES[0]), speak(" ".join(SENTENCES))
    return {
        "short": features(first),
        "long": features(talk, speak(" ".join(SENTENCES[:0:-1]))),
        "longer": features(talk, speak(" ".join(SENTENCES[::-1])), talk, first),
        "noise": features(np.random.default_rng(0).normal(0, 0.02, 5 * RATE)),
        "silent start": features(np.zeros(61 * RATE), first),
    }


def inputs(clip):
    features = {"input_features": encode_tensor(clip["input_features"][0].numpy())}
    audio = {"modality": MODALITY_AUDIO, "features": features, "seconds": int(clip["attention_mask"].sum()) / 100}
    return ProcessorInputs(encoder_decoder={"encoder_multi_modal_data": [audio]})


def assert_same(result, expected):
    tokens = [token for segment in expected for token in segment["tokens"].tolist()]
    assert [token for token in result.token_ids if token != END] == tokens
    for ours, theirs in zip(result.segments, expected, strict=False):
        times = theirs.get("token_timestamps", torch.zeros(0)).tolist()
        assert ours.token_timestamps[: len(theirs["tokens"])] == pytest.approx(times, abs=1e-3)


CASES = [
    ("short", {"initial_prompt": HINT, "return_token_timestamps": True}),
    ("short", FALLBACK | {"logprob_threshold": -0.01, "num_beams": 2}),
]
SLOW_CASES = [
    ("long", {"condition_on_prev_tokens": True, "initial_prompt": HINT, "return_token_timestamps": True}),
    ("short", {"initial_prompt": HINT}),
    ("short", {"return_timestamps": True, "return_token_timestamps": True, "num_beams": 3}),
    ("short", {"return_token_timestamps": True, "max_new_tokens": 1}),
    ("short", {"return_token_timestamps": True, "max_new_tokens": 2}),
    ("long", {"initial_prompt": HINT, "return_token_timestamps": True, "prompt_lookup_num_tokens": 3}),
    ("longer", {"condition_on_prev_tokens": True}),
    ("long", FALLBACK | {"compression_ratio_threshold": 0.83, "condition_on_prev_tokens": True, "num_beams": 2}),
    ("long", FALLBACK | {"logprob_threshold": -0.2, "condition_on_prev_tokens": True, "initial_prompt": HINT}),
    ("long", FALLBACK | {"logprob_threshold": -0.1, "return_token_timestamps": True, "top_p": 0.9}),
    ("silent start", FALLBACK | {"logprob_threshold": -0.5, "no_speech_threshold": 0.6, "language": "en"}),
]


@pytest.mark.parametrize(("name", "options"), [*CASES, *(pytest.param(*case, marks=slow) for case in SLOW_CASES)])
def test_the_tokens_and_times_of_generate(engine, oracle, clips, name, options):
    result = engine.generate(inputs(clips[name]), **options)
    assert_same(result, oracle(clips[name], **options))
    assert not result.first.logprobs
    if "temperature" in options and "no_speech_threshold" not in options:
        assert any(segment.temperature for segment in result.segments)
    if "seed" in options:
        assert engine.generate(inputs(clips[name]), **result.config).token_ids == result.token_ids
    engine.assert_no_leak()


@pytest.mark.parametrize(
    "mode", [{}, *(pytest.param(mode, marks=slow) for mode in ({"num_beams": 3}, {"temperature": (0.7,)}))]
)
def test_each_threshold_acts_where_that_of_generate_does(engine, oracle, clips, mode):
    clip, options = clips["noise"], {"seed": 1, "max_new_tokens": 8, "initial_prompt": HINT, "language": "en", **mode}
    (measured,) = engine.generate(inputs(clip), logprob_threshold=-100, **options).segments
    for logprob, chance, is_dropped in ((1e-3, -1e-3, True), (-1e-3, -1e-3, False), (1e-3, 1e-3, False)):
        options["logprob_threshold"] = measured.avg_logprob + logprob
        options["no_speech_threshold"] = measured.no_speech_prob + chance
        result = engine.generate(inputs(clip), **options)
        assert (not result.token_ids, not oracle(clip, **options)) == (is_dropped, is_dropped)


def test_logprobs_are_the_same_beside_thresholds(engine, clips):
    both = [{}, {"logprob_threshold": -5}]
    plain, judged = engine.all([(inputs(clips["short"]), {"logprobs": 2, **options}) for options in both])
    assert judged.first.logprobs == plain.first.logprobs


def test_words_and_silence(engine, clips):
    result = engine.generate(inputs(clips["silent start"]), return_timestamps="word", skip_silence=True)
    assert "".join(word.text for word in result.words) == result.text
    assert [word.text for word in result.words][2:4] == [" today", " is"]
    times = [time for word in result.words for time in (word.start_seconds, word.end_seconds)]
    assert times == sorted(times)
    assert 60 <= times[0] < 61.5 < times[-1] < 64
    assert (result.first.language, result.usage.prompt_tokens) == ("en", 1503)


PIECES = [{"return_token_timestamps": True}, {"num_beams": 2}, FALLBACK | {"logprob_threshold": -0.01}]


@pytest.mark.parametrize("options", [{"max_new_tokens": 9}, *(pytest.param(each, marks=slow) for each in PIECES)])
def test_each_piece_is_as_generate_makes_it_alone(engine, oracle, clips, options):
    options, features = {"language": "en", **options}, clips["long"]["input_features"][0].numpy()
    steps = engine.info().load.steps
    result = engine.generate(inputs(clips["long"]), split_at_silences=True, **options)
    is_whole = "max_new_tokens" not in options
    if is_whole:
        assert engine.info().load.steps - steps < len(result.token_ids) * 0.85
    recording = Recording(Prompt([], spans=[Span(0, 1500, features)]), 3000)
    for frames, segment in zip(recording.pieces(), result.segments, strict=True):
        window = torch.tensor(recording.window(frames, pads_with_silence=True).spans[0].data[None])
        mask = (torch.arange(3000) < len(frames))[None].long()
        (expected,) = oracle({"input_features": window, "attention_mask": mask}, **options)
        assert (segment.token_ids, segment.start_seconds) == (expected["tokens"].tolist(), frames.start / 100)
        times = (expected.get("token_timestamps", torch.zeros(0)) + frames.start / 100).tolist()
        assert segment.token_timestamps == pytest.approx(times, abs=1e-3)
    assert all(segment.text.endswith(".") for segment in result.segments) or not is_whole
    engine.assert_no_leak()


@slow
def test_pieces_do_not_depend_on_the_cache_or_on_company(engine, clips):
    words = {"return_timestamps": "word", "split_at_silences": True}
    cases = [
        words,
        words | {"num_beams": 2},
        words | {"prompt_lookup_num_tokens": 3},
        words | {"stop_strings": "museum"},
    ]
    cases = [(inputs(clips["longer"]), options) for options in cases]
    alone = [engine.generate(prompt, **options) for prompt, options in cases]
    assert alone[2].segments == alone[0].segments
    assert all(a.end_seconds <= b.start_seconds + 1 for a, b in pairwise(alone[0].segments))
    assert alone[3].text == alone[0].text.partition("museum")[0]
    with start_engine(MODEL, cache_tokens=7000, threads=1) as small:
        assert [each.segments for each in small.all(cases)] == [each.segments for each in alone]
        assert small.info().load.preemptions
        small.assert_no_leak()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"no_speech_threshold": 0.6}, "no_speech_threshold: needs logprob_threshold"),
        ({"no_speech_threshold": 2, "logprob_threshold": -1}, "no_speech_threshold: got 2.0"),
        ({"logprob_threshold": float("nan")}, "logprob_threshold: got nan"),
        ({"temperature": (0, 0.5)}, "temperatures: has several"),
        ({"temperature": (-1,)}, "temperatures: got -1"),
        ({"temperature": (0,) * 17}, "temperatures: got 17"),
        ({"temperatures": (0.5,), "temperature": 0.3}, "temperature: cannot be combined"),
        ({"initial_prompt": "a <|de|>"}, "initial_prompt: holds <|de|>"),
        ({"initial_prompt": "a" * 16001}, "initial_prompt: got 16001"),
        ({"split_at_silences": True, "condition_on_prev_tokens": True}, "split_at_silences: cannot be combined"),
        ({"skip_silence": True, "do_sample": True, "num_return_sequences": 2}, "num_return_sequences: got 2"),
    ],
)
def test_refusals(engine, clips, options, message):
    assert message in engine.refusal(inputs(clips["short"]), **options)
