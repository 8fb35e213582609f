"""Constructors for each kind of prompt. They check what can be known without the model."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tandem.tensors import encode_tensor
from tandem.v1 import inputs_pb2 as pb
from tandem.values import (
    Array,
    is_array,
    is_list,
    to_bool,
    to_ids,
    to_json,
    to_list,
    to_numpy,
    to_str,
    wrong_type,
)
from tandem_client.media import Media, media_list
from tandem_client.messages import to_message

Ids: TypeAlias = Sequence[int] | Array
Messages: TypeAlias = Sequence[Mapping[str, Any]]
PromptLike: TypeAlias = "str | Ids | Prompt | Mapping[str, Any] | Messages | Media | pb.Prompt | pb.ProcessorInputs"


class Prompt:
    message: pb.Prompt


class TextPrompt(Prompt):
    def __init__(self, text: str, *, media: Media | Sequence[Media] = ()) -> None:
        if not to_str(text, "text"):
            raise ValueError("The prompt is empty; give none at all to start from the BOS token")
        self.message = pb.Prompt(text=text, media=[item.message for item in media_list(Media, media)])


class TokensPrompt(Prompt):
    def __init__(
        self,
        ids: Ids,
        *,
        attention_mask: Ids | None = None,
        position_ids: Ids | None = None,
        token_type_ids: Ids | None = None,
        text: str = "",
        media: Media | Sequence[Media] = (),
    ) -> None:
        tokens = pb.TokensPrompt(ids=_naturals(ids, "ids"), text=to_str(text, "text"))
        if not tokens.ids:
            raise ValueError("ids is empty; a prompt needs at least one token")
        if attention_mask is not None:
            tokens.attention_mask.extend(_mask(attention_mask, len(tokens.ids)))
        if position_ids is not None:
            # Padding may have the position -1.
            tokens.position_ids.extend(_as_long(to_ids(position_ids, "position_ids"), len(tokens.ids), "position_ids"))
        if token_type_ids is not None:
            types = _naturals(token_type_ids, "token_type_ids")
            tokens.token_type_ids.extend(_as_long(types, len(tokens.ids), "token_type_ids"))
        self.message = pb.Prompt(tokens=tokens, media=[item.message for item in media_list(Media, media)])


class EmbedsPrompt(Prompt):
    """Input embeddings of shape [length, hidden_size], or a batch of one."""

    def __init__(self, embeds: Array, *, attention_mask: Ids | None = None) -> None:
        self.message = pb.Prompt(embeds=_vectors(embeds, "embeds", attention_mask))


class EncoderDecoderPrompt(Prompt):
    """The encoder's prompt or its outputs, and the text or ids that the answer must begin with."""

    def __init__(
        self,
        encoder: "str | Ids | Prompt | Media | None" = None,
        decoder: "str | Ids | Prompt | None" = None,
        *,
        encoder_outputs: Any = None,
        attention_mask: Ids | None = None,
    ) -> None:
        if (encoder is None) == (encoder_outputs is None):
            raise ValueError("An encoder-decoder prompt needs exactly one of encoder and encoder_outputs")
        pair = pb.EncoderDecoderPrompt()
        if encoder is None:
            # transformers wraps them in an object, or in a tuple.
            states = getattr(encoder_outputs, "last_hidden_state", encoder_outputs)
            states = states[0] if isinstance(states, tuple) and states else states
            pair.encoder_outputs.CopyFrom(_vectors(states, "encoder_outputs", attention_mask))
        elif attention_mask is not None:
            raise ValueError("attention_mask is for encoder_outputs; an encoder's prompt carries its own")
        else:
            pair.encoder.CopyFrom(to_singleton(simple_prompt(encoder, "encoder").message, "encoder"))
        if decoder is not None:
            pair.decoder.CopyFrom(to_singleton(simple_prompt(decoder, "decoder").message, "decoder"))
            if pair.decoder.HasField("embeds") or pair.decoder.media:
                raise ValueError("decoder must be text or token ids")
        self.message = pb.Prompt(encoder_decoder=pair)


class Chat(Prompt):
    """A conversation, which the server renders with the model's chat template."""

    def __init__(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any] | str] | None = None,
        continue_final_message: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str = "",
        enable_thinking: bool | None = None,
    ) -> None:
        listed = to_list(messages, "messages", "a list of dictionaries")
        if not listed:
            raise ValueError("messages is empty; a chat needs at least one")
        chat = pb.Chat(
            messages=[to_message(message, f"messages[{index}]") for index, message in enumerate(listed)],
            tools=[to_json(tool, "each of tools") for tool in to_list(tools or [], "tools", "a list")],
            continue_final_message=to_bool(continue_final_message, "continue_final_message"),
            template_kwargs=to_json(template_kwargs, "template_kwargs") if template_kwargs else "",
            reasoning_effort=to_str(reasoning_effort, "reasoning_effort"),
        )
        if enable_thinking is not None:
            chat.enable_thinking = to_bool(enable_thinking, "enable_thinking")
        self.message = pb.Prompt(chat=chat)


class MediaPrompt(Prompt):
    """Media alone, which is what a speech model reads."""

    def __init__(self, media: Media | Sequence[Media]) -> None:
        self.message = pb.Prompt(media=[item.message for item in media_list(Media, media)])


def simple_prompt(value: Any, name: str) -> Prompt:
    if isinstance(value, Prompt):
        return value
    if isinstance(value, str):
        return TextPrompt(value)
    if isinstance(value, Media):
        return MediaPrompt(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], str):
        raise TypeError(f"{name} is a list of strings; one request takes one prompt, and generate_batch several")
    if is_list(value) or is_array(value):
        return TokensPrompt(value)
    raise wrong_type(name, value, "a string, a list of token ids or a prompt object")


def to_singleton(prompt: pb.Prompt, name: str) -> pb.SingletonPrompt:
    kind = prompt.WhichOneof("kind")
    if kind in ("chat", "encoder_decoder"):
        raise TypeError(f"{name} must be text, token ids, embeds or media; got {kind}")
    return pb.SingletonPrompt(media=prompt.media, **({kind: getattr(prompt, kind)} if kind else {}))


def _naturals(values: Ids, name: str) -> list[int]:
    ids = to_ids(values, name)
    if ids and min(ids) < 0:
        raise ValueError(f"each of {name} must be 0 or more; got {min(ids)}")
    return ids


def _as_long(values: list[int], length: int, name: str) -> list[int]:
    if len(values) != length:
        raise ValueError(f"{name} must have one value for each of the {length} tokens; got {len(values)}")
    return values


def _mask(values: Ids, length: int) -> list[int]:
    array = to_numpy(values)
    if not np.isin(array, (0, 1)).all() or not array.any():
        raise ValueError("attention_mask must hold only 0 and 1, and at least one 1")
    return _as_long(to_ids(array.astype(int), "attention_mask"), length, "attention_mask")


def _vectors(value: Any, name: str, attention_mask: Ids | None) -> pb.Tensor:
    if not is_array(value) and not isinstance(value, list):
        raise wrong_type(name, value, "a numpy or torch array")
    array = to_numpy(value)
    if array.dtype.kind != "f":
        raise TypeError(f"{name} must be floats; got {array.dtype}")
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2 or array.size == 0:
        raise ValueError(f"{name} must have the shape [length, hidden_size]; got {list(array.shape)}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity")
    if attention_mask is not None:
        array = array[np.array(_mask(attention_mask, len(array)), bool)]
    return encode_tensor(array)
