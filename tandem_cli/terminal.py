"""What reaches the terminal: one-line errors, and text that must not act as escape codes."""

import os
import re
import sys
from typing import NoReturn

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_QUIET = {"GRPC_VERBOSITY": "NONE", "HF_HUB_VERBOSITY": "error", "TRANSFORMERS_VERBOSITY": "error"}


def quieten_libraries() -> None:
    """They read these when imported. An operator's own values win."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def fail(message: str) -> NoReturn:
    print(f"Error: {printable(' '.join(message.splitlines()))}", file=sys.stderr, flush=True)
    sys.exit(1)
