"""Every way of writing a prompt, compared by what the preprocessor makes of it."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch

from tandem.tensors import decode_tensor
from tandem_client import (
    Audio,
    Chat,
    Client,
    EmbedsPrompt,
    EncoderDecoderPrompt,
    Image,
    TextPrompt,
    TokensPrompt,
    Video,
)
from tests.preprocess_service.helpers import preprocess
from tests.preprocess_service.media_files import audio_file, image_file, picture, tones, video_file
from tests.support.tiny import DECODER

SMALL = {"mm_processor_kwargs": {"size": {"longest_edge": 64}}}
USER = {"role": "user", "content": "the fox"}


def assert_same(address, expected, *forms, **shared):
    with Client(address) as client:
        for index, form in enumerate(forms):
            assert client.preprocess(form, **shared) == expected, f"form {index}"


def test_token_prompts(front):
    columns = {"attention_mask": [0, 1, 1], "position_ids": [-1, 3, 4], "token_type_ids": [0, 1, 1]}
    expected = preprocess(front, tokens={"ids": [2, 5, 6], **columns}, cache_salt="s")
    batched = {name: torch.tensor([values]) for name, values in {"input_ids": [2, 5, 6], **columns}.items()}
    mask = {"attention_mask": np.array([False, True, True])}
    forms = [TokensPrompt([2, 5, 6], **columns), batched, {"prompt_token_ids": np.array([2, 5, 6]), **columns, **mask}]
    assert_same(front, expected, *forms, cache_salt="s")
    assert_same(front, expected, [2, 5, 6], cache_salt="s", **columns)
    assert Client(front).preprocess({"prompt": "as it was", "prompt_token_ids": [5]}).prompt == "as it was"


def test_tokenization_options(front):
    tokenization = {"add_special_tokens": False, "truncate_to": 2, "truncation": "TRUNCATION_START"}
    expected = preprocess(front, text="the quick fox", tokenization=tokenization)
    forms = ["the quick fox", TextPrompt("the quick fox"), {"prompt": "the quick fox"}]
    assert_same(front, expected, *forms, **tokenization | {"truncation": "start"})


def test_embeds(front):
    array = torch.randn(3, DECODER["hidden_size"]).bfloat16()
    expected = Client(front).preprocess(EmbedsPrompt(array.float().numpy()))
    assert np.array_equal(decode_tensor(expected.decoder_only.prompt_embeds, ""), array.float())
    padded = {"inputs_embeds": torch.cat([array[:1], array])[None].requires_grad_(), "attention_mask": [[0, 1, 1, 1]]}
    assert_same(front, expected, {"prompt_embeds": array}, {"inputs_embeds": array.double().numpy()}, padded)


def test_chat_with_openai_style_tool_calls(front):
    function = {"name": "add", "arguments": '{"a": 1}'}
    result = {"role": "tool", "content": "1", "tool_call_id": "c", "name": "add"}
    calls = {"role": "assistant", "tool_calls": [{"id": "c", **function}]}
    chat = {"messages": [USER, calls, result], "tools": ['{"name": "f"}'], "template_kwargs": '{"mood": "a"}'}
    options = {"tools": [{"name": "f"}], "template_kwargs": {"mood": "a"}}
    forms = []
    for made in (function, function | {"arguments": {"a": 1}}):
        reply = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [{"id": "c", "function": made}]}
        forms += [Chat([USER, reply, result], **options), {"messages": [USER, reply, result], **options}]
    assert_same(front, preprocess(front, chat=chat), *forms)


def test_encoder_decoder_prompts(t5):
    expected = preprocess(t5, encoder_decoder={"encoder": {"text": "Hello"}, "decoder": {"tokens": {"ids": [5]}}})
    assert_same(
        t5,
        expected,
        EncoderDecoderPrompt("Hello", [5]),
        {"encoder_prompt": "Hello", "decoder_prompt": {"prompt_token_ids": [5]}},
        {"encoder_prompt": {"prompt": "Hello"}, "decoder_prompt": TokensPrompt([5])},
        {"prompt": "Hello", "decoder_input_ids": torch.tensor([[5]])},
    )
    states = torch.randn(1, 4, 512)
    expected = Client(t5).preprocess(EncoderDecoderPrompt(encoder_outputs=states[0], decoder="Das"))
    assert list(expected.encoder_decoder.encoder_outputs.shape) == [4, 512]
    forms = [{"encoder_outputs": (states,)}, {"encoder_outputs": SimpleNamespace(last_hidden_state=states)}]
    assert_same(t5, expected, *forms, decoder_prompt="Das")


def test_every_source_of_an_image(vision, tmp_path):
    image, path = picture(), tmp_path / "é picture.png"
    image.save(path)
    data, array = path.read_bytes(), np.array(image)
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    sources = [
        path,
        str(path),
        data,
        io.BytesIO(data),
        url,
        image,
        array,
        array / 255,
        torch.tensor(array).permute(2, 0, 1),
    ]
    forms = [{"prompt": "<image>?", "multi_modal_data": {"image": source}} for source in sources]
    expected = Client(vision).preprocess("<image>?", images=[data], **SMALL)
    assert_same(vision, expected, TextPrompt("<image>?", media=Image(path)), *forms, **SMALL)

    parts = [Image(path), {"type": "image", "image": image}, {"type": "image_url", "image_url": {"url": url}}]
    expected = Client(vision).preprocess([{"role": "user", "content": [{"type": "image"}, "?"]}], images=data, **SMALL)
    assert len(expected.decoder_only.multi_modal_data) == 1
    chats = [[{"role": "user", "content": [part, {"type": "text", "text": "?"}]}] for part in parts]
    assert_same(vision, expected, *chats, **SMALL)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK", "I;16", "F", "1"])
def test_a_pil_image_is_read_as_its_file_is(vision, mode):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    image = picture().convert("L").convert(mode)
    if mode == "RGBA":
        image.putalpha(99)
    data = image_file(image, "TIFF" if mode in ("CMYK", "F") else "PNG", exif=exif.tobytes())
    expected = Client(vision).preprocess("<image>", images=data, **SMALL)
    assert_same(vision, expected, "<image>", images=PIL.Image.open(io.BytesIO(data)), **SMALL)


def test_videos_and_uuids(vision):
    client, frames = Client(vision), [picture(seed=seed) for seed in range(2)]
    expected = client.preprocess("<video>", videos=np.stack(frames), **SMALL)
    assert_same(vision, expected, {"prompt": "<video>", "multi_modal_data": {"video": frames}}, **SMALL)

    data = {"image": [frames[0], frames[1]], "video": video_file(3, 1)}
    named = {"prompt": "<image><video><image>", "multi_modal_uuids": {"image": ["a", "b"], "video": "v"}}
    expected = client.preprocess(named | {"multi_modal_data": data}, **SMALL)
    assert [item.uuid for item in expected.decoder_only.multi_modal_data] == ["a", "v", "b"]
    assert_same(vision, expected, named, **SMALL)


def test_every_source_of_audio(speech):
    whole = (tones(1, 8000) * 2**15).astype(np.int16)
    samples = whole / 2**15
    expected = Client(speech).preprocess(audio=audio_file(samples, 8000))
    assert_same(
        speech,
        expected,
        Audio(whole, 8000),
        Audio(torch.tensor(np.stack([samples, samples])), 8000),
        Audio({"array": np.stack([samples, samples], axis=1), "sampling_rate": 8000}),
        {"multi_modal_data": {"audio": (samples, 8000)}},
        {"encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": [(samples, 8000)]}}},
    )


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: TokensPrompt([]), ValueError, "empty"),
        (lambda: TokensPrompt([1, -1]), ValueError, "-1"),
        (lambda: TokensPrompt([1.0]), TypeError, "integer"),
        (lambda: TokensPrompt("abc"), TypeError, "list of integers"),
        (lambda: TokensPrompt([[1], [2]]), ValueError, "generate_batch"),
        (lambda: TokensPrompt([1], attention_mask=[1, 1]), ValueError, "one value for each"),
        (lambda: TokensPrompt([1], attention_mask=[0]), ValueError, "at least one 1"),
        (lambda: EmbedsPrompt(np.zeros(4)), ValueError, "length, hidden_size"),
        (lambda: EmbedsPrompt(np.full((1, 4), np.nan)), ValueError, "NaN"),
        (lambda: EmbedsPrompt(np.zeros((1, 4), int)), TypeError, "floats"),
        (lambda: EncoderDecoderPrompt(decoder="a"), ValueError, "exactly one"),
        (lambda: EncoderDecoderPrompt("a", EmbedsPrompt(np.zeros((1, 4)))), ValueError, "text or token ids"),
        (lambda: Chat([]), ValueError, "empty"),
        (lambda: Chat(["hello"]), TypeError, "dictionary"),
        (lambda: Chat([{"role": "user", "text": "a"}]), ValueError, "'text'"),
        (lambda: Image("https://example.invalid/a.png"), ValueError, "fetches no URL"),
        (lambda: Image("no such file.png"), FileNotFoundError, "no such file"),
        (lambda: Image(np.full((4, 5, 3), 2.0)), ValueError, "0 to 1"),
        (lambda: Image(), ValueError, "source or a uuid"),
        (lambda: Audio(np.zeros(9)), ValueError, "rate"),
        (lambda: Video([picture(8, 8), picture(9, 9)]), ValueError, "one size"),
    ],
)
def test_constructors_validate(make, error, words):
    with pytest.raises(error, match=words):
        make()


@pytest.mark.parametrize(
    ("prompt", "keywords", "error", "words"),
    [
        (["a", "b"], {}, TypeError, "generate_batch"),
        (5, {}, TypeError, "must be a string"),
        ("", {}, ValueError, "empty"),
        ({"promt": "a"}, {}, TypeError, "no key 'promt'"),
        ("a", {"attention_mask": [1]}, ValueError, "attention_mask does not go"),
        ("a", {"tools": [{"name": "f"}]}, ValueError, "tools does not go"),
        ("a", {"inputs_embeds": np.zeros((1, 4))}, ValueError, "one of"),
        ("a", {"input_ids": [5]}, ValueError, "one of"),
        ("a", {"truncation": True}, ValueError, "'end'"),
        ([USER], {"images": b"x"}, ValueError, "content"),
        ({"prompt": "a", "multi_modal_data": {"smell": b"x"}}, {}, ValueError, "smell"),
    ],
)
def test_prompts_that_make_no_sense(front, prompt, keywords, error, words):
    with pytest.raises(error, match=words):
        Client(front).generate(prompt, **keywords)
