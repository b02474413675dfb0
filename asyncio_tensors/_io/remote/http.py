"""An object on a web server or the Hugging Face Hub: where to ask, how, and what a reply means."""

import base64
import errno
import re
import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from typing import TYPE_CHECKING
from urllib.parse import unquote

import anyio.lowlevel

from ..._core import quote, require
from .connections import Connections, drop
from .download import Origin, Reply, TransientError, Version, changed, not_found, refused
from .urls import WEB, RemoteOptions, checked_headers, url_label

if TYPE_CHECKING:
    import httpx

_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_TRANSIENT = (408, 425, 429, 500, 502, 503, 504)
_EXPIRED = (400, 401, 403, 404, 410)
_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,19})-(\d{1,19})/(\d{1,19}|\*)", re.IGNORECASE)
_INFLATE_BYTES = 256 << 10
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def _parsed(text: str, base: "httpx.URL | None" = None) -> "httpx.URL | None":
    import httpx

    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text) if base is None else base.join(text)
        if url.scheme in WEB and url.host and 0 <= (url.port or 0) < 1 << 16:
            return url
    return None


def _retry_after(value: str) -> float:
    from email.utils import parsedate_to_datetime  # httpx has imported it

    with suppress(ValueError, OverflowError):
        if value.isdigit():
            return int(value)
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0


def _failure(label: str, response: "httpx.Response") -> Exception:
    status = response.status_code
    why = f"the server answered {status}"
    with suppress(ValueError):  # its own phrase and body might echo the request
        why += f" {HTTPStatus(status).phrase}"
    if status in _TRANSIENT:
        return TransientError(why, OSError, _retry_after(response.headers.get("retry-after", "")))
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
    """Headers, and the URL's own user and password, go only to the URL's scheme, host and port."""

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

    def _trusts(self, url: "httpx.URL") -> bool:
        first = self._first
        upgraded = url.scheme == "https" and url.port is None  # None is a scheme's standard port
        same = (url.host, url.port) == (first.host, first.port)
        return same and (url.scheme == first.scheme or upgraded)

    async def _follow(self, url: "httpx.URL", span: tuple[int, int] | None) -> "httpx.Response":
        common = {"accept": "*/*", "accept-encoding": "identity", "user-agent": "asyncio_tensors"}
        if span is not None:
            common["range"] = f"bytes={span[0]}-{span[1] - 1}"
        for _ in range(_MAX_REDIRECTS + 1):
            headers = common | self._headers if self._trusts(url) else common
            response = await self._connections.get(url, headers)
            if response.status_code not in _REDIRECTS or "location" not in response.headers:
                if response.is_success:
                    self._latest = url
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
            response = await self._follow(self._first, span)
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
        """None if no range will do, and the whole object must be asked for."""
        status, headers = response.status_code, response.headers
        if status == 416 and span is not None:
            if pinned is not None and pinned.size:
                raise changed(self.label, f"it no longer has {pinned.size:,} bytes")
            return None  # it is empty
        if status != 200 and (status != 206 or span is None):
            raise _failure(self.label, response)
        tag = headers.get("etag") or headers.get("last-modified")
        coding = headers.get("content-encoding", "").lower() or "identity"
        length = headers.get("content-length") if "transfer-encoding" not in headers else None
        pieces = self._connections.body(response)
        if status == 200:
            size = int(length) if length is not None and coding == "identity" else None
            if coding in ("gzip", "x-gzip", "deflate"):
                pieces = _inflated(self.label, pieces)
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

    async def aclose(self) -> None:
        await self._connections.aclose()


_PATH = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?+(?P<repo>[^/@:]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)


def hub_origin(url: str, options: RemoteOptions) -> Origin:
    """This blocks."""
    label = url_label(url)
    options.allow(label, "token", "endpoint")
    parts = _PATH.fullmatch(url.partition("://")[2])
    if parts is None or {".", ".."} & set(unquote(url).split("/")):
        raise ValueError(f"{label}: expected hf://[datasets/]owner/repo[@revision]/file")
    if not parts["file"] or parts["file"].endswith("/"):
        raise IsADirectoryError(errno.EISDIR, f"{label} is a folder")
    hub = require("huggingface_hub", "hf", f"reading {label}")
    require("httpx", "hf", f"reading {label}")
    if require("huggingface_hub.constants", "hf", label).HF_HUB_OFFLINE:
        raise ConnectionError(f"{label}: HF_HUB_OFFLINE is set")
    endpoint = options.rest.get("endpoint")
    address = hub.hf_hub_url(
        parts["repo"],
        parts["file"],
        repo_type=parts["kind"],
        revision=parts["revision"] and unquote(parts["revision"]),
        endpoint=endpoint and endpoint.rstrip("/"),
    )
    utilities = require("huggingface_hub.utils", "hf", label)
    token = utilities.get_token_to_send(options.rest.get("token"))
    headers = checked_headers({"authorization": f"Bearer {token}"} if token else None)
    return HttpOrigin(address, replace(options, headers=headers | options.headers, rest={}), label)
