"""Where a service listens."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from tandem.transport import DEFAULT_PORT


@dataclass(frozen=True)
class ListenSettings:
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 accepts other machines.")] = "127.0.0.1"
    port: Annotated[int, Option(help="The port to listen on; 0 picks a free one.", min=0, max=65535)] = DEFAULT_PORT
