"""The log-probabilities that requests ask for with their tokens."""

from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from engine_service.device.reductions import top_in_order
from engine_service.device.transfer import upload
from engine_service.output.scores import alternatives
from engine_service.output.stream import Logprobs, RatedLogprobs
from engine_service.sampling.grouping import Group
from engine_service.sampling.item import Item, Reader
from engine_service.sampling.row_blocks import by_row_blocks


class GroupLogprobs:
    """For the rows of a group that asked: the log-probabilities of some of their columns, and the likeliest."""

    def __init__(self, group: Group, logits: Tensor, columns: Tensor) -> None:
        # These must be read before `of` is called. None may refer to `self`: the cycle would keep the step's logits.
        self.readers: list[Reader] = []
        self._rows: dict[int, tuple[NDArray[Any], list[tuple[int, float]]]] = {}
        self._ratings: dict[int, NDArray[Any]] = {}
        if any(item.work.request.output_options.logprobs is not None for item in group.items):
            self._launch(group, logits, columns, processed=False)
            self._launch(group, logits, columns, processed=True)
            for item, span in group.spans():
                if item.work.request.output_options.rates_tokens:
                    self._rate(item, span, group.scores[span], columns[span])

    def of(self, row: int, column: int, token: int) -> Logprobs | None:
        found = self._rows.get(row)
        if found is None:
            return None
        if row not in self._ratings:
            return Logprobs(token, float(found[0][column]), found[1])
        rated = RatedLogprobs(token, float(found[0][column]), found[1])
        rated.rating = float(self._ratings[row][column])
        return rated

    def of_each(self, tokens: list[int]) -> list[Logprobs | None]:
        """Where each row has one column."""
        return [self.of(row, 0, token) if row in self._rows else None for row, token in enumerate(tokens)]

    def _rate(self, item: Item, span: slice, scores: Tensor, columns: Tensor) -> None:
        options = item.work.request.options
        untempered = scores * options.temperature if options.samples else scores
        ratings, kept = untempered.log_softmax(-1).gather(1, columns), self._ratings
        self.readers.append(Reader([item], lambda rows: kept.update(enumerate(rows, span.start)), (ratings,)))

    def _launch(self, group: Group, logits: Tensor, columns: Tensor, *, processed: bool) -> None:
        items, rows, batch_rows, counts = [], list[int](), list[int](), []
        for item, span in group.spans():
            asked = item.work.request.output_options
            if asked.logprobs is not None and asked.processed_logprobs == processed:
                items.append(item)
                rows += range(span.start, span.stop)
                batch_rows += range(item.start, item.end)
                counts += [asked.logprobs] * item.count
        if not items:
            return
        asking = upload(rows, logits)
        if processed:
            source, source_rows, places = group.scores, asking, columns[asking]
        else:
            source, source_rows, places = logits, upload(batch_rows, logits), group.token_at(columns)[asking]

        def read(block: slice) -> tuple[Tensor, ...]:
            logprobs = source[source_rows[block]].log_softmax(-1)
            return logprobs.gather(1, places[block]), *top_in_order(logprobs, max(counts))

        taken, values, likeliest = by_row_blocks(read, len(rows), source)
        if processed and group.tokens is not None:
            likeliest = group.tokens[asking].gather(1, likeliest)
        kept = self._rows

        def keep(own: NDArray[Any], top_values: NDArray[Any], top_tokens: NDArray[Any]) -> None:
            for at, (row, count) in enumerate(zip(rows, counts, strict=True)):
                kept[row] = own[at], alternatives(top_values[at], top_tokens[at], count)

        self.readers.append(Reader(items, keep, (taken, values, likeliest)))
