from contextlib import nullcontext

import pytest

from benchmarks.cost.__main__ import Row, measure
from benchmarks.cost.cases import Call, Case, all_cases
from benchmarks.cost.measuring import Cost, Stall
from benchmarks.cost.options import NOT_COVERED, OPTIONS, Size, request_with
from tandem.options.table import ENTRIES


def test_every_option_is_set_by_some_case():
    covered = {option for name in OPTIONS for option in request_with((name,), Size(0.01, 0))["config"]}
    assert covered == ENTRIES.keys() - NOT_COVERED


def test_each_check_can_fail():
    case, call, cheap = Case("a", None), Call("Generate", b""), Cost("", 0, (0, 0), 0.2)
    assert not Row(case, call, cheap, cheap, Stall("", 0.1)).faults
    assert Row(case, call, cheap, Cost("INTERNAL", 0, (0, 4e8), 20), Stall("", 1.5)).faults == [
        "memory",
        "growth",
        "stall",
        "INTERNAL",
    ]


def test_a_stall_beside_a_refused_call_proves_nothing():
    cheap = Cost("", 0, (0, 0), 0.2)
    row = Row(Case("a", None), Call("Generate", b""), cheap, cheap, Stall("RESOURCE_EXHAUSTED", 0.1))
    assert row.faults == ["RESOURCE_EXHAUSTED"]
    assert not row._replace(case=row.case._replace(may_be_refused=True)).faults


def test_memory_that_an_earlier_call_left_hides_no_fault(monkeypatch):
    def cost_of(server, call):
        """An allocator that gives nothing back."""
        grown = max(int(call.body) - server[1], 0)
        server[1] += grown
        return Cost("", 0, (0, grown), 0.2)

    fakes = {"serving": lambda *_: nullcontext([0, 0]), "_warm_up": lambda *_: None, "resident": list}
    for name, fake in (fakes | {"cost_of": cost_of, "send": cost_of}).items():
        monkeypatch.setattr(f"benchmarks.cost.__main__.{name}", fake)
    cases = [Case("a", lambda size, n=n: Call("", b"%d" % size.of(n * 10**6))) for n in (150, 400, 100)]
    assert [row.faults for row in measure(cases, None, with_stalls=False)] == [[], ["memory"], []]


def test_a_known_fault_excuses_no_other():
    case, call, cheap = Case("a", None, known_faults=("memory",)), Call("Generate", b""), Cost("", 0, (0, 0), 0.2)
    large = cheap._replace(grown_bytes=(4e8, 0))
    assert [Row(case, call, cheap, large, Stall("", stall)).has_new_fault for stall in (0.1, 1.5)] == [False, True]
    assert "memory (known)" in str(Row(case, call, cheap, large))


@pytest.mark.slow
def test_the_options_cases_are_answered(tmp_path):
    cases = all_cases(0, 0)[: len(OPTIONS)]
    rows = list(measure(cases, tmp_path, with_stalls=True, share=0.02))
    assert [row.whole.refusal for row in rows] == [""] * len(cases)
