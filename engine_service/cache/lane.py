"""A lane: one stack of one model (a decoder, an encoder, a draft model), as bookkeeping sees it."""

from dataclasses import dataclass

from engine_service.cache.pool import BlockPool, blocks_for


@dataclass(eq=False)
class Lane:
    """The sequences of one lane share steps."""

    pool: BlockPool
    step_rows: int
    context_length: int
    # A sequence has a table of blocks for each entry: the window of that table's layers, or zero if they see all.
    windows: tuple[int, ...] = (0,)
    # Tokens kept behind each window, so that a sequence can go back that far and compute nothing again.
    slack: int = 0
    # The blocks that the state of a sequence's recurrent layers fills, if there are any.
    state_blocks: int = 0
    # The most rows of a bidirectional span, by which a step may pass `step_rows`.
    longest_span: int = 0
    # An encoder runs a sequence whole, as each of its rows attends to all the others.
    indivisible: bool = False
    # It is an encoder whose rows are pooled. They are its result, so no block of the cache can stand in for them.
    pools: bool = False
    # For a decoder: the lanes that fill its cross-attention tables, from a prompt and from an encoder's result.
    encoder: "Lane | None" = None
    projector: "Lane | None" = None
    # The same stack again, for sequences whose hidden states or attention weights are wanted.
    tapped: "Lane | None" = None
    # What one of its rows counts for in a caller's share, beside one of the main model's.
    row_cost: float = 1.0

    def least_blocks(self, length: int) -> int:
        """The fewest blocks in which a sequence can reach this length."""
        whole = blocks_for(length)
        tables = (min(whole, blocks_for(window + self.slack) + 1) if window else whole for window in self.windows)
        return sum(tables) + self.state_blocks

    def most_blocks(self) -> int:
        """The most that a sequence's tables hold. One with a window may reach a step behind it, and a step ahead."""
        whole, beyond = blocks_for(self.context_length), self.slack + 2 * self.step_rows + self.longest_span
        return sum(min(whole, blocks_for(window + beyond) + 2) if window else whole for window in self.windows)
