"""Fits the weights and the KV cache to the memory there is."""

import shutil
import tempfile

import torch

from engine_service.cache.pool import BLOCK_TOKENS, blocks_for
from engine_service.kernels.host_memory import available_host_bytes
from engine_service.kernels.interface import Kernels
from engine_service.kernels.paging import KVLayout
from engine_service.models.base import Model
from engine_service.runtime.storage import DynamicStorage, OffloadedStorage, TensorStorage
from tandem.errors import StartupError
from tandem.settings.engine import CacheKind, EngineSettings

# More than this many tokens would not be served at a useful rate, unless the context itself is longer.
_USEFUL_TOKENS = {"cpu": 2**16, "cuda": 2**21}
# A CPU's memory is shared with other programs, and a GPU's only with this engine's activations and logits.
_DEFAULT_SHARE = {"cpu": 0.25, "cuda": 0.8}
_TIER_CACHES = 4


def kv_layout(model: Model, kernels: Kernels, settings: EngineSettings) -> KVLayout:
    dtype = torch.int8 if settings.cache is CacheKind.QUANTIZED else kernels.dtype
    return KVLayout(model.layers, model.heads, model.kv_heads, model.head_dim, dtype)


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return available_host_bytes()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def require_memory(size: int, free: int, what: str, remedy: str) -> None:
    if size > free:
        raise StartupError(f"Too little memory: {what} {size / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free; {remedy}")


def cache_blocks(settings: EngineSettings, block_bytes: int, context_length: int, device: torch.device) -> int:
    """`block_bytes` counts the draft model's block too."""
    free = free_bytes(device)
    if settings.cache_tokens is not None:
        blocks = blocks_for(settings.cache_tokens)
    else:
        useful = blocks_for(max(_USEFUL_TOKENS[device.type], context_length))
        blocks = max(1, min(useful, int(free * _DEFAULT_SHARE[device.type]) // block_bytes))
    require_memory(
        blocks * block_bytes, free, f"a cache of {blocks * BLOCK_TOKENS} tokens needs", "lower --cache-tokens"
    )
    return blocks


def make_storage(settings: EngineSettings, blocks: int, block_bytes: int, device: torch.device) -> TensorStorage:
    if settings.cache is CacheKind.DYNAMIC:
        return DynamicStorage(blocks, block_bytes, device)
    if settings.cache is not CacheKind.OFFLOADED:
        return TensorStorage(blocks, block_bytes, device)
    room = shutil.disk_usage(tempfile.gettempdir()).free if device.type == "cpu" else available_host_bytes()
    if settings.offload_tokens is not None:
        tier = blocks_for(settings.offload_tokens)
    elif settings.tensor_parallel > 1:
        # Every rank must arrive at the same size.
        tier = _TIER_CACHES * blocks
    else:
        tier = max(1, min(_TIER_CACHES * blocks, room // 4 // block_bytes))
    require_memory(
        tier * block_bytes, room, f"a second tier of {tier * BLOCK_TOKENS} tokens needs", "lower --offload-tokens"
    )
    return OffloadedStorage(blocks, block_bytes, device, tier)
