"""Fits the weights and the KV cache to the memory there is."""

import shutil
import tempfile

import torch

from engine_service.cache.pool import BLOCK_TOKENS, blocks_for
from engine_service.kernels.host_memory import available_host_bytes
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import KVLayout
from engine_service.models.base import Model
from engine_service.runtime.storage import DynamicStorage, OffloadedStorage, TensorStorage
from engine_service.weights.source import WeightSource
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError
from tandem.settings.engine import CacheKind, EngineSettings, KVBits, Precision

# More than this many tokens would not be served at a useful rate, unless the context itself is longer.
_USEFUL_TOKENS = {"cpu": 2**16, "cuda": 2**21}
# And as many slots of recurrent state, for running sequences and snapshots.
_USEFUL_SLOTS = {"cpu": 64, "cuda": 1024}
# Of what the weights and the largest step leave. A CPU's memory is shared with other programs. A GPU's goes on what
# cannot be measured beforehand: compiled kernels, graphs, NCCL's buffers, a vision tower's activations, and gaps.
_DEFAULT_SHARE = {"cpu": 0.25, "cuda": 0.9}
_TIER_CACHES = 4


def kv_layout(model: Model, kernels: Kernels, settings: EngineSettings) -> KVLayout:
    run = model.decoder.dry_run()
    return KVLayout((attention.cache for attention in run.attentions), _kv_type(kernels, settings), run.states)


def _kv_type(kernels: Kernels, settings: EngineSettings) -> torch.dtype:
    bits = settings.kv_bits
    if settings.cache is CacheKind.QUANTIZED:
        if bits != KVBits.AUTO:
            raise StartupError(f"--kv-bits {bits} cannot be combined with --cache quantized, which has 8")
        return torch.int8
    if bits == KVBits.AUTO:
        return torch.float16 if kernels.is_lossy and kernels.dtype == torch.float32 else kernels.dtype
    if int(bits) == 8 * kernels.dtype.itemsize:
        return kernels.dtype
    if kernels.device.type != "cpu":
        raise StartupError(f"--kv-bits {bits}: on a GPU, keys and values are as wide as --precision makes activations")
    return torch.float16


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return available_host_bytes()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def require_memory(size: int, free: int, what: str, remedy: str) -> None:
    if size > free:
        raise StartupError(f"Too little memory: {what} {size / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free; {remedy}")


def bytes_once_loaded(checkpoint: Checkpoint, source: WeightSource, kernels: Kernels, precision: Precision) -> int:
    """The least that the weights will take."""
    stored_width: int = (getattr(checkpoint.config, "dtype", None) or torch.float32).itemsize
    if precision is Precision.INT8:
        width = 1
    elif kernels.device.type == "cuda":
        # Only a CPU keeps floats as they are stored, and widens them in its kernels.
        width = kernels.dtype.itemsize
    elif precision is Precision.HALF:
        width = 2
    else:
        width = torch.float32.itemsize if source.is_quantized else stored_width
    if source.is_quantized:
        return source.stored_bytes + source.widened_weights * width
    return source.stored_bytes * width // stored_width


def fit_cache(
    settings: EngineSettings,
    layouts: list[KVLayout],
    context_length: int,
    device: torch.device,
    step_bytes: int = 0,
    sharers: int = 1,
) -> int:
    """Returns how many tokens every layer of these models gets room for, with `step_bytes` left for their steps.

    By default it keeps to its part of the memory, if `sharers` engines are about to size their caches.
    """
    free, unit_bytes = free_bytes(device), sum(layout.bytes_for(BLOCK_TOKENS) for layout in layouts)
    own = free // sharers if settings.cache_tokens is None else free
    require_memory(step_bytes, own, "the largest step needs", "lower --step-tokens")
    own, free = own - step_bytes, free - step_bytes
    state_tokens = max(layout.state_tokens for layout in layouts)
    if settings.cache_tokens is not None:
        units = blocks_for(settings.cache_tokens)
    else:
        useful = blocks_for(
            max(_USEFUL_TOKENS[device.type], context_length) + _USEFUL_SLOTS[device.type] * state_tokens
        )
        units = max(1, min(useful, int(own * _DEFAULT_SHARE[device.type]) // unit_bytes))
    tokens = units * BLOCK_TOKENS
    if tokens <= state_tokens:
        raise StartupError(
            f"A cache of {tokens} tokens is too small: one sequence's recurrent state takes the room of {state_tokens}"
        )
    require_memory(units * unit_bytes, free, f"a cache of {tokens} tokens needs", "lower --cache-tokens")
    return tokens


def make_storage(
    settings: EngineSettings, layout: KVLayout, tokens: int, device: torch.device, *, is_split: bool = False
) -> TensorStorage:
    shape = layout.blocks_for(tokens), layout.block_bytes
    if settings.cache is CacheKind.DYNAMIC:
        return DynamicStorage(*shape, device, is_split=is_split)
    if settings.cache is not CacheKind.OFFLOADED:
        return TensorStorage(*shape, device)
    room = shutil.disk_usage(tempfile.gettempdir()).free if device.type == "cpu" else available_host_bytes()
    if settings.offload_tokens is not None:
        tier = settings.offload_tokens
    elif settings.tensor_parallel > 1:
        # Every rank must arrive at the same size.
        tier = _TIER_CACHES * tokens
    else:
        tier = min(_TIER_CACHES * tokens, max(1, room // 4 // layout.bytes_for(BLOCK_TOKENS)) * BLOCK_TOKENS)
    require_memory(layout.bytes_for(tier), room, f"a second tier of {tier} tokens needs", "lower --offload-tokens")
    return OffloadedStorage(*shape, device, layout.blocks_for(tier))
