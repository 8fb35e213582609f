"""Reads the operator's chat template, as any editor may have saved it."""

from pathlib import Path

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from tandem.errors import StartupError
from tandem.text_files import read_text


def read_template(file: Path) -> str:
    template = read_text(file, "--chat-template")
    if "messages" not in template:
        raise StartupError(f"{file} is not a chat template: it never reads `messages`")
    try:
        # With no conversation to render, this only compiles.
        render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        raise StartupError(f"The chat template {file} is not valid at line {error.lineno}: {error.message}") from error
    return template
