"""A checkpoint with a tower that is not served gives text, and says what it lacks."""

import pytest
import torch
import transformers

from tandem.v1 import inputs_pb2 as pb
from tandem_client import Audio, Client, Image, TandemError
from tests.preprocess_service.media_files import audio_file, image_file, picture, tones
from tests.production import cluster
from tests.support.engines import start_engine, token_inputs
from tests.support.tiny import DECODER, byte_level_tokenizer, randomize
from tests.support.vision import Prompts, check_logprobs, noise, oracle_of, rewritten

IDS = [40, 41, 42, 43]
CLIP = {"model_type": "clip_vision_model", "hidden_size": 24, "intermediate_size": 37, "image_size": 12}
CLIP |= {"patch_size": 3, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_llava(folder):
    text = DECODER | {"model_type": "llama"}
    config = transformers.LlavaConfig(text_config=text, vision_config=dict(CLIP), image_token_index=330)
    torch.manual_seed(0)
    randomize(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


def test_an_unknown_tower(tmp_path):
    folder = save_llava(tmp_path)
    with cluster.engine(folder) as engine, cluster.front(folder, engine) as front, Client(str(front)) as client:
        assert "is served without image input: Tandem has no such tower" in engine.log()
        info = client.info()
        assert (info.modalities, info.runtime["unserved_media"][:7]) == ([], "image: ")
        oracle_of(folder).check(client.generate(IDS, max_new_tokens=8), IDS, max_new_tokens=8)
        with pytest.raises(TandemError, match=r"reads text only \(its image input is not served\)"):
            client.generate("<image>", images=[Image(image_file(picture()))])


@pytest.mark.slow
def test_gemma_4_is_served_with_its_images_and_without_its_audio(tiny, tmp_path):
    source, parts = tiny("gemma4-vision"), ["the ", noise(20, 30)]
    folder = rewritten(source, tmp_path, config=lambda values: values | {"audio_config": {}})
    with start_engine(folder, eager=True) as engine, cluster.front(folder, engine.address) as front:
        info = engine.info()
        assert list(info.modalities) == [pb.MODALITY_IMAGE]
        assert info.runtime["unserved_media"].startswith("audio: ")
        check_logprobs(engine, oracle_of(source), Prompts(folder).ours(parts), Prompts(source).theirs(parts))
        spoken = token_inputs(IDS, multi_modal_data=[{"modality": pb.MODALITY_AUDIO}])
        assert "multi_modal_data[0].modality: this model is served without audio input" in engine.refusal(spoken)
        with Client(str(front)) as client, pytest.raises(TandemError, match="its audio and video input is not served"):
            client.generate("<|audio|>", audio=Audio(audio_file(tones(0.1, 8000), 8000)))


def without_tower(named):
    return {name: each for name, each in named.items() if ".visual." not in name}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("qwen3.5-vision", {"tensors": without_tower}, "its weights lack visual"),
        ("mistral3", {"config": lambda values: values | {"vision_config": CLIP}}, "not pixtral"),
        ("mistral3", {"config": lambda values: values | {"vision_feature_layer": [0, 1]}}, "vision_feature_layer"),
    ],
)
def test_a_tower_that_cannot_run(tiny, tmp_path, name, changes, reason):
    folder = rewritten(tiny(name), tmp_path, **changes)
    with cluster.engine(folder) as engine, cluster.front(folder, engine) as front, Client(str(front)) as client:
        assert reason in engine.log()
        assert reason in client.info().runtime["unserved_media"]
        assert client.info().modalities == []
        oracle_of(tiny(name)).check(client.generate(IDS, max_new_tokens=8), IDS, max_new_tokens=8)
        with pytest.raises(TandemError, match=r"served without image input|image input is not served"):
            client.generate("<image>", images=[Image(image_file(picture()))])
