"""Keeps web pages from using a server through their visitors' browsers.

A browser sends a POST for any page, and names the page in `Origin`. It is the server's own page if
that agrees with `Host`. But a page can have its own name resolve to the server (DNS rebinding), and
then the two agree, and a GET has no `Origin` at all. Such a page has no token, nor a certificate
that the server would present, and its host is a name other than localhost.
"""

import re
from collections.abc import Iterable

from ..._core import quote
from .._access import ip_address, is_loopback
from .._faults import OriginError

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/*?#@\s]+")
_PORT = re.compile(r":\d*$")


def _may_be_rebound(authority: str) -> bool:
    host = _PORT.sub("", authority).strip("[]")
    return bool(host) and ip_address(host) is None and not f".{host}".endswith(".localhost")


def _header(headers: dict[bytes, bytes], name: bytes) -> str:
    return headers.get(name, b"").decode("latin-1").lower()


class Origins:
    """The pages that may use a server, besides its own."""

    def __init__(self, origins: Iterable[str]) -> None:
        if isinstance(origins, str):
            raise TypeError(f"origins must be a list, such as [{quote(origins)}]")
        self._allowed = {str(each).lower().removesuffix("/") for each in origins}
        for each in self._allowed:
            if not _ORIGIN.fullmatch(each):
                raise ValueError(f'expected "*" or "https://HOST[:PORT]", found {quote(each)}')

    def check_page(self, headers: dict[bytes, bytes], *, has_token: bool) -> None:
        """For a request with an `Origin`."""
        origin = _header(headers, b"origin")
        if origin in self._allowed or "*" in self._allowed:
            return
        scheme, _, authority = origin.partition("://")
        # A proxy may have replaced the host, but no page can set the browser's own verdict.
        same = _header(headers, b"sec-fetch-site") == "same-origin"
        own = authority and (same or authority == _header(headers, b"host"))
        if not own or not (has_token or scheme == "https" or not _may_be_rebound(authority)):
            raise OriginError(
                f"pages of {quote(origin)} may not use this server, unless it lists them in origins"
            )

    def check_host(self, headers: dict[bytes, bytes], address: str) -> None:
        """For a GET with no token, of what a server on loopback shows only to its own machine."""
        host = _header(headers, b"host")
        listed = any(each == "*" or each.endswith(f"://{host}") for each in self._allowed)
        if not listed and is_loopback(address) and _may_be_rebound(host):
            raise OriginError(
                f"this server is on loopback; to be asked as {quote(host)}, it needs a token, or "
                "that name in origins"
            )
