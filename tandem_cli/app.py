"""The list of commands."""

from typer import Typer

from tandem_cli import calls, services
from tandem_cli.flags import with_flags
from tandem_cli.health import NOT_FOR_HEALTH, health
from tandem_cli.loadtest import loadtest

app = Typer(
    help="Serve transformers' generate() over gRPC, and call it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(with_flags(services.serve, without=services.NOT_FOR_SERVE))
for command in (services.engine, services.preprocess, calls.generate, calls.chat, calls.info, loadtest):
    app.command()(with_flags(command))
app.command()(with_flags(health, without=NOT_FOR_HEALTH))
