import itertools

import pytest
import torch

from engine_service.kernels.layout import KVLayout, LayerCache


def layers(count, window=0, kv_heads=2, head_dim=16):
    return [LayerCache(kv_heads, head_dim, window) for _ in range(count)]


@pytest.mark.parametrize(
    ("caches", "tables"),
    [
        (layers(30), 1),
        (layers(32, 4096), 1),
        (layers(13) + layers(13, 4096), 2),
        (layers(3) + layers(15, 512), 6),
        (layers(5) + layers(29, 1024), 7),
        (layers(4) + layers(22, 512), 13),
        (layers(2, head_dim=64) + layers(8, 512, head_dim=32), 3),
    ],
    ids=["llama", "mistral", "gemma2-2b", "gemma3-270m", "gemma3-4b", "gemma3-1b", "two shapes"],
)
def test_layers_fill_few_tables_with_little_waste_and_no_overlap(caches, tables):
    layout = KVLayout(caches, torch.float32)
    sizes = {cache: cache.kv_heads * layout.head_bytes(cache) for cache in caches}
    assert len(layout.windows) == tables
    assert layout.bytes_for(16) <= 1.05 * sum(sizes.values())
    for group, window in enumerate(layout.windows):
        members = [cache for cache in caches if layout.places[cache].group == group]
        ends = list(itertools.accumulate(sizes[cache] for cache in members))
        assert {cache.window for cache in members} == {window}
        assert [layout.places[cache].offset for cache in members] == [0, *ends[:-1]]
        assert ends[-1] <= layout.block_bytes


def test_layers_that_share_a_cache_take_its_room_once():
    (cache,) = layers(1)
    assert KVLayout([cache, cache], torch.float32).block_bytes == KVLayout([cache], torch.float32).block_bytes
