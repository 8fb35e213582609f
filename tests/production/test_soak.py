import pytest

from benchmarks.soak import run_soak, save_models

# A plugin that makes the engine leak memory, log an error, and now and then send a wrong token.
FAULTY = """
import itertools
import logging

from engine_service import api

leaked, count, finish = [], itertools.count(), api.Output.finish


def faulty_finish(output, *arguments):
    leaked.append(b"x" * 2_000_000)
    if next(count) % 2:
        output.emit(5)
        logging.getLogger("engine_service").error("Something is wrong")
    finish(output, *arguments)


def register(plugins):
    api.Output.finish = faulty_finish
"""


def failed_checks(report):
    return {name for name, passed in report["checks"].items() if not passed}


def test_a_short_soak_holds(tmp_path):
    report = run_soak(*save_models(tmp_path), seconds=4, seed=0)
    assert not failed_checks(report), report


@pytest.mark.slow
def test_a_soak_finds_an_engines_faults(llama, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    report = run_soak(str(llama), {}, seconds=1, seed=0, plugin=[str(tmp_path / "faulty.py")])
    assert failed_checks(report) == {"flat_memory", "equal_requests_got_equal_answers", "no_error_logged"}, report
