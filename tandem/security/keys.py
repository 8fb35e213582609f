"""Bearer API keys: reading them, checking them, and who a caller is."""

import hashlib
import hmac
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import grpc

from tandem.errors import RequestError, StartupError
from tandem.options.table import HIGHEST_PRIORITY
from tandem.security.terms import RateLimit, Terms, read_terms
from tandem.text_files import read_text
from tandem.v1.engine_pb2 import EngineRequest, Sender

# RFC 6750's b64token. It leaves out quotes, commas and NAME=VALUE, which would become part of a key unnoticed.
_KEY = re.compile(r"[A-Za-z0-9._~+/-]+=*")
_TRACEPARENT = re.compile(r"[0-9a-f-]{55}[ -~]{0,200}")
_LONGEST_COPIED_SALT = 1024
_KEY_RULE = "a key has only letters, digits and -._~+/, with any = at its end"


class Caller(NamedTuple):
    # Stands for the key in logs and traces.
    label: str = ""
    # Callers share cached prefixes and media only within one partition. It is as secret as the key.
    partition: str = ""
    # The W3C trace context that came with the call.
    traceparent: str = ""
    # Its address and port, which tell callers apart where there are no keys.
    connection: str = ""
    terms: Terms = Terms(max_priority=HIGHEST_PRIORITY)
    rate_limit: RateLimit | None = None

    @property
    def id(self) -> str:
        """The same for all the calls that have one share of the server."""
        return self.label or self.connection

    @property
    def has_terms(self) -> bool:
        return bool(self.label) and (self.terms.are_stated or self.terms != Terms())

    def count_request(self) -> None:
        """Raises RESOURCE_EXHAUSTED past the key's rate limit."""
        if self.rate_limit is not None:
            self.rate_limit.take()

    def as_sender(self) -> Sender:
        terms = self.terms
        return Sender(id=self.id, name=terms.name or self.label, weight=terms.weight, max_priority=terms.max_priority)

    def scoped(self, salt: str | None) -> str | None:
        """A cache salt that no caller with another key can produce."""
        if not self.partition:
            return salt
        return self.partition if salt is None else f"{self.partition}:{salt}"


class ApiKeys:
    """With no keys, everyone is let in."""

    def __init__(self, keys: Iterable[str] | Mapping[str, Terms] = ()) -> None:
        """A mapping gives each key's terms too."""
        terms = keys if isinstance(keys, Mapping) else dict.fromkeys(keys, Terms())
        self._callers = [(_digest("check", key), _caller(key, own)) for key, own in terms.items()]

    @property
    def are_required(self) -> bool:
        return bool(self._callers)

    def identify(self, authorization: str | None, traceparent: str | None = None) -> Caller:
        """Takes the values of those two headers. Raises UNAUTHENTICATED."""
        # As the standard says, a trace context that is malformed starts a new trace.
        traceparent = traceparent if traceparent and _TRACEPARENT.fullmatch(traceparent) else ""
        if not self._callers:
            return Caller(traceparent=traceparent)
        scheme, _, key = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer" or not key:
            raise RequestError(
                grpc.StatusCode.UNAUTHENTICATED, "This server needs an API key, sent as `authorization: Bearer KEY`"
            )
        # Digests hide a key's length, and every one is compared, so the time taken says nothing.
        given = _digest("check", key.strip())
        matches = [caller for known, caller in self._callers if hmac.compare_digest(known, given)]
        if not matches:
            raise RequestError(grpc.StatusCode.UNAUTHENTICATED, "The API key is not one of this server's")
        return matches[0]._replace(traceparent=traceparent)


def _caller(key: str, terms: Terms) -> Caller:
    limit = RateLimit(terms.requests_per_minute) if terms.requests_per_minute else None
    return Caller(_digest("label", key).hex()[:8], _digest("cache", key).hex()[:32], terms=terms, rate_limit=limit)


def short_salt(salt: str) -> str:
    """For a cache salt that is copied to each of a call's prompts. A long one gives way to its digest."""
    return salt if len(salt) <= _LONGEST_COPIED_SALT else _digest("salt", salt).hex()


def scope_inputs(request: EngineRequest, caller: Caller) -> None:
    """Confines the request's prompts to the caller's partition of the prefix cache."""
    for inputs in (request.inputs, request.negative_inputs, *request.pooling.inputs) if caller.partition else ():
        if kind := inputs.WhichOneof("kind"):
            prompt = getattr(inputs, kind)
            prompt.cache_salt = caller.scoped(prompt.cache_salt if prompt.HasField("cache_salt") else None)


def read_keys(given: Iterable[str], file: Path | None, flag: str) -> list[str]:
    return list(read_keys_with_terms(given, file, flag))


def read_keys_with_terms(given: Iterable[str], file: Path | None, flag: str) -> dict[str, Terms]:
    """`flag` names the option for keys, and `flag`-file the one for a file. No message quotes a key."""
    keys = {check_key(key, flag): Terms() for key in given}
    if file is None:
        return keys
    # Keys are ASCII, but a comment need not be.
    text = read_text(file, f"{flag}-file", or_western=True)
    lines = [line.partition("#")[0].strip() for line in text.split("\n")]
    if not any(lines):
        raise StartupError(f"{flag}-file: {file} holds no key")
    for number, line in enumerate(lines, 1):
        if line:
            (first, *words), where = line.split(), f"{flag}-file: line {number} of {file}"
            key, terms = check_key(first, where), read_terms(words, where)
            if keys.setdefault(key, terms) != terms:
                raise StartupError(f"{where} repeats a key, with other terms")
            if terms.are_stated:
                keys[key] = terms
    return keys


def key_to_send(key: str | None, file: Path | None, flag: str) -> str | None:
    """Of several keys in a file, a caller sends the first."""
    if key is not None and file is not None:
        raise StartupError(f"{flag} and {flag}-file are both set; choose one")
    return next(iter(read_keys([] if key is None else [key], file, flag)), None)


def check_key(key: str, where: str) -> str:
    if not _KEY.fullmatch(key.strip()):
        raise StartupError(f"{where} is not one API key: {_KEY_RULE}")
    return key.strip()


def bearer(key: str | None) -> tuple[tuple[str, str], ...]:
    """The metadata that presents a key."""
    return () if key is None else (("authorization", f"Bearer {key}"),)


def _digest(purpose: str, key: str) -> bytes:
    return hashlib.sha256(f"tandem {purpose} {key}".encode(errors="replace")).digest()
