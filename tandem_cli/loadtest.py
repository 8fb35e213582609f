"""`tandem loadtest`. It imports the client late, so that the service commands never load it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from typer import Option

from tandem_cli.call_flags import Connection
from tandem_cli.calls import Json
from tandem_cli.terminal import fail, printable

if TYPE_CHECKING:
    from tandem_client.loadtest import Plan, Progress, Report


@dataclass(frozen=True)
class Load:
    concurrency: Annotated[int | None, Option(help="Keep this many requests in flight. Default: 1.")] = None
    rate: Annotated[float | None, Option(help="Instead, send this many a second, as Poisson arrivals.")] = None
    requests: Annotated[int | None, Option(help="How many to send. Default: 100.")] = None
    duration: Annotated[float | None, Option(help="Instead, send for this many seconds.")] = None
    warmup: Annotated[int, Option(help="Requests to send first, unmeasured.")] = 2
    sweep: Annotated[bool, Option("--sweep", help="Find the highest rate within the objectives, from --rate.")] = False
    sweep_steps: Annotated[int, Option(help="The most rates that a sweep tries.")] = 8
    slo_first_token: Annotated[float | None, Option(help="Objective: seconds to the first token.")] = None
    slo_inter_token: Annotated[float | None, Option(help="Objective: a request's mean seconds a token.")] = None
    slo_total: Annotated[float | None, Option(help="Objective: seconds to the end.")] = None
    model: Annotated[str | None, Option(help="The model to ask for. Default: the server's first.")] = None
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's message.")] = False
    max_new_tokens: Annotated[int, Option(help="The longest output.")] = 64
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Make every output the longest.")] = False
    seed: Annotated[int | None, Option(help="Repeats the synthetic prompts and the arrival times.")] = None


@dataclass(frozen=True)
class Work:
    prompts: Annotated[Path | None, Option(help="A text, JSON Lines, CSV or ShareGPT file.")] = None
    encoding: Annotated[str | None, Option(help="Of --prompts, if it is not Unicode or Windows-1252.")] = None
    prompt_tokens: Annotated[
        str | None, Option(help="The length of synthetic prompts. Default: 128.", metavar="N|MIN-MAX")
    ] = None
    mix: Annotated[
        str, Option(help="Of greedy, sample, beam, guidance, lookup and assisted.", metavar="MODE[=WEIGHT],...")
    ] = "greedy"


def loadtest(
    connection: Connection,
    load: Load,
    work: Work,
    as_json: Json = False,
    report: Annotated[Path | None, Option(help="Write an HTML page with plots.")] = None,
) -> None:
    """Measure a server under load. A --target that is a URL is called through OpenAI's API."""
    from tandem_client.loadtest import render_page, run

    try:
        plan = _plan(connection, load, work)
        if report and (report.is_dir() or not report.parent.is_dir()):
            raise ValueError(f"--report must be a file in a folder that exists; got {report}")
        with Console(stderr=True).status("Connecting") as status:
            result = run(plan, lambda progress: status.update(_describe(progress)))
        if as_json:
            print(result.to_json())
        else:
            _print_tables(result)
        if report:
            report.write_text(render_page(result), encoding="utf-8", errors="replace")
    except (OSError, ValueError) as error:
        fail(str(error))
    if not result.main.completed:
        fail(f"No request completed: {next(iter(result.main.errors.values()))}")


def _plan(connection: Connection, load: Load, work: Work) -> "Plan":
    from tandem_client.loadtest import Plan, read_prompts

    values: dict[str, Any] = asdict(load) | {"target": connection.target, "security": connection.security, "mix": {}}
    if connection.timeout is not None:
        values["timeout"] = connection.timeout
    if work.prompts:
        values["prompts"] = read_prompts(work.prompts, work.encoding)
    elif work.encoding:
        raise ValueError("--encoding needs --prompts")
    if work.prompt_tokens is not None:
        low, dash, high = work.prompt_tokens.partition("-")
        try:
            values["prompt_tokens"] = int(low), int(high if dash else low)
        except ValueError:
            raise ValueError(f"--prompt-tokens must be N or MIN-MAX; got {work.prompt_tokens!r}") from None
    for entry in work.mix.split(","):
        mode, _, weight = map(str.strip, entry.partition("="))
        try:
            values["mix"][mode] = values["mix"].get(mode, 0) + float(weight or 1)
        except ValueError:
            raise ValueError(f"--mix must be like greedy=3,beam=1; got {work.mix!r}") from None
    return Plan(**values)


def _describe(progress: "Progress") -> Text:
    counts = f"{progress.completed} completed, {progress.failed} failed in {progress.seconds:.0f} s"
    return Text(f"{progress.label}: {counts}, {progress.output_tokens / progress.seconds:,.0f} tokens/s")


def _print_tables(report: "Report") -> None:
    from tandem_client.loadtest.tables import tables

    # Text, unlike a plain string, is never read as markup.
    console = Console()
    console.print(Text(printable(f"{report.model} at {report.target}")))
    for title, (header, *rows) in tables(report).items():
        table = Table(header[0], *(Column(name, justify="right") for name in header[1:]), box=None)
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(f"\n{title}", style="bold"), table)
