"""The list of commands."""

from importlib.metadata import version
from typing import Annotated

from typer import Exit, Option, Typer

from tandem_cli import calls, services
from tandem_cli.batch.command import batch
from tandem_cli.flags import with_flags
from tandem_cli.health import NOT_FOR_HEALTH, health
from tandem_cli.help import GroupedCommand
from tandem_cli.loadtest import loadtest

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tandem {version('tandem-llm')}")
        raise Exit


@app.callback()
def tandem(
    _: Annotated[bool, Option("--version", help="Show the version and exit.", callback=_print_version)] = False,
) -> None:
    """Serve transformers' generate() over gRPC, and call it."""


add_command = app.command(cls=GroupedCommand)
add_command(with_flags(services.serve, without=services.NOT_FOR_SERVE))
for command in (services.engine, services.preprocess, calls.generate, calls.chat, calls.info, batch, loadtest):
    add_command(with_flags(command))
add_command(with_flags(health, without=NOT_FOR_HEALTH))
