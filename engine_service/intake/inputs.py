"""Validates ProcessorInputs, which callers may send directly, and turns them into prompts."""

from collections.abc import Sequence
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from engine_service.cache.prompt import Adapter, Prompt, Span, digest, private_scope
from engine_service.intake.axes import place_on_axes
from engine_service.intake.media import audio_span, image_spans, wrong_array
from engine_service.models.base import Cells
from engine_service.options.options import Options
from engine_service.options.ranges import check_ids
from engine_service.resources import Resources
from tandem.errors import ContextOverflow, FieldError
from tandem.tensors import decode_tensor
from tandem.v1 import inputs_pb2 as pb


class PromptReader:
    def __init__(self, resources: Resources) -> None:
        self._resources, self._model, self._lane = resources, resources.main.model, resources.main.lane
        self._vocab_size = resources.host.vocab_size

    def read(self, message: pb.ProcessorInputs, field: str, options: Options, adapter: Adapter | None = None) -> Prompt:
        ours = self._resources.host.vocabulary.fingerprint
        if message.fingerprint not in ("", ours):
            problem = f"got {message.fingerprint[:64]!r}, from another tokenizer or media processor than {ours!r}"
            raise FieldError(f"{field}.fingerprint", problem, grpc.StatusCode.FAILED_PRECONDITION)
        if message.padding_tokens < 0:
            raise FieldError(f"{field}.padding_tokens", f"got {message.padding_tokens}; must be 0 or more")
        kind = message.WhichOneof("kind")
        wanted = "encoder_decoder" if self._model.encoder else "decoder_only"
        if kind != wanted:
            raise FieldError(field, f"got {kind or 'no inputs'}; this model takes {wanted} inputs")
        inputs = getattr(message, wanted)
        if self._model.encoder:
            prompt = self._encoder_decoder(inputs, f"{field}.{kind}", options)
        else:
            prompt = self._decoder_only(inputs, f"{field}.{kind}")
        shared = options.use_cache and not self._resources.settings.no_prefix_cache
        scope = _salted_scope(inputs) if shared else private_scope()
        if adapter is not None:
            # Every key of a cached block begins with the scope, so none is shared with other weights.
            scope = digest(scope, adapter.digest)
        parts = [part for part in (prompt, prompt.source) if part is not None]
        for part in parts:
            part.scope, part.is_shared, part.adapter = scope, shared, adapter
        if sum(self._lane.least_blocks(len(part.tokens)) for part in parts) > self._lane.pool.capacity:
            length, capacity = sum(len(part.tokens) for part in parts), self._resources.main.cache_tokens
            state_tokens = self._resources.main.layout.state_tokens
            state = f", of which recurrent state takes {state_tokens}" if state_tokens else ""
            problem = f"got {length} tokens, which could never fit this engine's cache of {capacity}{state}"
            raise FieldError(field, problem)
        return prompt

    def _decoder_only(self, message: pb.DecoderOnlyInputs, field: str) -> Prompt:
        # A prompt that is pooled needs no room for output.
        most = self._lane.context_length - (self._model.pooler is None)
        if message.HasField("prompt_embeds"):
            if message.prompt_token_ids or message.multi_modal_data:
                raise FieldError(f"{field}.prompt_embeds", "cannot be combined with prompt_token_ids or media")
            if not self._model.takes_embeds:
                problem = "is set, but this model has an embedding of each token for each layer; send text or tokens"
                raise FieldError(f"{field}.prompt_embeds", problem)
            prompt = self._embeds(message.prompt_embeds, f"{field}.prompt_embeds", most)
        else:
            prompt = Prompt(self._ids(message.prompt_token_ids, f"{field}.prompt_token_ids", most))
            prompt.spans = image_spans(
                message.multi_modal_data, prompt.tokens, self._model, f"{field}.multi_modal_data"
            )
        prompt.positions = self._positions(message.position_ids, len(prompt.tokens), f"{field}.position_ids")
        pictures = self._model.images.pictures if self._model.images else None
        # As in generate(), positions that are given hold for every axis.
        if message.multi_modal_data and isinstance(pictures, Cells) and pictures.has_axes and not message.position_ids:
            place_on_axes(prompt, message.multi_modal_data, pictures, most - 1, f"{field}.multi_modal_data")
        if message.token_type_ids:
            if not self._model.takes_token_types:
                raise FieldError(f"{field}.token_type_ids", "are set, but this model takes none")
            prompt.token_types = _aligned(message.token_type_ids, len(prompt.tokens), f"{field}.token_type_ids")
            check_ids(f"{field}.token_type_ids", message.token_type_ids, self._vocab_size)
        return prompt

    def _encoder_decoder(self, message: pb.EncoderDecoderInputs, field: str, options: Options) -> Prompt:
        if message.decoder_multi_modal_data:
            raise FieldError(f"{field}.decoder_multi_modal_data", "is set, but this model's decoder reads only tokens")
        if options.decoder_start_token_id is None:
            raise FieldError("config.decoder_start_token_id", "is not set, and the model has none")
        tokens = list(message.decoder_prompt_token_ids)
        positions = _aligned(message.decoder_position_ids, len(tokens), f"{field}.decoder_position_ids")
        if tokens[:1] != [options.decoder_start_token_id]:
            tokens.insert(0, options.decoder_start_token_id)
            # The start token pushes the others one place on.
            positions = positions and [0, *(position + 1 for position in positions)]
        tokens = self._ids(tokens, f"{field}.decoder_prompt_token_ids", self._lane.context_length - 1)
        positions = self._positions(positions or [], len(tokens), f"{field}.decoder_position_ids")
        return Prompt(tokens, positions, source=self._source(message, field))

    def _source(self, message: pb.EncoderDecoderInputs, field: str) -> Prompt:
        names = ["encoder_outputs", "encoder_prompt_token_ids", "encoder_prompt_embeds"]
        if self._model.audio:
            names = ["encoder_outputs", "encoder_multi_modal_data"]
        given = [known.name for known, _ in message.ListFields() if known.name.startswith("encoder_")]
        if len(given) != 1 or given[0] not in names:
            raise FieldError(field, f"got {' and '.join(given) or 'nothing to encode'}; set one of {', '.join(names)}")
        assert self._lane.encoder is not None
        name, most = given[0], self._lane.encoder.context_length
        if name == "encoder_prompt_token_ids":
            return Prompt(self._ids(message.encoder_prompt_token_ids, f"{field}.{name}", most))
        if name == "encoder_multi_modal_data":
            assert self._model.audio is not None
            span = audio_span(message.encoder_multi_modal_data, self._model.audio, most, f"{field}.{name}")
            return Prompt([0] * most, spans=[span], has_ids=False)
        prompt = self._embeds(getattr(message, name), f"{field}.{name}", most)
        prompt.is_encoded = name == "encoder_outputs"
        return prompt

    def _ids(self, ids: Sequence[int], field: str, most: int) -> list[int]:
        _check_length(len(ids), field, most)
        tokens = list(ids)
        check_ids(field, tokens, self._vocab_size)
        return tokens

    def _embeds(self, tensor: pb.Tensor, field: str, most: int) -> Prompt:
        rows: NDArray[Any] = decode_tensor(tensor, field)
        width = self._model.decoder.hidden_size
        if rows.ndim != 2 or rows.shape[1] != width or rows.dtype.kind != "f":
            raise wrong_array(field, rows, f"floats of shape [length, {width}]")
        _check_length(len(rows), field, most)
        return Prompt([0] * len(rows), spans=[Span(0, len(rows), rows.astype(np.float32, copy=False))], has_ids=False)

    def _positions(self, values: Sequence[int], length: int, field: str) -> list[int] | None:
        positions = _aligned(values, length, field)
        if positions is None or positions == list(range(length)):
            return None
        if not self._model.takes_positions:
            raise FieldError(field, "are set, but this model's positions are relative")
        most = self._lane.context_length - 2
        for position in positions:
            if not 0 <= position <= most:
                raise FieldError(field, f"got {position}; positions must be from 0 to {most}")
        return positions


def _salted_scope(inputs: pb.DecoderOnlyInputs | pb.EncoderDecoderInputs) -> bytes:
    # An empty salt is a salt too, and differs from none.
    return digest(bytes([inputs.HasField("cache_salt")]), inputs.cache_salt.encode())


def _check_length(length: int, field: str, most: int) -> None:
    if not 0 < length <= most:
        raise (ContextOverflow if length else FieldError)(field, f"got {length} tokens; must be from 1 to {most}")


def _aligned(values: Sequence[int], length: int, field: str) -> list[int] | None:
    if values and len(values) != length:
        raise FieldError(field, f"got {len(values)} values; must be none, or one for each of the {length} tokens")
    return list(values) or None
