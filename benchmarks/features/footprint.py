"""How long the pair takes to start, and how much memory it holds under load."""

import tempfile
import time

import psutil
from huggingface_hub.constants import HF_HOME

from benchmarks.features.common import MODEL, token_ids
from benchmarks.memory import settled_resident_bytes
from benchmarks.texts import PROSE
from engine_service.weights.formats import open_weights
from tandem.checkpoint import find_checkpoint
from tandem.v1 import generation_pb2, generation_pb2_grpc
from tandem_client import Client
from tests.support import services


def _measure_model(model: str, label: str) -> dict[str, float]:
    weights = open_weights(find_checkpoint(model, weights=True)).stored_bytes
    figures = {}
    with tempfile.TemporaryDirectory() as empty:
        for start in ("First start, compiling the kernels", "Later start"):
            began = time.perf_counter()
            with services.serve(model, device="cpu", env={"XDG_CACHE_HOME": empty, "HF_HOME": HF_HOME}) as address:
                figures[f"{start}, {label} (s)"] = time.perf_counter() - began
                with Client(address) as client, services.channel(address) as channel:
                    ids = token_ids(client, PROSE[:2000])
                    client.generate_batch([ids[at : at + 128] for at in range(16)], max_new_tokens=64, eos_token_id=[])
                    info = generation_pb2_grpc.GenerationServiceStub(channel).GetModelInfo(
                        generation_pb2.GetModelInfoRequest()
                    )
                front = psutil.Process(address.process.pid)
                resident = settled_resident_bytes([front, *front.children(recursive=True)])
    figures[f"Resident memory of both processes, less weights and cache, {label} (MB)"] = (
        resident - weights - info.load.cache_bytes
    ) / 1e6
    return figures


def measure() -> dict[str, float]:
    return _measure_model(MODEL, "SmolLM2-135M") | _measure_model("distilbert/distilgpt2", "distilgpt2")
