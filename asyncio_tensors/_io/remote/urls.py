"""URLs as text.

An http(s) URL is percent-encoded, and may have a query. In the others the path is literal, as it
is to the stores' own tools.
"""

import re
from urllib.parse import quote as escape
from urllib.parse import unquote

from ..._core import quote, quote_path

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


def _joined(url: str, folder: str, relative: str) -> str:
    if {"", ".", ".."} & set(relative.split("/")):
        raise ValueError(f"{url_label(url)}: {quote(relative)} is not a path inside its folder")
    root, _, query = split_url(url)
    if url_scheme(url) in WEB:
        relative = escape(relative, errors="surrogateescape")
    return f"{root}{folder}/{relative}{query}"


def sibling_url(url: str, relative: str) -> str:
    """The URL of the file at the plain path `relative`, beside `url`. The query is kept."""
    return _joined(url, split_url(url)[1].rpartition("/")[0], relative)


def child_url(url: str, relative: str) -> str:
    """The URL of the file at the plain path `relative`, in the folder `url`. The query is kept."""
    return _joined(url, split_url(url)[1].rstrip("/"), relative)
