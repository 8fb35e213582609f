"""Raw calls, whose every chunk the tests can see."""

import grpc

from tandem.v1.engine_pb2 import EngineRequest
from tandem.v1.engine_pb2_grpc import EngineServiceStub
from tandem.v1.generation_pb2 import GenerateRequest
from tandem.v1.generation_pb2_grpc import GenerationServiceStub
from tests.support import services

Code = grpc.StatusCode
PROMPT = [5, 6, 7, 8, 5, 6, 7, 8, 5, 6]
# With it, a reader that stops soon holds up the server's writes.
NARROW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


def stub(address, *options):
    return GenerationServiceStub(services.channel(address, ("grpc.use_local_subchannel_pool", 1), *options))


def engine_stub(address, *options):
    return EngineServiceStub(services.channel(address, ("grpc.use_local_subchannel_pool", 1), *options))


def _config(tokens, config):
    return {"max_new_tokens": tokens, "min_new_tokens": tokens, **config}


def request(tokens=40, ids=PROMPT, output=None, request_id="", **config):
    prompt = {"tokens": {"ids": ids}}
    return GenerateRequest(prompt=prompt, config=_config(tokens, config), output=output, request_id=request_id)


def engine_request(tokens=40, ids=PROMPT, output=None, **config):
    inputs = {"decoder_only": {"prompt_token_ids": ids}}
    return EngineRequest(inputs=inputs, config=_config(tokens, config), output=output)


def joined(chunks):
    """All that a caller can see of an answer, by output. Whatever is said twice shows twice."""
    found = {}
    for chunk in chunks:
        found.setdefault("prompt", []).extend(chunk.prompt_logprobs)
        for output in chunk.outputs:
            parts = found.setdefault(output.index, {})
            for field, value in output.ListFields():
                is_many = field.name in ("token_ids", "logprobs", "segments", "text", "text_bytes")
                if field.name != "index":
                    parts.setdefault(field.name, []).extend(value if is_many else [value])
    return found
