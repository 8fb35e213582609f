"""Reads the operator's chat template, as any editor may have saved it."""

import json
from pathlib import Path

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from tandem.errors import StartupError


def read_template(file: Path) -> str:
    try:
        data = file.expanduser().read_bytes()
        # This finds UTF-16 and UTF-32 by their BOM or their zero bytes, whatever the text.
        template = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"The chat template {file} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"The chat template {file} is not UTF-8 or UTF-16: save it as UTF-8") from error
    if "messages" not in template:
        raise StartupError(f"{file} is not a chat template: it never reads `messages`")
    try:
        # With no conversation to render, this only compiles.
        render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        raise StartupError(f"The chat template {file} is not valid at line {error.lineno}: {error.message}") from error
    return template
