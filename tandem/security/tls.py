"""Reads PEM files into credentials, and says what is wrong with those that gRPC would refuse without a word."""

import re
import ssl
import tempfile
from dataclasses import dataclass
from pathlib import Path

import grpc

from tandem.errors import StartupError
from tandem.text_files import read_text

_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----(.*?)-----END \1-----", re.DOTALL)


@dataclass(frozen=True)
class ServerTls:
    chain: bytes
    key: bytes
    # If set, callers need a certificate that one of these signed.
    client_authorities: bytes | None

    def for_grpc(self) -> grpc.ServerCredentials:
        mutual = self.client_authorities is not None
        return grpc.ssl_server_credentials([(self.key, self.chain)], self.client_authorities, mutual)

    def for_http(self) -> ssl.SSLContext:
        context = _context(self.chain, self.key)
        if self.client_authorities is not None:
            context.load_verify_locations(cadata=self.client_authorities.decode())
            context.verify_mode = ssl.CERT_REQUIRED
        return context


def server_tls(cert: Path | None, key: Path | None, client_ca: Path | None) -> ServerTls | None:
    identity = _read_identity(cert, key, "--tls-cert", "--tls-key")
    if identity is None:
        if client_ca is not None:
            raise StartupError("--tls-client-ca needs --tls-cert and --tls-key")
        return None
    return ServerTls(*identity, _read_certificates(client_ca, "--tls-client-ca") if client_ca else None)


def channel_credentials(
    enabled: bool, ca: Path | None, cert: Path | None, key: Path | None, prefix: str
) -> grpc.ChannelCredentials | None:
    """Any file turns TLS on. `prefix` begins the options' names in messages, as `--tls-` does."""
    if not (enabled or ca or cert or key):
        return None
    chain, private = _read_identity(cert, key, f"{prefix}cert", f"{prefix}key") or (None, None)
    return grpc.ssl_channel_credentials(_read_certificates(ca, f"{prefix}ca") if ca else None, private, chain)


def _read_identity(cert: Path | None, key: Path | None, cert_flag: str, key_flag: str) -> tuple[bytes, bytes] | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise StartupError(f"{cert_flag} and {key_flag} need each other")
    chain, private = _read_certificates(cert, cert_flag), _read_blocks(key, key_flag, "PRIVATE KEY")
    try:
        _context(chain, private)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise StartupError(f"{key_flag}: {key} is not the key of the first certificate in {cert}") from error
        raise StartupError(f"{key_flag}: {key} is damaged, or too weak to use ({error.reason})") from error
    return chain, private


def _read_certificates(path: Path, flag: str) -> bytes:
    pem = _read_blocks(path, flag, "CERTIFICATE")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode())
    except (ssl.SSLError, TypeError) as error:
        raise StartupError(f"{flag}: a certificate in {path} is damaged") from error
    return pem


def _read_blocks(path: Path, flag: str, kind: str) -> bytes:
    """The blocks of one kind, without what pasting adds: indents, blank lines and text around them."""
    advice = "`openssl` converts DER and PKCS#12 files"
    text = read_text(path, flag, or_western=True, advice=advice)
    blocks = [(name, body) for name, body in _BLOCK.findall(text) if name.endswith(kind)]
    if not blocks:
        raise StartupError(f"{flag}: {path} holds no whole {kind} in PEM form; {advice}")
    if any("ENCRYPTED" in name or "ENCRYPTED," in body or ",ENCRYPTED" in body for name, body in blocks):
        raise StartupError(f"{flag}: {path} is protected by a passphrase; `openssl pkey` removes it")
    lines = []
    for name, body in blocks:
        lines += [f"-----BEGIN {name}-----", *re.findall(".{1,64}", "".join(body.split())), f"-----END {name}-----"]
    return "\n".join([*lines, ""]).encode()


def _context(chain: bytes, key: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # `ssl` loads keys only from files. The folder is readable by this user alone.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "identity.pem")
        path.write_bytes(chain + key)
        context.load_cert_chain(path)
    return context
