"""Which version of the model both services read."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option


@dataclass(frozen=True)
class CheckpointSettings:
    revision: Annotated[
        str | None, Option(help="The commit, tag or branch of MODEL on the hub. Default: its main branch.")
    ] = None
    tokenizer: Annotated[
        str | None,
        Option(help="A hub name, a folder or a GGUF file whose tokenizer replaces MODEL's. Give it to both services."),
    ] = None
