"""What towers have in common: transformers' own modules run, over the kernels' projections."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from engine_service.kernels.interface import Kernels
from engine_service.models.base import ImageInput, Stack, Tiles
from engine_service.models.kernel_modules import KernelLinear, use_kernels
from engine_service.models.pausing import may_pause
from engine_service.models.stacks import Decoder
from engine_service.models.towers import attention
from engine_service.models.towers.activations import fuse_activations
from engine_service.weights.reader import Weights

Colours = float | tuple[float, float, float]
CLIP_MEAN, CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_SCALING = ("rescale_factor", "image_mean", "image_std")


class Tower(ABC):
    """Embeds one picture at a time, so that its result does not depend on what else there is to embed."""

    # The name of its module in a checkpoint.
    name: ClassVar[str]
    # The mean and deviation of its pixels, where the checkpoint's processor states none.
    usual_colours: ClassVar[tuple[Colours, Colours]] = (0.5, 0.5)
    usually_normalizes: ClassVar[bool] = True
    # Whether a checkpoint with no processor at all is served for text only.
    needs_settings: ClassVar[bool] = True

    def __init__(self, weights: Weights) -> None:
        self._weights, self._kernels, self._config = weights, weights.kernels, weights.checkpoint.config
        self._image_settings = self._read_settings("image_processor")
        # Counts the parts that have run, to tell a slow picture from a hang.
        self.progress = 0

    @staticmethod
    @abstractmethod
    def reads(config: Any) -> ImageInput: ...

    @classmethod
    def fault(cls, config: Any) -> str | None:
        """Why it cannot run the tower that this configuration has."""
        return None

    @classmethod
    def text_settings(cls, config: Any) -> dict[str, Any]:
        """Where the text model differs from one that is saved alone, whether or not the tower can run."""
        return {}

    @classmethod
    def adapt(cls, decoder: Stack, config: Any) -> Stack:
        """Makes the text model ready for the tower's rows. Every tensor-parallel rank calls it."""
        images = cls.reads(config)
        if images.is_seen_whole:
            assert isinstance(decoder, Decoder)
            pictures = images.pictures
            decoder.longest_span = pictures.tokens if isinstance(pictures, Tiles) else pictures.max_tokens
        return decoder

    @abstractmethod
    def embed(self, picture: NDArray[Any]) -> Tensor:
        """`picture` is uint8 [height, width, 3], in a size that `reads` allows. Gives a row for each of its tokens."""

    def _read_settings(self, part: str) -> dict[str, Any]:
        """Refuses now what would otherwise fail with every picture."""
        settings = self._weights.checkpoint.processor_settings(part)
        try:
            is_usable = bool(self._pixels(np.ones((1, 1, 3), np.uint8), settings).isfinite().all())
        except (TypeError, ValueError, RuntimeError):
            is_usable = False
        if not is_usable:
            stated = {name: settings[name] for name in _SCALING if name in settings}
            raise self._weights.refusal(f"its {part} cannot scale red, green and blue with {stated}")
        return settings

    def _pixels(self, picture: NDArray[Any], settings: dict[str, Any] | None = None) -> Tensor:
        """Scaled and centred as the processor's settings say, with the colours before the height and the width."""
        settings = self._image_settings if settings is None else settings
        scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1.0
        pixels = torch.tensor(picture * float(scale)).float()
        if settings.get("do_normalize", self.usually_normalizes):
            mean, deviation = self.usual_colours
            pixels -= torch.tensor(settings.get("image_mean", mean))
            pixels /= torch.tensor(settings.get("image_std", deviation))
        return pixels.movedim(-1, -3).to(self._kernels.device, self._kernels.dtype)

    def _vision_config(self) -> Any:
        config = self._config.vision_config
        config._attn_implementation = attention.register()
        return config

    def _load(self, name: str, build: Callable[[], nn.Module]) -> Any:
        """Builds one of transformers' modules, and fills it from the checkpoint's module of this name."""
        from transformers.initialization import no_init_weights

        # Its tensors are allocated but never touched, so they take no memory.
        with no_init_weights():
            module = build()
        keys, part = list(module.state_dict()), self._part(name)
        # Older checkpoints have SigLIP inside one more module.
        part = part.under("vision_model") if f"vision_model.{keys[0]}" in part else part
        try:
            module.load_state_dict({key: part.tensor(key) for key in keys}, assign=True)
        except RuntimeError as error:
            reason = str(error).splitlines()[-1].strip()
            raise part.refusal(f"the shapes of its {name} do not match its config.json: {reason}") from error
        for parent in list(module.modules()):
            for key, child in list(parent.named_children()):
                if isinstance(child, nn.Conv2d | nn.Conv3d) and child.kernel_size == child.stride:
                    setattr(parent, key, _PatchProjection(child, self._kernels))
        fuse_activations(module, self._kernels)
        use_kernels(module, self._kernels)
        for each in module.modules():
            # Attention is given nothing of ours but the module that calls it.
            vars(each).update(tandem_threads=self._kernels.threads, note_progress=self._note_progress)
            each.register_forward_hook(self._note_progress)
        return module

    def _part(self, name: str) -> Weights:
        return find_module(self._weights, name) or self._weights.under(name)

    def _note_progress(self, *_: Any) -> None:
        self.progress += 1
        may_pause()


class _PatchProjection(nn.Module):
    """In place of a convolution whose windows do not overlap. torch's would round by the thread count."""

    def __init__(self, convolution: nn.Conv2d | nn.Conv3d, kernels: Kernels) -> None:
        super().__init__()
        weight = convolution.weight.flatten(1)
        linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        linear.weight, linear.bias = nn.Parameter(weight), convolution.bias  # type: ignore[assignment]
        self._project, self._window = KernelLinear(linear, kernels, is_head=False), convolution.kernel_size
        self.weight = self._project.weight

    def forward(self, pixels: Tensor) -> Tensor:
        for axis, size in enumerate(self._window, start=2):
            pixels = pixels.unfold(axis, size, size)
        places = 1 + len(self._window)
        projected: Tensor = self._project(pixels.movedim(1, places).flatten(places))
        return projected.movedim(-1, 1)


def find_module(weights: Weights, name: str) -> Weights | None:
    """transformers has kept a model's parts now inside `model`, and now beside it."""
    for part in (weights.under(f"model.{name}"), weights.under(name)):
        if any(stored.startswith(part.prefix) for stored in weights.source.places):
            return part
    return None


TOWERS: dict[str, type[Tower]] = {}


def tower(*model_types: str) -> Callable[[type[Tower]], type[Tower]]:
    def register(kind: type[Tower]) -> type[Tower]:
        TOWERS.update(dict.fromkeys(model_types, kind))
        return kind

    return register
