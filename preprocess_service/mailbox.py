"""Holds what the engine has sent for one request until its caller is ready for it."""

import asyncio

from tandem.errors import RequestError
from tandem.v1.outputs_pb2 import GenerateResponse, Output


class Mailbox:
    """Putting never waits. Responses that pile up are merged, so a stalled reader costs one answer's memory."""

    def __init__(self, *, streaming: bool) -> None:
        self._streaming = streaming
        self._response: GenerateResponse | None = None
        # Filled only when merging. Text is joined outside protobuf, which keeps every value that a field has had.
        self._merged: dict[int, tuple[Output, bytearray]] = {}
        self._last = False
        self._error: RequestError | None = None
        self._ready = asyncio.Event()

    def put(self, response: GenerateResponse, *, last: bool) -> None:
        if self._response is None:
            self._response = response
        else:
            self._merge(self._response, response)
        self._last = last
        if last or self._streaming:
            self._ready.set()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._ready.set()

    async def take(self) -> tuple[GenerateResponse, bool]:
        """Returns all that is new, and whether it is the last. Unless streaming, it waits for the last."""
        if self._error is None:
            await self._ready.wait()
            self._ready.clear()
        response, self._response = self._response, None
        # A stream gets what came before a failure, and then the failure.
        if self._error is not None and (response is None or not self._streaming):
            raise self._error
        assert response is not None
        if self._merged:
            for output, text in self._merged.values():
                output.text_bytes = bytes(text)
            self._merged.clear()
        return response, self._last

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
