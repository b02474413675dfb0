"""A file on the Hugging Face Hub. huggingface_hub knows its addresses, tokens and rate limits."""

import errno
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


def _parsed(hub: Any, url: str, label: str) -> Any:
    try:
        if not {".", ".."} & set(unquote(url).split("/")):
            return hub.parse_hf_uri("hf://" + url.partition("://")[2])
    except ValueError:
        pass
    raise ValueError(
        f"{label}: expected hf://[datasets/]owner/repo[@revision]/file or hf://buckets/owner/name/file"
    )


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
            raise ConnectionError(f"{label}: HF_HUB_OFFLINE is set")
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
