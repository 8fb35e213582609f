"""How a client proves who it is, and checks whom it has reached."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import grpc

from tandem.errors import StartupError
from tandem.security.keys import bearer, key_to_send
from tandem.security.tls import channel_credentials

File = str | os.PathLike[str]


class Security(TypedDict, total=False):
    api_key: str | None
    api_key_file: File | None
    # Any of the three files turns TLS on by itself. Without `tls_ca`, the public authorities are trusted.
    tls: bool
    tls_ca: File | None
    tls_cert: File | None
    tls_key: File | None


class Access(NamedTuple):
    credentials: grpc.ChannelCredentials | None
    metadata: tuple[tuple[str, str], ...]


def read_access(
    security: Security, credentials: grpc.ChannelCredentials | None = None, metadata: Sequence[tuple[str, str]] = ()
) -> Access:
    if unknown := security.keys() - Security.__annotations__.keys():
        raise TypeError(f"The client has no option {min(unknown)!r}")
    files = (security.get("api_key_file"), security.get("tls_ca"), security.get("tls_cert"), security.get("tls_key"))
    key_file, ca, cert, private = (None if file is None else Path(file) for file in files)
    try:
        key = key_to_send(security.get("api_key"), key_file, "api_key")
        tls = channel_credentials(security.get("tls", False), ca, cert, private, "tls_")
    except StartupError as error:
        raise ValueError(str(error).replace("api_key-file", "api_key_file")) from None
    if tls is not None and credentials is not None:
        raise ValueError("credentials cannot be combined with the tls options")
    return Access(tls or credentials, (*metadata, *bearer(key)))
