"""M2M100 and NLLB: BART's layers with the norms first, and fairseq's positions, which pass over the pad token."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_service.models.base import Model
from engine_service.models.families import bart
from engine_service.models.registry import family
from engine_service.models.stacks import BlockStack, Decoder, Encoder
from engine_service.weights.reader import Weights


@dataclass(kw_only=True)
class _SkipsPads(BlockStack):
    """A pad token that no mask has dropped gets no position."""

    pad_id: int

    def add_positions(self, hidden: Tensor, positions: Tensor) -> Tensor:
        is_pad = (hidden == self.embed(torch.full_like(positions, self.pad_id))).all(1)
        return torch.where(is_pad[:, None], hidden, super().add_positions(hidden, self._counted(positions, is_pad)))

    def _counted(self, positions: Tensor, is_pad: Tensor) -> Tensor:
        return positions


@dataclass(kw_only=True)
class _Decoder(_SkipsPads, Decoder):
    pass


@dataclass(kw_only=True)
class _Encoder(_SkipsPads, Encoder):
    def _counted(self, positions: Tensor, is_pad: Tensor) -> Tensor:
        """Nor does it count here. An encoder's rows are whole prompts, end to end."""
        earlier_pads = is_pad.cumsum(0) - is_pad.long()
        prompt_starts = torch.arange(len(positions), device=positions.device) - positions
        return positions - (earlier_pads - earlier_pads[prompt_starts])


@family("m2m_100")
def load(weights: Weights) -> Model:
    config = weights.checkpoint.config
    positions = _sinusoids(config).to(weights.kernels.device, weights.kernels.dtype)
    parts = bart.read_stacks(weights, lambda _: positions, norm_first=True, norms_embeddings=False)
    encoder = _Encoder(**parts.encoder, pad_id=config.pad_token_id)
    return Model(_Decoder(**parts.decoder, pad_id=config.pad_token_id), encoder, encoder.projector())


def _sinusoids(config: Any) -> Tensor:
    """Positions count on from the pad token's id. The angles are rounded to float32, as they were in training."""
    half = config.d_model // 2
    frequencies = torch.exp(torch.arange(half).float() * -(math.log(10000) / (half - 1)))
    angles = (torch.arange(config.max_position_embeddings) + config.pad_token_id + 1).float()[:, None] * frequencies
    return F.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, config.d_model % 2))
