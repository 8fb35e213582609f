"""Gives each image or video of a prompt the tokens that the model will fill with it."""

import re
from itertools import groupby

from preprocess_service.media.items import MediaItem
from preprocess_service.media.vision import IMAGE_TOKEN, VIDEO_TOKEN, VisionProcessor
from preprocess_service.prompts.tokenize import TextTokenizer
from preprocess_service.prompts.tokens import Tokens
from tandem.errors import FieldError
from tandem.v1 import inputs_pb2 as pb


class Placeholders:
    def __init__(self, vision: VisionProcessor, tokenizer: TextTokenizer) -> None:
        self._token_id = vision.image_token_id
        self._tile_tokens = vision.tile_tokens
        self._tokenizer = tokenizer

    def expand_text(self, text: str, items: list[MediaItem], field: str) -> str:
        # Without a video, <video> is ordinary text: a question about HTML, say.
        has_video = any(item.modality == pb.MODALITY_VIDEO for item in items)
        pattern = f"{IMAGE_TOKEN}|{VIDEO_TOKEN}" if has_video else IMAGE_TOKEN
        marks = re.findall(pattern, text)
        _check_count(len(marks), items, field)
        for index, (mark, item) in enumerate(zip(marks, items, strict=True)):
            if mark == VIDEO_TOKEN and item.modality != pb.MODALITY_VIDEO:
                raise FieldError(field, f"placeholder {index} is {mark}, but media item {index} is an image")
        remaining = iter(items)
        return re.sub(pattern, lambda _: next(remaining).expansion, text)

    def expand_ids(self, tokens: Tokens, items: list[MediaItem], field: str) -> None:
        """Ids that a processor has expanded already are left as they are."""
        count = tokens.ids.count(self._token_id)
        if self._run_lengths(tokens.ids) == self._expected_runs(items):
            return
        _check_count(count, items, field)
        if tokens.positions or tokens.types:
            raise FieldError(field, "has positions or token types, so its placeholders must be expanded already")
        remaining = iter(items)
        expanded: list[int] = []
        for token in tokens.ids:
            expanded += self._tokenizer.ids(next(remaining).expansion) if token == self._token_id else [token]
        tokens.ids = expanded

    def locate(self, ids: list[int], items: list[MediaItem], cut_field: str) -> list[pb.MultiModalData]:
        runs = self._runs(ids)
        if [run.length for run in runs] != self._expected_runs(items):
            raise FieldError(cut_field, f"got {len(ids)}, which cuts into an image or a video; allow more tokens")
        remaining = iter(runs)
        return [item.to_message([next(remaining) for _ in range(item.tiles)]) for item in items]

    def _expected_runs(self, items: list[MediaItem]) -> list[int]:
        return [self._tile_tokens] * sum(item.tiles for item in items)

    def _run_lengths(self, ids: list[int]) -> list[int]:
        return [run.length for run in self._runs(ids)]

    def _runs(self, ids: list[int]) -> list[pb.TokenRange]:
        runs, offset = [], 0
        for is_image, group in groupby(ids, self._token_id.__eq__):
            length = len(list(group))
            if is_image:
                runs.append(pb.TokenRange(offset=offset, length=length))
            offset += length
        return runs


def _check_count(placeholders: int, items: list[MediaItem], field: str) -> None:
    if placeholders != len(items):
        problem = f"got {placeholders} placeholders for {len(items)} media items; each item needs one {IMAGE_TOKEN}"
        raise FieldError(field, problem)
