"""A file on the Hugging Face Hub. huggingface_hub knows its addresses, tokens and rate limits."""

import errno
import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import quote as escape
from urllib.parse import unquote

from ..._core import require
from .http import HttpOrigin
from .urls import RemoteOptions, checked_headers, url_label

if TYPE_CHECKING:
    import httpx

_LONGEST_WINDOW_SECONDS = 300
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


def cached_path(url: str, options: RemoteOptions) -> str | None:
    """The file in Hugging Face's own cache, unless the Hub has another version. This blocks."""
    label = url_label(url)
    hub = require("huggingface_hub", "hf", f"reading {label}")
    uri = _parsed(hub, url, label)
    if uri.is_bucket or not uri.path_in_repo:
        return None
    place = {"repo_id": uri.id, "filename": uri.path_in_repo, "repo_type": uri.type}
    if not isinstance(path := hub.try_to_load_from_cache(**place, revision=uri.revision), str):
        return None
    offline = require("huggingface_hub.constants", "hf", label).HF_HUB_OFFLINE
    if offline or _COMMIT.fullmatch(uri.revision or ""):
        return path
    endpoint = options.rest.get("endpoint")
    try:
        current = hub.get_hf_file_metadata(
            hub.hf_hub_url(**place, revision=uri.revision, endpoint=endpoint),
            token=options.rest.get("token"),
            timeout=options.timeout,
            headers=options.headers,
            endpoint=endpoint,
        )
    except Exception as error:  # which HTTP library it uses, and so its errors, varies by version
        status = getattr(getattr(error, "response", None), "status_code", 500)
        return path if status >= 500 or status == 429 else None
    if os.path.basename(os.path.realpath(path)) == current.etag:
        return path
    same = hub.try_to_load_from_cache(**place, revision=current.commit_hash)
    return same if current.commit_hash and isinstance(same, str) else None


class HubOrigin(HttpOrigin):
    def __init__(self, url: str, options: RemoteOptions) -> None:
        label = url_label(url)
        options.allow(label, "token", "endpoint")
        hub = require("huggingface_hub", "hf", f"reading {label}")
        require("httpx", "hf", f"reading {label}")
        uri = _parsed(hub, url, label)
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
                revision=uri.revision,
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

    def _may_sign(self, url: "httpx.URL") -> bool:
        if self._answered and url == self._latest:
            return False
        return url == self._first or (self._trusts(url) and "/resolve/" in url.path)
