"""Fine-tunes of Whisper, whose generation_config.json differs from the original's."""

import json
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download

from engine_service.options.defaults import generation_settings
from engine_service.speech.controls import Speech
from tandem.checkpoint import find_checkpoint
from tandem.options.table import Transcription
from tandem.tensors import encode_tensor
from tandem.v1.inputs_pb2 import MODALITY_AUDIO, ProcessorInputs
from tests.support.engines import start_engine

GERMAN, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS, END = 50261, 50358, 50359, 50363, 50257
IDS = dict.fromkeys(["no_timestamps_token_id", "lang_to_id", "task_to_id", "is_multilingual"])
REQUESTS = [{}, {"task": "transcribe"}, {"language": "es"}, {"return_timestamps": True}, {"return_timestamps": False}]


@pytest.fixture(scope="module")
def original():
    return Path(snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.txt", "*.safetensors"]))


@pytest.fixture(scope="module")
def features(original, speak):
    clip = speak("Guten Morgen. Das Wetter ist heute sehr schön, und wir gehen in die Stadt.", voice="de")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(original)
    return extractor(clip, sampling_rate=16000, return_tensors="pt").input_features


def fine_tune(original, folder, settings, config=None):
    """A value of None removes its key."""
    changes = {"generation_config.json": settings, "config.json": config or {}}
    for file in original.iterdir():
        if file.name in changes:
            values = json.loads(file.read_text()) | changes[file.name]
            (folder / file.name).write_text(json.dumps({k: v for k, v in values.items() if v is not None}))
        else:
            (folder / file.name).symlink_to(file)
    return folder


def inputs(features, **fields):
    audio = {"modality": MODALITY_AUDIO, "features": {"input_features": encode_tensor(features[0].numpy())}}
    return ProcessorInputs(encoder_decoder={"encoder_multi_modal_data": [audio], **fields})


def assert_as_generate(engine, folder, features):
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    results = engine.all([(inputs(features), {"max_new_tokens": 8, **options}) for options in REQUESTS])
    again = engine.all([(inputs(features), result.config) for result in results])
    for options, result, repeated in zip(REQUESTS, results, again, strict=True):
        expected = whisper.generate(features, max_new_tokens=8, **options)[0].tolist()
        assert [token for token in result.token_ids if token != END] == expected, options
        assert repeated.token_ids == result.token_ids, options


@pytest.mark.parametrize(
    ("settings", "config"),
    [
        ({"language": "french", "task": "translate", "return_timestamps": True}, None),
        ({"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE], [3, NO_TIMESTAMPS]]}, None),
        ({"forced_decoder_ids": None}, None),
        ({"forced_decoder_ids": None}, {"forced_decoder_ids": None}),
    ],
    ids=["stated", "forced", "forced in config.json", "no task"],
)
def test_the_models_defaults_apply_and_a_request_overrides_them(original, features, tmp_path, settings, config):
    with start_engine(fine_tune(original, tmp_path, settings, config)) as engine:
        assert_as_generate(engine, tmp_path, features)


def test_other_ways_past_the_defaults(original, features, tmp_path):
    with start_engine(fine_tune(original, tmp_path, {"language": "<|fr|>", "task": "translate"})) as engine:
        assert engine.info().defaults.transcription.language == "<|fr|>"

        def generate(prompt=None, **options):
            return engine.generate(prompt or inputs(features), max_new_tokens=4, **options)

        german = generate(language="de", task="transcribe")
        assert generate().token_ids != german.token_ids
        assert generate(language="auto", task="transcribe").token_ids == german.token_ids
        assert generate(use_model_defaults=False).first.language == "de"
        prefixed = inputs(features, decoder_prompt_token_ids=[GERMAN, TRANSCRIBE, NO_TIMESTAMPS])
        assert generate(prefixed).token_ids == german.token_ids

        # A caller that knows nothing of use_default_task asks for a transcript with a message that is set but empty.
        request = engine.request(inputs(features), max_new_tokens=1)
        request.config.transcription.SetInParent()
        ((*_, last),) = engine.chunks([request])
        assert (last.config.transcription.language, last.config.transcription.translate) == ("<|fr|>", False)


def test_an_old_file_is_served_with_the_ids_of_the_tokenizer(original, features, tmp_path):
    with start_engine(fine_tune(original, tmp_path, IDS)) as engine:
        assert_as_generate(engine, original, features)


@pytest.mark.parametrize(
    "settings", [{"language": "elvish"}, {"task": "sing"}, {"return_timestamps": "char"}, {"no_speech_threshold": 0.6}]
)
def test_a_default_that_is_not_served_is_logged_and_left_out(original, tmp_path, settings, caplog):
    checkpoint = find_checkpoint(str(fine_tune(original, tmp_path, settings)), weights=False)
    speech = Speech(checkpoint, generation_settings(checkpoint), checkpoint.load_tokenizer(), window_frames=3000)
    assert f"sets {next(iter(settings))}, which is not served" in caplog.text
    assert speech.defaults == Transcription(None, False, False)
