"""The audio routes on a real model, through the openai package, and checked by its own types."""

import json

import numpy as np
import openai
import pytest
from openai.types.audio import (
    TranscriptionTextDeltaEvent,
    TranscriptionTextDoneEvent,
    TranscriptionVerbose,
    TranslationVerbose,
)

from tests.preprocess_service.media_files import audio_file
from tests.real.test_whisper import SENTENCES
from tests.support import services
from tests.support.fronts import announced

MODEL, RATE = "openai/whisper-tiny", 16000
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def audio():
    with (
        services.engine(MODEL, threads=1, cache_tokens=16384) as engine,
        services.preprocess(MODEL, engine=engine, http_port=0) as front,
        openai.OpenAI(base_url=announced(front, "v1"), api_key="none", max_retries=0) as api,
    ):
        yield api.audio


def upload(*parts):
    return {"model": MODEL, "file": audio_file(np.concatenate(parts), RATE)}


def test_verbose_json_with_words(audio, speak):
    clip = speak(SENTENCES[0])
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"], "prompt": "Weather."}
    raw = audio.transcriptions.with_raw_response.create(**upload(clip), **options)
    answer = TranscriptionVerbose.model_validate_json(raw.text, strict=True)
    assert answer.duration == pytest.approx(len(clip) / RATE)
    assert [word.word for word in answer.words] == answer.text.split()
    assert "today" in answer.text
    assert 0 < answer.words[2].start < answer.words[2].end < answer.duration
    (segment,) = answer.segments
    assert -1 < segment.avg_logprob < 0 < segment.no_speech_prob < 0.6 < segment.compression_ratio < 2.4


def test_translations(audio, speak):
    german = upload(speak("Guten Morgen. Das Wetter ist heute sehr schön, und wir gehen in die Stadt.", voice="de"))
    # So small a model translates badly, and would fall back to sampling.
    greedy = {"do_sample": False, "max_new_tokens": 12}
    raw = audio.translations.with_raw_response.create(**german, response_format="verbose_json", extra_body=greedy)
    answer = TranslationVerbose.model_validate_json(raw.text, strict=True)
    assert (answer.task, answer.language) == ("translate", "de")
    for task in ("translate", "transcribe"):
        other = audio.transcriptions.create(**german, extra_body=greedy | {"task": task, "return_timestamps": True})
        assert (other.text == answer.text) == (task == "translate")
    with pytest.raises(openai.BadRequestError, match="task: must be translate"):
        audio.translations.create(**german, extra_body={"task": "transcribe"})


@pytest.mark.parametrize("options", [{}, {"chunking_strategy": "auto"}], ids=["windows", "pieces"])
def test_a_stream_comes_window_by_window(audio, speak, options):
    talk = upload(speak(SENTENCES[0]), np.zeros(70 * RATE), speak(SENTENCES[3]))
    *deltas, done = audio.transcriptions.create(**talk, stream=True, **options)
    texts = [TranscriptionTextDeltaEvent.model_validate(each.to_dict()).delta for each in deltas]
    assert len(texts) == 2
    assert TranscriptionTextDoneEvent.model_validate(done.to_dict()).text == "".join(texts)
    assert done.text == audio.transcriptions.create(**talk, **options).text
    assert "today" in texts[0]
    assert "museum" in texts[1]


@pytest.mark.parametrize(
    "samples",
    [np.zeros(RATE), np.zeros(65 * RATE), np.full(RATE, 1 / 128), np.random.default_rng(0).normal(0, 5e-4, 9 * RATE)],
    ids=["zeros", "long", "offset", "hiss"],
)
def test_silence_has_no_text(audio, samples):
    assert audio.transcriptions.create(**upload(samples)).text == ""
    assert audio.transcriptions.create(**upload(samples), response_format="verbose_json").segments == []
    assert [event.text for event in audio.transcriptions.create(**upload(samples), stream=True)] == [""]


def test_quiet_speech_is_no_silence(audio, speak):
    assert "today" in audio.transcriptions.create(**upload(speak(SENTENCES[0]) / 100)).text


def test_a_plugin_keeps_its_beams_in_a_window_that_fails(audio, speak):
    groups = {"name": "diverse_beam_search", "arguments": {"num_beam_groups": 2, "diversity_penalty": 1.0}}
    options = {"custom_generate": json.dumps(groups), "num_beams": 2, "logprob_threshold": 0}
    clip = upload(speak(SENTENCES[0]))
    assert "today" in audio.transcriptions.create(**clip, extra_body=options).text
    with pytest.raises(openai.BadRequestError) as caught:
        audio.transcriptions.create(**clip, extra_body=options | {"temperatures": "[0, 0.5]"})
    assert caught.value.param == "temperatures"


def test_a_fault_is_named_as_the_form_has_it(audio, speak):
    for options, param in (({"prompt": "<|de|>"}, "prompt"), ({"language": "elvish"}, "language")):
        with pytest.raises(openai.BadRequestError) as caught:
            audio.transcriptions.create(**upload(np.zeros(RATE)), stream=True, **options)
        assert caught.value.param == param
