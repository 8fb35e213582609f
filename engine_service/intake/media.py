"""Validates processed media, and turns it into spans of a prompt."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_service.cache.prompt import Span
from engine_service.models.base import AudioInput, Cells, ImageInput, Model, Tiles
from tandem.errors import FieldError
from tandem.tensors import decode_tensor
from tandem.v1 import inputs_pb2 as pb


def picture_modalities(images: ImageInput | None) -> list["pb.Modality"]:
    if images is None:
        return []
    return [pb.MODALITY_IMAGE] if images.video_token_id is None else [pb.MODALITY_IMAGE, pb.MODALITY_VIDEO]


def image_spans(items: Sequence[pb.MultiModalData], tokens: list[int], model: Model, field: str) -> list[Span]:
    """One for each picture, from its first placeholder to its last."""
    for rank, item in enumerate(items):
        kind = pb.Modality.Name(item.modality) if item.modality in pb.Modality.values() else ""
        if reason := model.unserved.get(kind := kind.removeprefix("MODALITY_").lower()):
            raise FieldError(f"{field}[{rank}].modality", f"this model is served without {kind} input: {reason}")
    images = model.images
    if images is None:
        if items:
            raise FieldError(field, f"got {len(items)} items; this model reads only text")
        return []
    spans = [span for rank, item in enumerate(items) for span in _spans(item, images, f"{field}[{rank}]")]
    spans.sort(key=lambda span: span.offset)
    _check_filled(items, tokens, images, field)
    if any(later.offset < earlier.end for earlier, later in pairwise(spans)):
        raise FieldError(field, "has the placeholders of one image between the lines of another")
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


def _spans(item: pb.MultiModalData, images: ImageInput, field: str) -> list[Span]:
    form, is_video = images.pictures, item.modality == pb.MODALITY_VIDEO
    names = ["pixel_values"]
    if isinstance(form, Tiles) and form.may_be_smaller:
        names.append("valid_sizes")
    if isinstance(form, Cells) and form.positions_a_second and is_video:
        names.append("second_per_grid_ts")
    pixels, *others = _features(item, picture_modalities(images), names, field)
    if isinstance(form, Tiles):
        pictures, runs = _tiles(pixels, others[0] if others else None, form, f"{field}.features"), [form.tokens]
    else:
        pictures = _whole_pictures(pixels, form, f"{field}.features.pixel_values", is_video=is_video)
        lines, columns = (side // form.size for side in pixels.shape[1:3])
        runs = [columns] * lines if form.breaks_lines else [lines * columns]
    given = item.placeholders
    if [run.length for run in given] != runs * len(pictures):
        wanted = f"{len(runs)} of {runs[0]} tokens for each of its {len(pictures)} pictures"
        raise FieldError(f"{field}.placeholders", f"got {len(given)} runs; must be {wanted}")
    spans = []
    for number, picture in enumerate(pictures):
        own = given[number * len(runs) : (number + 1) * len(runs)]
        if any(later.offset != earlier.offset + earlier.length + 1 for earlier, later in pairwise(own)):
            raise FieldError(f"{field}.placeholders", "must have exactly one token between the lines of an image")
        length = sum(runs) + len(runs) - 1
        spans.append(Span(own[0].offset, length, picture, is_media=True, is_bidirectional=images.is_seen_whole))
    return spans


def _is_rgb(pixels: NDArray[Any]) -> bool:
    return pixels.dtype == np.uint8 and pixels.ndim == 4 and pixels.shape[3] == 3


def _tiles(pixels: NDArray[Any], sizes: NDArray[Any] | None, tiles: Tiles, field: str) -> list[NDArray[Any]]:
    if sizes is None:
        if not _is_rgb(pixels) or pixels.shape[1:3] != (tiles.size, tiles.size):
            raise wrong_array(f"{field}.pixel_values", pixels, f"uint8 of shape [tiles, {tiles.size}, {tiles.size}, 3]")
        return list(pixels)
    if not _is_rgb(pixels) or max(pixels.shape[1:3]) > tiles.size:
        wanted = f"uint8 of shape [tiles, height, width, 3], with sides of at most {tiles.size}"
        raise wrong_array(f"{field}.pixel_values", pixels, wanted)
    is_one_size_a_tile = sizes.shape == (len(pixels), 2) and sizes.dtype.kind == "i"
    if not is_one_size_a_tile or sizes.min() < 1 or (sizes > pixels.shape[1:3]).any():
        raise FieldError(f"{field}.valid_sizes", "must be an integer height and width within each tile")
    return [tile[:height, :width] for tile, (height, width) in zip(pixels, sizes, strict=True)]


def _whole_pictures(pixels: NDArray[Any], cells: Cells, field: str, *, is_video: bool) -> list[NDArray[Any]]:
    has_right_count = len(pixels) % cells.frames == 0 if is_video else len(pixels) == 1
    if not _is_rgb(pixels) or not has_right_count or any(side % cells.size for side in pixels.shape[1:3]):
        count = f"a multiple of {cells.frames}" if is_video else "1"
        wanted = f"uint8 of shape [{count}, height, width, 3], with sides that are multiples of {cells.size}"
        raise wrong_array(field, pixels, wanted)
    lines, columns = (side // cells.size for side in pixels.shape[1:3])
    if lines * columns > cells.max_tokens or max(lines, columns) > cells.max_side:
        allowed = f"at most {cells.max_tokens} are allowed, and {cells.max_side} a side"
        raise FieldError(field, f"got a picture of {columns} x {lines} tokens; {allowed}")
    return np.split(pixels, len(pixels) // cells.frames) if is_video else [pixels[0]]


def _check_filled(items: Sequence[pb.MultiModalData], tokens: list[int], images: ImageInput, field: str) -> None:
    token_ids = {pb.MODALITY_IMAGE: images.token_id, pb.MODALITY_VIDEO: images.video_token_id}
    own_ids = set(token_ids.values())
    placeholders = [(index, token) for index, token in enumerate(tokens) if token in own_ids]
    runs = sorted((run.offset, run.length, token_ids[item.modality]) for item in items for run in item.placeholders)
    count = sum(length for _, length, _ in runs)
    filled = ((index, token) for offset, length, token in runs for index in range(offset, offset + length))
    if count != len(placeholders) or list(filled) != placeholders:
        problem = f"fills {count} tokens; it must fill each of the prompt's {len(placeholders)} placeholders once"
        raise FieldError(field, problem)
