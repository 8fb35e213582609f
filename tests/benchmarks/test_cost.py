import pytest

from benchmarks.cost.__main__ import Row, measure
from benchmarks.cost.cases import Call, Case, all_cases
from benchmarks.cost.measuring import Cost
from benchmarks.cost.options import NOT_COVERED, OPTIONS, Size, request_with
from tandem.options.table import ENTRIES


def test_every_option_is_set_by_some_case():
    covered = {option for name in OPTIONS for option in request_with((name,), Size(0.01, 0))["config"]}
    assert covered == ENTRIES.keys() - NOT_COVERED


def test_each_check_can_fail():
    case, call, cheap = Case("a", None), Call("Generate", b""), Cost("", 0, (0, 0), 0.2)
    assert not Row(case, call, cheap, cheap, 0.1).faults
    assert Row(case, call, cheap, Cost("INTERNAL", 0, (0, 4e8), 20), 1.5).faults == [
        "memory",
        "growth",
        "stall",
        "INTERNAL",
    ]


def test_a_known_fault_excuses_no_other():
    case, call, cheap = Case("a", None, known_faults=("memory",)), Call("Generate", b""), Cost("", 0, (0, 0), 0.2)
    large = cheap._replace(grown_bytes=(4e8, 0))
    assert [Row(case, call, cheap, large, stall).has_new_fault for stall in (0.1, 1.5)] == [False, True]
    assert "memory (known)" in str(Row(case, call, cheap, large, 0.1))


@pytest.mark.slow
def test_the_options_cases_are_answered(tmp_path):
    cases = all_cases(0, 0)[: len(OPTIONS)]
    rows = list(measure(cases, tmp_path, with_stalls=True, share=0.02))
    assert [row.whole.refusal for row in rows] == [""] * len(cases)
