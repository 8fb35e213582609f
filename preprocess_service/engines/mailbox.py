"""Holds what the engine has sent for one request until its caller is ready for it."""

import asyncio

import grpc

from tandem.errors import RequestError, overloaded
from tandem.v1.outputs_pb2 import GenerateResponse, Output


class Mailbox:
    """Putting never waits. Responses that pile up are merged, up to `max_bytes`."""

    def __init__(self, *, streaming: bool, max_bytes: int) -> None:
        # When the engine last sent tokens. Kept only while metrics are on.
        self.heard_at = 0.0
        self.is_used = False
        self._streaming, self._max_bytes = streaming, max_bytes
        self._response: GenerateResponse | None = None
        # Filled only when merging. Text is joined outside protobuf, which keeps every value that a field has had.
        self._merged: dict[int, tuple[Output, bytearray]] = {}
        self._merged_bytes = 0
        self._last = False
        self._error: RequestError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()

    def put(self, response: GenerateResponse, last: bool) -> bool:
        """Returns False if the mailbox has overflowed, which fails the request."""
        if self._response is None:
            self._response, self.is_used = response, True
        else:
            self._merged_bytes += response.ByteSize()
            if self._merged_bytes > self._max_bytes:
                self._overflow()
                return False
            self._merge(self._response, response)
        self._last = last
        if (last or self._streaming) and (waiter := self._waiter) is not None and not waiter.done():
            waiter.set_result(None)
        return True

    def fail(self, error: RequestError) -> None:
        self._error = error
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def take(self) -> tuple[GenerateResponse, bool]:
        """Returns all that is new, and whether it is the last. Unless streaming, it waits for the last."""
        if self._error is None and (self._response is None or not (self._streaming or self._last)):
            self._waiter = self._loop.create_future()
            await self._waiter
        response, self._response = self._response, None
        # A stream gets what came before a failure, and then the failure.
        if self._error is not None and (response is None or not self._streaming):
            raise self._error
        assert response is not None
        if self._merged_bytes:
            for output, text in self._merged.values():
                output.text_bytes = bytes(text)
            self._merged.clear()
            self._merged_bytes = 0
        return response, self._last

    def _overflow(self) -> None:
        self._response = None
        self._merged.clear()
        if self._streaming:
            self.fail(overloaded(f"The stream's reader is more than {self._max_bytes} bytes behind"))
        else:
            problem = f"The answer takes more than {self._max_bytes} bytes; stream it, or ask for fewer logprobs"
            self.fail(RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem))

    def _merge(self, held: GenerateResponse, new: GenerateResponse) -> None:
        if not self._merged:
            self._merged = {output.index: (output, bytearray(output.text_bytes)) for output in held.outputs}
        for output in new.outputs:
            if output.index not in self._merged:
                self._merged[output.index] = held.outputs.add(), bytearray()
            target, text = self._merged[output.index]
            text += output.text_bytes
            target.MergeFrom(output)
        new.ClearField("outputs")
        held.MergeFrom(new)
