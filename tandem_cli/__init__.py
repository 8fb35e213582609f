"""The `tandem` command."""

from tandem_cli.terminal import quieten_libraries


def main() -> None:
    quieten_libraries()
    from tandem_cli.app import app

    app(prog_name="tandem")
