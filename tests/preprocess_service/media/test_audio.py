"""Audio for Whisper, through Preprocess, against the feature extractor of transformers."""

import struct

import numpy as np
import pytest
import transformers

from tandem.tensors import decode_tensor, encode_tensor
from tests.preprocess_service.helpers import WHISPER, preprocess, refused
from tests.preprocess_service.media_files import audio_file, image_file, picture, tones, video_file

RATE = 16_000


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(WHISPER)


def features(speech, media, **fields):
    (item,) = preprocess(speech, media=[media], **fields).encoder_decoder.encoder_multi_modal_data
    return decode_tensor(item.features["input_features"], "")


def raw(samples, rate=RATE):
    return {"tensor": encode_tensor(samples), "sample_rate": rate}


def noisy(seconds):
    return tones(seconds, RATE) + np.random.default_rng(0).normal(0, 0.05, int(seconds * RATE)).astype(np.float32)


@pytest.mark.parametrize("seconds", [0.001, 2.5, 30])
def test_a_clip_is_padded_to_one_window(speech, processor, seconds):
    expected = processor(noisy(seconds), sampling_rate=RATE).input_features[0]
    got = features(speech, raw(noisy(seconds)))
    assert (got.shape, got.dtype) == ((80, 3000), np.float32)
    assert np.abs(got - expected).max() < 1e-4


def test_long_speech_is_kept_to_its_end(speech, processor):
    samples = noisy(71.237)
    expected = processor(samples, sampling_rate=RATE, truncation=False, padding="longest").input_features[0]
    got = features(speech, {"data": audio_file(samples, RATE, codec="pcm_f32le")})
    assert got.shape == (80, 7123)
    assert np.abs(got - expected).max() < 1e-4


def test_do_normalize(speech, processor):
    expected = processor(noisy(2), sampling_rate=RATE, do_normalize=True).input_features[0]
    got = features(speech, raw(noisy(2)), mm_processor_kwargs='{"do_normalize": true}')
    assert np.abs(got - expected).max() < 1e-4


FORMATS = [
    ("wav", "pcm_u8", 8000, 1),
    ("wav", "pcm_s16le", 44_100, 2),
    ("wav", "pcm_s24le", 48_000, 2),
    ("wav", "pcm_f32le", 48_000, 6),
    ("mp3", "libmp3lame", 44_100, 2),
    ("flac", "flac", 44_100, 2),
    ("ogg", "libopus", 48_000, 2),
    ("ipod", "aac", 44_100, 2),
    ("webm", "libopus", 48_000, 1),
]


def assert_holds_the_tones(got, processor, seconds):
    expected = processor(tones(seconds, RATE), sampling_rate=RATE).input_features[0]
    loud = expected[:, 100] > 1
    end = int(seconds * 100)
    # A channel mix that is 3 dB out moves these by 0.075.
    assert np.abs(got[loud, 20 : end - 20].mean(axis=1) - expected[loud, 20 : end - 20].mean(axis=1)).max() < 0.02
    assert abs((got[loud] > 1).any(axis=0).sum() - end) < 5


@pytest.mark.parametrize(("container", "codec", "rate", "channels"), FORMATS)
def test_any_format_becomes_mono_at_the_models_rate(speech, processor, container, codec, rate, channels):
    gains = {1: [1], 2: [1.5, 0.5], 6: [1.5, 0.5] * 3}[channels]
    data = audio_file(np.outer(gains, tones(2, rate)), rate, container, codec)
    assert_holds_the_tones(features(speech, {"data": data}), processor, 2)


def test_raw_samples_are_resampled(speech, processor):
    assert_holds_the_tones(features(speech, raw(tones(2, 44_100), 44_100)), processor, 2)


def test_files_that_do_not_state_their_length_are_whole(speech, processor):
    piped = bytearray(audio_file(tones(2, RATE), RATE))
    for at in (4, piped.index(b"data") + 4):
        piped[at : at + 4] = struct.pack("<I", 0x7FFFF000)
    bare = audio_file(tones(2, 44_100), 44_100, "mp3", "libmp3lame", write_xing="0")
    for data in (bytes(piped), bare, audio_file(tones(2, 44_100), 44_100, "adts", "aac")):
        assert_holds_the_tones(features(speech, {"data": data}), processor, 2)


@pytest.mark.parametrize(("container", "codec", "rate", "channels"), FORMATS)
def test_a_truncated_file_is_refused(speech, container, codec, rate, channels):
    data = audio_file(np.tile(tones(4, rate), (channels, 1)), rate, container, codec)
    with refused("prompt.media[0].data", "truncated"):
        features(speech, {"data": data[: len(data) * 3 // 5]})


def test_a_forced_prefix(speech, processor):
    pair = {"encoder": {"media": [raw(tones(1, RATE))]}, "decoder": {"text": " Hello"}}
    inputs = preprocess(speech, encoder_decoder=pair).encoder_decoder
    assert inputs.decoder_prompt_token_ids == processor.tokenizer(" Hello", add_special_tokens=False).input_ids
    assert len(inputs.encoder_multi_modal_data) == 1


SECOND = raw(tones(1, RATE))
BAD_PROMPTS = [
    ({"media": [{"data": audio_file(np.zeros(81 * 8000), 8000, "flac", "flac")}]}, "media[0].data", "at most 80"),
    ({"media": [{"data": audio_file(np.zeros(81 * 8000), 8000)}]}, "media[0].data", "at most 80"),
    ({"media": [raw(np.zeros(81 * 1000, np.float32), 1000)]}, "media[0].tensor", "81.0 seconds"),
    ({"media": [{"data": audio_file(np.full(99, np.nan), RATE, codec="pcm_f32le")}]}, "media[0].data", "NaN"),
    ({"media": [{"data": image_file(picture())}]}, "media[0].data", "must be audio"),
    ({"media": [{"data": video_file(2, 1)}]}, "media[0].data", "no sound"),
    ({"media": [{"tensor": SECOND["tensor"]}]}, "media[0].sample_rate", "got none"),
    ({"media": [SECOND | {"sample_rate": -1}]}, "media[0].sample_rate", "got -1"),
    ({"media": [raw(np.zeros((2, 99), np.float32))]}, "media[0].tensor.shape", "[2, 99]"),
    ({"media": [raw(np.zeros(99, np.int32))]}, "media[0].tensor.dtype", "INT32"),
    ({"media": [SECOND, SECOND]}, "media", "exactly 1"),
    ({}, "media", "exactly 1"),
    ({"media": [SECOND], "text": "hello"}, "text", "reads audio"),
    ({"media": [SECOND], "tokenization": {"truncate_to": 5}}, "tokenization.truncate_to", "no tokens"),
]


@pytest.mark.parametrize(("prompt", "field", "words"), BAD_PROMPTS, ids=[f"{f} {w}" for _, f, w in BAD_PROMPTS])
def test_bad_audio_is_refused_by_name(speech, prompt, field, words):
    with refused(f"prompt.{field}", words):
        preprocess(speech, **prompt)
