"""Finds the longest prefix of a sequence from which it can go on with blocks from the cache.

`keys` are those of the sequence's blocks, of which it has computed the first `have`.
"""

from engine_service.cache.pool import BLOCK_TOKENS, BlockPool
from engine_service.cache.table import BlockTable


def longest_hit(pool: BlockPool, tables: list[BlockTable], keys: list[bytes], have: int) -> int:
    """In blocks. A table with a window needs only the blocks within it, so a hit can lie past one that is lost."""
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


def take_hit(pool: BlockPool, tables: list[BlockTable], keys: list[bytes], have: int) -> list[list[int]] | None:
    """The blocks that each table lacks to go on after the last key, now held by the caller.

    None if one was offloaded, and there is no room for it or those that came back first have pushed it out.
    """
    found: list[list[int]] = [[] for _ in tables]
    for group, table in enumerate(tables):
        for number in range(max(have, table.first_needed(len(keys) * BLOCK_TOKENS)), len(keys)):
            block = pool.find((group, keys[number]))
            if block is None:
                pool.release(taken for blocks in found for taken in reversed(blocks))
                return None
            found[group].append(block)
    return found
