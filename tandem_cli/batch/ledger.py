"""Compares the input with the results so far, and holds the lines that are still to do.

The output is the only state that outlives a run. This index of it is a temporary database on disk, so memory does not
grow with the files, and an input that is edited during the run changes nothing.
"""

import json
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tandem_cli.batch.lines import Defaults, Line, name_of, place_of, read_line
from tandem_cli.batch.openai_lines import is_openai, read_openai_line
from tandem_cli.batch.results_file import ResultsFile
from tandem_client.records import Record

_MOST_NOTED = 20
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE results (
        number INTEGER PRIMARY KEY, label TEXT UNIQUE, digest TEXT, has_failed INT, model TEXT, stands INT DEFAULT 0
    );
    CREATE TABLE ids (label TEXT PRIMARY KEY, line INT) WITHOUT ROWID;
    CREATE TABLE missing (line BLOB);
"""
_START_AGAIN = "To start again, name another output"


@dataclass
class Counts:
    total: int = 0
    answered: int = 0
    failed: int = 0

    @property
    def missing(self) -> int:
        return self.total - self.answered - self.failed


class Ledger:
    def __init__(self, results: ResultsFile, *, retry_failed: bool) -> None:
        self.counts = Counts()
        # The names of fields that are copied and not obeyed; the first few.
        self.extra_names: dict[str, None] = {}
        # The model that has answered the lines which name none.
        self.model: str | None = None
        # Whether any of the missing lines is in OpenAI's format.
        self.has_openai_lines = False
        self._results, self._retry_failed = results, retry_failed
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def read_results(self) -> None:
        for number, stored in self._results.read():
            row = (number, json.dumps(stored.label), stored.digest, stored.has_failed, stored.model)
            if not self._database.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?, 0)", row).rowcount:
                problem = f"Line {number} of {self._results.name} is a second result for {name_of(stored.label)}"
                raise ValueError(f"{problem}; delete one of the two")

    def read_input(self, records: Iterable[Record], defaults: Defaults) -> None:
        """Raises ValueError if an answer in the output is not to this input."""
        for record, line in _lines(records, defaults):
            self._note(self._with_own_label(line, record))
        stray = self._database.execute("SELECT number, label FROM results WHERE NOT (stands OR has_failed)").fetchone()
        if stray:
            problem = f"Line {stray[0]} of {self._results.name} answers {name_of(json.loads(stray[1]))}"
            raise ValueError(f"{problem}, which the input does not have. {_START_AGAIN}")

    def prepare_output(self) -> None:
        """Takes out the failures that are to be tried again, or whose line is gone."""

        def is_dropped(number: int) -> bool:
            select = "SELECT 1 FROM results WHERE number = ? AND NOT stands"
            return self._database.execute(select, [number]).fetchone() is not None

        has_stale = self._database.execute("SELECT 1 FROM results WHERE NOT stands").fetchone()
        self._results.prepare(is_dropped if has_stale else None)

    def check_model(self, served: str) -> None:
        if self.model not in (None, served):
            problem = f"The answers in {self._results.name} are from {self.model}, and this server has {served}"
            raise ValueError(f"{problem}. {_START_AGAIN}")

    def missing(self) -> Iterator[Line]:
        return (pickle.loads(line) for (line,) in self._database.execute("SELECT line FROM missing ORDER BY rowid"))

    def close(self) -> None:
        self._database.close()

    def _with_own_label(self, line: Line, record: Record) -> Line:
        """Two results with one id could not be told apart."""
        label = json.dumps(line.label)
        insert = "INSERT OR IGNORE INTO ids VALUES (?, ?)"
        if "line" not in line.label and not self._database.execute(insert, (label, record.line)).rowcount:
            (first,) = self._database.execute("SELECT line FROM ids WHERE label = ?", [label]).fetchone()
            line.label, line.problem = place_of(record), f"Line {first} has the same {name_of(line.label)}"
        return line

    def _note(self, line: Line) -> None:
        self.counts.total += 1
        if len(self.extra_names) < _MOST_NOTED:
            self.extra_names |= dict.fromkeys(line.extra)
        select = "SELECT number, digest, has_failed, model FROM results WHERE label = ?"
        if found := self._database.execute(select, [json.dumps(line.label)]).fetchone():
            number, digest, has_failed, model = found
            is_same = digest == line.digest
            if not (is_same or has_failed):
                raise ValueError(
                    f"The input's {name_of(line.label)}, or a flag, has changed since line {number} of "
                    f"{self._results.name} answered it. To have it answered anew, delete that line. {_START_AGAIN}"
                )
            if is_same and not (has_failed and self._retry_failed):
                self._database.execute("UPDATE results SET stands = 1 WHERE number = ?", [number])
                self.counts.failed += has_failed
                self.counts.answered += not has_failed
                if not has_failed and not line.asked.get("body", line.asked).get("model"):
                    self.model = model
                return
        self.has_openai_lines |= line.is_openai
        self._database.execute("INSERT INTO missing VALUES (?)", [pickle.dumps(line)])


def _lines(records: Iterable[Record], defaults: Defaults) -> Iterator[tuple[Record, Line]]:
    """A line that cannot be read is answered in the format of the last one that could."""
    was_openai = False
    for record in records:
        if is_openai(record.value):
            was_openai = True
            yield record, read_openai_line(record, defaults)
            continue
        line = read_line(record, defaults)
        line.is_openai = was_openai = line.problem is not None and (was_openai or '"custom_id"' in str(record.value))
        yield record, line
