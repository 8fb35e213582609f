"""Holds what the engine has sent for one request until its caller is ready for it."""

import asyncio

import grpc

from preprocess_service.metrics import TokenTimer
from tandem.chunks import ChunkMerger
from tandem.errors import RequestError, overloaded
from tandem.v1.outputs_pb2 import GenerateResponse


class Mailbox:
    """Putting never waits. Responses that pile up are merged, up to `max_bytes`."""

    def __init__(self, *, streaming: bool, max_bytes: int, timer: TokenTimer | None = None) -> None:
        self.has_had_response = False
        self._streaming, self._max_bytes, self._timer = streaming, max_bytes, timer
        self._response: GenerateResponse | None = None
        # Set while further responses are being added to that one.
        self._merger: ChunkMerger | None = None
        self._merged_bytes = 0
        self._last = False
        self._error: RequestError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()

    def put(self, response: GenerateResponse, last: bool) -> bool:
        """Returns False if the mailbox has overflowed, which fails the request."""
        if self._timer:
            self._timer.note(response)
        if self._response is None:
            self._response, self.has_had_response = response, True
        else:
            self._merged_bytes += response.ByteSize()
            if self._merged_bytes > self._max_bytes:
                self._overflow()
                return False
            self._merger = self._merger or ChunkMerger(self._response)
            self._merger.add(response)
        self._last = last
        if (last or self._streaming) and self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
        return True

    def fail(self, error: RequestError) -> None:
        self._error = error
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def take(self) -> tuple[GenerateResponse, bool]:
        """Returns all that is new, and whether it is the last. Unless streaming, it waits for the last."""
        is_ready = self._response is not None and (self._streaming or self._last)
        if not is_ready and self._error is None:
            self._waiter = self._loop.create_future()
            await self._waiter
        response, self._response = self._response, None
        # A stream gets what came before a failure, and then the failure.
        if self._error is not None and (response is None or not self._streaming):
            raise self._error
        assert response is not None
        if self._merger:
            self._merger.finish()
            self._merger, self._merged_bytes = None, 0
        return response, self._last

    def _overflow(self) -> None:
        self._response = self._merger = None
        if self._streaming:
            self.fail(overloaded(f"The stream's reader is more than {self._max_bytes} bytes behind"))
        else:
            problem = f"The answer takes more than {self._max_bytes} bytes; stream it, or ask for fewer logprobs"
            self.fail(RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem))
