"""Channel options that servers and clients must agree on."""

import re
from typing import NamedTuple

DEFAULT_PORT = 50051
MAX_MESSAGE_BYTES = 256 * 2**20

# With GetModelInfo, an engine tells its preprocessors these. They concern the one hop, so they are not in the message.
DRAINING_TRAILER = "tandem-draining"
MAX_MESSAGE_TRAILER = "tandem-max-message-bytes"

# Each server has its own limits on what it takes and on what it sends, so callers add none.
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]

_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")


class Addresses(NamedTuple):
    grpc: str
    metrics: str | None


def channel_options(target: str) -> list[tuple[str, int]]:
    """gRPC would send even a call to this machine through the environment's http_proxy."""
    return [*CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not _LOOPBACK.fullmatch(target)))]


def server_options(max_message_bytes: int = MAX_MESSAGE_BYTES, *, shares_port: bool = False) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", max_message_bytes),
        # By default gRPC lets a second server share the port, and split the traffic silently.
        ("grpc.so_reuseport", int(shares_port)),
        # Accept keepalive pings at any rate, on calls that are silent for long too.
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.keepalive_permit_without_calls", 1),
        # A caller whose machine vanished would otherwise keep its place for two hours.
        ("grpc.keepalive_time_ms", 60_000),
        # Past 1,000 calls that await a handler, gRPC cancels new ones. Admission refuses them with a reason instead.
        ("grpc.server.max_pending_requests", 20_000),
        ("grpc.server.max_pending_requests_hard_limit", 30_000),
    ]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"
