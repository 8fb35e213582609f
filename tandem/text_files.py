"""Reads an operator's text files, however an editor saved them."""

import json
from pathlib import Path

from tandem.errors import StartupError


def read_text(path: Path, flag: str) -> str:
    """Takes UTF-8, UTF-16 and UTF-32, with or without a BOM, and any line ends."""
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise StartupError(f"{flag}: cannot read {path}: {error.strerror}") from error
    # Keys and certificates are ASCII, so a comment in a legacy encoding does them no harm.
    text = data.decode(json.detect_encoding(data), errors="replace")
    # Files joined by `cat` have a BOM in the middle.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
