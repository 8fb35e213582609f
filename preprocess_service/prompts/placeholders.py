"""Gives each image or video of a prompt the tokens that the model will fill with it."""

import re
from collections import Counter, defaultdict, deque

from preprocess_service.media.items import MediaItem, PlacedItem
from preprocess_service.media.vision.base import Mark, VisionProcessor
from preprocess_service.prompts.tokenize import TextTokenizer
from preprocess_service.prompts.tokens import Tokens
from tandem.errors import FieldError
from tandem.v1 import inputs_pb2 as pb


class Placeholders:
    """Where images and videos have a token each, each kind takes its own items in turn."""

    def __init__(self, vision: VisionProcessor, tokenizer: TextTokenizer) -> None:
        self._vision, self._tokenizer = vision, tokenizer
        self._token_ids = {mark.token_id for mark in vision.marks}
        spelled = {mark: tokenizer.ids(mark.text) for mark in vision.marks}
        # Some marks are no token but ordinary text, such as SmolVLM's <video>.
        self._mark_ids = {mark: ids for mark, ids in spelled.items() if len(ids) == 1 or mark.token_id in ids}

    def expand_text(self, text: str, items: list[MediaItem], field: str) -> str:
        has_video = any(item.modality == pb.MODALITY_VIDEO for item in items)
        if items and not any(mark.text in text for mark in self._vision.marks):
            text = text.replace("<image>", self._vision.own_mark(is_video=False))
            text = text.replace("<video>", self._vision.own_mark(is_video=True)) if has_video else text
        # Without a video, <video> is ordinary text: a question about HTML, say.
        marks = {mark.text: mark for mark in self._vision.marks if has_video or mark in self._mark_ids}
        pattern = "|".join(map(re.escape, marks))
        found = [marks[each] for each in re.findall(pattern, text)]
        remaining = iter(self._match(found, items, field))
        return re.sub(pattern, lambda _: next(remaining).expansion, text)

    def expand_ids(self, tokens: Tokens, items: list[MediaItem], field: str) -> None:
        """Ids that a processor has expanded already are left as they are."""
        if self._is_expanded(tokens.ids, items):
            return
        found = self._find_marks(tokens.ids)
        matched = self._match(list(found.values()), items, field)
        if tokens.positions or tokens.types:
            raise FieldError(field, "has positions or token types, so its placeholders must be expanded already")
        expanded, done = list[int](), 0
        for (start, mark), item in zip(found.items(), matched, strict=True):
            expanded += tokens.ids[done:start] + self._tokenizer.ids(item.expansion)
            done = start + len(self._mark_ids[mark])
        tokens.ids = expanded + tokens.ids[done:]

    def check_none_stray(self, ids: list[int], items: list[MediaItem], field: str) -> None:
        """A placeholder token that is not also a mark may have been written by the caller."""
        count, needed = sum(token in self._token_ids for token in ids), sum(sum(item.runs) for item in items)
        if count > needed:
            raise FieldError(field, f"got {count} placeholder tokens, of which its media fill only {needed}")

    def locate(self, ids: list[int], items: list[MediaItem], cut_field: str) -> list[PlacedItem]:
        runs = self._runs(ids, items)
        if runs is None:
            raise FieldError(cut_field, f"got {len(ids)}, which cuts into an image or a video; allow more tokens")
        return [PlacedItem(item, own) for item, own in zip(items, runs, strict=True)]

    def _match(self, marks: list[Mark], items: list[MediaItem], field: str) -> list[MediaItem]:
        """The item that each mark stands for."""
        if Counter(mark.token_id for mark in marks) != Counter(item.token_id for item in items):
            wanted = " or ".join(mark.text for mark in self._mark_ids)
            problem = f"got {len(marks)} placeholders for {len(items)} media items; each item needs one {wanted}"
            raise FieldError(field, problem + (", as its kind is" if len(self._token_ids) > 1 else ""))
        waiting = {token_id: deque(item for item in items if item.token_id == token_id) for token_id in self._token_ids}
        matched = [waiting[mark.token_id].popleft() for mark in marks]
        for index, (mark, item) in enumerate(zip(marks, matched, strict=True)):
            if mark.is_video and item.modality != pb.MODALITY_VIDEO:
                raise FieldError(field, f"placeholder {index} is {mark.text}, but media item {index} is an image")
        return matched

    def _find_marks(self, ids: list[int]) -> dict[int, Mark]:
        """By the index at which each begins."""
        found, free = {}, 0
        openers = {own[0] for own in self._mark_ids.values()}
        for start in (index for index, token in enumerate(ids) if token in openers):
            for mark, own in self._mark_ids.items():
                if start >= free and ids[start : start + len(own)] == own:
                    found[start], free = mark, start + len(own)
        return found

    def _is_expanded(self, ids: list[int], items: list[MediaItem]) -> bool:
        runs = self._runs(ids, items)
        if runs is None:
            return False
        # An item of one token looks like its mark, but for what stands around it.
        for item, own in zip(items, runs, strict=True):
            if sum(item.runs) == 1:
                whole = self._tokenizer.ids(item.expansion)
                start = own[0].offset - whole.index(item.token_id)
                if ids[start : start + len(whole)] != whole and self._find_marks([item.token_id]):
                    return False
        return True

    def _runs(self, ids: list[int], items: list[MediaItem]) -> list[list[pb.TokenRange]] | None:
        """Of each item; or None unless the prompt's placeholder tokens are just those that the items fill."""
        places = defaultdict[int, deque[int]](deque)
        for index, token in enumerate(ids):
            if token in self._token_ids:
                places[token].append(index)
        runs = []
        for item in items:
            free, own = places[item.token_id], []
            for length in item.runs:
                taken = [free.popleft() for _ in range(min(length, len(free)))]
                if len(taken) < length or taken[-1] - taken[0] >= length:
                    return None
                own.append(pb.TokenRange(offset=taken[0], length=length))
            runs.append(own)
        return None if any(places.values()) else runs
