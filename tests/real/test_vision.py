import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from tandem.tensors import decode_tensor
from tandem_client import Chat, TandemError, Video
from tests.support.calls import generate_at_once
from tests.support.oracle import Oracle

WHOLE = {"mm_processor_kwargs": {"do_image_splitting": False}}


@pytest.fixture(scope="module")
def model():
    return "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def oracle(model):
    return Oracle(model, transformers.AutoModelForImageTextToText)


def disc(colour):
    image = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(image).ellipse((80, 30, 220, 170), fill=colour)
    return image


def question(*items):
    parts = [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]
    return [{"role": "user", "content": parts}]


def image(colour):
    return {"type": "image", "image": disc(colour)}


def test_every_mode_gives_the_tokens_of_generate(client, model, oracle):
    processor = transformers.AutoProcessor.from_pretrained(model)
    one, two = (
        question(image("red"), "What colour is it?"),
        question(image("red"), "and", image("blue"), "Compare them."),
    )
    modes = [{}, {"do_sample": True, "seed": 2}, {"num_beams": 2}]
    cases = [(one, mode) for mode in modes] + [(two, {}), (question("Say hello."), {})]
    results = generate_at_once(client, [(Chat(chat), {"max_new_tokens": 6, **WHOLE, **mode}) for chat, mode in cases])
    for (chat, mode), result in zip(cases, results, strict=True):
        images = [part["image"] for part in chat[0]["content"] if "image" in part]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=images or None, return_tensors="pt", do_image_splitting=False)
        oracle.check(result, dict(inputs), max_new_tokens=6, **mode)
    assert "red" in results[0].text.lower()


def test_a_video_gives_the_tokens_of_generate_on_its_frames(client, oracle):
    frames = np.stack([np.asarray(disc(colour)) for colour in ("red", "blue")])
    inputs = client.preprocess(Chat(question({"type": "video", "video": Video(frames)}, "What happens?")))
    (video,) = inputs.decoder_only.multi_modal_data
    pixels = torch.tensor(decode_tensor(video.features["pixel_values"], "")).permute(0, 3, 1, 2) / 127.5 - 1
    assert len(pixels) == 2
    theirs = {"input_ids": torch.tensor([inputs.decoder_only.prompt_token_ids]), "pixel_values": pixels[None]}
    oracle.check(client.generate(inputs, max_new_tokens=6), theirs, max_new_tokens=6)


def test_the_prefix_cache_knows_images_by_their_content(client):
    lead = "Look closely at this picture, and take all the time that you need before you answer me. "
    inputs = [
        client.preprocess(Chat(question(lead, image(colour), "Well?")), **WHOLE) for colour in ("red", "red", "blue")
    ]
    start = inputs[0].decoder_only.multi_modal_data[0].placeholders[0].offset
    usages = [client.generate(each, max_new_tokens=1).usage for each in inputs]
    assert [usage.cached_tokens for usage in usages] == [0, (usages[0].prompt_tokens - 1) // 16 * 16, start // 16 * 16]


def test_media_must_fill_the_placeholders(client):
    inputs = client.preprocess(Chat(question(image("red"), "Well?")), **WHOLE)
    items = inputs.decoder_only.multi_modal_data
    items.add().CopyFrom(items[0])
    for filled in (128, 0):
        with pytest.raises(TandemError, match=f"multi_modal_data: fills {filled} tokens; .* 64 placeholders"):
            client.generate(inputs)
        del items[:]
