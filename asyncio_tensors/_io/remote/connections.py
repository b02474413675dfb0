"""One source's HTTP connections, through httpx's transport.

Its client would log whole URLs, and send custom headers on to whatever host a redirect names.
"""

import logging
import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

import anyio

from ..._core import require
from .download import TransientError, refused

if TYPE_CHECKING:
    import ssl

    import httpx

_READ_BYTES = 1 << 20

_ours = ContextVar("asyncio_tensors_request", default=False)


def _not_ours(record: logging.LogRecord) -> bool:
    """httpcore's debug log has the headers of replies, and so signed URLs and cookies."""
    return not _ours.get()


@cache
def _tls_context(*authorities: str | None) -> "ssl.SSLContext":
    """It takes tens of milliseconds to make. httpx reads the variables that the arguments are.

    Without them it trusts httpx's authorities, and the system's, as huggingface_hub does.
    """
    import httpx

    context = httpx.create_ssl_context()
    if not any(authorities):
        context.load_default_certs()
    return context


def _widen_reads(response: "httpx.Response") -> None:
    """httpcore reads 64 KiB at a time, which doubles a body's cost, and has no setting for it."""
    stream = response.extensions.get("network_stream")
    if stream is not None and "read" not in vars(stream):
        read = stream.read
        stream.read = lambda max_bytes, timeout=None: read(_READ_BYTES, timeout)


def _root_cause(error: BaseException) -> BaseException:
    import ssl

    while not isinstance(error, ssl.SSLError) and (inner := error.__cause__ or error.__context__):
        error = inner.exceptions[0] if isinstance(inner, ExceptionGroup) else inner
    return error


async def drop(response: "httpx.Response") -> None:
    with anyio.CancelScope(shield=True):
        await response.aclose()


class Connections:
    """A pool of HTTP connections. The constructor blocks, and imports all that the methods will."""

    def __init__(self, label: str, timeout: float) -> None:
        require("httpx", "http", f"reading {label}")
        import urllib.request

        import httpcore  # noqa: F401

        logging.getLogger("httpcore.http11").addFilter(_not_ours)
        self.label = label
        self._timeout = timeout
        self._tls = _tls_context(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))
        self._proxies = urllib.request.getproxies()
        self._transports: dict[str | None, httpx.AsyncHTTPTransport] = {}

    def _transport(self, url: "httpx.URL") -> "httpx.AsyncHTTPTransport":
        from urllib.request import proxy_bypass_environment as bypass  # type: ignore[attr-defined]

        import httpx

        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        exempt = {each.strip() for each in self._proxies.get("no", "").split(",")}
        if exempt & {"*", url.host, f"{url.scheme}://{url.host}"} or bypass(
            url.netloc.decode(), self._proxies
        ):
            proxy = None
        if proxy not in self._transports:
            try:
                self._transports[proxy] = httpx.AsyncHTTPTransport(
                    verify=self._tls,
                    limits=httpx.Limits(),  # the source bounds its own requests
                    proxy=proxy if proxy is None or "://" in proxy else f"http://{proxy}",
                )
            except (httpx.InvalidURL, ValueError):
                raise ValueError(f"{self.label}: the proxy's URL is not valid") from None
        return self._transports[proxy]

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """Word httpx's errors afresh: theirs may quote what was sent or received."""
        import ssl

        import httpx

        try:
            yield
        except httpx.TimeoutException:
            raise TransientError(f"no answer for {self._timeout:g} s", TimeoutError) from None
        except (httpx.TransportError, ssl.SSLError) as error:
            cause = _root_cause(error)
            why = f": {cause.strerror}" if isinstance(cause, OSError) and cause.strerror else ""
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise ConnectionError(f"{self.label}: cannot trust the server{why}") from None
            if isinstance(error, httpx.ProxyError) and str(error)[:3] in ("401", "403", "407"):
                raise refused(self.label, f"the proxy answered {str(error)[:3]}") from None
            if isinstance(error, httpx.ProxyError):
                raise TransientError("the proxy would not connect to the server") from None
            if isinstance(error, httpx.ConnectError):
                raise TransientError(f"cannot connect{why}") from None
            raise TransientError(f"the reply was cut short, or is not HTTP{why}") from None

    async def get(self, url: "httpx.URL", headers: dict[str, str]) -> "httpx.Response":
        """One request, from a task of the library's own. The caller closes the response."""
        import httpx

        _ours.set(True)
        made = []

        async def trace(event: str, details: dict[str, Any]) -> None:
            if event.endswith("connect_tcp.complete"):
                made.append(details["return_value"])

        extensions = {"timeout": httpx.Timeout(self._timeout).as_dict(), "trace": trace}
        request = httpx.Request("GET", url, headers=headers, extensions=extensions)
        transport = self._transport(url)
        try:
            with self._translated():
                response = await transport.handle_async_request(request)
        except BaseException:
            with anyio.CancelScope(shield=True):
                for stream in made:  # httpcore forgets one that is cancelled in its TLS handshake
                    await stream.aclose()
            raise
        response.request = request
        _widen_reads(response)
        return response

    async def body(self, response: "httpx.Response") -> AsyncGenerator[bytes, None]:
        with self._translated():
            async for piece in response.stream:  # type: ignore[union-attr]
                yield piece

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()
