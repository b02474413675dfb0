"""URLs as text, and what the caller says about reaching them. Any of it may be secret.

An http(s) URL is percent-encoded, and may have a query. In the others the path is literal, as it
is to the stores' own tools.
"""

import math
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import quote as escape
from urllib.parse import unquote

from ..._core import listing, quote, quote_path, whole_number

WEB = ("http", "https")
HUB = "hf"
BUCKETS = ("s3", "gs", "az")

_WEB_PARTS = re.compile(r"([^:]*://[^/?#]*)([^?#]*)(\?[^#]*)?")
_LITERAL_PARTS = re.compile(r"([^:]*://[^/]*)(.*)()", re.DOTALL)
_HOST = re.compile(r"(\[[^\]]*\]|[^:]*)(:\d*)?")


def url_scheme(url: str) -> str:
    return url.partition("://")[0].lower()


def split_url(url: str) -> tuple[str, str, str]:
    """The scheme with the authority, the path with its first slash, and the query with its `?`."""
    parts = (_WEB_PARTS if url_scheme(url) in WEB else _LITERAL_PARTS).match(url)
    if parts is None:
        raise ValueError("expected a URL")
    return parts[1], parts[2], parts[3] or ""


def url_label(url: str) -> str:
    """How messages name `url`: quoted, and without the parts that may hold a credential."""
    root, path, _ = split_url(re.split("[?#]", url, maxsplit=1)[0])
    host = root.partition("://")[2].rpartition("@")[2]
    if not _HOST.fullmatch(host):  # a password with a bare slash in it looks like this
        host, path = "...", ""
    return quote_path(f"{url_scheme(url)}://{host}{path}")


def url_file_name(url: str) -> str:
    """The path, whose suffix may name a format."""
    path = split_url(url)[1]
    return unquote(path) if url_scheme(url) in WEB else path


_SIGNATURE = re.compile(r"sig|(x-\w+-)?signature|hmac", re.IGNORECASE)
_SIGNING = re.compile(
    r"x-(amz|goog|oss)-.*|(aws|oss)accesskeyid|googleaccessid|key-?(pair-id|name)|policy"
    r"|exp(ires|iry)?|nonce|timestamp|s(e|t|p|v|r|s|rt|pr|ip)|sk(oid|tid|t|e|s|v)",
    re.IGNORECASE,
)
"""What goes with a signature, for S3, GCS, Azure and the CDNs."""
_TICKET = re.compile(r"(access_|__)?token(__)?|jwt|hdnts|verify|auth_key", re.IGNORECASE)


def unsigned(url: str, *, redirected: bool = False) -> str:
    """Without what only grants access for a while. The rest of a query may choose the object.

    So may a token that the caller gave, but a server that redirects makes a new one each time.
    """
    root, path, query = split_url(url)
    pairs = [(each.partition("=")[0], each) for each in query[1:].split("&")]
    proofs = (_SIGNATURE, _TICKET) if redirected else (_SIGNATURE,)
    if any(proof.fullmatch(name) for proof in proofs for name, _ in pairs):
        pairs = [p for p in pairs if not any(each.fullmatch(p[0]) for each in (*proofs, _SIGNING))]
    return f"{root}{path}?{'&'.join(each for _, each in pairs)}"


def sibling_url(url: str, relative: str) -> str:
    """The URL of the file at the plain path `relative`, beside `url`. The query is kept."""
    if {"", ".", ".."} & set(relative.split("/")):
        raise ValueError(f"{url_label(url)}: {quote(relative)} is not a path inside its folder")
    root, path, query = split_url(url)
    if url_scheme(url) in WEB:
        relative = escape(relative, errors="surrogateescape")
    return f"{root}{path.rpartition('/')[0]}/{relative}{query}"


_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")
_OWN_HEADERS = ("range", "if-range", "accept-encoding", "content-length", "transfer-encoding")


@dataclass(eq=False)
class Job:
    """What all the objects that one call or one epoch opens have in common.

    Attributes:
        since: In nanoseconds since 1970. It evicts no block that has been used since then.
        crowded_at: When it found that the cache had no more room for it, if it has.
        commits: The commit that each branch on the Hub stood at when it was first asked for.
    """

    since: int = field(default_factory=time.time_ns)
    crowded_at: int | None = None
    commits: dict[tuple[str, ...], str] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Access:
    """The `headers=` and `storage_options=` of a call. Only an empty one can be pickled."""

    headers: Mapping[str, str] | None = None
    storage_options: Mapping[str, Any] | None = None
    job: Job = field(default_factory=Job, init=False, compare=False)

    def __repr__(self) -> str:
        given = (f"{name}=..." for name in ("headers", "storage_options") if getattr(self, name))
        return f"Access({', '.join(given)})"

    def copy(self) -> Self:
        """The caller may go on to change theirs."""
        headers = _copied(self.headers, "headers")
        return type(self)(headers, _copied(self.storage_options, "storage_options"))

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        if self.headers or self.storage_options:
            raise TypeError("headers and storage_options may hold credentials, and are not pickled")
        return type(self), ()


def _copied(given: Mapping[str, Any] | None, what: str) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a mapping, not {type(given).__name__}")
    if not all(isinstance(key, str) for key in given or ()):
        raise TypeError(f"the keys of {what} must be strings")
    return dict(given or {})


def checked_headers(given: Mapping[str, str] | None) -> dict[str, str]:
    """With names in lower case. An HTTP library would quote a bad value in its error."""
    headers = {}
    for name, value in _copied(given, "headers").items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError("a header's name has a character that HTTP does not allow there")
        if not isinstance(value, str):
            raise TypeError(f"header {quote(name)} must be a string, not {type(value).__name__}")
        if not _HEADER_VALUE.fullmatch(value):
            raise ValueError(f"header {quote(name)} has a line break, or is not printable ASCII")
        if name.lower() in _OWN_HEADERS:
            raise ValueError(f"header {quote(name)} is set by the library, and cannot be given")
        headers[name.lower()] = value.strip()
    return headers


_COMMON_OPTIONS = ("timeout", "retries", "cache_dir", "cache_max_bytes")
_CACHE_BYTES = 32 << 30


@dataclass(frozen=True, repr=False)
class RemoteOptions:
    """A checked copy of an `Access`.

    Attributes:
        timeout: The seconds for which a server may be silent.
        retries: How many failures in a row are followed by another attempt.
        cache_dir, cache_max_bytes: Where what is read is kept, if anywhere, and how much of it.
        rest: The storage options that only some kinds of URL understand.
    """

    headers: dict[str, str]
    timeout: float
    retries: int
    rest: dict[str, Any]
    cache_dir: str | None = None
    cache_max_bytes: int = _CACHE_BYTES
    job: Job = field(default_factory=Job)

    @classmethod
    def of(cls, access: Access) -> Self:
        rest = _copied(access.storage_options, "storage_options")
        timeout, retries = rest.pop("timeout", 30.0), rest.pop("retries", 5)
        if not isinstance(timeout, (int, float)) or not isinstance(retries, int):
            raise TypeError("in storage_options, timeout is a number and retries an integer")
        if not 0 < timeout < math.inf or retries < 0:
            raise ValueError(
                "in storage_options, timeout must be positive and finite, and retries at least 0; "
                f"found {timeout} and {retries}"
            )
        folder, most = rest.pop("cache_dir", None), rest.pop("cache_max_bytes", None)
        if not isinstance(folder, (str, os.PathLike, type(None))):
            raise TypeError(f"cache_dir must be a path, not {type(folder).__name__}")
        if folder is None and most is not None:
            raise ValueError("in storage_options, cache_max_bytes needs a cache_dir")
        most = _CACHE_BYTES if most is None else whole_number("cache_max_bytes", most, least=0)
        folder = None if folder is None else os.fsdecode(folder)
        return cls(
            checked_headers(access.headers), timeout, retries, rest, folder, most, access.job
        )

    def allow(self, label: str, *known: str) -> None:
        if unknown := [key for key in self.rest if key not in known]:
            raise ValueError(
                f"{label}: unknown storage_options {listing(unknown)}; "
                f"this kind of URL takes {listing([*_COMMON_OPTIONS, *known])}"
            )
