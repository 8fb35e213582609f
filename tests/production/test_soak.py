from benchmarks.soak import run_soak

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


def test_a_short_soak_holds(llama):
    report = run_soak(str(llama), seconds=4, threads=1, seed=0)
    assert not failed_checks(report), report


def test_a_soak_finds_an_engines_faults(llama, tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.setenv("TANDEM_PLUGIN", str(tmp_path / "faulty.py"))
    report = run_soak(str(llama), seconds=1, threads=1, seed=0)
    assert failed_checks(report) == {"flat_memory", "equal_requests_got_equal_answers", "no_error_logged"}, report
