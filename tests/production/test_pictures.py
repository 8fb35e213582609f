"""Image and video files through both services, and through the death of an engine."""

from pathlib import Path

import numpy as np
import pytest
from transformers.video_utils import VideoMetadata

from tandem.v1.generation_pb2 import GenerateRequest
from tandem_client import Client, Image, Video
from tests.preprocess_service.media_files import image_file, picture, video_file
from tests.production import cluster
from tests.production.calls import joined, stub
from tests.support import services
from tests.support.vision import Prompts, families, frames_of, oracle_of

PHOTO, FRAMES, RATE = picture(50, 33), 21, 10
CLIP = video_file(FRAMES, RATE, size=(32, 16))


def as_transformers_prepares(folder, parts):
    library = Prompts(folder).library
    content = [{"type": "image"}, {"type": "text", "text": "the fox"}, {"type": "video"}][: len(parts)]
    text = library.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    media = {"images": [PHOTO]}
    if len(parts) == 3:
        metadata = VideoMetadata(FRAMES, RATE)
        metadata.frames_indices = np.asarray(library.video_processor.sample_frames(metadata, fps=2)).tolist()
        shown = frames_of(CLIP)[metadata.frames_indices]
        media |= {"videos": [shown], "video_metadata": [metadata], "do_sample_frames": False}
    return dict(library(text=[text], add_special_tokens=False, return_tensors="pt", **media))


def check_chat(address, folder, name):
    has_video = name.startswith("qwen")
    parts = [Image(image_file(PHOTO)), "the fox", *[Video(CLIP)] * has_video]
    oracle, theirs = oracle_of(folder), as_transformers_prepares(folder, parts)
    with Client(str(address)) as client:
        assert client.info().modalities == ["image", *["video"] * has_video]
        for options in ({"max_new_tokens": 12}, {"max_new_tokens": 12, "do_sample": True, "seed": 3}):
            result = client.chat([{"role": "user", "content": parts}], **options)
            assert result.usage.prompt_tokens == theirs["input_ids"].shape[1]
            oracle.check(result, theirs, **options)


def test_files_in_a_chat_give_the_tokens_of_generate(tiny):
    folder = tiny("qwen3-vl")
    with cluster.engine(folder) as engine, cluster.front(folder, engine) as front:
        check_chat(front, folder, "qwen3-vl")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral3", "qwen2.5-vl", "qwen3.5-vision", "gemma3-vision", "gemma4-vision"])
def test_the_same_from_the_commands_and_with_no_torch_in_the_preprocessor(tiny, name):
    folder = tiny(name)
    with services.engine(folder, cache_tokens=2048) as engine, services.preprocess(folder, engine=engine) as front:
        check_chat(front, folder, name)
        assert "libtorch" not in Path(f"/proc/{front.process.pid}/maps").read_text()


@pytest.mark.slow
def test_a_picture_that_takes_longer_than_a_step_may_is_no_hang(tiny):
    folder, plugins = tiny("qwen3-vl"), [str(Path(__file__).with_name("slow_tower.py"))]
    with (
        cluster.engine(folder, plugin=plugins, max_step_seconds=1, max_blocked_seconds=1) as engine,
        cluster.front(folder, engine) as front,
        Client(str(front)) as client,
    ):
        result = client.generate("<image>", images=[Image(image_file(PHOTO))], max_new_tokens=2, min_new_tokens=2)
        assert len(result.token_ids) == 2
        assert engine.process.is_alive()


@pytest.mark.slow
@pytest.mark.parametrize("name", families())
def test_a_move_to_another_engine_changes_no_bit(start, tiny, trap, name):
    folder, files = tiny(name), [image_file(PHOTO), *[CLIP] * name.startswith("qwen")]
    engines = [start(cluster.engine(folder, trap.env, threads=threads)) for threads in (1, 2)]
    front = start(cluster.front(folder, *engines))
    services.wait_until(lambda: all(front.metrics()[f'tandem_link_up{{engine="{each}"}}'] for each in engines))
    prompt = {"chat": {"messages": [{"role": "user", "parts": [{"media": {"data": file}} for file in files]}]}}
    length = len(Prompts(folder).process(**prompt).decoder_only.prompt_token_ids)
    config = {"max_new_tokens": 60, "min_new_tokens": 60, "do_sample": True, "seed": 3, **trap.at(length + 40)}
    sent = GenerateRequest(prompt=prompt, config=config, output={"logprobs": 2}, request_id=name)
    calm = list(stub(front).GenerateStream(sent))

    trap.arm()
    call = stub(front).GenerateStream(sent, timeout=120)
    victim, chunks = trap.caught(*engines), [next(call)]
    while not chunks[-1].outputs:
        chunks.append(next(call))
    victim.process.kill()
    chunks += call
    trap.release()
    assert cluster.moved_ids(front) == [name]
    assert joined(chunks) == joined(calm)


def test_others_go_on_while_a_picture_is_embedded_and_its_tokens_are_the_same(tiny):
    folder, plugins = tiny("qwen3-vl"), [str(Path(__file__).with_name("paced_tower.py"))]
    chat = {"chat": {"messages": [{"role": "user", "parts": [{"media": {"data": image_file(picture(40, 40))}}]}]}}
    with cluster.engine(folder, plugin=plugins) as engine, cluster.front(folder, engine) as front:
        held = stub(front).GenerateStream(GenerateRequest(prompt=chat, config={"max_new_tokens": 2}), timeout=120)
        services.wait_until(lambda: "The tower is held" in engine.log())
        plain = GenerateRequest(prompt={"text": "the fox"}, config={"max_new_tokens": 2, "min_new_tokens": 2})
        assert len(stub(front).Generate(plain, timeout=60).outputs[0].token_ids) == 2
        held.cancel()
        services.wait_until(lambda: "The tower has stopped" in engine.log())
        check_chat(front, folder, "qwen3-vl")
