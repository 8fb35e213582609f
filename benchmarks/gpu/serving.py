"""Tandem's speed through both hops."""

import gc
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.bench import FULL_BATCH, NEW_TOKENS, ON_GPU, Bench, memory_bandwidth, prompts
from benchmarks.gpu.checkpoints import bytes_a_step, config_of, random_checkpoint
from benchmarks.gpu.summary import MANY, ONE
from tandem.v1 import generation_pb2, generation_pb2_grpc
from tandem_client import Client
from tests.support import services

# Takes prompts, and returns how many tokens each got.
Generate = Callable[[list[list[int]]], list[int]]
# Long enough for the prompts to count for little, and for the driver to take several readings of the GPU's use.
_SUSTAINED_TOKENS = 8 * NEW_TOKENS


@contextmanager
def served(folder: Path, **settings: Any) -> Iterator[tuple[str, Client]]:
    # The engine sizes its cache by what this process leaves.
    gc.collect()
    torch.cuda.empty_cache()
    with services.serve(folder, **settings) as address, Client(address) as client:
        yield address, client


def tandem(client: Client, **options: Any) -> Generate:
    options |= {"max_new_tokens": NEW_TOKENS, "eos_token_id": []}
    return lambda inputs: [len(result.token_ids) for result in client.generate_batch(inputs, **options)]


def throughput(generate: Generate, batch: int, vocab_size: int, new_tokens: int = NEW_TOKENS) -> float:
    """New tokens a second, with the time that the prompts take."""
    inputs = prompts(batch, vocab_size)
    start = time.perf_counter()
    counts = generate(inputs)
    seconds = time.perf_counter() - start
    if counts != [new_tokens] * batch:
        raise RuntimeError(f"expected {new_tokens} tokens for each of {batch} prompts, got {counts}")
    return batch * new_tokens / seconds


def measure(bench: Bench, name: str, *flags: str) -> None:
    folder, vocab_size = random_checkpoint(name, bench.models), config_of(name).vocab_size
    bandwidth = memory_bandwidth()
    bench.report("memory bandwidth, GB/s", bandwidth / 1e9)
    started = time.perf_counter()
    with served(folder, **dict.fromkeys(flags, True)) as (address, client):
        bench.report("start, s", time.perf_counter() - started)
        bench.report("step", client.info().runtime["step"])
        streamed = partial(throughput, partial(_streams, address), vocab_size=vocab_size, new_tokens=_SUSTAINED_TOKENS)
        (rate,) = bench.medians(partial(streamed, 1))
        bench.report(ONE, rate)
        bench.report("batch 1, share of the bandwidth", rate * bytes_a_step(name, folder) / bandwidth)
        for label, batch in ((MANY, FULL_BATCH), ("a quarter of that batch, tokens/s", -(-FULL_BATCH // 4))):
            bench.report(label, *bench.medians(partial(throughput, tandem(client), batch, vocab_size)))
        with _reporting_use(bench, "long streams, share of the time that the GPU is busy"):
            bench.report("long streams, tokens/s", streamed(FULL_BATCH))


def _streams(address: str, inputs: list[list[int]]) -> list[int]:
    config: Any = {"max_new_tokens": _SUSTAINED_TOKENS, "eos_token_id": {}}
    with services.channel(address) as channel:
        start = generation_pb2_grpc.GenerationServiceStub(channel).GenerateStream
        calls = [
            start(generation_pb2.GenerateRequest(prompt={"tokens": {"ids": ids}}, config=config)) for ids in inputs
        ]
        return [sum(len(output.token_ids) for chunk in call for output in chunk.outputs) for call in calls]


@contextmanager
def _reporting_use(bench: Bench, label: str) -> Iterator[None]:
    """As the driver sees it. The median leaves out the readings that began before the work did."""
    if not ON_GPU:
        yield
        return
    gpu = f"--id=GPU-{torch.cuda.get_device_properties().uuid}"
    command = ["nvidia-smi", gpu, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield
        finally:
            watcher.terminate()
        readings = [int(word) for word in watcher.communicate()[0].split() if word.isdigit()]
    bench.report(label, statistics.median(readings) / 100 if readings else "nvidia-smi gave no reading")
