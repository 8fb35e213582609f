"""CPU time for each streamed token, in each process of `tandem serve`, on a model that costs next to nothing.

A Python process computes on one core, so its time for a token says what it could carry on a core of its own. That
holds on a machine with too few cores to show the rate itself. Run: python -m benchmarks.studies.token_cost
"""

import argparse
import asyncio
import multiprocessing
import statistics
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import grpc
import psutil
import uvloop

from tandem.v1.generation_pb2 import GenerateRequest
from tandem.v1.generation_pb2_grpc import GenerationServiceStub

_PROMPT_TOKENS = 16
# Enough for the kernel to give each preprocessor a fair part.
_STREAMS_A_CONNECTION = 4


def read_streams(address: str, numbers: range, new_tokens: int) -> Counter[str]:
    """Runs in a client's process, and counts the tokens and the messages."""
    counts: Counter[str] = Counter()
    config: Any = {"max_new_tokens": new_tokens, "eos_token_id": {}}

    async def read(stub: Any, number: int) -> None:
        prompt: Any = {"tokens": {"ids": [3 + number % 256] * _PROMPT_TOKENS}}
        async for chunk in stub.GenerateStream(GenerateRequest(prompt=prompt, config=config)):
            counts["messages"] += 1
            counts["tokens"] += sum(len(output.token_ids) for output in chunk.outputs)

    async def connect(part: range) -> None:
        async with grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            stub = GenerationServiceStub(channel)
            await asyncio.gather(*(read(stub, number) for number in part))

    async def read_all() -> None:
        starts = range(0, len(numbers), _STREAMS_A_CONNECTION)
        await asyncio.gather(*(connect(numbers[start : start + _STREAMS_A_CONNECTION]) for start in starts))

    uvloop.run(read_all())
    return counts


def cpu_seconds(server: psutil.Process) -> dict[str, float]:
    used: defaultdict[str, float] = defaultdict(float)
    for process in (server, *server.children()):
        whole = sum(process.cpu_times()[:2])
        if "tandem_cli.engine_process" in process.cmdline():
            # The first thread takes the loop's reports and writes the messages.
            first = next(thread for thread in process.threads() if thread.id == process.pid)
            used["engine"] = whole
            used["engine, its server's thread alone"] = first.user_time + first.system_time
        else:
            used["preprocessors, together"] += whole
    return used


def measure(streams: int, new_tokens: int, preprocessors: int, rounds: int, idle_seconds: float) -> dict[str, float]:
    # Late, because the clients' processes import this module.
    from benchmarks.empty_model import empty_model
    from tests.support import services

    flags = {"device": "cpu", "threads": 1, "step_tokens": 2048, "preprocessors": preprocessors}
    flags["cache_tokens"] = streams * (_PROMPT_TOKENS + new_tokens + 32)
    parts = [range(first, streams, preprocessors) for first in range(preprocessors)]
    with (
        empty_model() as folder,
        services.serve(folder, **flags) as address,
        ProcessPoolExecutor(preprocessors, multiprocessing.get_context("spawn")) as clients,
    ):
        server, figures = psutil.Process(address.process.pid), []
        for _ in range(1 + rounds):
            before, start = cpu_seconds(server), time.perf_counter()
            calls = [clients.submit(read_streams, str(address), part, new_tokens) for part in parts]
            counts = sum((call.result() for call in calls), Counter[str]())
            seconds, after, tokens = time.perf_counter() - start, cpu_seconds(server), counts["tokens"]
            if tokens != streams * new_tokens:
                raise RuntimeError(f"got {tokens} tokens of {streams * new_tokens}")
            row = {"Tokens/s": tokens / seconds, "Tokens in a message to a caller": tokens / counts["messages"]}
            figures.append(row | {f"µs a token: {name}": (after[name] - before[name]) / tokens * 1e6 for name in after})
        before = cpu_seconds(server)
        time.sleep(idle_seconds)
        after = cpu_seconds(server)
    # The first round warms up.
    medians = {name: statistics.median(row[name] for row in figures[1:]) for name in figures[0]}
    return medians | {f"Idle, % of a core: {name}": (after[name] - before[name]) / idle_seconds * 100 for name in after}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--preprocessors", type=int, default=1, help="And as many processes of clients.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--idle-seconds", type=float, default=20)
    for name, value in measure(**vars(parser.parse_args())).items():
        print(f"| {name} | {value:,.{0 if value >= 200 else 1}f} |")


if __name__ == "__main__":
    main()
