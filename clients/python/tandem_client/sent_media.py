"""Leaves out media that the server should still have, and knows when to send them after all."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator
from itertools import compress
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
    """Only guesses what the server has: a call may fail, or reach another server. So each item gets an etag.

    With it, a server whose uuid names other content asks for the source, and never answers about the wrong picture.
    """

    def __init__(self) -> None:
        self._etags: OrderedDict[_Name, str] = OrderedDict()
        self._lock = threading.Lock()

    def attempts(self, request: _Request) -> list[_Request]:
        """The forms to try, in order. The last is the request itself."""
        was_sent = []
        for name, media in _named(request):
            media.etag = media.etag or hashlib.sha256(media.SerializeToString()).hexdigest()
            was_sent.append(self._remember(name, media.etag) == media.etag)
        if not any(was_sent):
            return [request]
        light = type(request)()
        light.CopyFrom(request)
        for _, media in compress(_named(light), was_sent):
            media.ClearField("source")
        return [light, request]

    def _remember(self, name: _Name, etag: str) -> str | None:
        """Returns the etag that the name had before."""
        with self._lock:
            earlier = self._etags.pop(name, None)
            self._etags[name] = etag
            if len(self._etags) > _MAX_NAMES:
                self._etags.popitem(last=False)
        return earlier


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
