"""The bookkeeping of generate_batch, for both clients."""

from collections.abc import Iterator

import grpc

from tandem.v1 import generation_pb2 as pb
from tandem_client.errors import TandemError, from_failure
from tandem_client.results import Result, read_result
from tandem_client.sent_media import SentMedia, wants_source


class Batch:
    def __init__(self, requests: list[pb.GenerateRequest], sent: SentMedia, *, return_exceptions: bool) -> None:
        self._attempts = [sent.attempts(request) for request in requests]
        self._return_exceptions = return_exceptions
        self._results: dict[int, Result | TandemError] = {}
        self._round: list[int] = []

    def rounds(self) -> Iterator[pb.GenerateBatchRequest]:
        """All the requests, and then again those whose media the server no longer had."""
        while waiting := [index for index in range(len(self._attempts)) if index not in self._results]:
            if not all(self._attempts[index] for index in waiting):
                raise TandemError(grpc.StatusCode.INTERNAL, "The server left a request of the batch unanswered")
            self._round = waiting
            yield pb.GenerateBatchRequest(requests=[self._attempts[index].pop(0) for index in waiting])

    def receive(self, reply: pb.GenerateBatchResponse) -> None:
        index = self._round[reply.index]
        if reply.HasField("response"):
            self._results[index] = read_result(reply.response)
            return
        error = from_failure(reply.failure)
        if wants_source(error) and self._attempts[index]:
            return
        if not self._return_exceptions:
            error.add_note(f"It was prompt {index} of the batch.")
            raise error
        self._results[index] = error

    def results(self) -> list[Result | TandemError]:
        return [self._results[index] for index in range(len(self._attempts))]
