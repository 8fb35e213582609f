"""Shows how far a run is: as a bar on a terminal, and elsewhere as a line now and then."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tandem_cli.batch.ledger import Counts
from tandem_cli.batch.runner import Runner

_LOG_SECONDS = 30.0


class Bar:
    def __init__(self, counts: Counts, runner: Runner, console: Console) -> None:
        self._counts, self._runner, self._console = counts, runner, console
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
        self._progress = Progress(*columns, console=console, transient=True, disable=not console.is_interactive)
        self._task = self._progress.add_task("", total=counts.total, completed=counts.total - counts.missing)
        self._started = self._logged = time.monotonic()

    def update(self) -> None:
        counts, runner, now = self._counts, self._runner, time.monotonic()
        done = counts.total - counts.missing
        state = f"{counts.failed} failed, {runner.generated_tokens / (now - self._started):,.0f} tokens/s"
        state += f"; {runner.waiting_for}" if runner.waiting_for else ""
        self._progress.update(self._task, completed=done, description=state)
        if self._progress.disable and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            self._console.out(f"{done}/{counts.total}, {state}", highlight=False)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()
