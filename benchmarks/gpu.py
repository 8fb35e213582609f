"""Measures Tandem on a GPU, with random weights of Llama shapes: `python -m benchmarks.gpu`. Downloads nothing."""

import argparse
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from tandem_client import Client
from tests.support import services
from tests.support.schemes import save_checkpoint
from tests.support.tiny import byte_level_tokenizer

PROMPT_TOKENS, NEW_TOKENS = 128, 64
_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SHAPES: dict[str, dict[str, Any]] = {
    "1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "tiny": {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    },
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Takes prompts, and returns how many tokens each got.
Generate = Callable[[list[list[int]]], list[int]]


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def memory_bandwidth() -> float:
    """Bytes a second: the better of reading alone, and of a copy counted both ways."""
    data = torch.rand(2**30 if DEVICE == "cuda" else 2**24, device=DEVICE)
    target = torch.empty_like(data)
    rates = []
    for passes, work in [(1, data.sum), (2, lambda: target.copy_(data))] * 3:
        synchronize()
        start = time.perf_counter()
        for _ in range(10):
            work()
        synchronize()
        rates.append(10 * passes * data.nbytes / (time.perf_counter() - start))
    return max(rates)


def prompts(count: int, vocab_size: int) -> list[list[int]]:
    return [random.choices(range(3, vocab_size), k=PROMPT_TOKENS) for _ in range(count)]


def throughput(generate: Generate, batch: int, vocab_size: int) -> float:
    inputs = prompts(batch, vocab_size)
    start = time.perf_counter()
    counts = generate(inputs)
    seconds = time.perf_counter() - start
    if counts != [NEW_TOKENS] * batch:
        raise RuntimeError(f"expected {NEW_TOKENS} tokens for each of {batch} prompts, got {counts}")
    return batch * NEW_TOKENS / seconds


def decode_rate(client: Client, vocab_size: int) -> float:
    arrivals, tokens = [], []
    for chunk in client.stream(prompts(1, vocab_size)[0], max_new_tokens=NEW_TOKENS, eos_token_id=[]):
        arrivals.append(time.perf_counter())
        tokens.append(len(chunk.token_ids))
    return sum(tokens[1:]) / (arrivals[-1] - arrivals[0]) if len(tokens) > 1 else float("nan")


def tandem(client: Client) -> Generate:
    options: Any = {"max_new_tokens": NEW_TOKENS, "eos_token_id": []}
    return lambda inputs: [len(result.token_ids) for result in client.generate_batch(inputs, **options)]


def static_cache(model: Any) -> Generate:
    """generate() compiles its decode step by itself when the cache is static and the device a GPU."""

    def generate(inputs: list[list[int]]) -> list[int]:
        ids = torch.tensor(inputs, device=DEVICE)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), cache_implementation="static")
        return [len(row) - PROMPT_TOKENS for row in output.tolist()]

    return generate


def continuous_batching(manager: Any) -> Generate:
    def generate(inputs: list[list[int]]) -> list[int]:
        manager.add_requests(inputs, max_new_tokens=NEW_TOKENS)
        counts: list[int] = []
        while len(counts) < len(inputs):
            result = manager.get_result(timeout=120)
            if result is None or result.error:
                raise RuntimeError(f"no result: {result and result.error}")
            counts += [len(result.generated_tokens)] if result.is_finished() else []
        return counts

    return generate


def median_of(rounds: int, measures: dict[str, Callable[[], float]]) -> dict[str, float | str]:
    """Alternates between the systems, after a round that warms each up. A peer that fails is reported as such."""
    results: dict[str, Any] = {name: [] for name in measures}
    for _ in range(rounds + 1):
        for name, measure in measures.items():
            try:
                if isinstance(results[name], list):
                    results[name].append(measure())
            except Exception as error:
                if name.startswith("tandem"):
                    raise
                results[name] = f"failed: {error!r:.200}"
    return {
        name: round(statistics.median(rates[1:]), 1) if isinstance(rates, list) else rates
        for name, rates in results.items()
    }


def save_random_gptq(model: Any, folder: Path) -> None:
    """The model's layers get random 4-bit codes, in groups of 128. Their values have no bearing on speed."""
    tensors = {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        outputs, inputs = tensors.pop(f"{name}.weight").shape
        groups = -(-inputs // 128)
        tensors[f"{name}.qweight"] = torch.randint(-(2**31), 2**31, (inputs // 8, outputs), dtype=torch.int32)
        # Zero points of 8, each stored less one.
        tensors[f"{name}.qzeros"] = torch.full((groups, outputs // 8), 0x77777777, dtype=torch.int32)
        tensors[f"{name}.scales"] = torch.full((groups, outputs), 0.004, dtype=torch.float16)
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    save_checkpoint(folder, model.config.to_dict() | {"dtype": "bfloat16", "quantization_config": scheme}, tensors)


def measure_shape(shape: str, arguments: argparse.Namespace, bandwidth: float, report: Callable[..., None]) -> None:
    config = transformers.LlamaConfig(**SHAPES[shape], eos_token_id=None, pad_token_id=0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
    # A step reads every weight but the input embeddings, unless those are the head too.
    unread = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    tokens = max(arguments.batches) * (PROMPT_TOKENS + NEW_TOKENS + 32)

    def measure(folder: str, weights: str, precision: str) -> None:
        step_bytes = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) - unread
        started = time.perf_counter()
        with services.serve(folder, precision=precision, cache_tokens=tokens) as address, Client(address) as client:
            labels = {"shape": shape, "weights": weights, "precision": client.info().runtime["precision"]}
            report(**labels, start_seconds=round(time.perf_counter() - started, 1))
            rate = median_of(arguments.rounds, {"tandem": lambda: decode_rate(client, config.vocab_size)})["tandem"]
            share = {} if precision == "int8" else {"bandwidth_share": round(float(rate) * step_bytes / bandwidth, 3)}
            report(**labels, batch=1, tandem=rate, **share)
            peers = arguments.peers if (weights, precision) == ("floats", "auto") else []
            for batch in arguments.batches:
                report(**labels, batch=batch, **measure_batch(client, model, peers, batch, arguments.rounds))

    for weights in arguments.weights:
        with tempfile.TemporaryDirectory() as folder:
            if weights == "gptq":
                save_random_gptq(model, Path(folder))
            else:
                model.save_pretrained(folder)
            byte_level_tokenizer().save_pretrained(folder)
            for precision in arguments.precisions:
                measure(folder, weights, precision)


def measure_batch(client: Client, model: Any, peers: list[str], batch: int, rounds: int) -> dict[str, float | str]:
    def timed(generate: Generate) -> Callable[[], float]:
        return lambda: throughput(generate, batch, model.config.vocab_size)

    ours = {"tandem": timed(tandem(client))}
    results = median_of(rounds, ours | ({"static": timed(static_cache(model))} if "static" in peers else {}))
    if "continuous" in peers:
        # It changes the model's attention while it runs, so it cannot alternate with the static cache.
        settings = transformers.ContinuousBatchingConfig(max_memory_percent=0.5 if DEVICE == "cuda" else 0.02)
        with model.continuous_batching_context_manager(
            model.generation_config, continuous_batching_config=settings
        ) as manager:
            results |= median_of(rounds, {"continuous": timed(continuous_batching(manager))})
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1b", "8b"] if DEVICE == "cuda" else ["tiny"])
    parser.add_argument("--batches", nargs="+", type=int, default=[64, 256])
    parser.add_argument("--weights", nargs="+", choices=["floats", "gptq"], default=["floats", "gptq"])
    parser.add_argument("--precisions", nargs="+", choices=["auto", "int8"], default=["auto"])
    parser.add_argument("--peers", nargs="*", choices=["static", "continuous"], default=["static", "continuous"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    if not arguments.no_tests:
        tests = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "tests/engine_service/kernels",
            "tests/engine_service/test_on_gpu.py",
            "tests/engine_service/weights/schemes/test_serving.py::test_on_a_gpu",
        ]
        subprocess.run(tests, cwd=Path(__file__).parents[1], check=True)

    def report(**figures: object) -> None:
        print(json.dumps(figures), flush=True)

    transformers.logging.disable_progress_bar()
    bandwidth = memory_bandwidth()
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{os.cpu_count()} CPU cores"
    report(
        device=name,
        torch=torch.__version__,
        transformers=transformers.__version__,
        gigabytes_a_second=round(bandwidth / 1e9),
    )
    for shape in arguments.shapes:
        measure_shape(shape, arguments, bandwidth, report)


if __name__ == "__main__":
    main()
