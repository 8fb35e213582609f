"""What a family with images tells the preprocessor."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image

from preprocess_service.media.items import MediaItem
from preprocess_service.media.options import MediaOptions, Rules
from preprocess_service.media.video import Sampling, Video
from tandem.checkpoint import MAX_PICTURE_TOKENS, Checkpoint
from tandem.errors import StartupError
from tandem.v1 import inputs_pb2 as pb


class Mark(NamedTuple):
    """Text that stands for one item in a prompt, until that is expanded."""

    text: str
    # The placeholder token of the items that it can stand for.
    token_id: int
    is_video: bool = False


class UnfitError(Exception):
    """The model cannot be shown this item, though it was read. Says why."""


class VisionProcessor(ABC):
    modalities: tuple["pb.Modality", ...] = (pb.MODALITY_IMAGE,)
    # Those that the model's chat template writes. Where one contains another, it comes first.
    marks: list[Mark]
    # The mm_processor_kwargs that it takes, other than those that sample a video.
    rules: Rules
    # What one message may hold.
    max_bytes: float = math.inf

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        self._checkpoint, self._tokenizer = checkpoint, tokenizer
        self.image_token_id = int(checkpoint.config.image_token_id)

    @classmethod
    def suits(cls, config: Any) -> bool:
        """False where the model type is its own, but the tower is of another kind."""
        return True

    def own_mark(self, *, is_video: bool) -> str:
        """What <image> or <video> means, in a text that has none of the model's own marks."""
        return next(mark.text for mark in self.marks if mark.is_video == is_video)

    @abstractmethod
    def process_image(self, image: Image.Image, options: MediaOptions) -> MediaItem: ...

    def sampling(self, options: MediaOptions) -> Sampling:
        raise NotImplementedError

    def process_video(self, video: Video, options: MediaOptions) -> MediaItem:
        raise NotImplementedError

    def _spelling(self, setting: str) -> str:
        """Of the token whose id config.json has under this name."""
        token_id = getattr(self._checkpoint.config, setting)
        text: str | None = self._tokenizer.convert_ids_to_tokens(token_id)
        if text is None:
            raise StartupError(f"The tokenizer of {self._checkpoint.name} lacks its {setting}, {token_id}")
        return text

    def _require_equal(self, setting: str, stated: Any, needed: Any) -> None:
        if stated != needed:
            name = self._checkpoint.name
            raise StartupError(f"The processor of {name} has {setting} {stated}, but its config.json needs {needed}")

    def _count_tokens(self, height: int, width: int, cell: int, pictures: int = 1) -> int:
        """Of one picture, which has a token for each square of `cell` pixels a side."""
        if height % cell or width % cell or not height * width:
            raise UnfitError(f"it is {width} x {height} once prepared; each side must be a multiple of {cell}")
        tokens = height * width // cell**2
        if tokens > MAX_PICTURE_TOKENS:
            raise UnfitError(
                f"at {width} x {height} it makes {tokens} tokens; at most {MAX_PICTURE_TOKENS} are allowed"
            )
        if tokens * pictures > (context := self._checkpoint.context_length):
            raise UnfitError(f"at {width} x {height} it makes {tokens * pictures} tokens, for a context of {context}")
        return tokens


PROCESSORS: dict[str, type[VisionProcessor]] = {}


def processor(*model_types: str) -> Callable[[type[VisionProcessor]], type[VisionProcessor]]:
    def register(kind: type[VisionProcessor]) -> type[VisionProcessor]:
        PROCESSORS.update(dict.fromkeys(model_types, kind))
        return kind

    return register
