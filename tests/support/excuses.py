"""A pytest plugin that counts the oracle's cases, and fails a run in which too many needed an excuse."""

import os
from dataclasses import asdict, dataclass, field

import pytest

MOST_PERCENT = 1


@dataclass
class Tally:
    cases: int = 0
    # The test of each case that was excused.
    excused: list[str] = field(default_factory=list)

    def add(self, *, excused):
        self.cases += 1
        if excused:
            self.excused.append(os.environ.get("PYTEST_CURRENT_TEST", "").removesuffix(" (call)"))

    @property
    def has_too_many(self):
        return 100 * len(self.excused) > MOST_PERCENT * self.cases


TALLY = Tally()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Under pytest-xdist, the controller adds up its workers' tallies. One that crashed has sent none."""
    tally = Tally(**getattr(node, "workeroutput", {}).get("tally", {}))
    TALLY.cases += tally.cases
    TALLY.excused += tally.excused


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["tally"] = asdict(TALLY)
    elif TALLY.has_too_many and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    if TALLY.cases:
        verdict = f": FAILED, as that is more than {MOST_PERCENT}%" * TALLY.has_too_many
        summary = f"The oracle excused {len(TALLY.excused)} of {TALLY.cases} cases{verdict}"
        terminalreporter.write_line(summary, red=TALLY.has_too_many)
        for test in TALLY.excused:
            terminalreporter.write_line(f"  {test}")
