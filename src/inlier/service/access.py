"""Access control: bearer token authentication, the loopback exemption, and the rejection of browsers."""

import hashlib
import hmac
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import HTTPException
from starlette.types import Scope

MIN_TOKEN_LENGTH = 16
_PROXY_HEADERS = {b"forwarded", b"x-forwarded-for", b"x-real-ip", b"via"}


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


@lru_cache(maxsize=64)
def _is_ip_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(host))
    return False


def create_unauthorized_error(action: str) -> HTTPException:
    detail = f"{action} requires the service's token, as the header 'Authorization: Bearer TOKEN'."
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


class AccessPolicy:
    def __init__(self, token: str | None, is_public: bool) -> None:
        if token is not None and len(token) < MIN_TOKEN_LENGTH:
            raise ValueError(f"The token must have {MIN_TOKEN_LENGTH} characters or more; got {len(token)}.")
        if is_public and token is None:
            raise ValueError(
                "Any address but loopback needs a token: set INLIER_TOKEN, or pass --token-file."
            )
        # Digests are compared, so that timing does not reveal the token's length either.
        self._digest = None if token is None else hashlib.sha256(token.encode()).digest()
        self._is_public = is_public

    def authenticate_request(self, scope: Scope, route_path: str) -> bool:
        """Return whether the request has the token. Raise `HTTPException` if it must not be served."""
        headers = dict(scope["headers"])
        if b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none":
            raise HTTPException(403, "Requests from web pages are refused. Call the service from a back end.")
        if b"authorization" in headers:
            scheme, _, credentials = headers[b"authorization"].partition(b" ")
            digest = hashlib.sha256(credentials.strip()).digest()
            if scheme.lower() != b"bearer" or not hmac.compare_digest(digest, self._digest or b""):
                raise create_unauthorized_error("The token is invalid. This request")
            return True
        if route_path != "/health" and (self._is_public or not _is_local_request(scope, headers)):
            raise create_unauthorized_error("A request to a non-loopback host, or through a proxy,")
        return False


def _is_local_request(scope: Scope, headers: dict[bytes, bytes]) -> bool:
    """Whether a request is direct and to loopback. Checking the Host header prevents DNS rebinding."""
    server = (scope.get("server") or ("",))[0]
    if (_is_ip_address(server) and not is_loopback(server)) or not _PROXY_HEADERS.isdisjoint(headers):
        return False
    with suppress(ValueError):
        host = urlsplit("//" + headers.get(b"host", b"localhost").decode()).hostname or ""
        return host == server or is_loopback(host)
    return False
