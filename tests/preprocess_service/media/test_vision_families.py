"""Each family's token ids and pixels, against those of transformers' own processor."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from transformers.video_utils import VideoMetadata

from tandem.errors import FieldError, StartupError
from tandem.tensors import decode_tensor
from tandem.v1 import inputs_pb2 as pb
from tests.preprocess_service.media_files import audio_file, tones, video_file
from tests.support.vision import Prompts, frames_of, media_of, noise

QWENS = ["qwen2.5-vl", "qwen3-vl"]
FAMILIES = ["mistral3", *QWENS, "gemma3-vision", "gemma4-vision"]
RAW = {"do_rescale": False, "do_normalize": False}


@pytest.fixture(scope="module")
def prompts(tiny):
    return functools.cache(lambda name: Prompts(tiny(name)))


def edited(source, folder, file, **values):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((source / file).read_text()) | values))
    return folder


def ids(inputs):
    return list(inputs.decoder_only.prompt_token_ids)


def feature(inputs, name="pixel_values", item=0):
    return decode_tensor(inputs.decoder_only.multi_modal_data[item].features[name], "")


def as_library_lays_out(model_type, pixels):
    count, height, width, _ = pixels.shape
    if model_type.startswith("qwen"):
        frames = pixels.repeat(2, axis=0) if count == 1 else pixels
        patches = frames.reshape(-1, 2, height // 8, 2, 4, width // 8, 2, 4, 3)
        return patches.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 96)
    if model_type == "gemma4":
        return pixels.reshape(height // 2, 2, width // 2, 2, 3).transpose(0, 2, 1, 3, 4).reshape(1, -1, 12)
    return pixels.transpose(0, 3, 1, 2)


def check_image(family, image, ours=None, theirs=None):
    parts = ["the ", image, " fox"]
    inputs, expected = family.ours(parts, **ours or {}), family.theirs(parts, **RAW, **theirs or ours or {})
    assert ids(inputs) == expected["input_ids"][0].tolist()
    pixels = expected["pixel_values"]
    if family.model_type == "gemma4":
        pixels = pixels[:, expected["image_position_ids"][0, :, 0] >= 0]
    assert np.array_equal(as_library_lays_out(family.model_type, feature(inputs)), pixels)


@pytest.mark.parametrize("name", FAMILIES)
def test_images_of_every_shape(prompts, name):
    for shape in ((33, 50), (50, 33), (5, 4), (24, 24), (150, 201), (9, 160)):
        check_image(prompts(name), noise(*shape))


@pytest.mark.parametrize(
    ("name", "shape", "ours", "theirs"),
    [
        ("mistral3", (40, 70), {"size": {"longest_edge": 20}, "resample": 0}, None),
        ("qwen3-vl", (40, 70), {"max_pixels": 700}, {"size": {"shortest_edge": 256, "longest_edge": 700}}),
        ("qwen2.5-vl", (9, 9), {"min_pixels": 900}, {"size": {"shortest_edge": 900, "longest_edge": 1900}}),
        ("gemma3-vision", (260, 800), {"do_pan_and_scan": True}, None),
        ("gemma4-vision", (40, 70), {"max_soft_tokens": 140, "resample": 2}, None),
    ],
)
def test_options(prompts, name, shape, ours, theirs):
    image = noise(*shape)
    check_image(prompts(name), image, ours, theirs)
    assert len(ids(prompts(name).ours([image], **ours))) != len(ids(prompts(name).ours([image])))


def check_video(family, inputs, expected):
    assert ids(inputs) == expected["input_ids"][0].tolist()
    videos = family.library.video_processor
    pixels = (feature(inputs) / 255 - videos.image_mean) / videos.image_std
    assert np.allclose(as_library_lays_out("qwen", pixels), expected["pixel_values_videos"], atol=1e-5)
    if "second_per_grid_ts" in expected:
        assert feature(inputs, "second_per_grid_ts").tolist() == expected["second_per_grid_ts"].tolist()


@pytest.mark.parametrize("name", QWENS)
@pytest.mark.parametrize("capped", [False, True])
def test_given_frames(tiny, tmp_path, name, capped):
    file = "preprocessor_config.json" if name == "qwen2.5-vl" else "video_preprocessor_config.json"
    family = Prompts(edited(tiny(name), tmp_path, file, cap_pixels_per_frame=capped, max_video_tokens=20))
    for shape, fps in (((4, 30, 41), 2), ((7, 90, 50), 0.3), ((2, 5, 11), 10)):
        parts = ["the ", noise(*shape), " fox"]
        check_video(family, family.ours(parts, fps=fps), family.theirs(parts, fps=fps))


@pytest.mark.parametrize("name", QWENS)
def test_frames_of_a_file_are_picked_and_timed_as_transformers_does(prompts, name):
    family = prompts(name)
    for total, rate, options in ((7, 25, {}), (50, 10, {}), (61, 30, {"fps": 5}), (50, 10, {"num_frames": 6})):
        text, file = family.text([noise(1, 1, 1)]), video_file(total, rate, size=(32, 16))
        inputs = family.process(options, text=text, media=[{"data": file}])
        metadata = VideoMetadata(total, rate)
        metadata.frames_indices = family.library.video_processor.sample_frames(
            metadata, **options or {"fps": 2}
        ).tolist()
        shown = {
            "videos": [frames_of(file)[metadata.frames_indices]],
            "video_metadata": [metadata],
            "do_sample_frames": False,
        }
        check_video(family, inputs, family.library(text=[text], return_tensors="pt", **shown))


@pytest.mark.parametrize("shape", [(4, 30, 41), (7, 90, 50), (2, 9, 11)])
def test_frames_are_resized_as_by_the_function_that_torchvision_calls(prompts, shape):
    video = noise(*shape)
    ours = feature(prompts("qwen3-vl").ours([video]))[: len(video)]
    frames = torch.tensor(video).movedim(-1, 1)
    theirs = torch.nn.functional.interpolate(frames, ours.shape[1:3], mode="bicubic", antialias=True).movedim(1, -1)
    assert np.abs(ours.astype(int) - theirs.numpy()).max() <= 2


def test_a_checkpoint_that_samples_no_frames_is_shown_all_that_are_allowed(tiny, tmp_path):
    folder = edited(tiny("qwen2.5-vl"), tmp_path, "preprocessor_config.json", do_sample_frames=False)
    family = Prompts(folder, max_video_frames=12)
    for total, options, shown in ((10, {}, 10), (30, {}, 12), (30, {"fps": 2}, 6)):
        inputs = family.process(options, text="<video>", media=[{"data": video_file(total, 10, size=(32, 16))}])
        assert len(feature(inputs)) == shown


@pytest.mark.parametrize("name", FAMILIES)
def test_every_form_of_prompt_gives_the_same_inputs(prompts, name):
    family = prompts(name)
    parts = ["user: ", noise(20, 30), "the fox", noise(4, 16, 16) if name in QWENS else noise(2, 2), "\nassistant:"]
    expected, media = family.ours(["<s>", *parts]).decoder_only, media_of(parts)
    content = [{"media": media[0]}, {"text": "the fox"}, {"media": media[1]}]
    usual = f"<s>user: <image>the fox<{'video' if name in QWENS else 'image'}>\nassistant:"
    marked = family.library.tokenizer.encode(family.text(["<s>", *parts]))
    assert family.process(chat={"messages": [{"role": "user", "parts": content}]}).decoder_only == expected
    assert family.process(text=usual, media=media).decoder_only == expected
    for tokens in (marked, expected.prompt_token_ids):
        assert family.process(tokens={"ids": tokens}, media=media).decoder_only == expected


def test_images_and_videos_each_take_their_own_marks(prompts):
    family, parts = prompts("qwen3-vl"), [noise(2, 16, 16), noise(16, 24)]
    swapped = family.process(text=family.text(parts), media=media_of(parts[::-1])).decoder_only
    expected = family.ours(parts).decoder_only
    assert swapped.prompt_token_ids == expected.prompt_token_ids
    assert list(swapped.multi_modal_data) == list(expected.multi_modal_data)[::-1]


AUDIO = {"data": audio_file(tones(0.1, 8000), 8000)}


@pytest.mark.parametrize(
    ("name", "text", "media", "options", "message"),
    [
        ("qwen3-vl", "<image>", [noise(2, 500)], {}, r"media\[0\]: .*at most 200 times"),
        ("qwen3-vl", "<image>", [noise(9, 9)], {"min_pixels": 2**22, "max_pixels": 2**23}, "at most 16384"),
        ("qwen2.5-vl", "<video>", [noise(64, 40, 40)], {}, "800 tokens, for a context of 512"),
        ("qwen3-vl", "<|image_pad|>", [noise(2, 9, 9)], {}, "text: got 1 placeholders for 1 .* as its kind is"),
        ("qwen3-vl", "<|video_pad|>", [], {}, "text: got 1 placeholders for 0"),
        ("qwen3-vl", "<image>", [noise(9, 9)], {"min_pixels": 9, "max_pixels": 8}, "min_pixels: got 9"),
        ("mistral3", "<image>", [noise(1, 900)], {}, r"media\[0\]: cannot be shown"),
        ("mistral3", "<image>", [noise(2, 9, 9)], {}, r"media\[0\]: is not an image"),
        ("mistral3", "<image>", [noise(9, 9)], {"fps": 1}, "the options are size, resample"),
        ("gemma3-vision", "a<image_soft_token>", [], {}, "text: got 1 placeholder tokens"),
        ("gemma4-vision", "<image>", [noise(9, 9)], {"max_soft_tokens": 71}, "must be one of 70, 140"),
        ("gemma4-vision", "<image>", [noise(2, 9, 9)], {}, "its video input is not served"),
    ],
)
def test_refusals(prompts, name, text, media, options, message):
    with pytest.raises(FieldError, match=message):
        prompts(name).process(options, text=text, media=media_of(media))


def test_audio_is_refused_for_a_model_whose_audio_tower_is_not_served(tiny, tmp_path):
    family = Prompts(edited(tiny("gemma4-vision"), tmp_path, "config.json", audio_config={}))
    for item in (AUDIO, AUDIO | {"modality": pb.MODALITY_AUDIO}):
        with pytest.raises(FieldError, match="its audio and video input is not served"):
            family.process(text="<|audio|>", media=[item])


def test_an_image_is_never_cut(prompts):
    with pytest.raises(FieldError, match="cuts into an image"):
        prompts("mistral3").process(text="a[IMG]", media=media_of([noise(30, 30)]), tokenization={"truncate_to": 9})


def test_a_processor_that_does_not_fit_the_tower_is_refused(tiny, tmp_path):
    with pytest.raises(StartupError, match=r"has merge_size 4, but its config\.json needs 2"):
        Prompts(edited(tiny("qwen3-vl"), tmp_path, "video_preprocessor_config.json", merge_size=4))


@pytest.mark.parametrize(("name", "value"), [("fps", "2"), ("max_frames", 0), ("resample", 9), ("do_resize", "no")])
def test_a_video_setting_that_cannot_be_used_is_refused_at_start(tiny, tmp_path, name, value):
    with pytest.raises(StartupError, match=f"video settings have {name} {value!r}; it must be"):
        Prompts(edited(tiny("qwen3-vl"), tmp_path, "video_preprocessor_config.json", **{name: value}))


def test_the_fingerprint_covers_the_settings_for_video(prompts, tiny, tmp_path):
    other = Prompts(edited(tiny("qwen3-vl"), tmp_path, "video_preprocessor_config.json", fps=1))
    assert other.ours(["a"]).fingerprint != prompts("qwen3-vl").ours(["a"]).fingerprint
