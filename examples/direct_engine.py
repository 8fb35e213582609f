"""Preprocesses a prompt once, then decodes it in two ways straight on an engine, with plain stubs.

Usage: python examples/direct_engine.py [PREPROCESSOR [ENGINE]]
"""

import sys

import grpc

from tandem.v1.config_pb2 import GenerationConfig
from tandem.v1.engine_pb2 import EngineRequest
from tandem.v1.engine_pb2_grpc import EngineServiceStub
from tandem_client import Client


def main(preprocessor: str = "127.0.0.1:50051", engine: str = "127.0.0.1:50052") -> None:
    with Client(preprocessor) as client:
        inputs = client.preprocess("The capital of France is")

    with grpc.insecure_channel(engine) as channel:
        for beams in (1, 4):
            request = EngineRequest(inputs=inputs, config=GenerationConfig(max_new_tokens=12, num_beams=beams))
            outputs = [output for chunk in EngineServiceStub(channel).Generate(request) for output in chunk.outputs]
            # A chunk may end inside a character, so bytes are joined before they are decoded.
            print(repr(b"".join(output.text_bytes for output in outputs).decode(errors="replace")))
            print(f"num_beams {beams}: {[token for output in outputs for token in output.token_ids]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
