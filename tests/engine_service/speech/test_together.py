import random
from types import SimpleNamespace

import pytest
import torch

from engine_service.request.forward import Forward, OutOfCapacity
from engine_service.speech.together import side_by_side


@pytest.mark.parametrize("seed", range(20))
def test_each_part_gets_its_own_logits_in_any_cache(seed):
    rng, results, widest = random.Random(seed), [], 0
    room = rng.choice([3, 5, 99])

    def part(number):
        for _ in range(rng.randrange(6)):
            lane, keep, count = rng.randrange(2), rng.randint(1, 2), rng.randint(1, 3)
            logits = yield Forward([SimpleNamespace(lane=lane, number=number)] * count, keep)
            assert logits.tolist() == [number] * count * keep
        return number

    steps = side_by_side(map(part, range(30)), 8, lambda number: results.append(number) or number < 24)
    with pytest.raises(StopIteration):
        work = next(steps)
        while True:
            assert len({each.lane for each in work.sequences}) == 1
            widest = max(widest, len({each.number for each in work.sequences}))
            logits = torch.tensor([each.number for each in work.sequences]).repeat_interleave(work.keep)
            work = steps.send(logits) if len(work.sequences) <= room else steps.throw(OutOfCapacity())
    assert results == list(range(25))
    assert 1 < widest <= 8
