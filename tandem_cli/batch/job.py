"""One run, from the two files to the summary."""

import asyncio
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing
from pathlib import Path

from rich.console import Console

from tandem_cli.batch.ledger import Counts, Ledger
from tandem_cli.batch.lines import Defaults
from tandem_cli.batch.openai_lines import load_dialects
from tandem_cli.batch.progress import Bar
from tandem_cli.batch.results_file import ResultsFile
from tandem_cli.batch.runner import Pace, Runner, Server
from tandem_cli.terminal import printable
from tandem_client.records import Record


def run_job(
    records: Iterable[Record],
    output: Path,
    defaults: Defaults,
    pace: Pace,
    connect: Callable[[], AbstractContextManager[Server]],
    *,
    retry_failed: bool,
) -> Counts:
    """Both files are checked before `connect` is called, and it is not called if nothing is missing."""
    console = Console(stderr=True)
    with closing(ResultsFile(output)) as results, closing(Ledger(results, retry_failed=retry_failed)) as ledger:
        with console.status("Reading"):
            ledger.read_results()
            ledger.read_input(records, defaults)
        counts = ledger.counts
        if not counts.total:
            raise ValueError("The input holds no prompts")
        if ledger.extra_names:
            names = ", ".join(f"{name!r:.40}" for name in ledger.extra_names)
            _say(f'Not options, and so copied to each result under "extra": {names}')
        if not counts.missing:
            ledger.prepare_output()
            _say(f"Nothing is missing: {_summary(counts)}")
            return counts
        if counts.missing < counts.total:
            _say(f"Resuming: {_summary(counts)}")
        if ledger.has_openai_lines:
            # A missing package is told before a model is loaded.
            load_dialects()
        with connect() as server:
            runner = Runner(server, pace, ledger, results)
            with Bar(counts, runner, console) as bar:
                asyncio.run(runner.run(defaults.model, bar.update))
        _say(f"Done: {_summary(counts)}")
        if runner.first_failure:
            _say(f"The first failure of this run is {runner.first_failure}")
        return counts


def _summary(counts: Counts) -> str:
    missing = f", {counts.missing} missing" if counts.missing else ""
    return f"of {counts.total} lines, {counts.answered} answered, {counts.failed} failed{missing}"


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)
