"""Ratios from paired rounds, and their verdicts."""

import random

import pytest

from benchmarks.ratios import FASTER, LEVEL, SLOWER, TOO_FEW_ROUNDS, Ratio


def test_a_drift_that_both_systems_meet_is_not_noise():
    machine = [100, 50, 200, 25, 400]
    assert Ratio.of([speed / 2 for speed in machine], machine) == Ratio(0.5, 0.5, 0.5, 5)


@pytest.mark.parametrize(
    ("rates", "verdict"),
    [
        ([101, 102, 103, 104, 105], FASTER),
        ([99, 98, 97, 96, 95], SLOWER),
        ([101, 98, 97, 96, 95], LEVEL),
        ([100] * 5, LEVEL),
        ([50] * 4, TOO_FEW_ROUNDS),
    ],
)
def test_a_ratio_is_level_when_its_spread_includes_one(rates, verdict):
    assert Ratio.of(rates, [100] * len(rates)).verdict == verdict


@pytest.mark.parametrize(("rounds", "low", "high"), [(1, 1, 1), (5, 1, 5), (10, 2, 9), (15, 4, 12)])
def test_more_rounds_leave_more_outliers_out(rounds, low, high):
    ratio = Ratio.of(range(rounds, 0, -1), [1] * rounds)
    assert (ratio.low, ratio.high) == (low, high)


@pytest.mark.parametrize(("speed", "rounds", "fewest", "most"), [(1, 5, 15, 50), (1, 15, 5, 35), (0.9, 15, 950, 1000)])
def test_equal_systems_are_seldom_called_slower_and_a_real_loss_nearly_always(speed, rounds, fewest, most):
    rng = random.Random(0)

    def rates(mean):
        return [rng.gauss(mean, 0.05) for _ in range(rounds)]

    assert fewest <= sum(Ratio.of(rates(speed), rates(1)).verdict == SLOWER for _ in range(1000)) <= most
