"""The health check that images and probes run."""

from typing import Annotated

import grpc
from typer import Option

from tandem.errors import StartupError
from tandem.security.tls import channel_credentials
from tandem.transport import channel_options
from tandem_cli.call_flags import Connection
from tandem_cli.terminal import fail

# Health needs no key, and a server's own TANDEM_API_KEY may hold several.
NOT_FOR_HEALTH = {"api_key", "api_key_file"}
_DEFAULT_SECONDS = 5.0
# grpc.health.v1 messages as bytes, since the base install has no stubs for them.
_LIVENESS_REQUEST, _SERVING = b"\x0a\x08liveness", b"\x08\x01"


def health(
    connection: Connection,
    liveness: Annotated[bool, Option("--liveness", help="Ask only whether the process answers.")] = False,
) -> None:
    """Exit with 0 if a service, of either kind, takes requests."""
    try:
        credentials = channel_credentials(
            connection.tls, connection.tls_ca, connection.tls_cert, connection.tls_key, "--tls-"
        )
    except StartupError as error:
        fail(str(error))
    target, options = connection.target, channel_options(connection.target)
    channel = (
        grpc.secure_channel(target, credentials, options) if credentials else grpc.insecure_channel(target, options)
    )
    with channel:
        check: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/grpc.health.v1.Health/Check")
        try:
            status = check(_LIVENESS_REQUEST if liveness else b"", timeout=connection.timeout or _DEFAULT_SECONDS)
        except grpc.RpcError as error:
            fail(f"No service answers at {target}: {error.details()}")
    if status != _SERVING:
        fail(f"The service at {target} is not serving")
    print("SERVING")
