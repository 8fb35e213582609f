"""Picks the processor of a checkpoint's images."""

import importlib
import logging
import pkgutil
from typing import Any

from preprocess_service.media import vision
from preprocess_service.media.vision.base import PROCESSORS, VisionProcessor
from tandem.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

for _module in pkgutil.iter_modules(vision.__path__):
    importlib.import_module(f"{vision.__name__}.{_module.name}")


def load_vision(checkpoint: Checkpoint, tokenizer: Any) -> VisionProcessor | None:
    kind = PROCESSORS.get(checkpoint.config.model_type)
    if kind is None or "image" not in checkpoint.media_kinds or not kind.suits(checkpoint.config):
        return None
    if not checkpoint.processor_settings("image_processor"):
        logger.warning("%s has no preprocessor_config.json, so it is served for text only", checkpoint.name)
        return None
    return kind(checkpoint, tokenizer)
