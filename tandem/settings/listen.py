"""What both services offer an operator: where they listen, who may call, and what they report."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from tandem.transport import DEFAULT_PORT, MAX_MESSAGE_BYTES


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


@dataclass(frozen=True)
class ListenSettings:
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 accepts other machines.")] = "127.0.0.1"
    port: Annotated[int, Option(help="The port to listen on; 0 picks a free one.", min=0, max=65535)] = DEFAULT_PORT
    api_key: Annotated[
        list[str] | None,
        Option(help="A key that callers may present. May be repeated. Prefer the variable: `ps` shows flags."),
    ] = field(default=None, repr=False)
    api_key_file: Annotated[Path | None, Option(help="A file of such keys, one a line.")] = None
    tls_cert: Annotated[Path | None, Option(help="This server's certificate chain, as PEM. Turns TLS on.")] = None
    tls_key: Annotated[Path | None, Option(help="The private key of --tls-cert, as PEM.")] = None
    tls_client_ca: Annotated[
        Path | None, Option(help="Callers need a certificate that an authority in this PEM file signed.")
    ] = None
    max_message_megabytes: Annotated[int, Option(help="The largest message accepted.", min=1, max=2047)] = (
        MAX_MESSAGE_BYTES // 2**20
    )
    max_held_megabytes: Annotated[int, Option(help="The most that the requests in progress may take.", min=1)] = 4096
    max_unread_megabytes: Annotated[
        int, Option(help="The most of one answer that is held for its reader.", min=1, max=1024)
    ] = 128
    drain_seconds: Annotated[float, Option(help="How long requests may go on after SIGTERM.", min=0)] = 25
    metrics_port: Annotated[
        int | None, Option(help="Serve Prometheus metrics on this port; 0 picks a free one.", min=0, max=65535)
    ] = None
    otlp_endpoint: Annotated[
        str | None, Option(help="Send traces to this OTLP/gRPC collector, such as http://localhost:4317.")
    ] = None
    log_format: Annotated[LogFormat, Option(help="json writes one object a line.")] = LogFormat.TEXT
    log_requests: Annotated[bool, Option("--log-requests", help="Log a line for each request.")] = False
