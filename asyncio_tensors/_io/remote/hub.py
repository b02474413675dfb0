"""A file on the Hugging Face Hub. huggingface_hub knows its addresses, tokens and rate limits.

All the files of one call come from one commit, even if their branch moves.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote as escape
from urllib.parse import unquote

from ..._core import require
from .http import HttpOrigin
from .urls import RemoteOptions, checked_headers, url_label

if TYPE_CHECKING:
    import httpx

_LONGEST_WINDOW_SECONDS = 300
_MAX_LINKS = 8
_COMMIT = re.compile("[0-9a-f]{40}")


def _parsed(hub: Any, url: str, label: str) -> Any:
    try:
        if not {".", ".."} & set(unquote(url).split("/")):
            return hub.parse_hf_uri("hf://" + url.partition("://")[2])
    except ValueError:
        pass
    raise ValueError(
        f"{label}: expected hf://[datasets/]owner/repo[@revision]/file or hf://buckets/owner/name/file"
    )


def _branch(uri: Any) -> tuple[str, ...]:
    return uri.type, uri.id, uri.revision or "main"


def _revision(uri: Any, options: RemoteOptions) -> str | None:
    """All the files of one call come from one commit, even if their branch moves meanwhile."""
    revision: str | None = options.job.commits.get(_branch(uri), uri.revision)
    return revision


def _pin(uri: Any, options: RemoteOptions, commit: str | None) -> None:
    if commit is not None and _COMMIT.fullmatch(commit):
        options.job.commits.setdefault(_branch(uri), commit)


def _link_names(path: str) -> Iterator[str]:
    """A snapshot's file links to a blob named by its ETag, and that may link to a shared store."""
    with suppress(OSError):
        for _ in range(_MAX_LINKS):
            path = os.path.join(os.path.dirname(path), os.readlink(path))
            yield os.path.basename(path)


def cached_path(url: str, options: RemoteOptions) -> str | None:
    """The file in Hugging Face's own cache, unless the Hub has another version. This blocks."""
    label = url_label(url)
    hub = require("huggingface_hub", "hf", f"reading {label}")
    uri = _parsed(hub, url, label)
    if uri.is_bucket or not uri.path_in_repo:
        return None
    place = {"repo_id": uri.id, "filename": uri.path_in_repo, "repo_type": uri.type}

    def cached(revision: str | None) -> str | None:
        path = hub.try_to_load_from_cache(**place, revision=revision)
        return path if isinstance(path, str) else None

    revision = _revision(uri, options)
    if _COMMIT.fullmatch(revision or "") and (path := cached(revision)):
        return path
    offline = require("huggingface_hub.constants", "hf", label).HF_HUB_OFFLINE
    if (path := cached(uri.revision)) is None or offline:
        return path
    address = hub.hf_hub_url(**place, revision=revision, endpoint=options.rest.get("endpoint"))
    try:
        current = hub.get_hf_file_metadata(
            address,
            token=options.rest.get("token"),
            timeout=options.timeout,
            headers=options.headers,
            endpoint=options.rest.get("endpoint"),
        )
    except Exception as error:  # its HTTP library, and so its errors, vary by version
        status = getattr(getattr(error, "response", None), "status_code", 500)
        if status < 500 and status != 429:  # the download will say why
            return None
        # As for Hugging Face's own loaders, an outage leaves the branch where it was last seen.
        _pin(uri, options, Path(path).parents[uri.path_in_repo.count("/")].name)
        return cached(_revision(uri, options))
    _pin(uri, options, current.commit_hash)
    if current.etag in _link_names(path):
        return path
    return cached(current.commit_hash) if current.commit_hash else None


class HubOrigin(HttpOrigin):
    def __init__(self, url: str, options: RemoteOptions) -> None:
        label = url_label(url)
        options.allow(label, "token", "endpoint")
        hub = require("huggingface_hub", "hf", f"reading {label}")
        require("httpx", "hf", f"reading {label}")
        uri = self._uri = _parsed(hub, url, label)
        if not uri.path_in_repo or url.endswith("/"):
            raise IsADirectoryError(errno.EISDIR, f"{label} is a folder")
        constants = require("huggingface_hub.constants", "hf", label)
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError(f"{label}: HF_HUB_OFFLINE is set, and the file is not cached")
        endpoint = (options.rest.get("endpoint") or constants.ENDPOINT).rstrip("/")
        if uri.is_bucket:
            address = f"{endpoint}/buckets/{uri.id}/resolve/{escape(uri.path_in_repo)}"
        else:
            address = hub.hf_hub_url(
                uri.id,
                uri.path_in_repo,
                repo_type=uri.type,
                revision=_revision(uri, options),
                endpoint=endpoint,
            )
        utilities = require("huggingface_hub.utils", "hf", label)
        self._rate_limit = utilities.parse_ratelimit_headers
        token = utilities.get_token_to_send(options.rest.get("token"))
        headers = checked_headers({"authorization": f"Bearer {token}"} if token else None)
        super().__init__(
            address, replace(options, headers=headers | options.headers, rest={}), label
        )

    def _pause(self, headers: "httpx.Headers") -> float:
        limit = self._rate_limit(headers)
        if limit is None or limit.remaining:
            return super()._pause(headers)
        return float(min(limit.reset_in_seconds, _LONGEST_WINDOW_SECONDS) + 1)  # it is rounded down

    def _note(self, url: "httpx.URL", headers: "httpx.Headers") -> None:
        if self._trusts(url) and not self._uri.is_bucket:
            _pin(self._uri, self.options, headers.get("x-repo-commit"))

    def _may_sign(self, url: "httpx.URL") -> bool:
        if self._answered and url == self._latest:
            return False
        return url == self._first or (self._trusts(url) and "/resolve/" in url.path)
