"""Tiny random models with a real vocabulary and context, so that what is measured is not the model's own work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from tests.preprocess_service.helpers import WHISPER
from tests.production import cluster
from tests.support import agents, tiny
from tests.support.fronts import announced

VOCAB_SIZE, CONTEXT = 49152, 16384
ADAPTER = "tuned"


def _text(folder: Path) -> dict[str, Any]:
    from tests.support.adapters import save_adapter

    shape = tiny.DECODER | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
    shape |= {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny.save_shape("llama", ("llama", shape, torch.float32), folder / "model")
    (model / "chat_template.jinja").write_text(agents.TEMPLATE)
    return {"assistant_model": str(model), "adapter": [f"{ADAPTER}={save_adapter(model, folder / ADAPTER)}"]}


def _vision(name: str) -> Callable[[Path], dict[str, Any]]:
    def save(folder: Path) -> dict[str, Any]:
        from tests.support.shapes import vision

        model_type, values, dtype = vision.SHAPES[name]
        values = values | {"text_config": values["text_config"] | {"max_position_embeddings": 2**18}}
        if is_qwen := name.startswith("qwen"):
            values["vision_config"] = values["vision_config"] | {"patch_size": 16}
        model = vision.save(name, (model_type, values, dtype), folder / "model")
        for file in model.glob("*preprocessor_config.json") if is_qwen else ():
            file.write_text(file.read_text().replace('"patch_size": 4', '"patch_size": 16'))
        return {}

    return save


def _pooling(*, reranks: bool) -> Callable[[Path], dict[str, Any]]:
    def save(folder: Path) -> dict[str, Any]:
        from tests.support import sentence_models

        if reranks:
            sentence_models.save_reranker(folder / "model", "bert")
        else:
            sentence_models.as_embedder(sentence_models.save_encoder(folder / "model", "bert"))
        return {}

    return save


def _speech(folder: Path) -> dict[str, Any]:
    """The one real checkpoint, since long audio is walked through by the timestamps that the model writes."""
    folder.mkdir()
    (folder / "model").symlink_to(snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    return {}


# Each saves `model` in a folder, and gives the engine's settings for it.
MODELS = {
    "text": _text,
    "qwen": _vision("qwen3-vl"),
    "gemma": _vision("gemma3-vision"),
    "speech": _speech,
    "embedder": _pooling(reranks=False),
    "reranker": _pooling(reranks=True),
}


@cache
def _saved(name: str, root: Path) -> dict[str, Any]:
    return MODELS[name](root / name)


@contextmanager
def serving(name: str, root: Path) -> Iterator[Any]:
    """The preprocessor, which also has its HTTP `root` and its `engine`."""
    settings, model = _saved(name, root), root / name / "model"
    with (
        cluster.engine(model, eager=False, plugin=[], cache_tokens=4 * CONTEXT, **settings) as engine,
        cluster.front(model, engine, http_port=0) as front,
    ):
        front.engine, front.root = engine, announced(front, "v1").removesuffix("/v1")
        yield front
