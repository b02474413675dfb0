"""An object on a web server.

This uses httpx's transport and not its client, which logs whole URLs, and sends custom headers on
to whatever host a redirect names.
"""

import base64
import logging
import os
import re
import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from http import HTTPStatus
from typing import TYPE_CHECKING

import anyio
import anyio.lowlevel

from ..._core.extras import require
from ..._core.text import quote
from . import urls
from .access import Options
from .download import Origin, Reply, TransientError, Version, changed, missing, refused

if TYPE_CHECKING:
    import ssl

    import httpx

_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_TRANSIENT = (408, 425, 429, 500, 502, 503, 504)
_EXPIRED = (400, 401, 403, 404, 410)
_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,19})-(\d{1,19})/(\d{1,19}|\*)", re.IGNORECASE)
_INFLATE_BYTES = 256 << 10
_READ_BYTES = 1 << 20

_ours = ContextVar("asyncio_tensors_request", default=False)


def _not_ours(record: logging.LogRecord) -> bool:
    """httpcore's debug log has the headers of replies, and so signed URLs and cookies."""
    return not _ours.get()


@cache
def _tls_context(*authorities: str | None) -> "ssl.SSLContext":
    """It takes tens of milliseconds to make. httpx reads the variables that the arguments are."""
    context: ssl.SSLContext = require("httpx", "http", "HTTP").create_ssl_context()
    return context


def _site(url: "httpx.URL") -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _widen_reads(response: "httpx.Response") -> None:
    """httpcore reads 64 KiB at a time, which doubles a body's cost, and has no setting for it."""
    stream = response.extensions.get("network_stream")
    if stream is not None and "read" not in vars(stream):
        read = stream.read
        stream.read = lambda max_bytes, timeout=None: read(_READ_BYTES, timeout)


def _retry_after(value: str) -> float:
    from email.utils import parsedate_to_datetime  # httpx has imported it

    with suppress(ValueError, OverflowError):
        return (
            int(value)
            if value.isdigit()
            else parsedate_to_datetime(value).timestamp() - time.time()
        )
    return 0


class HttpOrigin(Origin):
    """Headers, and the URL's own user and password, go only to the URL's scheme, host and port."""

    def __init__(self, url: str, options: Options, label: str | None = None) -> None:
        super().__init__(label or urls.label(url), options)
        options.allow(self.label)
        require("httpx", "http", f"reading {self.label}")
        import urllib.request

        import httpcore  # noqa: F401
        import httpx

        logging.getLogger("httpcore.http11").addFilter(_not_ours)
        given = self._parsed(url)
        if given is None:
            raise ValueError(f"{self.label} is not a valid URL")
        self._headers = dict(options.headers)
        if given.userinfo:
            pair = base64.b64encode(f"{given.username}:{given.password}".encode()).decode()
            self._headers.setdefault("authorization", f"Basic {pair}")
        self._first = self._latest = given.copy_with(userinfo=b"")
        self._tls = _tls_context(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))
        self._proxies = urllib.request.getproxies()
        self._transports: dict[str | None, httpx.AsyncHTTPTransport] = {}

    @staticmethod
    def _parsed(text: str, base: "httpx.URL | None" = None) -> "httpx.URL | None":
        import httpx

        with suppress(httpx.InvalidURL, ValueError):
            url = httpx.URL(text) if base is None else base.join(text)
            if url.scheme in urls.WEB and url.host and 0 <= (url.port or 0) < 1 << 16:
                return url
        return None

    def _transport(self, url: "httpx.URL") -> "httpx.AsyncHTTPTransport":
        from urllib.request import proxy_bypass_environment as bypass  # type: ignore[attr-defined]

        import httpx

        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        if proxy is not None and bypass(url.netloc.decode(), self._proxies):
            proxy = None
        if proxy not in self._transports:
            try:
                self._transports[proxy] = httpx.AsyncHTTPTransport(
                    verify=self._tls,
                    limits=httpx.Limits(),  # the source bounds its own requests
                    proxy=proxy if proxy is None or "://" in proxy else f"http://{proxy}",
                )
            except (httpx.InvalidURL, ValueError):
                raise ValueError(
                    f"{self.label}: the environment's proxy is not a valid URL"
                ) from None
        return self._transports[proxy]

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """Word httpx's errors afresh: theirs may quote what was sent or received."""
        import ssl

        import httpx

        try:
            yield
        except httpx.TimeoutException:
            raise TransientError(
                f"no answer for {self.options.timeout:g} s", TimeoutError
            ) from None
        except (httpx.TransportError, ssl.SSLError) as error:
            cause: BaseException = error
            while not isinstance(cause, ssl.SSLError) and (
                inner := cause.__cause__ or cause.__context__
            ):
                cause = inner.exceptions[0] if isinstance(inner, ExceptionGroup) else inner
            why = f": {cause.strerror}" if isinstance(cause, OSError) and cause.strerror else ""
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise ConnectionError(f"{self.label}: cannot trust the server{why}") from None
            if isinstance(error, httpx.ProxyError):
                raise TransientError("the proxy would not connect to the server") from None
            if isinstance(error, httpx.ConnectError):
                raise TransientError(f"cannot connect{why}") from None
            raise TransientError(f"the reply was cut short, or is not HTTP{why}") from None

    async def _follow(self, url: "httpx.URL", span: tuple[int, int] | None) -> "httpx.Response":
        import httpx

        common = {"accept": "*/*", "accept-encoding": "identity", "user-agent": "asyncio_tensors"}
        if span is not None:
            common["range"] = f"bytes={span[0]}-{span[1] - 1}"
        timeouts = {"timeout": httpx.Timeout(self.options.timeout).as_dict()}
        trusted = [_site(self._first)]
        if self._first.port is None:
            trusted.append(("https", self._first.host, None))
        for _ in range(_MAX_REDIRECTS + 1):
            headers = common | self._headers if _site(url) in trusted else common
            request = httpx.Request("GET", url, headers=headers, extensions=timeouts)
            transport = self._transport(url)
            with self._translated():
                response = await transport.handle_async_request(request)
            if response.status_code not in _REDIRECTS or "location" not in response.headers:
                if response.is_success:
                    self._latest = url
                    _widen_reads(response)
                return response
            await _close(response)
            target = self._parsed(response.headers["location"], url)
            if target is None:
                raise OSError(f"{self.label}: the server redirects to what is not an http(s) URL")
            if (url.scheme, target.scheme) == ("https", "http"):
                raise OSError(f"{self.label}: the server redirects from https to plain http")
            url = target
        raise OSError(f"{self.label}: the server redirects more than {_MAX_REDIRECTS} times")

    async def get(self, span: tuple[int, int] | None, pinned: Version | None) -> Reply:
        _ours.set(True)  # the task is the library's own
        latest = self._latest
        response = await self._follow(latest, span)
        if response.status_code in _EXPIRED and latest != self._first:
            await _close(response)  # where it redirected to may have been signed for a while only
            response = await self._follow(self._first, span)
        try:
            reply = self._reply(response, span, pinned)
        except BaseException:
            await _close(response)
            raise
        if reply is None:
            await _close(response)
            return await self.get(None, pinned)
        return reply

    def _reply(
        self, response: "httpx.Response", span: tuple[int, int] | None, pinned: Version | None
    ) -> Reply | None:
        """None if no range will do, and the whole object must be asked for."""
        status, headers = response.status_code, response.headers
        if status == 416 and span is not None:
            if pinned is not None and pinned.size:
                raise changed(self.label, f"it no longer has {pinned.size:,} bytes")
            return None  # it is empty
        if status != 200 and (status != 206 or span is None):
            raise self._failure(response)
        tag = headers.get("etag") or headers.get("last-modified")
        coding = headers.get("content-encoding", "").lower() or "identity"
        length = headers.get("content-length") if "transfer-encoding" not in headers else None
        pieces = self._pieces(response)
        if status == 200:
            size = int(length) if length is not None and coding == "identity" else None
            if coding in ("gzip", "x-gzip", "deflate"):
                pieces = self._inflated(pieces)
            elif coding != "identity":
                raise OSError(f"{self.label}: cannot decode the Content-Encoding {quote(coding)}")
            return Reply(Version(size, tag), 0, size, False, pieces, response.aclose)
        found = _CONTENT_RANGE.fullmatch(described := headers.get("content-range", ""))
        if coding != "identity" or (found is not None and found[3] == "*"):
            return None
        if found is not None:
            start, stop, size = int(found[1]), int(found[2]) + 1, int(found[3])
            if start < stop <= size and (length is None or int(length) == stop - start):
                return Reply(Version(size, tag), start, stop, True, pieces, response.aclose)
        raise OSError(
            f"{self.label}: the server's Content-Range, {quote(described)}, "
            "is malformed or does not fit its reply"
        )

    def _failure(self, response: "httpx.Response") -> Exception:
        status = response.status_code
        why = f"the server answered {status}"
        with suppress(ValueError):  # its own phrase and body might echo the request
            why += f" {HTTPStatus(status).phrase}"
        if status in _TRANSIENT:
            return TransientError(
                why, OSError, _retry_after(response.headers.get("retry-after", ""))
            )
        if status in (404, 410):
            return missing(self.label, why)
        if status in (401, 403, 407):
            return refused(self.label, why)
        return OSError(f"{self.label}: {why}")

    async def _pieces(self, response: "httpx.Response") -> AsyncGenerator[bytes, None]:
        with self._translated():
            async for piece in response.stream:  # type: ignore[union-attr]
                yield piece

    async def _inflated(self, pieces: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
        """In pieces of bounded size, however much the body was compressed."""
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either gzip's header or zlib's
        async for piece in pieces:
            full = False  # output may be pending even when all input has been taken
            while piece or (full and not inflater.eof):
                if inflater.eof:  # gzip may have several members
                    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
                try:
                    inflated = inflater.decompress(piece, _INFLATE_BYTES)
                except zlib.error as error:
                    raise OSError(f"{self.label}: cannot inflate the reply: {error}") from None
                yield inflated
                full = len(inflated) == _INFLATE_BYTES
                piece = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                await anyio.lowlevel.checkpoint()
        if not inflater.eof:
            raise TransientError("the compressed reply ended early")

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()


async def _close(response: "httpx.Response") -> None:
    with anyio.CancelScope(shield=True):
        await response.aclose()
