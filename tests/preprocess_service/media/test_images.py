"""Images for SmolVLM, through Preprocess, against the processor of transformers."""

import json

import grpc
import numpy as np
import pytest
import transformers
from PIL import Image

from tandem.tensors import decode_tensor, encode_tensor
from tests.preprocess_service.helpers import SMOLVLM, preprocess, refused, request, stub
from tests.preprocess_service.media_files import audio_file, heic_file, image_file, picture, png_claiming, tones

WHOLE = {"do_image_splitting": False, "size": {"longest_edge": 512}}
PNG = image_file(picture())
TILE = picture(512, 512)


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(SMOLVLM)


def send(vision, *media, text=None, options=WHOLE, **fields):
    text = "<image>" * len(media) + "What is this?" if text is None else text
    return preprocess(vision, text=text, media=media, mm_processor_kwargs=json.dumps(options), **fields).decoder_only


def pixels(inputs):
    return np.concatenate([decode_tensor(item.features["pixel_values"], "") for item in inputs.multi_modal_data])


def assert_as_transformers(inputs, expected, processor):
    ids = expected["input_ids"][0].tolist()
    assert inputs.prompt_token_ids == ids
    ours = (pixels(inputs).transpose(0, 3, 1, 2) / 255 - 0.5) / 0.5
    assert np.abs(ours - np.asarray(expected["pixel_values"][0])).max() < 1e-6
    sizes = np.concatenate([decode_tensor(item.features["valid_sizes"], "") for item in inputs.multi_modal_data])
    assert sizes.prod(axis=1).tolist() == np.asarray(expected["pixel_attention_mask"][0]).sum(axis=(1, 2)).tolist()
    runs = [run for item in inputs.multi_modal_data for run in item.placeholders]
    assert len(runs) == len(ours)
    filled = [at for run in runs for at in range(run.offset, run.offset + run.length)]
    assert filled == [at for at, token in enumerate(ids) if token == processor.image_token_id]


@pytest.mark.parametrize("options", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 600}, "resample": 2}])
def test_several_images_in_a_text(vision, processor, options):
    images, text = [picture(300, 70), picture(50, 90, seed=1)], "One <image> and two<image>: compare."
    media = [{"data": image_file(images[0])}, {"tensor": encode_tensor(np.asarray(images[1]))}]
    expected = processor(text=text, images=images, return_tensors="np", **options)
    assert_as_transformers(send(vision, *media, text=text, options=options), expected, processor)


def test_a_chat_with_an_image(vision, processor):
    opening = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    asked = {"role": "user", "parts": [{"media": {"data": PNG}}, {"text": "What is this?"}]}
    content = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    text = processor.apply_chat_template([*opening, {"role": "user", "content": content}], add_generation_prompt=True)
    inputs = preprocess(vision, chat={"messages": [*opening, asked]})
    assert_as_transformers(
        inputs.decoder_only, processor(text=text, images=[picture()], return_tensors="np"), processor
    )
    assert inputs == preprocess(vision, chat={"messages": [*opening, asked]})
    # The 13 tiles, 10 MB, pass the second hop too.
    stub(vision).Generate(request(prompt={"chat": {"messages": [*opening, asked]}}))
    assert vision.engine.next().request.inputs == inputs


def test_token_prompts_may_be_expanded_or_not(vision, processor):
    expected = send(vision, {"data": PNG})
    for ids in (processor.tokenizer("<image>What is this?").input_ids, expected.prompt_token_ids):
        prompt = {"tokens": {"ids": ids}, "media": [{"data": PNG}], "mm_processor_kwargs": json.dumps(WHOLE)}
        assert preprocess(vision, **prompt).decoder_only == expected


def test_truncation_drops_a_turns_image_and_never_part_of_one(vision):
    turns = [{"role": "user", "parts": [{"media": {"data": image_file(picture(seed=seed))}}]} for seed in (1, 0)]
    prompt = {"mm_processor_kwargs": json.dumps(WHOLE), "tokenization": {"truncate_to": 100}}
    assert preprocess(vision, chat={"messages": turns}, **prompt).decoder_only == (
        preprocess(vision, chat={"messages": turns[1:]}, **prompt).decoder_only
    )
    with refused("prompt.tokenization.truncate_to", "cuts into an image"):
        send(vision, {"data": PNG}, tokenization={"truncate_to": 30})


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 3), (3, 1), (2000, 1), (1, 2000)])
@pytest.mark.parametrize("options", [WHOLE, {"size": {"longest_edge": 3}}])
def test_slivers_keep_their_colour(vision, size, options):
    inputs = send(vision, {"data": image_file(Image.new("RGB", size, (200, 100, 0)))}, options=options)
    assert (pixels(inputs) == (200, 100, 0)).all()


def with_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6
    return image_file(TILE.rotate(90), "JPEG", exif=exif, quality=95)


def left_half_clear(mode):
    image = Image.new("RGBA", TILE.size, (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (256, 0, 512, 512))
    if mode != "P":
        return image_file(image.convert(mode))
    indexed = image.getchannel("A").convert("P")
    indexed.putpalette([0, 0, 0] * 256)
    return image_file(indexed, "GIF", transparency=0, optimize=False)


GREY = TILE.convert("L")
DEEP_GREY = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
HALVES = Image.fromarray(np.tile(np.repeat(np.uint8([255, 0]), 256), (512, 1)))
FILES = {
    "exif orientation": (with_orientation, TILE),
    "rgba": (lambda: left_half_clear("RGBA"), HALVES),
    "grey with alpha": (lambda: left_half_clear("LA"), HALVES),
    "palette transparency": (lambda: left_half_clear("P"), HALVES),
    "16-bit png": (lambda: image_file(DEEP_GREY), GREY),
    "16-bit tiff": (lambda: image_file(DEEP_GREY, "TIFF"), GREY),
    "16-bit pgm": (lambda: image_file(DEEP_GREY, "PPM"), GREY),
    "float tiff": (lambda: image_file(Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"), GREY),
    "cmyk jpeg": (lambda: image_file(TILE.convert("CMYK"), "JPEG", quality=95), TILE),
    "1-bit": (lambda: image_file(HALVES.convert("1")), HALVES),
    "webp": (lambda: image_file(TILE, "WEBP", quality=95), TILE),
    "heic": (lambda: heic_file(TILE), TILE),
    "turned heic": (lambda: heic_file(TILE.rotate(90, expand=True), orientation=6), TILE),
    "animated gif": (lambda: image_file(GREY, "GIF", save_all=True, append_images=[HALVES]), GREY),
    "tiff": (lambda: image_file(TILE, "TIFF", compression="tiff_lzw"), TILE),
    "bmp": (lambda: image_file(TILE, "BMP"), TILE),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_picture_that_a_viewer_shows(vision, name):
    make, shown = FILES[name]
    got = pixels(send(vision, {"data": make()}))[0].astype(int)
    assert np.abs(got - np.asarray(shown.convert("RGB"))).mean() < 2


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP", "HEIF"])
@pytest.mark.parametrize("share", [0.001, 0.5])
def test_a_truncated_file_is_refused(vision, kind, share):
    data = heic_file(TILE) if kind == "HEIF" else image_file(TILE, kind)
    with refused("prompt.media[0].data"):
        send(vision, {"data": data[: int(len(data) * share)]})


def array(*shape, fill=0, dtype=np.uint8):
    return {"tensor": encode_tensor(np.full(shape, fill, dtype))}


BAD_MEDIA = [
    ({"data": png_claiming(60_000, 60_000)}, ".data", "3600000000 pixels; at most 4000000"),
    ({"data": png_claiming(2001, 2000)}, ".data", "4002000 pixels; at most 4000000"),
    ({"data": b""}, ".data", "must be an image"),
    ({"data": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "modality": "MODALITY_IMAGE"}, ".data", "JPEG"),
    ({"data": audio_file(tones(1, 8000), 8000)}, ".data", "no pictures"),
    ({"data": PNG, "modality": "MODALITY_AUDIO"}, ".modality", "got MODALITY_AUDIO"),
    ({"data": PNG, "modality": 9}, ".modality", "got 9"),
    ({"data": PNG, "sample_rate": 8000}, ".sample_rate", "8000"),
    ({"data": PNG, "uuid": ""}, ".uuid", "1 to 256"),
    ({}, "", "empty"),
    (array(3, 8, 8), ".tensor.shape", "[height, width, 3]"),
    (array(2001, 2000, 3), ".tensor.shape", "at most 4000000"),
    (array(8, 8, 3, dtype=np.int32), ".tensor.dtype", "INT32"),
    (array(8, 8, 3, fill=255, dtype=np.float32), ".tensor.data", "0 to 1"),
]


@pytest.mark.parametrize(("media", "field", "words"), BAD_MEDIA, ids=[f"{f} {w}" for _, f, w in BAD_MEDIA])
def test_bad_media_are_refused_by_name(vision, media, field, words):
    with refused(f"prompt.media[0]{field}", words):
        send(vision, media)


def test_placeholders_and_items_must_agree(vision):
    for placeholders, items in ((2, 1), (1, 2), (1, 0), (0, 1)):
        with refused("prompt.text", f"got {placeholders} placeholders for {items} media items"):
            send(vision, *[{"data": PNG}] * items, text="<image>" * placeholders + "?")
    with refused("prompt.media", "got 7", "at most 6"):
        send(vision, *[{"data": b"never decoded"}] * 7)
    assert not send(vision, text="What does <video> do in HTML?").multi_modal_data


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"cache_dir": "/tmp"}, ""),
        ({"max_image_size": {"longest_edge": 8}}, ""),
        ({"size": {"longest_edge": 10**6}}, ".size"),
        ({"do_image_splitting": "no"}, ".do_image_splitting"),
        ({"num_frames": 9}, ".num_frames"),
        ([], ""),
    ],
)
def test_only_known_options_reach_the_processor(vision, options, field):
    with refused(f"prompt.mm_processor_kwargs{field}"):
        send(vision, {"data": PNG}, options=options)


def not_cached():
    return refused("prompt.media[0].uuid", "send its source again", code=grpc.StatusCode.NOT_FOUND)


def test_a_uuid_names_an_item_within_its_salt(vision):
    other = image_file(picture(seed=5))
    first = send(vision, {"data": PNG, "uuid": "u"}, cache_salt="a")
    second = send(vision, {"data": other, "uuid": "u"}, cache_salt="b")
    assert not np.array_equal(pixels(first), pixels(second))
    assert send(vision, {"uuid": "u"}, cache_salt="a") == first
    assert send(vision, {"uuid": "u"}, cache_salt="b") == second
    with not_cached():
        send(vision, {"uuid": "u"})
    with not_cached():
        send(vision, {"uuid": "u"}, cache_salt="a", options={"size": {"longest_edge": 99}})
    send(vision, {"data": other, "uuid": "u"}, cache_salt="a")
    assert np.array_equal(pixels(send(vision, {"uuid": "u"}, cache_salt="a")), pixels(second))


def test_an_etag_must_be_the_one_that_came_with_the_source(vision):
    first = send(vision, {"data": PNG, "uuid": "tagged", "etag": "1"})
    assert send(vision, {"uuid": "tagged", "etag": "1"}) == send(vision, {"uuid": "tagged"}) == first
    with not_cached():
        send(vision, {"uuid": "tagged", "etag": "2"})
    for item in ({"etag": "1"}, {"uuid": "tagged", "etag": "1" * 257}):
        with refused("prompt.media[0].etag", "needs a uuid", 256):
            send(vision, {"data": PNG, **item})


def test_the_cache_is_bounded(vision):
    for seed in range(6):
        send(vision, {"data": image_file(picture(seed=seed)), "uuid": f"picture {seed}"})
    assert send(vision, {"uuid": "picture 5"}).multi_modal_data[0].uuid == "picture 5"
    with not_cached():
        send(vision, {"uuid": "picture 0"})


def test_the_same_bytes_in_another_shape_are_another_image(vision):
    values = np.asarray(picture(8, 4))
    wide, tall = (send(vision, {"tensor": encode_tensor(values.reshape(*shape, 3))}) for shape in ((4, 8), (8, 4)))
    assert not np.array_equal(pixels(wide), pixels(tall))
