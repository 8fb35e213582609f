import numpy as np
import pytest
import torch
import transformers

from tandem_client import Audio, TandemError
from tests.support.calls import generate_at_once

SENTENCES = [
    "The weather today is cold and clear.",
    "Please bring the children to the station before nine in the morning.",
    "We will take the first train to the city, and walk along the river.",
    "After lunch we can visit the museum and look at the old paintings.",
    "In the evening there is a concert in the park near the hotel.",
]


@pytest.fixture(scope="module")
def model():
    return "openai/whisper-tiny"


@pytest.fixture(scope="module")
def oracle(model):
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(model)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(model)

    def generate(samples, seed=0, **options):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * 16000 else {}
        inputs = extractor(samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True, **whole)
        torch.manual_seed(seed)
        options.pop("prompt_lookup_num_tokens", None)
        (segments,) = whisper.generate(**inputs, return_segments=True, **options)["segments"]
        return segments

    return generate


def audio(samples):
    return Audio(samples, sample_rate=16000)


def tokens_of(segments):
    return [token for segment in segments for token in segment["tokens"].tolist()]


def test_every_mode_gives_the_tokens_of_generate(client, speak, oracle):
    clips = [speak(SENTENCES[0]), speak(" ".join(SENTENCES[1:3]))]
    modes = [{}, {"num_beams": 3}, {"do_sample": True, "temperature": 0.7, "seed": 1}, {"prompt_lookup_num_tokens": 3}]
    cases = [(clip, mode) for clip in clips for mode in modes]
    results = generate_at_once(client, [(audio(clip), mode) for clip, mode in cases])
    for (clip, mode), result in zip(cases, results, strict=True):
        # generate() drops Whisper's end token.
        assert (result.token_ids[:-1], result.finish_reason) == (tokens_of(oracle(clip, **mode)), "eos")
        assert result.first.language == "en"
    assert "today" in results[0].text


def test_language_and_translation(client, speak, oracle):
    clip = speak("Guten Morgen. Das Wetter ist heute sehr schön, und wir gehen in die Stadt.", voice="de")
    for options in ({}, {"task": "translate"}, {"language": "french"}):
        result = client.generate(audio(clip), max_new_tokens=12, **options)
        assert [token for token in result.token_ids if token != 50257] == tokens_of(
            oracle(clip, max_new_tokens=12, **options)
        )
        assert result.first.language == ("fr" if "language" in options else "de")
    with pytest.raises(TandemError, match=r"config\.transcription\.language: got 'elvish'"):
        client.generate(audio(clip), language="elvish")


@pytest.mark.parametrize(
    ("repeats", "options"), [(1, {}), (2, {}), (2, {"num_beams": 2})], ids=["short", "long", "long beams"]
)
def test_segments_are_those_of_generate(client, speak, oracle, repeats, options):
    clip = speak(" ".join(SENTENCES * repeats) + " Thank you very much.")
    assert (len(clip) > 30 * 16000) == (repeats > 1)
    expected = oracle(clip, return_timestamps=True, **options)
    stream = client.stream(audio(clip), return_timestamps=True, **options)
    chunks, result = list(stream), stream.result()
    assert result.token_ids == tokens_of(expected)
    times = [(round(float(segment["start"]), 2), round(float(segment["end"]), 2)) for segment in expected]
    assert [(segment.start_seconds, segment.end_seconds) for segment in result.segments] == times
    assert all(chunk.text == "".join(segment.text for segment in chunk.segments) for chunk in chunks)
    assert "<|" not in result.text
    assert "very much" in result.text


def test_a_repeated_clip_is_not_encoded_again(client, speak):
    clip, other = (audio(speak(text)) for text in SENTENCES[3:])
    counts = [client.generate(each, max_new_tokens=2).usage.cached_tokens for each in (clip, clip, other)]
    assert counts == [0, 1500, 0]


def test_guidance_and_a_forced_prefix(client, speak):
    clip, silence = audio(speak(SENTENCES[0])), audio(np.zeros(16000, np.float32))
    plain = client.generate(clip)
    assert "today" in client.generate(clip, guidance_scale=1.2, negative_prompt=silence, max_new_tokens=12).text
    assert client.generate(clip, decoder_input_ids=plain.token_ids[:2]).token_ids == plain.token_ids[2:]
