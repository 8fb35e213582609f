"""What adapters cost: for requests that each have their own, and for those with none. Times include the prompts."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.features.common import LARGER_MODEL, PARAGRAPHS, alternate, served
from benchmarks.ratios import Ratio
from tandem_client import Client
from tests.support import services
from tests.support.adapters import flags, save_adapter

_REQUESTS, _RANK = 16, 16
# Short, as it is decoding that reads each adapter for one row alone.
_PROMPTS = [" ".join(text.split()[:4]) for text in islice(cycle(PARAGRAPHS), _REQUESTS)]
_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def _save_adapters(model: str, folder: Path) -> dict[str, Path]:
    """Each has weights of its own, so that none is in the processor's cache for another."""
    pattern, adapters = save_adapter(model, folder / "pattern", r=_RANK, lora_alpha=_RANK), {}
    shapes = {name: tensor.shape for name, tensor in load_file(pattern / "adapter_model.safetensors").items()}
    for label, dtype in _TYPES.items():
        for name in (f"{label}-{number}" for number in range(_REQUESTS)):
            adapters[name] = shutil.copytree(pattern, folder / name, ignore=shutil.ignore_patterns("*.safetensors"))
            tensors = {key: (0.01 * torch.randn(shape)).to(dtype) for key, shape in shapes.items()}
            save_file(tensors, adapters[name] / "adapter_model.safetensors")
    return adapters


def _run(clients: list[Client], new_tokens: int) -> None:
    def generate(client: Client, prompt: str) -> None:
        client.generate(prompt, max_new_tokens=new_tokens, eos_token_id=[], use_cache=False)

    with ThreadPoolExecutor(len(clients)) as threads:
        list(threads.map(generate, clients, _PROMPTS))


def measure(model: str = LARGER_MODEL, new_tokens: int = 24) -> dict[str, Ratio]:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        adapters = _save_adapters(model, Path(folder))
        for precision in ("exact", "int8"):
            with ExitStack() as stack:
                plain = stack.enter_context(served(model, precision=precision))
                settings = {"device": "cpu", "cache_tokens": 8192, "precision": precision, "adapter": flags(adapters)}
                address = stack.enter_context(services.serve(model, **settings))
                clients = {name: stack.enter_context(Client(address, model=name)) for name in ("", *adapters)}
                cases = {"no adapter, on a server with 32": [clients[""]] * _REQUESTS}
                for label in _TYPES:
                    cases[f"{_REQUESTS} adapters in {label}"] = [
                        clients[name] for name in adapters if name.startswith(label)
                    ]
                runs = [partial(_run, each, new_tokens) for each in ([plain] * _REQUESTS, *cases.values())]
                bare, *others = alternate(*runs)
            for case, seconds in zip(cases, others, strict=True):
                figures[f"{_REQUESTS} requests, {precision}, {case} (times bare)"] = Ratio.of(bare, seconds)
    return figures
