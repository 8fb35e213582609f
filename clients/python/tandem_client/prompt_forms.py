"""Reads a prompt in any form: an object, a dictionary, or the keywords of generate()."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tandem.v1 import inputs_pb2 as pb
from tandem.values import is_array, is_int, to_bool, to_int, to_json, to_str, wrong_type
from tandem_client.media import Audio, Image, Media, Video, media_list
from tandem_client.prompts import (
    Chat,
    EmbedsPrompt,
    EncoderDecoderPrompt,
    Prompt,
    TokensPrompt,
    simple_prompt,
    to_singleton,
)

# The names that vLLM and transformers use, and the one used below.
_ALIASES = {
    "prompt_token_ids": "input_ids",
    "prompt_embeds": "inputs_embeds",
    "decoder_input_ids": "decoder_prompt",
    "chat_template_kwargs": "template_kwargs",
}
_COLUMNS = ("attention_mask", "position_ids", "token_type_ids")
_CHAT_KEYS = ("tools", "continue_final_message", "template_kwargs", "reasoning_effort", "enable_thinking")
_SETTINGS = ("mm_processor_kwargs", "cache_salt", "add_special_tokens", "truncate_to", "truncation")
_MEDIA_KEYWORDS: dict[str, type[Media]] = {"images": Image, "audio": Audio, "videos": Video, "media": Media}
_MODALITIES: dict[str, type[Media]] = {"image": Image, "audio": Audio, "video": Video}
_TRUNCATIONS = {"end": pb.TRUNCATION_END, "start": pb.TRUNCATION_START, "oldest_turns": pb.TRUNCATION_OLDEST_TURNS}
_SOURCES = ("prompt", "input_ids", "inputs_embeds", "messages", "encoder_prompt", "encoder_outputs")

PROMPT_KEYS = frozenset([*_SOURCES, *_ALIASES, *_COLUMNS, *_CHAT_KEYS, *_SETTINGS, *_MEDIA_KEYWORDS]) | {
    "decoder_prompt",
    "multi_modal_data",
    "multi_modal_uuids",
}


def read_prompt(value: Any, keywords: Mapping[str, Any]) -> pb.Prompt:
    """The result is the caller's to change. It has no kind and no media if no prompt was given."""
    given = _by_name(keywords)
    if isinstance(value, Mapping):
        own = _by_name(value)
        # Beside ids, vLLM's prompt is the text that they came from.
        if "input_ids" in own and isinstance(own.get("prompt"), str):
            own["text"] = own.pop("prompt")
        # A prompt's own settings win over those of its call, which may be for a whole batch.
        if twice := own.keys() & given.keys() & set(_SOURCES):
            raise ValueError(f"{min(twice)} is given twice")
        given |= own
    elif value is not None:
        if "prompt" in given:
            raise ValueError("prompt is given twice")
        given["prompt"] = value

    media = _take_media(given)
    # vLLM's users give a speech model an empty text beside its audio.
    if media and isinstance(given.get("prompt"), str) and not given["prompt"]:
        del given["prompt"]
    settings = {key: given.pop(key) for key in _SETTINGS if key in given}
    decoder = given.pop("decoder_prompt", None)
    prompt = pb.Prompt()
    prompt.CopyFrom(_take_source(given))
    if given:
        raise ValueError(f"{min(given)} does not go with this kind of prompt")
    _attach(prompt, media)
    if decoder is not None:
        _add_decoder(prompt, decoder)
    _apply_settings(prompt, settings)
    return prompt


def media_in(prompt: pb.Prompt) -> Iterator[pb.Media]:
    yield from prompt.media
    yield from prompt.encoder_decoder.encoder.media
    yield from (part.media for message in prompt.chat.messages for part in message.parts if part.HasField("media"))


def split_batch(batch: Any) -> list[Any]:
    """A string or a list of ids is a batch of one."""
    allowed = "a string, a list of token ids, or a list of strings, of such lists or of prompt objects"
    batch = batch.tolist() if is_array(batch) else batch
    if not isinstance(batch, str | list):
        raise wrong_type("A batch", batch, allowed)
    if not batch:
        raise ValueError("The batch is empty")
    if isinstance(batch, str) or all(map(is_int, batch)):
        return [batch]
    members = [member.tolist() if is_array(member) else member for member in batch]
    id_lists = [isinstance(member, list) and all(map(is_int, member)) for member in members]
    others = (str, Prompt, Media, Mapping, pb.Prompt, pb.ProcessorInputs)
    if not all(id_lists) and not all(isinstance(member, others) or _is_chat(member) for member in members):
        raise wrong_type("A batch", batch, allowed)
    return members


def _is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping) and "role" in value[0]


def _by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    named = {}
    for key, value in values.items():
        if key not in PROMPT_KEYS:
            raise TypeError(f"A prompt has no key {key!r}; the keys are {', '.join(sorted(PROMPT_KEYS))}")
        if value is not None:
            name = _ALIASES.get(key, key)
            if name in named:
                raise ValueError(f"{key} repeats another key that means the same")
            named[name] = value
    return named


def _take_source(given: dict[str, Any]) -> pb.Prompt:
    """Removes from `given` all that it uses."""

    def take(*keys: str) -> dict[str, Any]:
        return {key: given.pop(key) for key in keys if key in given}

    sources = take(*_SOURCES)
    if len(sources) > 1:
        raise ValueError(f"A prompt takes one of {' and '.join(sources)}")
    if not sources:
        return pb.Prompt()
    key, value = sources.popitem()
    if key == "messages" or _is_chat(value):
        return Chat(value, **take(*_CHAT_KEYS)).message
    if key == "inputs_embeds":
        return EmbedsPrompt(value, **take("attention_mask")).message
    if key == "encoder_outputs":
        return EncoderDecoderPrompt(encoder_outputs=value, **take("attention_mask")).message
    if key == "encoder_prompt":
        return _as_pair(read_prompt(value, take(*_COLUMNS)))
    if isinstance(value, pb.Prompt):
        return value
    if key == "prompt" and isinstance(value, Mapping):
        return read_prompt(value, {})
    if key == "prompt" and (isinstance(value, str | Prompt | Media) or given.keys().isdisjoint(_COLUMNS)):
        return simple_prompt(value, "The prompt").message
    return TokensPrompt(value, **take("text", *_COLUMNS)).message


def _take_media(given: dict[str, Any]) -> list[Media]:
    media = [item for key, kind in _MEDIA_KEYWORDS.items() for item in media_list(kind, given.pop(key, None))]
    data, uuids = given.pop("multi_modal_data", {}), given.pop("multi_modal_uuids", {})
    if not isinstance(data, Mapping) or not isinstance(uuids, Mapping):
        raise TypeError('multi_modal_data and multi_modal_uuids must be dictionaries, such as {"image": ...}')
    for key in {**data, **uuids}:
        if key not in _MODALITIES:
            raise ValueError(f"The keys of multi_modal_data must be image, audio or video; got {key!r}")
        media += media_list(_MODALITIES[key], data.get(key), uuids.get(key))
    return media


def _attach(prompt: pb.Prompt, media: list[Media]) -> None:
    items = [item.message for item in media]
    if prompt.HasField("chat"):
        _attach_to_chat(prompt, items)
    elif items and prompt.HasField("encoder_decoder"):
        if prompt.encoder_decoder.HasField("encoder_outputs"):
            raise ValueError("Media do not go with encoder_outputs")
        prompt.encoder_decoder.encoder.media.extend(items)
    else:
        prompt.media.extend(_in_placeholder_order(prompt.text, items))


def _attach_to_chat(prompt: pb.Prompt, items: list[pb.Media]) -> None:
    for slot in media_in(prompt):
        if slot.WhichOneof("source") is None and not slot.uuid:
            index = next((index for index, item in enumerate(items) if item.modality == slot.modality), None)
            if index is None:
                raise ValueError("A part of the chat has a type but no source, and no media keyword supplies one")
            slot.CopyFrom(items.pop(index))
    if items:
        raise ValueError('Media belong in a message\'s content, or need a part such as {"type": "image"} there')


def _in_placeholder_order(text: str, items: list[pb.Media]) -> list[pb.Media]:
    """Images and videos come in a list each, and the server wants them in the order of the text."""
    marks = re.findall("<image>|<video>", text)
    images = [item for item in items if item.modality == pb.MODALITY_IMAGE]
    videos = [item for item in items if item.modality == pb.MODALITY_VIDEO]
    if (marks.count("<image>"), marks.count("<video>"), len(marks)) != (len(images), len(videos), len(items)):
        return items
    return [(images if mark == "<image>" else videos).pop(0) for mark in marks]


def _as_pair(prompt: pb.Prompt) -> pb.Prompt:
    """Makes a plain prompt the encoder's, in place."""
    if not prompt.HasField("encoder_decoder"):
        encoder = to_singleton(prompt, "The encoder's prompt")
        prompt.ClearField("media")
        prompt.encoder_decoder.encoder.CopyFrom(encoder)
    return prompt


def _add_decoder(prompt: pb.Prompt, decoder: Any) -> None:
    if prompt.WhichOneof("kind") is None and not prompt.media:
        raise ValueError("A decoder prompt needs a prompt for the encoder")
    pair = _as_pair(prompt).encoder_decoder
    if pair.HasField("decoder"):
        raise ValueError("The decoder's prompt is given twice")
    prefix = read_prompt(decoder, {})
    if any(field.name in (*_SETTINGS, "tokenization") for field, _ in prefix.ListFields()):
        raise ValueError(f"{', '.join(_SETTINGS)} are for the whole prompt, not for decoder_prompt")
    pair.decoder.CopyFrom(to_singleton(prefix, "The decoder's prompt"))


def _apply_settings(prompt: pb.Prompt, settings: dict[str, Any]) -> None:
    if "mm_processor_kwargs" in settings:
        prompt.mm_processor_kwargs = to_json(settings["mm_processor_kwargs"], "mm_processor_kwargs")
    if "cache_salt" in settings:
        prompt.cache_salt = to_str(settings["cache_salt"], "cache_salt")
    if "add_special_tokens" in settings:
        prompt.tokenization.add_special_tokens = to_bool(settings["add_special_tokens"], "add_special_tokens")
    if "truncate_to" in settings:
        prompt.tokenization.truncate_to = to_int(settings["truncate_to"], "truncate_to")
    if "truncation" in settings:
        side = settings["truncation"]
        if not isinstance(side, str) or side not in _TRUNCATIONS:
            raise ValueError(f"truncation must be one of {', '.join(map(repr, _TRUNCATIONS))}; got {side!r}")
        prompt.tokenization.truncation = _TRUNCATIONS[side]
