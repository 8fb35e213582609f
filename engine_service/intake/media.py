"""Validates processed media, and turns it into spans of a prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_service.cache.prompt import Span
from engine_service.models.base import AudioInput, ImageInput
from tandem.errors import FieldError
from tandem.tensors import decode_tensor
from tandem.v1 import inputs_pb2 as pb


def image_spans(
    items: Sequence[pb.MultiModalData], tokens: list[int], images: ImageInput | None, field: str
) -> list[Span]:
    if images is None:
        if items:
            raise FieldError(field, f"got {len(items)} items; this model reads only text")
        return []
    spans = [span for rank, item in enumerate(items) for span in _tiles(item, images, f"{field}[{rank}]")]
    spans.sort(key=lambda span: span.offset)
    placeholders = [index for index, token in enumerate(tokens) if token == images.token_id]
    filled = [index for span in spans for index in range(span.offset, span.end)]
    if filled != placeholders:
        problem = f"fills {len(filled)} tokens; it must fill each of the prompt's {len(placeholders)} placeholders once"
        raise FieldError(field, problem)
    for span in spans:
        # Hashed now, which keeps the work off the engine's thread.
        _ = span.media_digest
    return spans


def audio_span(items: Sequence[pb.MultiModalData], audio: AudioInput, rows: int, field: str) -> Span:
    if len(items) != 1 or items[0].placeholders:
        raise FieldError(field, f"got {len(items)} items; must be one, with no placeholders")
    (features,) = _features(items[0], [pb.MODALITY_AUDIO], ["input_features"], f"{field}[0]")
    if features.ndim != 2 or len(features) != audio.mel_bins or features.dtype.kind != "f":
        wanted = f"floats of shape [{audio.mel_bins}, frames]"
        raise wrong_array(f"{field}[0].features.input_features", features, wanted)
    return Span(0, rows, features.astype(np.float32, copy=False), is_media=True)


def wrong_array(field: str, array: NDArray[Any], wanted: str) -> FieldError:
    return FieldError(field, f"got {array.dtype} of shape {list(array.shape)}; must be {wanted}")


def _features(item: pb.MultiModalData, modalities: list[Any], names: list[str], field: str) -> list[NDArray[Any]]:
    if item.modality not in modalities:
        wanted = " or ".join(map(pb.Modality.Name, modalities))
        raise FieldError(f"{field}.modality", f"got {item.modality}; must be {wanted}")
    if set(item.features) != set(names):
        raise FieldError(f"{field}.features", f"got {sorted(item.features)[:8]}; must be {names}")
    return [decode_tensor(item.features[name], f"{field}.features.{name}") for name in names]


def _tiles(item: pb.MultiModalData, images: ImageInput, field: str) -> list[Span]:
    pixels, sizes = _features(item, [pb.MODALITY_IMAGE, pb.MODALITY_VIDEO], ["pixel_values", "valid_sizes"], field)
    are_rgb_tiles = pixels.dtype == np.uint8 and pixels.ndim == 4 and pixels.shape[3] == 3
    if not are_rgb_tiles or max(pixels.shape[1:3]) > images.tile_size:
        wanted = f"uint8 of shape [tiles, height, width, 3], with sides of at most {images.tile_size}"
        raise wrong_array(f"{field}.features.pixel_values", pixels, wanted)
    is_one_size_a_tile = sizes.shape == (len(pixels), 2) and sizes.dtype.kind == "i"
    if not is_one_size_a_tile or sizes.min() < 1 or (sizes > pixels.shape[1:3]).any():
        raise FieldError(f"{field}.features.valid_sizes", "must be an integer height and width within each tile")
    if len(item.placeholders) != len(pixels) or any(run.length != images.tokens_per_tile for run in item.placeholders):
        wanted = f"one run of {images.tokens_per_tile} tokens for each of the {len(pixels)} tiles"
        raise FieldError(f"{field}.placeholders", f"got {len(item.placeholders)} runs; must be {wanted}")
    return [
        Span(run.offset, run.length, tile[:height, :width], is_media=True)
        for run, tile, (height, width) in zip(item.placeholders, pixels, sizes, strict=True)
    ]
