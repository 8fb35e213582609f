"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: patches a few frames deep, which are then merged in small squares."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from engine_service.kernels.dry_run import DryRun
from engine_service.kernels.interface import Kernels
from engine_service.kernels.paging import PagedRows
from engine_service.models.base import Cells, ImageInput, Stack, Watch
from engine_service.models.stacks import Decoder
from engine_service.models.towers.base import CLIP_DEVIATION, CLIP_MEAN, Tower, tower
from engine_service.weights.reader import Weights


@tower("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
class Qwen(Tower):
    name = "visual"
    usual_colours = (CLIP_MEAN, CLIP_DEVIATION)

    def __init__(self, weights: Weights) -> None:
        from transformers import AutoModel
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

        super().__init__(weights)
        self._vision = vision = self._vision_config()
        if vision.out_hidden_size != (width := self._config.text_config.hidden_size):
            raise weights.refusal(f"its tower gives rows of {vision.out_hidden_size}, and its text model takes {width}")
        self._video_settings = self._read_settings("video_processor")
        if self._config.model_type == "qwen2_5_vl":
            self._encoder = self._load(self.name, lambda: Qwen2_5_VisionTransformerPretrainedModel(vision))
        else:
            self._encoder = self._load(self.name, lambda: AutoModel.from_config(vision))
            self._video_settings = {"image_mean": 0.5, "image_std": 0.5} | self._video_settings

    @staticmethod
    def reads(config: Any) -> ImageInput:
        vision = config.vision_config
        cells = Cells(
            vision.patch_size * vision.spatial_merge_size,
            frames=vision.temporal_patch_size,
            has_axes=True,
            positions_a_second=vision.tokens_per_second if config.model_type == "qwen2_5_vl" else None,
        )
        return ImageInput(cells, config.image_token_id, config.video_token_id)

    @classmethod
    def adapt(cls, decoder: Stack, config: Any) -> Stack:
        # Qwen3.5's configuration has the setting too, but not its tower.
        if config.model_type not in ("qwen3_vl", "qwen3_vl_moe"):
            return decoder
        assert isinstance(decoder, Decoder)
        vision = config.vision_config
        return Deepstack(decoder, sum(layer in vision.deepstack_visual_indexes for layer in range(vision.depth)))

    def embed(self, picture: NDArray[Any]) -> Tensor:
        """A picture from a video is a group of frames, [frames, height, width, 3]."""
        depth, patch, merge = self._vision.temporal_patch_size, self._vision.patch_size, self._vision.spatial_merge_size
        is_video = picture.ndim == 4
        frames = self._pixels(picture, self._video_settings if is_video else None).expand(depth, -1, -1, -1)
        rows, columns = frames.shape[2] // patch, frames.shape[3] // patch
        # The patches that will be merged come one after the other.
        patches = frames.reshape(depth, 3, rows // merge, merge, patch, columns // merge, merge, patch)
        patches = patches.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(rows * columns, -1)
        result = self._encoder(patches, grid_thw=torch.tensor([[1, rows, columns]], device=patches.device))
        return torch.cat([result.pooler_output, *(getattr(result, "deepstack_features", None) or ())], dim=1)


class Deepstack(Stack):
    """Adds what the tower saw at several depths to the results of the decoder's first blocks, one to each.

    Those features enter beside a row's embedding, and are zero for text.
    """

    def __init__(self, text: Decoder, depths: int) -> None:
        self._text, self._depths = text, depths
        self.width = text.width * (1 + depths)

    @property
    def hidden_size(self) -> int:
        return self._text.width

    def embed(self, ids: Tensor) -> Tensor:
        return F.pad(self._text.embed(ids), (0, self.width - self.hidden_size))

    def with_kernels(self, kernels: Kernels) -> Stack:
        stack = Deepstack(dataclasses.replace(self._text, kernels=kernels), self._depths)
        stack.media_tower = self.media_tower
        return stack

    def forward(self, ops: Kernels, hidden: Tensor, rows: PagedRows) -> Tensor:
        size = self.hidden_size
        x = ops.columns(hidden, 0, size)
        for depth, block in enumerate(self._text.blocks, start=1):
            x = block.forward(ops, x, rows)
            if depth <= self._depths:
                x = ops.add(ops.columns(hidden, depth * size, (depth + 1) * size), x)
        return x

    @property
    def layer_count(self) -> int:
        return self._text.layer_count

    def forward_watched(self, ops: Kernels, hidden: Tensor, rows: PagedRows, watch: Watch) -> Tensor:
        hidden = Deepstack(self._text.with_watched_blocks(watch), self._depths).forward(ops, hidden, rows)
        watch(self.layer_count, self._text.last_hidden_state(ops, hidden))
        return hidden

    def dry_run(self) -> DryRun:
        return self._text.dry_run()

    def logits(self, ops: Kernels, hidden: Tensor) -> Tensor:
        return self._text.logits(ops, hidden)
