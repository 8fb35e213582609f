"""A real gRPC EngineService whose answers the test dictates, to force exact chunks and failures."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc

from tandem.transport import server_options
from tandem.v1 import engine_pb2, engine_pb2_grpc, generation_pb2, outputs_pb2
from tests.support import services

WAIT_SECONDS = 30


class Submission:
    def __init__(self, message, outbox):
        self.request = message.submit
        self.cancelled = threading.Event()
        self._handle, self._outbox = message.handle, outbox

    def send(self, *outputs, last=False, **response):
        self._put(response=outputs_pb2.GenerateResponse(outputs=outputs, **response), last=last)

    def finish(self, *outputs, **response):
        self.send(*outputs, last=True, **{"mode": "DECODING_MODE_GREEDY", "config": self.request.config, **response})

    def fail(self, error):
        self._put(failure=error.to_failure(), last=True)

    def _put(self, **update):
        self._outbox.put(engine_pb2.ConnectResponse(updates=[engine_pb2.Update(handle=self._handle, **update)]))


def answer_ok(submission):
    submission.send({"text_bytes": b"o", "token_ids": [5]})
    submission.finish({"text_bytes": b"k", "token_ids": [6], "finish_reason": "FINISH_REASON_EOS"})


class ScriptedEngine(engine_pb2_grpc.EngineServiceServicer):
    """Calls `script` for each request. With `script = None` the test answers, through `next()`."""

    def __init__(self, fingerprint=""):
        self.info = generation_pb2.GetModelInfoResponse(
            model="scripted", fingerprint=fingerprint, context_length=256, bos_token_id=1, runtime={"device": "none"}
        )
        self.host, self.port = "127.0.0.1", 0
        self.reset()

    def reset(self):
        self.script, self._submissions = answer_ok, queue.Queue()

    def next(self):
        return self._submissions.get(timeout=WAIT_SECONDS)

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(8), options=server_options())
        engine_pb2_grpc.add_EngineServiceServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port(f"{self.host}:{self.port}")
        self.address = f"{self.host}:{self.port}"
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()

    def GetModelInfo(self, request, context):
        return self.info

    def Connect(self, requests, context):
        outbox = queue.Queue()
        threading.Thread(target=self._read, args=(requests, outbox), daemon=True).start()
        yield from iter(outbox.get, None)

    def _read(self, requests, outbox):
        running = {}
        with suppress(grpc.RpcError):
            for message in requests:
                if message.HasField("cancel"):
                    running.pop(message.handle).cancelled.set()
                    continue
                submission = running[message.handle] = Submission(message, outbox)
                self._submissions.put(submission)
                if self.script:
                    self.script(submission)
        outbox.put(None)


@contextmanager
def scripted_front(model, hidden_size=0, **settings):
    """A real preprocessor, connected to a scripted engine that is its `engine` attribute."""
    engine = ScriptedEngine()
    engine.info.hidden_size = hidden_size
    engine.start()
    try:
        with services.preprocess(model, engine=engine.address, **settings) as front:
            # The preprocessor states its fingerprint when it refuses the engine's empty one.
            engine.info.fingerprint = front.log().partition("this preprocessor's is ")[2][:32]
            services.wait_until(lambda: services.is_serving(front))
            front.engine = engine
            yield front
    finally:
        engine.stop()
