"""Learns what each layer of a transformers model asks of attention, and hands that to the paged kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine_service.kernels.attention import Attention
from engine_service.kernels.layout import LayerCache
from engine_service.models.generic_limits import OWN_ATTENTION, UnservableError

_OBSERVED, _PAGED = "tandem_observed", "tandem"


def page_attention(model: Any, tokens: Tensor) -> dict[nn.Module, Attention]:
    """From here on each of these modules calls its `paged_attention`, which the caller must set."""
    from transformers import AttentionInterface, AttentionMaskInterface

    observer = _Observer(model.config)
    AttentionMaskInterface.register(_OBSERVED, observer.mask)
    AttentionInterface.register(_OBSERVED, observer.attend)
    model.config._attn_implementation = _OBSERVED
    model(input_ids=tokens, use_cache=False)
    if not observer.layers:
        raise UnservableError(OWN_ATTENTION)
    AttentionInterface.register(_PAGED, _paged)
    model.config._attn_implementation = _PAGED
    return observer.layers


def _paged(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    """transformers' attention interface. Its tensors are [1, heads, rows, head_dim]."""
    # The cache has one width for keys and values. Zeros change neither a score nor the rest of a result.
    width = max(key.shape[3], value.shape[3])
    parts = [
        part[0] if part.shape[3] == width else F.pad(part[0], (0, width - part.shape[3]))
        for part in (query, key, value)
    ]
    attended = module.paged_attention(torch.cat(parts).transpose(0, 1).flatten(1))
    return attended.view(1, query.shape[2], query.shape[1], width)[..., : value.shape[3]].contiguous(), None


class _Observer:
    """Stands in for transformers' masks and attention during one run."""

    def __init__(self, config: Any) -> None:
        self.layers: dict[nn.Module, Attention] = {}
        self._config = config
        self._windows: list[tuple[Tensor, int]] = []

    def mask(self, **asked: Any) -> Tensor:
        from transformers.masking_utils import eager_mask

        asked["allow_is_bidirectional_skip"] = False
        mask: Tensor = eager_mask(**asked)
        self._windows.append((mask, asked.get("local_size") or 0))
        return mask

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        **asked: Any,
    ) -> tuple[Tensor, None]:
        self._check(module, attention_mask, asked)
        cache = LayerCache(key.shape[1], max(key.shape[3], value.shape[3]), self._window(attention_mask, asked))
        sinks = asked.get("s_aux")
        self.layers[module] = Attention(
            cache,
            heads=query.shape[1],
            scale=asked.get("scaling") or key.shape[3] ** -0.5,
            soft_cap=asked.get("softcap") or 0.0,
            sinks=None if sinks is None else sinks.detach().float().flatten(),
        )
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None

    def _check(self, module: nn.Module, mask: Tensor | None, asked: dict[str, Any]) -> None:
        if module in self.layers:
            raise UnservableError("a layer's attention runs more than once for each token")
        if mask is None:
            looks_ahead, is_biased = not getattr(module, "is_causal", True), False
        else:
            seen = mask > torch.finfo(mask.dtype).min / 2
            looks_ahead, is_biased = bool(seen.triu(1).any()), bool(mask[seen].any())
        if looks_ahead:
            raise UnservableError("its attention looks ahead, as an encoder's does")
        if is_biased or asked.get("position_bias") is not None:
            raise UnservableError("its attention adds a bias to the scores, such as ALiBi")

    def _window(self, mask: Tensor | None, asked: dict[str, Any]) -> int:
        """The mask decides, as it does in generate(). A configuration may state a window that no layer has."""
        for known, window in self._windows:
            if known is mask:
                return window
        kinds = getattr(self._config, "layer_types", None)
        slides = not kinds or kinds[len(self.layers)] == "sliding_attention"
        return asked.get("sliding_window", getattr(self._config, "sliding_window", None) if slides else None) or 0
