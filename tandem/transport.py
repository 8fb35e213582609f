"""Channel options that servers and clients must agree on."""

DEFAULT_PORT = 50051
MAX_MESSAGE_BYTES = 256 * 2**20

_SIZES = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES), ("grpc.max_send_message_length", MAX_MESSAGE_BYTES)]

CHANNEL_OPTIONS = _SIZES
SERVER_OPTIONS = [
    *_SIZES,
    # gRPC would otherwise let a second server share the port, and split the traffic silently.
    ("grpc.so_reuseport", 0),
    # Accept keepalive pings at any rate, on calls that are silent for long too.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"
