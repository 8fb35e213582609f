"""Gives a transcription the weights of Whisper's alignment heads, from the lanes that serve output_attentions."""

import numpy as np
from numpy.typing import NDArray

from engine_service.cache.prompt import Prompt
from engine_service.loop.internals import Chosen, empty_tap, with_tap
from engine_service.models.base import Stack
from engine_service.runtime.tapping import TappedPrompt


class AlignmentHeads:
    """A HeadWatcher."""

    def __init__(self, decoder: Stack, heads: list[tuple[int, int]]) -> None:
        cross = [each for each in decoder.dry_run().attentions if each.heads and each.reads_source]
        self._heads = heads
        self._chosen = Chosen(0, [], {}, {layer: cross[layer] for layer, _ in heads})

    def source(self, prompt: Prompt) -> Prompt:
        return with_tap(prompt, empty_tap({}, [*self._chosen.cross_attentions.values()], len(prompt.tokens)), None)

    def decoder(self, prompt: Prompt) -> Prompt:
        assert prompt.source is not None
        shapes = self._chosen.shapes(len(prompt.tokens), len(prompt.source.tokens))
        return with_tap(prompt, empty_tap(shapes, [], 0), prompt.source)

    def weights(self, prompt: Prompt) -> list[NDArray[np.float32]]:
        assert isinstance(prompt, TappedPrompt)
        return [prompt.tap.cross_attentions[layer][head].numpy() for layer, head in self._heads]
