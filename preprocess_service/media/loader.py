"""Takes a Media message through the cache, the right decoder and the model's processor."""

from dataclasses import replace
from typing import Any

import grpc

from preprocess_service.media.audio import AudioReader
from preprocess_service.media.cache import MediaCache, content_key
from preprocess_service.media.images import ImageReader
from preprocess_service.media.items import MediaItem
from preprocess_service.media.options import SPEECH_RULES, MediaOptions, read_options, video_rules
from preprocess_service.media.speech import SpeechProcessor
from preprocess_service.media.video import VideoReader
from preprocess_service.media.vision.base import UnfitError, VisionProcessor
from preprocess_service.media.vision.loading import load_vision
from tandem.checkpoint import Checkpoint
from tandem.errors import FieldError, first_line
from tandem.settings.preprocess import PreprocessSettings
from tandem.v1 import inputs_pb2 as pb

_MAX_NAME_LENGTH = 256


class MediaLoader:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Any, settings: PreprocessSettings) -> None:
        model_type = checkpoint.config.model_type
        self.vision = load_vision(checkpoint, tokenizer)
        self.speech = SpeechProcessor(checkpoint) if model_type in SpeechProcessor.MODEL_TYPES else None
        self._model = checkpoint.name
        self._max_items = settings.max_media_items
        self._modalities = self.vision.modalities if self.vision else (pb.MODALITY_AUDIO,) if self.speech else ()
        self._rules = self.vision.rules if self.vision else SPEECH_RULES if self.speech else {}
        if pb.MODALITY_VIDEO in self._modalities:
            self._rules = self._rules | video_rules(settings.max_video_frames)
        served = map(pb.Modality.Name, self._modalities)
        unserved = sorted(checkpoint.media_kinds - {name.removeprefix("MODALITY_").lower() for name in served})
        self._remark = f" (its {' and '.join(unserved)} input is not served)" if unserved else ""
        self._images, self._audio, self._video = ImageReader(settings), AudioReader(settings), VideoReader(settings)
        self._cache = MediaCache(settings.media_cache_megabytes * 2**20)

    def read_options(self, text: str, field: str) -> MediaOptions:
        return read_options(text, field, self._rules)

    def check_count(self, count: int, field: str) -> None:
        if count and not (self.vision or self.speech):
            raise FieldError(field, f"got {count} media items; {self._model} reads text only{self._remark}")
        if count > self._max_items:
            raise FieldError(field, f"got {count} media items; at most {self._max_items} are allowed")

    def load(self, media: pb.Media, field: str, options: MediaOptions, salt: str | None) -> MediaItem:
        self._check_form(media, field)
        uuid = media.uuid if media.HasField("uuid") else None
        if media.WhichOneof("source") is None:
            return replace(self._recall(media, field, options, salt), uuid=uuid)
        key = content_key(media, salt)
        item = self._cache.get(key, options)
        if item is None:
            item = self._process(media, field, options)
            self._cache.put(key, options, item)
        if uuid is not None:
            self._cache.name(key, media, salt)
        return replace(item, uuid=uuid)

    def _check_form(self, media: pb.Media, field: str) -> None:
        allowed = self._modalities
        if media.modality and media.modality not in allowed:
            got = pb.Modality.Name(media.modality) if media.modality in pb.Modality.values() else media.modality
            names = " or ".join(map(pb.Modality.Name, allowed))
            raise FieldError(f"{field}.modality", f"got {got}; {self._model} takes {names}{self._remark}")
        if media.HasField("uuid") and not 0 < len(media.uuid) <= _MAX_NAME_LENGTH:
            raise FieldError(f"{field}.uuid", f"got {len(media.uuid)} characters; must be 1 to {_MAX_NAME_LENGTH}")
        if media.etag and (not media.uuid or len(media.etag) > _MAX_NAME_LENGTH):
            problem = f"got {len(media.etag)} characters; needs a uuid, and must be at most {_MAX_NAME_LENGTH}"
            raise FieldError(f"{field}.etag", problem)
        if media.HasField("sample_rate") and (self.vision or media.HasField("data")):
            raise FieldError(f"{field}.sample_rate", f"got {media.sample_rate}, but only raw audio samples take one")

    def _recall(self, media: pb.Media, field: str, options: MediaOptions, salt: str | None) -> MediaItem:
        if not media.uuid:
            raise FieldError(field, "is empty; needs data, a tensor, or the uuid of an item sent before")
        key = self._cache.key_named(media, salt)
        item = self._cache.get(key, options) if key else None
        if item is None or media.modality not in (pb.MODALITY_UNSPECIFIED, item.modality):
            problem = f"{media.uuid!r} is not cached with this salt, etag and options; send its source again"
            raise FieldError(f"{field}.uuid", problem, grpc.StatusCode.NOT_FOUND)
        return item

    def _process(self, media: pb.Media, field: str, options: MediaOptions) -> MediaItem:
        if self.speech:
            return self.speech.process(self._audio.read(media, field, self.speech.sample_rate), options)
        assert self.vision is not None
        try:
            return self._process_pictures(self.vision, media, field, options)
        # transformers raises the second for a size that it cannot reach, such as that of a thin line.
        except (UnfitError, ValueError) as error:
            raise FieldError(field, f"cannot be shown to {self._model}: {first_line(error)}") from error

    def _process_pictures(
        self, vision: VisionProcessor, media: pb.Media, field: str, options: MediaOptions
    ) -> MediaItem:
        is_image = media.modality == pb.MODALITY_IMAGE or (not media.modality and self._images.recognizes(media, field))
        if is_image:
            return vision.process_image(self._images.read(media, field), options)
        if pb.MODALITY_VIDEO not in self._modalities:
            raise FieldError(field, f"is not an image; {self._model} takes only those{self._remark}")
        with self._video.read(media, field, vision.sampling(options)) as video:
            return vision.process_video(video, options)
