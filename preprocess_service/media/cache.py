"""Processed media, found by content or by the caller's uuid, and never across salts."""

import hashlib
import threading
from collections.abc import Hashable
from typing import NamedTuple

from cachetools import LRUCache

from preprocess_service.media.items import MediaItem
from preprocess_service.media.options import MediaOptions
from tandem.v1 import inputs_pb2 as pb

# About what Python spends on an entry, so that names alone cannot outgrow the bound.
_ENTRY_BYTES = 512


def content_key(media: pb.Media, salt: str | None) -> bytes:
    tensor = media.tensor
    # The same bytes in another shape, type or rate are another item.
    form = (salt, media.modality, media.sample_rate, media.WhichOneof("source"), tensor.dtype, list(tensor.shape))
    digest = hashlib.sha256(repr(form).encode())
    digest.update(media.data or tensor.data)
    return digest.digest()


class _Named(NamedTuple):
    """What a uuid stands for."""

    content_key: bytes
    etag: str


class MediaCache:
    """A uuid names a content key, so giving it new content leaves nothing stale under other options."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[Hashable, MediaItem | _Named] = LRUCache(max_bytes, getsizeof=_size)
        self._lock = threading.Lock()

    def get(self, key: bytes, options: MediaOptions) -> MediaItem | None:
        item = self._get((key, options))
        return item if isinstance(item, MediaItem) else None

    def put(self, key: bytes, options: MediaOptions, item: MediaItem) -> None:
        self._put((key, options), item)

    def key_named(self, media: pb.Media, salt: str | None) -> bytes | None:
        named = self._get(_name(media.uuid, salt))
        return named.content_key if isinstance(named, _Named) and media.etag in ("", named.etag) else None

    def name(self, key: bytes, media: pb.Media, salt: str | None) -> None:
        self._put(_name(media.uuid, salt), _Named(key, media.etag))

    def _get(self, key: Hashable) -> MediaItem | _Named | None:
        with self._lock:
            return self._entries.get(key)

    def _put(self, key: Hashable, value: MediaItem | _Named) -> None:
        if _size(value) <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = value


def _name(uuid: str, salt: str | None) -> bytes:
    return hashlib.sha256(repr((salt, uuid)).encode()).digest()


def _size(value: MediaItem | _Named) -> int:
    return _ENTRY_BYTES + (value.size if isinstance(value, MediaItem) else len(value.etag))
