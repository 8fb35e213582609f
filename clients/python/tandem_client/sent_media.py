"""Leaves out media that the server should still have, and knows when to send them after all."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import TypeVar

import grpc

from tandem.v1.generation_pb2 import GenerateRequest, PreprocessRequest
from tandem.v1.inputs_pb2 import Media
from tandem_client.errors import TandemError
from tandem_client.prompt_forms import media_in
from tandem_client.requests import prompts_of

_MAX_NAMES = 4096
_Request = TypeVar("_Request", GenerateRequest, PreprocessRequest)
_Name = tuple[str | None, str]


class SentMedia:
    """Remembers content, not only uuids, so that a uuid given to a new picture never brings back the old one."""

    def __init__(self) -> None:
        self._digests: OrderedDict[_Name, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def attempts(self, request: _Request) -> list[_Request]:
        """The forms to try, in order. The last is the request itself."""
        known = [self._exchange(name, media) for name, media in _named(request)]
        if not any(known):
            return [request]
        light = type(request)()
        light.CopyFrom(request)
        for is_known, (_, media) in zip(known, list(_named(light)), strict=True):
            if is_known:
                media.ClearField("source")
        return [light, request]

    def _exchange(self, name: _Name, media: Media) -> bool:
        digest = hashlib.sha256(media.SerializeToString()).digest()
        with self._lock:
            known = self._digests.pop(name, None) == digest
            self._digests[name] = digest
            if len(self._digests) > _MAX_NAMES:
                self._digests.popitem(last=False)
        return known


def wants_source(error: object) -> bool:
    return (
        isinstance(error, TandemError)
        and error.code == grpc.StatusCode.NOT_FOUND
        and (error.field or "").endswith(".uuid")
    )


def _named(request: GenerateRequest | PreprocessRequest) -> Iterator[tuple[_Name, Media]]:
    for prompt in prompts_of(request):
        salt = prompt.cache_salt if prompt.HasField("cache_salt") else None
        yield from (
            ((salt, media.uuid), media) for media in media_in(prompt) if media.uuid and media.WhichOneof("source")
        )
