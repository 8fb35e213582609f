"""Whisper."""

from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from engine_service.kernels.operands import Activation, Linear
from engine_service.models.base import AudioInput, Model
from engine_service.models.families import bart
from engine_service.models.registry import family
from engine_service.models.stacks import Decoder, Encoder
from engine_service.weights.reader import Weights

_TAPS = 3
_STRIDES = {"conv1": 1, "conv2": 2}


class Convolutions:
    """Turns a window of the spectrogram into the encoder's rows. Each convolution is a product over three frames."""

    def __init__(self, encoder: Weights) -> None:
        self._kernels = encoder.kernels
        self._layers: list[tuple[Linear, int]] = []
        for name, stride in _STRIDES.items():
            weight = encoder.tensor(f"{name}.weight").transpose(1, 2).flatten(1)
            self._layers.append((self._kernels.pack(weight, encoder.tensor(f"{name}.bias"), Activation.GELU), stride))

    def __call__(self, window: NDArray[Any]) -> Tensor:
        frames = torch.tensor(window.T).to(self._kernels.device, self._kernels.dtype)
        for layer, stride in self._layers:
            neighbours = F.pad(frames, (0, 0, 1, 1)).unfold(0, _TAPS, stride).transpose(1, 2)
            frames = self._kernels.linear(neighbours.flatten(1).contiguous(), layer)
        return frames


@family("whisper")
def load(weights: Weights) -> Model:
    config, body = weights.checkpoint.config, weights.body("model")
    table = body.matrix("decoder.embed_tokens.weight")
    embedding, head = weights.embedding_and_head(table, tied=config.tie_word_embeddings, name="proj_out")
    projections = bart.key_value_projections(body)

    def stack(name: str) -> dict[str, Any]:
        part = body.under(name)
        return {
            "kernels": weights.kernels,
            "width": config.d_model,
            "positions": part.table("embed_positions.weight"),
            "blocks": bart.layers(part, list(projections), decodes=name == "decoder", norm_first=True),
            "blocks_a_layer": bart.BLOCKS_A_LAYER[name],
            "last_norm": part.norm("layer_norm", bart.EPS, centered=True),
        }

    convolutions = Convolutions(body.under("encoder"))
    encoder = Encoder(**stack("encoder"), media_tower=convolutions, key_value_projections=projections)
    decoder = Decoder(**stack("decoder"), embedding=embedding, head=head)
    audio = AudioInput(config.num_mel_bins, config.max_source_positions * _STRIDES["conv2"])
    return Model(decoder, encoder, encoder.projector(), audio=audio)
