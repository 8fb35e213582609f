"""A real gRPC GenerationService that answers each prompt with its own text in capitals, and has no model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from tandem.errors import FieldError, RequestError
from tandem.transport import server_options
from tandem.v1 import generation_pb2, generation_pb2_grpc, outputs_pb2


def text_of(request):
    return request.prompt.text or "|".join(message.content for message in request.prompt.chat.messages)


class MockFront(generation_pb2_grpc.GenerationServiceServicer):
    """`before` gets each request first, and may block or raise a RequestError."""

    def __init__(self, before=lambda request: None):
        self.model, self.port, self.before = "mock", 0, before
        # Whether the first model has lost its engine. The others still answer.
        self.is_first_down = False
        # Set when the server is left, for a `before` that holds a request.
        self.released = threading.Event()

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(16), options=server_options())
        generation_pb2_grpc.add_GenerationServiceServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        self.address = f"127.0.0.1:{self.port}"
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.stop()

    def GetModelInfo(self, request, context):
        if self.is_first_down and request.model in ("", self.model):
            context.abort(grpc.StatusCode.UNAVAILABLE, "has no engine")
        if request.model not in ("", self.model, "french", "german"):
            context.abort_with_status(FieldError("model", "is unknown", grpc.StatusCode.NOT_FOUND).to_status())
        return generation_pb2.GetModelInfoResponse(model=request.model or self.model)

    def GetVocabulary(self, request, context):
        return generation_pb2.GetVocabularyResponse(pieces=[b"a"] * 6)

    def Generate(self, request, context):
        try:
            self.before(request)
        except RequestError as error:
            context.abort_with_status(error.to_status())
        output = {"text": text_of(request).upper(), "token_ids": [5], "finish_reason": "FINISH_REASON_EOS"}
        return outputs_pb2.GenerateResponse(outputs=[output], usage={"generated_tokens": 1}, timings={})
