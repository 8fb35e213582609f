"""Each backend's selector against the plain one, and that against transformers' warpers."""

import random

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopPLogitsWarper, TypicalLogitsWarper

from engine_service.device.selector import Selector
from engine_service.device.tally import Penalties, Tally
from engine_service.kernels.cpu.build import supported_instruction_sets
from engine_service.kernels.cpu.kernels import CpuKernels

WARPERS = {
    "cut_tail": lambda mass, keep: TopPLogitsWarper(1 - mass, min_tokens_to_keep=keep),
    "keep_typical": lambda mass, keep: TypicalLogitsWarper(mass, min_tokens_to_keep=keep),
}


@pytest.fixture(params=["torch", "native", "triton"])
def backend(request):
    """A selector, and its device."""
    if request.param == "triton":
        selection = pytest.importorskip("engine_service.kernels.cuda.selection")
        return selection.CudaSelector(), "cuda" if torch.cuda.is_available() else "cpu"
    return Selector() if request.param == "torch" else CpuKernels(supported_instruction_sets()[0], 2).selector, "cpu"


def rows_of_scores(width):
    scores = torch.randn(5, width, generator=torch.Generator().manual_seed(width)) * 3
    scores[1] = scores[1].round()
    scores[2, ::3] = -torch.inf
    scores[3, 1] = 200.0
    scores[4] = 1.5
    return scores


@pytest.mark.parametrize("cut", WARPERS)
@pytest.mark.parametrize(("width", "keep"), [(7, 1), (331, 3), (2500, 1)])
def test_a_cut_keeps_the_tokens_that_transformers_keeps(backend, cut, width, keep):
    selector, device = backend
    scores, masses = rows_of_scores(width), [0.1, 0.613, 0.95, 0.5, 0.3013]
    expected = torch.cat([WARPERS[cut](mass, keep)(None, row[None]) for row, mass in zip(scores, masses, strict=True)])
    actual = scores.to(device, copy=True)
    getattr(selector, cut)(actual, masses, [keep] * len(scores))
    # transformers' sort does not say which of equal scores it keeps.
    assert torch.equal(actual.cpu().sort().values, expected.sort().values)
    getattr(Selector(), cut)(scores, masses, [keep] * len(scores))
    assert torch.equal(actual.cpu(), scores)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("cut", WARPERS)
def test_the_tightest_cut_leaves_a_token_and_a_spoilt_row_stays_spoilt(backend, cut):
    selector, device = backend
    scores = rows_of_scores(40).to(device)
    scores[0, 3], scores[2] = torch.nan, -torch.inf
    getattr(selector, cut)(scores, [1.0 if cut == "cut_tail" else 1e-9] * 5, [1] * 5)
    peaks = scores.amax(-1).cpu()
    assert peaks[0].isnan()
    assert peaks.isfinite().tolist() == [False, True, False, True, True]


def test_penalties_follow_a_sequence_as_it_grows_and_forks(backend):
    (selector, device), rng, width = backend, random.Random(0), 3000
    prompt, generated = rng.sample(range(width), 1100), []
    tally, penalties = Tally(prompt), Penalties(1.3, 0.4, -0.15)
    for added in (0, 1, 1, 1, 3, 1, 1500, 1):
        for token in rng.choices([*generated[-2:], prompt[0], *range(width if added > 3 else 2)], k=added):
            tally.fork().add(5)
            tally.add(token)
            generated.append(token)
        scores = rows_of_scores(width)[:3]
        actual = scores.to(device, copy=True)
        selector.penalize(actual, [(2, tally, penalties)])
        counts = torch.tensor(generated, dtype=torch.long).bincount(minlength=width).double()
        scores[2:] = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + generated]), scores[2:])
        scores[2] -= torch.where(counts > 0, 0.4 - 0.15 * counts, 0).float()
        assert torch.equal(actual.cpu(), scores)


def test_a_draw_follows_the_running_sum_and_never_takes_a_removed_token(backend):
    selector, device = backend
    probabilities = torch.tensor([[0.0, 0.25, 0.0, 0.5, 0.25, 0.0]] * 6, device=device)
    probabilities[5] = torch.nan
    *places, spoilt = selector.draw(probabilities, [0.0, 0.24, 0.25, 0.76, 1.0, 0.5]).tolist()
    assert places == [1, 1, 3, 4, 4]
    assert 0 <= spoilt < 6
