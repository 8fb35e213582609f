"""Turns the files that users and operators give into text, however an editor saved them."""

import json
import logging
import math
from pathlib import Path

from charset_normalizer import from_bytes

from tandem.errors import StartupError

logger = logging.getLogger(__name__)

_WESTERN = "cp1252"
# How odd a text may look as Windows-1252. Keys, code and tables pass; another script does not.
_MAX_CHAOS = 1.0


def decode_text(data: bytes, name: object = "The text", *, or_western: bool = False) -> str:
    """Takes UTF-8, UTF-16 or UTF-32; with `or_western`, Windows-1252 too. Lines end in \\n.

    Raises ValueError, with a message that follows the file's name.
    """
    # Left to choose among all that it knows, the library takes some valid UTF-8 for another encoding.
    unicode = json.detect_encoding(data).removesuffix("-sig")
    encodings = [unicode, _WESTERN] if or_western else [unicode]
    matches = from_bytes(data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda each: each.encoding == _WESTERN, default=None)
    if match is None or (match.encoding == _WESTERN and match.chaos > _MAX_CHAOS):
        raise ValueError("is not UTF-8 or UTF-16")
    if "\0" in str(match):
        raise ValueError("is not text: it holds NUL characters")
    if match.encoding == _WESTERN:
        logger.warning("%s is not UTF-8, and is read as Windows-1252. If it is not that, save it as UTF-8", name)
    return with_plain_lines(str(match))


def with_plain_lines(text: str) -> str:
    # Files joined by `cat` have a BOM in the middle.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, flag: str, *, or_western: bool = False, advice: str = "save it as UTF-8") -> str:
    """Reads the file that an operator named with `flag`. `advice` is for one that is not text."""
    try:
        return decode_text(Path(path).expanduser().read_bytes(), path, or_western=or_western)
    except OSError as error:
        raise StartupError(f"{flag}: cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{flag}: {path} {error}; {advice}") from error
