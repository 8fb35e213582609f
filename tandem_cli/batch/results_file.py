"""The output: one result a line, only ever appended to or replaced whole, and by one run at a time."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tandem_cli.batch.lines import Json
from tandem_cli.batch.openai_lines import ID_PREFIX

_BEGINNINGS = (b'{"id": ', b'{"line": ')


class Stored(NamedTuple):
    """What a rerun needs to know of a result."""

    label: Json
    digest: str
    has_failed: bool
    model: str | None


def describe_result(result: Json) -> Stored:
    """Raises LookupError, TypeError or AttributeError for JSON that is no result."""
    place: Json = {name: result[name] for name in ("line", "item") if name in result}
    if "custom_id" not in result:
        return Stored(place or {"id": result["id"]}, result["digest"][:], "error" in result, result.get("model"))
    if not result["id"].startswith(ID_PREFIX):
        raise KeyError("id")
    response = result["response"]
    has_failed = response is None or response["status_code"] != 200
    model = None if has_failed else response["body"].get("model")
    return Stored(place or {"custom_id": result["custom_id"]}, result["id"].removeprefix(ID_PREFIX), has_failed, model)


class ResultsFile:
    """It changes nothing before `prepare`, so a run that is refused leaves the file as it was."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} must be a regular file, so that a rerun can read it")
        self.name, self._path = path, path.resolve()
        self._file = self._locked(self._path)
        # Where the last whole result ends.
        self._end = 0

    def read(self) -> Iterator[tuple[int, Stored]]:
        """With their line numbers. Passes over a last line that a kill cut short."""
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if line.strip():
                try:
                    stored = describe_result(json.loads(line))
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                    if isinstance(error, ValueError) and _is_torn(line):
                        return
                    raise ValueError(
                        f"Line {number} of {self.name} is not a result of `tandem batch`. "
                        "Name another output, or delete that line if it is damaged"
                    ) from None
                yield number, stored
            self._end += len(line)

    def prepare(self, is_dropped: Callable[[int], bool] | None) -> None:
        """After `read`. Removes a torn line, and the lines whose numbers are dropped."""
        if self._file.seek(0, os.SEEK_END) > self._end:
            self._file.truncate(self._end)
        self._file.seek(max(0, self._end - 1))
        if self._file.read(1) not in (b"", b"\n"):
            self._file.write(b"\n")
            self._file.flush()
        if is_dropped:
            self._replace_without(is_dropped)

    def append(self, result: Json) -> None:
        self._file.write(f"{json.dumps(result)}\n".encode())
        self._file.flush()

    def sync(self) -> None:
        """A kill loses nothing that was appended. This is for a power cut."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self.sync()

    def _replace_without(self, is_dropped: Callable[[int], bool]) -> None:
        # The copy is locked before it takes the name, so no other run finds the name free.
        path = self._path.with_name(f".{self._path.name}.rewriting")
        copy = self._locked(path)
        try:
            copy.truncate(0)
            shutil.copymode(self._path, path)
            self._file.seek(0)
            copy.writelines(line for number, line in enumerate(self._file, 1) if not is_dropped(number))
            copy.flush()
            os.fsync(copy.fileno())
            path.replace(self._path)
        except BaseException:
            path.unlink(missing_ok=True)
            copy.close()
            raise
        self._file, earlier = copy, self._file
        earlier.close()

    def _locked(self, path: Path) -> BinaryIO:
        """The kernel lets go of the lock however this process ends."""
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                # Another run replaced the file between the opening and the locking.
                raise BlockingIOError
        except BlockingIOError:
            file.close()
            raise ValueError(f"Another `tandem batch` is writing {self.name}") from None
        return file


def _is_torn(line: bytes) -> bool:
    # After a power cut, what had not reached the disk can read as NULs.
    written = line.rstrip(b"\0")
    if line.endswith(b"\n") or not any(start.startswith(written[: len(start)]) for start in _BEGINNINGS):
        return False
    try:
        # Results that are joined, by CR or by nothing, are whole, and must not be cut off as one.
        return json.JSONDecoder().raw_decode(written.decode("latin-1"))[1] == len(written)
    except ValueError:
        return True
