"""The choice between settings, on a clock that only the trials move."""

from types import SimpleNamespace

import pytest

from benchmarks import rounds


@pytest.mark.parametrize(
    ("seconds", "winner", "order"),
    [(100, "steady", "steady lucky lucky steady steady lucky"), (1, "lucky", "steady lucky lucky steady")],
)
def test_the_least_median_wins_and_only_whole_rounds_run(monkeypatch, seconds, winner, order):
    durations, spent, ran = {"steady": [2, 2, 9], "lucky": [0.5, 3, 3]}, [], []
    monkeypatch.setattr(rounds, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))

    def trial(name):
        return lambda: (ran.append(name), spent.append(durations[name].pop(0)))

    assert rounds.fastest({name: trial(name) for name in durations}, rounds=3, seconds=seconds) == winner
    assert ran == order.split()
