"""An object on a web server: where to ask, how, and what a reply means."""

import base64
import hashlib
import re
import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING

import anyio
import anyio.lowlevel

from ..._core import quote
from . import download
from .connections import Connections, drop
from .download import Origin, Reply, TransientError, Version, changed, not_found, refused
from .urls import WEB, RemoteOptions, split_url, unsigned, url_label

if TYPE_CHECKING:
    import httpx

_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_TRANSIENT = (408, 425, 429, 500, 502, 503, 504)
_EXPIRED = (400, 401, 403, 404, 410)
_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,19})-(\d{1,19})/(\d{1,19}|\*)", re.IGNORECASE)
_INFLATED = ("gzip", "x-gzip", "deflate")
_CODINGS = (*_INFLATED, "br", "zstd", "compress", "x-compress")
"""As httpx does, any other Content-Encoding is ignored: it is a label, such as aws-chunked."""
_INFLATE_BYTES = 256 << 10
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def _parsed(text: str, base: "httpx.URL | None" = None) -> "httpx.URL | None":
    import httpx

    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text) if base is None else base.join(text)
        if url.scheme in WEB and url.host and 0 <= (url.port or 0) < 1 << 16:
            return url
    return None


def _timestamp(date: str | None) -> float | None:
    from email.utils import mktime_tz, parsedate_tz  # httpx has imported them

    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(date):
            return mktime_tz(parts)
    return None


def _version(size: int | None, tag: str | None, date: str | None, target: str) -> Version:
    """Many servers make an ETag of the date and the size, which two `target`s may well share."""
    if not target or (tag is not None and f"{size or 0:x}" not in tag.strip('"').split("-")):
        return Version(size, tag, date)
    _, path, query = split_url(target)  # a mirror will do
    return Version(size, tag, date, hashlib.sha256(f"{path}{query}".encode()).hexdigest())


def _failure(label: str, response: "httpx.Response", pause: float) -> Exception:
    status = response.status_code
    why = f"the server answered {status}"
    with suppress(ValueError):  # its own phrase and body might echo the request
        why += f" {HTTPStatus(status).phrase}"
    if status in _TRANSIENT:
        return TransientError(why, OSError, pause)
    if status in (404, 410):
        return not_found(label, why)
    if status in (401, 403, 407):
        return refused(label, why)
    return OSError(f"{label}: {why}")


async def _inflated(label: str, pieces: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """In pieces of bounded size, however much the body was compressed."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    async for piece in pieces:
        full = False  # output may be pending even when all input has been taken
        while piece or (full and not inflater.eof):
            if inflater.eof:  # gzip may have several members
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                inflated = inflater.decompress(piece, _INFLATE_BYTES)
            except zlib.error as error:
                raise OSError(f"{label}: cannot inflate the reply: {error}") from None
            yield inflated
            full = len(inflated) == _INFLATE_BYTES
            piece = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            await anyio.lowlevel.checkpoint()
    if not inflater.eof:
        raise TransientError("the compressed reply ended early")


class HttpOrigin(Origin):
    """An object on a web server.

    Headers, and the URL's own user and password, go only to the URL's scheme, host and port.
    """

    def __init__(self, url: str, options: RemoteOptions, label: str | None = None) -> None:
        super().__init__(label or url_label(url), options)
        options.allow(self.label)
        self._connections = Connections(self.label, options.timeout)
        given = _parsed(url)
        if given is None:
            raise ValueError(f"{self.label} is not a valid URL")
        self._headers = dict(options.headers)
        if given.userinfo:
            pair = base64.b64encode(f"{given.username}:{given.password}".encode()).decode()
            self._headers.setdefault("authorization", f"Basic {pair}")
        self._first = self._latest = given.copy_with(userinfo=b"")
        self._resolving = anyio.Lock()
        self._answered = False

    def _trusts(self, url: "httpx.URL") -> bool:
        first = self._first
        upgraded = url.scheme == "https" and url.port is None  # None is a scheme's standard port
        same = (url.host, url.port) == (first.host, first.port)
        return same and (url.scheme == first.scheme or upgraded)

    def _pause(self, headers: "httpx.Headers") -> float:
        """How long the server asks to be left alone."""
        asked = headers.get("retry-after", "")
        seconds = int(asked[:9]) if asked.isdecimal() else (_timestamp(asked) or 0) - time.time()
        return min(seconds, download.LONGEST_PAUSE_SECONDS)

    def _note(self, url: "httpx.URL", headers: "httpx.Headers") -> None:
        """Called for each response, a redirect too."""

    def _may_sign(self, url: "httpx.URL") -> bool:
        """Whether `url` is likely to redirect. It may sign its target for the range it sees."""
        return url == self._first != self._latest

    async def _follow(self, url: "httpx.URL", span: tuple[int, int] | None) -> "httpx.Response":
        direct = False
        for _ in range(_MAX_REDIRECTS + 1):
            headers = {
                "accept": "*/*",
                "accept-encoding": "identity",
                "user-agent": "asyncio_tensors",
            }
            if span is not None and (direct or not self._may_sign(url)):
                headers["range"] = f"bytes={span[0]}-{span[1] - 1}"
            headers |= self._headers if self._trusts(url) else {}
            response = await self._connections.get(url, headers)
            self._note(url, response.headers)
            if response.status_code not in _REDIRECTS or "location" not in response.headers:
                if response.is_success:
                    self._latest, self._answered = url, True
                    if span is not None and "range" not in headers:  # it has the object after all
                        await drop(response)
                        direct = True
                        continue
                return response
            await drop(response)
            target = _parsed(response.headers["location"], url)
            if target is None:
                raise OSError(f"{self.label}: the server redirects to what is not an http(s) URL")
            if (url.scheme, target.scheme) == ("https", "http"):
                raise OSError(f"{self.label}: the server redirects from https to plain http")
            url = target
        raise OSError(f"{self.label}: the server redirects more than {_MAX_REDIRECTS} times")

    async def get(self, span: tuple[int, int] | None, pinned: Version | None) -> Reply:
        latest = self._latest
        response = await self._follow(latest, span)
        if response.status_code in _EXPIRED and latest != self._first:
            await drop(response)  # where it redirected to may have been signed for a while only
            async with self._resolving:  # the first request to find that out does so for all
                again = self._first if self._latest == latest else self._latest
                response = await self._follow(again, span)
        try:
            reply = self._reply(response, span, pinned)
        except BaseException:
            await drop(response)
            raise
        if reply is None:
            await drop(response)
            return await self.get(None, pinned)
        return reply

    def _reply(
        self, response: "httpx.Response", span: tuple[int, int] | None, pinned: Version | None
    ) -> Reply | None:
        """What a response holds.

        None if no range will do, and the whole object must be asked for.
        """
        status, headers = response.status_code, response.headers
        if status == 416 and span is not None:
            if pinned is not None and pinned.size:
                raise changed(self.label, f"it no longer has {pinned.size:,} bytes")
            return None  # it is empty
        if status != 200 and (status != 206 or span is None):
            raise _failure(self.label, response, self._pause(headers))
        tag, date = headers.get("etag", ""), headers.get("last-modified")
        validators, modified = (tag.removeprefix("W/") or None, date or None), _timestamp(date)
        now = _timestamp(headers.get("date")) or int(time.time())
        target = "" if response.url == self._first else unsigned(str(response.url), redirected=True)
        reply = partial(
            Reply,
            identity=f"{target}\0{sorted(self._headers.items())}",
            release=response.aclose,
            strong=not tag.startswith("W/"),
            modified=modified,
            recent=modified is not None and abs(now - modified) <= 1,
        )
        labels = map(str.lower, headers.get_list("content-encoding", split_commas=True))
        coding = ", ".join(each for each in labels if each in _CODINGS) or "identity"
        length = headers.get("content-length") if "transfer-encoding" not in headers else None
        pieces = self._connections.body(response)
        if status == 200:
            size = int(length) if length is not None and coding == "identity" else None
            if coding in _INFLATED:
                pieces = _inflated(self.label, pieces)
            elif coding != "identity":
                raise OSError(f"{self.label}: cannot decode the Content-Encoding {quote(coding)}")
            return reply(_version(size, *validators, target), 0, size, False, pieces)
        found = _CONTENT_RANGE.fullmatch(described := headers.get("content-range", ""))
        if coding != "identity" or (found is not None and found[3] == "*"):
            return None
        if found is not None:
            start, stop, size = int(found[1]), int(found[2]) + 1, int(found[3])
            if start < stop <= size and (length is None or int(length) == stop - start):
                return reply(_version(size, *validators, target), start, stop, True, pieces)
        raise OSError(
            f"{self.label}: the server's Content-Range, {quote(described)}, "
            "is malformed or does not fit its reply"
        )

    async def aclose(self) -> None:
        await self._connections.aclose()
