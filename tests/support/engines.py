"""Engines in processes of their own, forked from one that has imported torch already, and a caller for them."""

import multiprocessing
import os
from contextlib import contextmanager

import grpc
import torch

from tandem.chunks import merge_chunks
from tandem.errors import RequestError, StartupError
from tandem.settings.engine import CacheKind, Device, EngineSettings, Precision
from tandem.settings.listen import ListenSettings
from tandem.v1 import engine_pb2, engine_pb2_grpc, generation_pb2, inputs_pb2
from tandem_client.config import build_config
from tandem_client.results import read_result
from tests.support.services import channel, wait_until

# CUDA does not survive a fork, and importing transformers wakes it.
_FORKS = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload(
    ["engine_service.server.service", "transformers.models.auto.tokenization_auto", "transformers.modeling_utils"]
)


def engine_settings(device="cpu", precision="auto", cache="static", cache_tokens=8192, **values):
    return EngineSettings(
        device=Device(device),
        precision=Precision(precision),
        cache=CacheKind(cache),
        cache_tokens=cache_tokens,
        **values,
    )


def _run(model, settings, environment, pipe):
    from engine_service.main import run

    os.environ.update(environment)
    try:
        run(model, ListenSettings(port=0), settings, pipe.send)
    except StartupError as error:
        pipe.send(error)


@contextmanager
def start_engine(model, env=None, **settings):
    """Yields a Direct, or raises the engine's StartupError."""
    ours, theirs = _FORKS.Pipe()
    process = _FORKS.Process(target=_run, args=(str(model), engine_settings(**settings), env or {}, theirs))
    process.start()
    theirs.close()
    try:
        answer = ours.recv()
        if isinstance(answer, Exception):
            raise answer
        with channel(answer) as connection:
            yield Direct(connection, answer, process.pid)
    finally:
        process.kill()
        process.join()


def token_inputs(ids, *, has_encoder=False, **fields):
    if has_encoder:
        return inputs_pb2.ProcessorInputs(encoder_decoder={"encoder_prompt_token_ids": ids, **fields})
    return inputs_pb2.ProcessorInputs(decoder_only={"prompt_token_ids": ids, **fields})


class Direct:
    """Calls an engine. A prompt is a list of ids or ProcessorInputs, and options are the client's keywords."""

    def __init__(self, connection, address, pid):
        self.stub, self.address, self.pid = engine_pb2_grpc.EngineServiceStub(connection), address, pid
        self.has_encoder = self.info().is_encoder_decoder

    def info(self):
        return self.stub.GetModelInfo(generation_pb2.GetModelInfoRequest())

    def request(self, prompt, negative_prompt_ids=None, random_key=None, adapter=None, **options):
        config, output = build_config(options)
        inputs, negative = (
            token_inputs(part, has_encoder=self.has_encoder) if isinstance(part, list) else part
            for part in (prompt, negative_prompt_ids)
        )
        return engine_pb2.EngineRequest(
            inputs=inputs,
            negative_inputs=negative,
            config=config,
            output=output,
            random_key=random_key,
            adapter=adapter,
        )

    def chunks(self, requests):
        """Sends all at once. Returns each request's messages, or its RequestError."""
        submits = [engine_pb2.ConnectRequest(handle=handle, submit=each) for handle, each in enumerate(requests)]
        found = [[] for _ in requests]
        for message in self.stub.Connect(iter(submits)):
            for update in message.updates:
                if update.HasField("failure"):
                    found[update.handle] = RequestError.from_failure(update.failure)
                else:
                    found[update.handle].append(update.response)
        return found

    def all(self, cases):
        """`cases` are pairs of a prompt and options. Returns a Result or a RequestError for each."""
        found = self.chunks([self.request(prompt, **options) for prompt, options in cases])
        return [each if isinstance(each, RequestError) else joined(each) for each in found]

    def generate(self, prompt, **options):
        (result,) = self.all([(prompt, options)])
        if isinstance(result, RequestError):
            raise result
        return result

    def refusal(self, prompt, code=grpc.StatusCode.INVALID_ARGUMENT, **options):
        (result,) = self.all([(prompt, options)])
        assert isinstance(result, RequestError), result
        assert result.code == code, result
        return result.message

    def assert_no_leak(self):
        wait_until(lambda: not self.info().load.running_requests)
        assert self.info().load.held_blocks == 0


def joined(responses):
    whole = merge_chunks(responses)
    for output in whole.outputs:
        output.text = output.text_bytes.decode(errors="replace")
    return read_result(whole)
