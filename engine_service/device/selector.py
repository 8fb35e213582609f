"""The operators of selection that a backend can do better than torch does."""

import numpy as np
import torch
from torch import Tensor

from engine_service.device.tally import Penalized, Penalties, Tally
from engine_service.device.transfer import column_of, upload


class Selector:
    """In plain torch, which defines the results. Scores are contiguous rows of float32, and are changed in place.

    `keep` is how many tokens of each row survive however tight the cut.
    """

    # Whether the device works on while the host does, so that reading a result means waiting for it.
    answers_late = False

    def warm_up(self, scores: Tensor) -> None:
        """Runs each operator on a row, so that none is compiled for a request."""
        self.penalize(scores, [(0, Tally([0]), Penalties())])
        self.cut_tail(scores, [0.5], [1])
        self.keep_typical(scores, [0.5], [1])

    def best(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's highest score and its first place. A NaN counts as highest."""
        values, places = scores.max(-1)
        return values, places

    def draw(self, probabilities: Tensor, uniforms: list[float]) -> Tensor:
        """Each row's place at which the running sum passes that share of the whole. It never has probability zero."""
        sums = self._running_sums(probabilities)
        totals = sums[:, -1:]
        # Rounding must not bring a share up to the whole, which no sum passes.
        limits = (column_of(uniforms, sums) * totals).minimum(totals.nextafter(torch.zeros_like(totals)))
        # A row of NaN fails its request, but its token may enter a step before that is known.
        return torch.searchsorted(sums, limits, right=True)[:, 0].clamp_(max=sums.shape[1] - 1)

    def penalize(self, scores: Tensor, rows: list[Penalized]) -> None:
        """No row comes twice."""
        for row, tally, (repetition, presence, frequency) in rows:
            tokens, counts = np.array(tally.entries).reshape(-1, 2).T
            places = upload(tokens, scores)
            losses = upload(np.where(counts > 0, presence + frequency * counts, 0), scores, torch.float32)
            found = scores[row].index_select(0, places)
            scores[row].index_copy_(0, places, torch.where(found < 0, found * repetition, found / repetition) - losses)

    def cut_tail(self, scores: Tensor, masses: list[float], keep: list[int]) -> None:
        """Top-p: removes the least likely tokens while their probabilities add up to no more than a row's mass."""
        ascending, order = scores.sort(stable=True)
        removed = ascending.softmax(-1).cumsum(-1) <= column_of(masses, scores)
        removed &= _ranks(scores).flip(0) >= column_of(keep, scores)
        scores.masked_fill_(removed.scatter(1, order, removed), -torch.inf)

    def keep_typical(self, scores: Tensor, masses: list[float], keep: list[int]) -> None:
        """Keeps the tokens whose surprise is nearest the entropy, until their probabilities reach a row's mass."""
        logprobs = scores.log_softmax(-1)
        entropy = -(logprobs * logprobs.exp()).nansum(-1, keepdim=True)
        distances, order = (-logprobs - entropy).abs().sort(stable=True)
        short = scores.gather(1, order).softmax(-1).cumsum(-1) < column_of(masses, scores)
        last = short.sum(-1, keepdim=True).clamp(max=scores.shape[1] - 1)
        removed = (distances > distances.gather(1, last)) & (_ranks(scores) >= column_of(keep, scores))
        scores.masked_fill_(removed.scatter(1, order, removed), -torch.inf)

    def _running_sums(self, probabilities: Tensor) -> Tensor:
        return probabilities.cumsum(-1)


def _ranks(scores: Tensor) -> Tensor:
    return torch.arange(scores.shape[1], device=scores.device)
