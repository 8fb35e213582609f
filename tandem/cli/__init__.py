"""The `tandem` command."""

from tandem.cli.terminal import quieten_libraries


def main() -> None:
    quieten_libraries()
    from tandem.cli.app import app

    app(prog_name="tandem")
