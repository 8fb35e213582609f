"""A checkpoint that nests a text model among towers: the text model's own family serves that, and a tower is added."""

import dataclasses
import importlib
import logging
import pkgutil
from pathlib import Path

from torch import Tensor

from engine_service.kernels.quantized import Matrix
from engine_service.models import towers
from engine_service.models.base import Model
from engine_service.models.registry import FAMILIES, Family
from engine_service.models.towers.base import TOWERS, Tower, find_module
from engine_service.weights.reader import Weights
from engine_service.weights.source import WeightSource
from tandem.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

for _module in pkgutil.iter_modules(towers.__path__):
    importlib.import_module(f"{towers.__name__}.{_module.name}")

# These have no tower here. Given only text, they compute just what their text model does, which not all others do.
TEXT_ONLY = (
    *("llava", "llava_next", "llava_next_video", "llava_onevision", "video_llava", "vipllava"),
    *("deepseek_vl", "got_ocr2", "idefics2", "internvl", "lfm2_vl", "lighton_ocr", "qwen2_vl", "video_llama_3"),
    *("deepseek_vl_hybrid", "llava_onevision1_5", "ovis2", "ovis2_5", "pp_chart2table"),
    *("minicpm_ocr", "minicpmv4_6", "minicpmv4_7"),
    *("audioflamingo3", "glmasr", "moss_transcribe_diarize", "musicflamingo", "qwen2_audio", "qwen3_asr", "voxtral"),
)
# The outer model applies the head itself, and so would leave out another text model's scaling or capping of logits.
_PLAIN_HEADS = (
    *("llama", "lfm2", "mistral", "ministral", "ministral3", "mixtral"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_5_text"),
)
# Where releases of transformers have kept the text model's body.
_BODIES = (
    *("model.language_model.model", "model.language_model", "language_model.model.model", "language_model.model"),
    *("language_model", "model.text_model", "text_model", "llm.model", "model.model", "model"),
)
_HEADS = ("lm_head", "language_model.lm_head", "model.language_model.lm_head", "llm.lm_head")


def nesting_family(checkpoint: Checkpoint, generic: Family) -> Family | None:
    """None for a text model alone, and for one that is nested in a way that is not known here."""
    model_type, text_type = checkpoint.config.model_type, checkpoint.text_config.model_type
    is_own = text_type == f"{model_type}_text" and text_type in FAMILIES
    if model_type in (*TOWERS, *TEXT_ONLY) and (is_own or text_type in _PLAIN_HEADS):
        text, tower = FAMILIES.get(text_type, generic), TOWERS.get(model_type)
        return Family(lambda weights: _with_media(text.load(_text_weights(weights)), weights, tower), text.splits)
    # A causal model may have towers without nesting anything.
    if checkpoint.media_kinds and checkpoint.text_config is checkpoint.config and model_type not in FAMILIES:
        return Family(lambda weights: _with_media(generic.load(weights), weights, None), generic.splits)
    return None


def _text_weights(weights: Weights) -> Weights:
    outer, checkpoint = weights.checkpoint.config, weights.checkpoint.text_model()
    checkpoint.config.update(TOWERS.get(outer.model_type, Tower).text_settings(outer))
    return dataclasses.replace(weights, checkpoint=checkpoint, source=_TextSource(weights.source))


def _with_media(model: Model, weights: Weights, kind: type[Tower] | None) -> Model:
    """Adds the tower if it can run, and notes each medium that is left without one."""
    checkpoint = weights.checkpoint
    unserved = dict.fromkeys(sorted(checkpoint.media_kinds), "Tandem has no such tower for this model")
    if kind is not None and "image" in unserved:
        if fault := _fault(weights, kind):
            unserved |= {name: fault for name in unserved if name != "audio"}
        else:
            model = _with_tower(model, weights, kind)
            del unserved["image"]
            if kind.reads(checkpoint.config).video_token_id is not None:
                unserved.pop("video", None)
    if weights.shard.rank == 0:
        for name, reason in unserved.items():
            logger.warning("%s is served without %s input: %s", checkpoint.name, name, reason)
    return dataclasses.replace(model, unserved=unserved)


def _with_tower(model: Model, weights: Weights, kind: type[Tower]) -> Model:
    config = weights.checkpoint.config
    decoder = kind.adapt(model.decoder, config)
    # Only the first rank embeds.
    if weights.shard.rank:
        return dataclasses.replace(model, decoder=decoder)
    tower = kind(weights)
    decoder.media_tower = tower.embed
    return dataclasses.replace(model, decoder=decoder, images=kind.reads(config), progress=lambda: tower.progress)


def _fault(weights: Weights, kind: type[Tower]) -> str | None:
    """Why a tower that is built in cannot run."""
    checkpoint = weights.checkpoint
    if find_module(weights, kind.name) is None:
        return f"its weights lack {kind.name}"
    if kind.needs_settings and not checkpoint.processor_settings("image_processor"):
        return "it has no preprocessor_config.json"
    if checkpoint.config.image_token_id >= checkpoint.text_config.vocab_size:
        return "its image token is outside its vocabulary"
    return kind.fault(checkpoint.config)


class _TextSource(WeightSource):
    """The text model's tensors, under the names that it has when it is saved alone."""

    def __init__(self, whole: WeightSource) -> None:
        self._whole, self.stored_bytes, self.is_quantized = whole, whole.stored_bytes, whole.is_quantized
        body = next((each for each in _BODIES if f"{each}.embed_tokens.weight" in whole.places), "model")
        renamed = {f"{body}.": "model."} | {f"{head}.": "lm_head." for head in _HEADS}
        self._stored_names = {
            new + name.removeprefix(old): name
            for old, new in renamed.items()
            for name in whole.places
            if name.startswith(old)
        }
        self.places = {name: whole.places[stored] for name, stored in self._stored_names.items()}

    def read(self, name: str) -> Matrix:
        return self._whole.read(self._stored_names[name])

    def _names_in(self, file: Path) -> list[str]:
        return self._whole._names_in(file)

    def _read(self, file: Path, name: str) -> Tensor:
        return self._whole._read(file, name)
