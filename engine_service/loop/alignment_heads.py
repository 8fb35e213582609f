"""Gives a transcription the weights of Whisper's alignment heads, from the lanes that serve output_attentions."""

import numpy as np
import torch
from numpy.typing import NDArray

from engine_service.cache.prompt import Prompt
from engine_service.loop.internals import with_tap
from engine_service.models.base import Stack
from engine_service.runtime.tapping import Tap, TappedPrompt


class AlignmentHeads:
    """A HeadWatcher."""

    def __init__(self, decoder: Stack, heads: list[tuple[int, int]]) -> None:
        cross = [each.cache for each in decoder.dry_run().attentions if each.heads and each.reads_source]
        self._by_layer = {layer: [head for own, head in heads if own == layer] for layer, _ in heads}
        self._by_cache = {cross[layer]: own for layer, own in self._by_layer.items()}

    def source(self, prompt: Prompt) -> Prompt:
        rows = len(prompt.tokens)
        keys = {cache: torch.zeros(len(heads), rows, cache.head_dim) for cache, heads in self._by_cache.items()}
        return with_tap(prompt, Tap(keys=keys, only_heads=self._by_cache), None)

    def decoder(self, prompt: Prompt) -> Prompt:
        assert prompt.source is not None
        shape = len(prompt.tokens), len(prompt.source.tokens)
        weights = {layer: torch.zeros(len(heads), *shape) for layer, heads in self._by_layer.items()}
        return with_tap(prompt, Tap(cross_attentions=weights, only_heads=self._by_cache), prompt.source)

    def weights(self, prompt: Prompt) -> list[NDArray[np.float32]]:
        assert isinstance(prompt, TappedPrompt)
        return [head for layer in prompt.tap.cross_attentions.values() for head in layer.numpy()]
