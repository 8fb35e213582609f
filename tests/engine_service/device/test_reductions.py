import pytest
import torch

from engine_service.device.reductions import top, top_in_order


@pytest.mark.parametrize("width", [5, 331, 4099, 50_000])
@pytest.mark.parametrize("count", [1, 4, 12])
def test_the_top_scores_are_those_of_a_stable_sort(width, count):
    generator = torch.Generator().manual_seed(width)
    scores = torch.randn(6, width, generator=generator)
    scores[1:3] = scores[1:3].round()
    scores[3] = -scores[3].abs().floor()
    scores[3, ::2] += 0.0
    scores[4, 2:] = -torch.inf
    expected, places = (part[:, :count] for part in scores.sort(descending=True, stable=True))
    assert torch.equal(top(scores, count)[0], expected)
    values, found = top_in_order(scores, count)
    assert torch.equal(values, expected)
    assert torch.equal(found, places)
