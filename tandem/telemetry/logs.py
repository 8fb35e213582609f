"""A service's log, as text or as JSON: one line a record, with its `fields` as data."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any

from tandem.settings.listen import LogFormat


def fields(**values: Any) -> dict[str, Any]:
    """For logging's `extra`. Whatever a caller wrote goes here, where it is quoted, and never in the message."""
    return {"fields": values}


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in record.getMessage())
        values = (f"{name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items())
        line = " ".join([self.formatTime(record), record.levelname, message, *values])
        return f"{line}\n{trace}" if (trace := _trace(record)) else line


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname, "logger": record.name, "message": record.getMessage()}
        if trace := _trace(record):
            entry["exception"] = trace
        return json.dumps(entry | getattr(record, "fields", {}))


def _trace(record: logging.LogRecord) -> str:
    """Below CRITICAL, an exception's own text is left out, as it may quote a prompt. Its caller still gets it."""
    if not record.exc_info or (error := record.exc_info[1]) is None:
        return ""
    frames = "".join(traceback.format_tb(error.__traceback__))
    text = f": {ascii(str(error))[1:-1]}" if record.levelno >= logging.CRITICAL else ""
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}{text}"


def start_logging(log_format: LogFormat = LogFormat.TEXT) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format is LogFormat.JSON else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    for package in ("tandem", "tandem_cli", "preprocess_service", "engine_service"):
        logging.getLogger(package).setLevel(logging.INFO)
