"""Finds the longest prefix of a sequence from which it can go on with blocks from the cache."""

from engine_service.cache.pool import BLOCK_TOKENS, BlockPool
from engine_service.cache.table import BlockTable


def find_prefix(pool: BlockPool, tables: list[BlockTable], keys: list[bytes], have: int) -> tuple[int, list[list[int]]]:
    """Returns the prefix's length in blocks, and what each table needs of it past the `have` that are computed.

    The caller then holds those blocks.
    """
    count = _longest_hit(pool, tables, keys, have)
    found: list[list[int]] = [[] for _ in tables]
    for group, table in enumerate(tables):
        for number in range(max(have, table.first_needed(count * BLOCK_TOKENS)), count):
            block = pool.find((group, keys[number]))
            if block is None:
                # It was offloaded, and there is no room for it, or those that came back have pushed it out.
                pool.release(block for blocks in found for block in reversed(blocks))
                return find_prefix(pool, tables, keys[:number], have)
            found[group].append(block)
    return count, found


def _longest_hit(pool: BlockPool, tables: list[BlockTable], keys: list[bytes], have: int) -> int:
    """A table with a window needs only the blocks within it, so a hit can lie past one that it has lost."""
    longest, last_lost = have, [-1] * len(tables)
    for number in range(have, len(keys)):
        for group, table in enumerate(tables):
            if not pool.has((group, keys[number])):
                if not table.window:
                    return longest
                last_lost[group] = number
        row = (number + 1) * BLOCK_TOKENS
        if all(lost < table.first_needed(row) for lost, table in zip(last_lost, tables, strict=True)):
            longest = number + 1
    return longest
