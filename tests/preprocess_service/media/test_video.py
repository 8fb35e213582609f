"""Video for SmolVLM, through Preprocess."""

import json
import socket
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from transformers.models.smolvlm.processing_smolvlm import SmolVLMProcessor
from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor
from transformers.video_utils import VideoMetadata

from preprocess_service.media.vision.smolvlm import sample_frames
from tandem.tensors import decode_tensor, encode_tensor
from tests.preprocess_service.helpers import SMOLVLM, preprocess, refused
from tests.preprocess_service.media_files import audio_file, image_file, picture, tones, video_file

SMALL = {"size": {"longest_edge": 64}}


def send(vision, media, text="<video>What happens?", **options):
    return preprocess(vision, text=text, media=[media], mm_processor_kwargs=json.dumps(SMALL | options))


def frames(inputs):
    return decode_tensor(inputs.decoder_only.multi_modal_data[0].features["pixel_values"], "")


def library_sample(total, rate, fps, limit):
    metadata = VideoMetadata(total_num_frames=total, fps=rate, duration=total / rate)
    metadata.frames_indices = SmolVLMVideoProcessor.sample_frames(None, metadata, limit, fps)
    return metadata


def test_frames_are_picked_as_transformers_picks_them():
    for total, rate in ((1, 25), (7, 25), (100, 25), (3000, 30), (90, 1), (5, 0.5)):
        for fps, limit in ((1, 64), (1, 4), (0.2, 8), (30, 8)):
            expected = library_sample(total, rate, fps, limit).frames_indices.tolist()
            assert sample_frames(total, total / rate, fps, limit) == expected


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp4", "libx264"), ("mp4", "mpeg4"), ("webm", "libvpx"), ("avi", "mpeg4"), ("mpegts", "libx264")],
)
def test_a_file_becomes_timed_frames(vision, container, codec):
    inputs = send(vision, {"data": video_file(50, 10, container, codec)})
    metadata = library_sample(50, 10, fps=1, limit=8)
    assert np.abs(frames(inputs).mean(axis=(1, 2, 3)) - 4 * metadata.frames_indices).max() < 2.5
    tokens = SimpleNamespace(
        image_seq_len=64,
        image_token="<image>",
        fake_image_token="<fake_token_around_image>",
        global_image_token="<global-img>",
    )
    text = SmolVLMProcessor.replace_video_token(tokens, {"video_metadata": [metadata]}, 0)
    assert inputs.prompt == text + "What happens?"
    assert [run.length for run in inputs.decoder_only.multi_modal_data[0].placeholders] == [64] * 5


def test_given_frames_are_tiled_as_whole_images(vision):
    images = [picture(seed=seed) for seed in range(3)]
    inputs = send(vision, {"tensor": encode_tensor(np.stack(images))}, fps=0.5)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM).image_processor
    expected = processor([images], do_image_splitting=False, do_normalize=False, do_rescale=False, **SMALL)
    assert np.array_equal(frames(inputs).transpose(0, 3, 1, 2), expected["pixel_values"][0])
    assert "three frames from a 0:00:06" in inputs.prompt
    assert "Frame from 00:04:" in inputs.prompt


def test_options_choose_the_frames(vision):
    media = {"data": video_file(50, 10)}
    assert [len(frames(send(vision, media, **options))) for options in ({"num_frames": 2}, {"fps": 9})] == [2, 8]


def test_a_chat_mixes_video_and_images(vision):
    gif = image_file(picture(), "GIF", save_all=True, append_images=[picture(seed=1)], duration=1000)
    parts = [{"media": {"data": gif, "modality": "MODALITY_VIDEO"}}, {"media": {"data": gif}}, {"text": "Same?"}]
    inputs = preprocess(
        vision, chat={"messages": [{"role": "user", "parts": parts}]}, mm_processor_kwargs=json.dumps(SMALL)
    )
    assert [(item.modality, len(item.placeholders)) for item in inputs.decoder_only.multi_modal_data] == [
        (3, 2),
        (1, 1),
    ]
    assert inputs.prompt.startswith("<|im_start|>User: You are provided the following series of two frames")


def test_a_phones_rotation_is_applied(vision):
    data = video_file(3, 10, codec="libx264", picture=picture(64, 64))
    # The track header's matrix, from the identity to a quarter turn clockwise.
    at = data.index(b"tkhd") + 44
    turned = data[:at] + struct.pack(">9i", 0, 1 << 16, 0, -(1 << 16), 0, 0, 0, 0, 1 << 30) + data[at + 36 :]
    upright, sideways = (frames(send(vision, {"data": file}))[0].astype(int) for file in (turned, data))
    assert np.abs(upright - np.rot90(sideways, -1)).mean() < 1


@pytest.mark.parametrize(("container", "codec"), [("mp4", "mpeg4"), ("matroska", "mpeg4"), ("avi", "mpeg4")])
def test_a_truncated_video_is_refused(vision, container, codec):
    data = video_file(100, 10, container, codec, picture=picture(64, 48))
    with refused("prompt.media[0].data", "truncated"):
        send(vision, {"data": data[: len(data) * 3 // 4]})


def test_limits(vision):
    with refused("prompt.media[0].data", "21.0 seconds", "at most 20"):
        send(vision, {"data": video_file(21, 1)})
    with refused("prompt.media[0].data", "at most 4000000"):
        send(vision, {"data": video_file(1, 1, size=(2048, 2048))})
    with refused("prompt.media[0].data", "at most 9 of 1024 x 1024"):
        send(vision, {"data": video_file(10, 10, size=(1024, 1024))})
    with refused("prompt.media[0].tensor.shape", "9 frames", "at most 8"):
        send(vision, {"tensor": encode_tensor(np.zeros((9, 4, 4, 3), np.uint8))})
    with refused("prompt.text", "is an image"):
        preprocess(vision, text="<video><image>", media=[{"data": image_file(picture())}, {"data": video_file(2, 1)}])


def test_a_playlist_opens_no_file_and_no_url(vision, speech, tmp_path):
    clip, sound = tmp_path / "clip.ts", tmp_path / "sound.wav"
    clip.write_bytes(video_file(10, 10, "mpegts", "libx264"))
    sound.write_bytes(audio_file(tones(1, 8000), 8000))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for target in (clip, sound, f"http://127.0.0.1:{listener.getsockname()[1]}/clip.ts"):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            for playlist in (hls, f"ffconcat version 1.0\nfile '{target}'\n"):
                with refused("prompt.media[0].data", "another format"):
                    send(vision, {"data": playlist.encode()})
                with refused("prompt.media[0].data", "another format"):
                    preprocess(speech, media=[{"data": playlist.encode()}])
        with pytest.raises(BlockingIOError):
            listener.accept()
