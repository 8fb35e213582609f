"""The flags of `tandem batch`. It imports the client late, so that the service commands never load it."""

import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from tandem_cli.call_flags import Connection, Decoding
from tandem_cli.terminal import fail

if TYPE_CHECKING:
    from tandem_cli.batch.lines import Defaults
    from tandem_cli.batch.runner import Server

_SOME_FAILED, _INTERRUPTED = 3, 130
_GO_ON = "The same command goes on from here"


@dataclass(frozen=True)
class Reading:
    model: Annotated[
        str | None, Option(help="The model or adapter for lines that name none.", envvar="TANDEM_CALL_MODEL")
    ] = None
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's message.")] = False
    system: Annotated[str | None, Option(help="A system message, for lines that have none. Implies --chat.")] = None
    keep: Annotated[
        list[str] | None,
        Option(help="A field that is data, though named like an option. May be repeated.", metavar="NAME"),
    ] = None
    encoding: Annotated[str | None, Option(help="Of IN, if it is not Unicode or Windows-1252.")] = None


@dataclass(frozen=True)
class Running:
    launch: Annotated[
        list[str] | None, Option(help="Start a private server, in place of --target. May be repeated.", metavar="MODEL")
    ] = None
    launch_flag: Annotated[
        list[str] | None,
        Option(help="A flag of `tandem serve`, such as precision=int8. May be repeated.", metavar="NAME[=VALUE]"),
    ] = None
    concurrency: Annotated[int, Option(help="The most requests in flight.", min=1, max=10_000)] = 256
    wait_seconds: Annotated[float, Option(help="How long to wait for a server that has gone away.", min=0)] = 300
    retry_failed: Annotated[bool, Option("--retry-failed", help="Also send the lines that failed before.")] = False


def batch(
    source: Annotated[Path, Argument(help="A JSON Lines, JSON, CSV or text file.", metavar="IN")],
    output: Annotated[Path, Argument(help="The results, as JSON Lines. A rerun adds what is missing.", metavar="OUT")],
    connection: Connection,
    reading: Reading,
    decoding: Decoding,
    running: Running,
) -> None:
    """Answer every line of a file. The exit status is 3 if some lines failed."""
    from tandem_cli.batch.job import run_job
    from tandem_cli.batch.runner import Pace, Stopped
    from tandem_client import LaunchError
    from tandem_client.records import read_records

    try:
        _check(source, output, connection, running)
        counts = run_job(
            read_records(source, reading.encoding),
            output,
            _defaults(reading, decoding, connection),
            Pace(running.concurrency, connection.timeout, running.wait_seconds),
            lambda: _connect(connection, running),
            retry_failed=running.retry_failed,
        )
    except KeyboardInterrupt:
        print(f"Interrupted. {_GO_ON}", file=sys.stderr)
        raise Exit(_INTERRUPTED) from None
    except Stopped as error:
        fail(f"{error}. {_GO_ON}")
    except LaunchError as error:
        fail(f"--launch: {error}")
    except OSError as error:
        fail(f"{error.filename or output}: {error.strerror or error}")
    except sqlite3.Error as error:
        fail(f"Cannot keep the run's index in the temporary folder, which TMPDIR names: {error}")
    except (TypeError, ValueError) as error:
        fail(str(error))
    if counts.failed:
        raise Exit(_SOME_FAILED)


def _check(source: Path, output: Path, connection: Connection, running: Running) -> None:
    source.stat()
    if output.exists() and output.samefile(source):
        raise ValueError("IN and OUT are the same file")
    if running.launch_flag and not running.launch:
        raise ValueError("--launch-flag needs --launch")
    if running.launch and connection != Connection(timeout=connection.timeout):
        raise ValueError("--launch starts its own server: drop --target and the key and TLS flags, or their variables")
    if connection.target.startswith(("http://", "https://")):
        raise ValueError(f"--target must be the gRPC HOST:PORT, for OpenAI's lines too; got {connection.target}")


def _defaults(reading: Reading, decoding: Decoding, connection: Connection) -> "Defaults":
    from tandem_cli.batch.lines import Defaults, Line, request_of
    from tandem_client.requests import Deadline

    options = {name: value for name, value in decoding.as_keywords().items() if value is not None}
    # A wrong flag is one error, and not one for each line.
    Deadline({}, connection.timeout)
    request_of(Line({}, {"messages": [{"role": "user", "content": ""}]} | options))
    keep = {name.strip().lower() for name in reading.keep or ()}
    return Defaults(options, reading.model, reading.chat, reading.system, keep)


@contextmanager
def _connect(connection: Connection, running: Running) -> Iterator["Server"]:
    from tandem_cli.batch.runner import Server
    from tandem_client import launch
    from tandem_client.connection import read_access

    if not running.launch:
        security: Any = connection.security
        yield Server(connection.target, read_access(security))
        return
    with launch(*running.launch, **launch_keywords(running.launch_flag or [])) as client:
        yield Server(client.target, read_access({"api_key": client.api_key}), lambda: client.failure)


def launch_keywords(flags: list[str]) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    for flag in flags:
        name, equals, value = flag.partition("=")
        parsed = {"true": True, "false": False}.get(value, value) if equals else True
        values.setdefault(name.lstrip("-").replace("-", "_"), []).append(parsed)
    if "start_timeout" in values or "timeout" in values:
        raise ValueError("--launch-flag takes the flags of `tandem serve`, which has no timeout")
    return {name: each if len(each) > 1 else each[0] for name, each in values.items()}
