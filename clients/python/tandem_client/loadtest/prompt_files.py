"""Reads the prompts of a load test."""

import os
from pathlib import Path
from typing import Any

from tandem_client.records import first_question, read_records


def read_prompts(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    """The suffix gives the format. Raises ValueError with the file's name and the cause."""
    file = Path(path)
    prompts: list[str] = []
    for number, record in enumerate(read_records(file, encoding), 1):
        if record.problem:
            raise ValueError(f"{file}: line {record.line} {record.problem}")
        try:
            prompts += map(_prompt_of, record.value if isinstance(record.value, list) else [record.value])
        except ValueError as error:
            raise ValueError(f"{file}: record {number} {error}") from None
    if not any(prompts):
        raise ValueError(f"{file} holds no prompts")
    return [prompt for prompt in prompts if prompt]


def _prompt_of(value: Any) -> str:
    if isinstance(value, dict):
        fields = {key.strip().lower(): each for key, each in value.items()}
        value = fields.get("prompt")
        if value is None and isinstance(turns := fields.get("conversations"), list):
            value = first_question(turns)
    if not isinstance(value, str):
        raise ValueError('needs text under "prompt", or ShareGPT\'s "conversations"')
    # JSON can spell half a character, which no request can carry.
    value.encode()
    return value.strip()
