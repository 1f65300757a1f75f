"""Access control: API keys, CORS, and the Host and Origin checks of a server that has no key."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection, Sequence
from reprlib import repr as brief
from typing import NamedTuple
from urllib.parse import urlsplit

from aiohttp import web

from nebulasd import checks
from nebulasd.server.calls.errors import Refusal

OPEN_PATHS = ("/health", "/version")
PREFLIGHT_KEPT_S = 600

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^\s/?#@*,]+", re.ASCII)
_HEADER_NAMES = re.compile(r"[\w!#$%&'*+.^`|~, -]*", re.ASCII)


class Caller(NamedTuple):
    key: bytes = b""
    account: int = 0  # the index of `key` among the server's API keys

    def salt(self, given: str | None) -> str:
        """Return the engine's `cache_salt`: a hash of the API key, then the salt that the client gave."""
        return hashlib.sha256(self.key).hexdigest() + (given or "")


def identify(request: web.Request, keys: Sequence[str]) -> Caller:
    """Return the caller, or raise a 401 if the route needs an API key and none matches.

    The key may come in any of the usual headers. A proxy may send a key of its own in another header, so a
    match in any one is enough.
    """
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    texts = [request.headers.get(name, "") for name in ("x-api-key", "api-key")]
    texts.append(token if scheme.lower() == "bearer" else "")
    given = [text.strip().encode(errors="surrogateescape") for text in texts if text.strip()]
    if not keys:
        return Caller(given[0] if given else b"")
    matches = [
        Caller(candidate, account)
        for candidate in given
        for account, key in enumerate(keys)
        if hmac.compare_digest(candidate, key.encode(errors="surrogateescape"))
    ]
    if not matches and request.path not in OPEN_PATHS:
        message = "send the API key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        raise Refusal(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
    return matches[0] if matches else Caller()


def refuse_foreign_pages(request: web.Request, origins: Collection[str], hosts: Collection[str]) -> None:
    """Raise a 403 for a Host or Origin that is not allowed. This protects a server with no API key.

    Any web page can post to such a server (CSRF), or point its own domain at this machine (DNS rebinding).
    """
    if "*" in origins:
        return
    host = request.headers.get("Host", "localhost").lower()
    name = _host_name(f"//{host}")
    is_ours = _is_local(name) or name in hosts
    if not (is_ours or "*" in hosts or name in map(_host_name, origins)):
        raise Refusal(
            403,
            f"the Host {brief(host)} is not this machine's; to serve under that name, "
            "give --api-key, or add its origin to --allowed-origins",
        )
    origin = request.headers.get("Origin")
    if origin is not None and origin not in origins and not (is_ours and origin == f"http://{host}"):
        raise Refusal(403, f"the Origin {brief(origin)} is not among the server's --allowed-origins")


def _host_name(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def read_origins(values: Sequence[str]) -> tuple[str, ...]:
    """Parse `--allowed-origins`. Each value is one origin, a comma-separated list or a JSON list."""
    flag = "--allowed-origins"
    origins: list[object] = []
    for value in values:
        is_json = value.lstrip().startswith("[")
        origins += checks.items(flag, checks.json_text(flag, value)) if is_json else value.split(",")
    return tuple(_origin(flag, checks.text(f"each of {flag}", origin)) for origin in origins)


def _origin(flag: str, given: str) -> str:
    """Normalize an origin to a browser's spelling: lower case, with no final slash or default port."""
    origin = given.strip().lower().removesuffix("/")
    if origin != "*" and not (origin.isascii() and _ORIGIN.fullmatch(origin)):
        raise ValueError(f"{flag} holds {brief(given)}; an origin is * or like https://example.com:3000")
    usual_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(usual_port)


def cors_headers(request: web.Request, origins: Collection[str]) -> dict[str, str]:
    if not origins:
        return {}
    headers = {"Vary": "Origin"}
    if allowed := _allowed(request, origins):
        headers["Access-Control-Allow-Origin"] = allowed
        headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"
    return headers


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def answer_preflight(request: web.Request, origins: Collection[str]) -> web.Response:
    """Answer a CORS preflight. Browsers send it without the API key, so none is required."""
    if not _allowed(request, origins):
        raise Refusal(403, "this origin is not among the server's --allowed-origins")
    names = request.headers.get("Access-Control-Request-Headers", "")
    if not _HEADER_NAMES.fullmatch(names):
        raise Refusal(400, "Access-Control-Request-Headers is not a list of header names")
    headers = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": names,
        "Access-Control-Max-Age": str(PREFLIGHT_KEPT_S),
    }
    return web.Response(status=204, headers=headers)


def _allowed(request: web.Request, origins: Collection[str]) -> str | None:
    origin = request.headers.get("Origin")
    if "*" in origins:
        return "*"
    return origin if origin in origins else None
