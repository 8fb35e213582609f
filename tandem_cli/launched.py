"""The process that `tandem_client.launch` starts: `tandem serve`, on a free loopback port, until its parent ends."""

import json
import os
import select
import signal
import sys
import threading
import time
from difflib import get_close_matches
from typing import Any

from tandem_cli.terminal import fail, quieten_libraries

_POLL_SECONDS = 0.25
_STOP_SECONDS = 10.0


def _stop_when_orphaned(parent: int) -> None:
    # The pipe closes when the parent dies or runs another program, unless a fork of it lives on; hence the second
    # test. Linux's parent-death signal would not do: it comes when the *thread* that started a process ends.
    while os.getppid() == parent and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_STOP_SECONDS)
    os.killpg(0, signal.SIGKILL)


def as_arguments(flags: dict[str, Any], command: Any) -> list[str]:
    """Spells keywords as the flags of a click command."""
    options = {
        spelling.removeprefix("--").replace("-", "_"): (spelling, option)
        for option in command.params
        for spelling in (*option.opts, *option.secondary_opts)
        if spelling.startswith("--")
    }
    arguments: list[str] = []
    for name, value in flags.items():
        if name not in options:
            hint = "".join(f"; did you mean {near}?" for near in get_close_matches(name, options, 1))
            raise ValueError(f"{name} is not a flag of `tandem serve`{hint}")
        spelling, option = options[name]
        if option.is_flag:
            if not isinstance(value, bool):
                raise ValueError(f"{name} must be true or false; got {value!r}")
            opposite = option.secondary_opts if spelling in option.opts else option.opts
            arguments += [spelling] if value else opposite
            # A switch with no opposite is off only if its variable does not turn it on.
            os.environ.pop(option.envvar, None)
            continue
        if isinstance(value, list | dict) and not option.multiple:
            raise ValueError(f"{name} takes one value; got {value!r}")
        if isinstance(value, dict):
            value = [f"{key}={each}" for key, each in value.items()]
        arguments += [f"{spelling}={each}" for each in (value if isinstance(value, list) else [value])]
    return arguments


def _run(parent: int, flags: dict[str, Any], models: list[str]) -> None:
    threading.Thread(target=_stop_when_orphaned, args=(parent,), daemon=True).start()
    quieten_libraries()
    from typer.main import get_group

    from tandem_cli.app import app

    serve = get_group(app).commands["serve"]
    try:
        # When the only client has left, no request is worth finishing.
        arguments = as_arguments({"port": 0, "drain_seconds": 0} | flags, serve)
    except ValueError as error:
        fail(str(error))
    serve.main([*arguments, "--", *models], prog_name="tandem serve")


if __name__ == "__main__":
    _run(int(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:])
