"""Lets the pages of chosen web origins call the API."""

import re

import aiohttp_cors
from aiohttp import web

from tandem.errors import StartupError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/*,?#@\s]+")
# Browsers leave these out of an origin.
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_PREFLIGHT_SECONDS = 600


def allow_origins(application: web.Application, origins: list[str]) -> None:
    """Comes after the routes."""
    if not origins:
        return
    options = aiohttp_cors.ResourceOptions(
        allow_headers="*", expose_headers=["Retry-After"], max_age=_PREFLIGHT_SECONDS
    )
    cors = aiohttp_cors.setup(application, defaults={as_browsers_send(origin): options for origin in origins})
    for route in list(application.router.routes()):
        cors.add(route)


def as_browsers_send(given: str) -> str:
    origin = given.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise StartupError(f"--cors-origin: got {given!r}; must be * or one origin, as in https://chat.example:8443")
    return _DEFAULT_PORT.sub(r"\1\2", origin)
