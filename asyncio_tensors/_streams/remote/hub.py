"""A file on the Hugging Face Hub: huggingface_hub gives its address and the user's token."""

import errno
import re
from dataclasses import replace
from urllib.parse import unquote

from ..._core.extras import require
from . import urls
from .access import Options, checked_headers
from .download import Origin
from .http import HttpOrigin

_PATH = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?+(?P<repo>[^/@:]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)


def hub_origin(url: str, options: Options) -> Origin:
    """This blocks."""
    label = urls.label(url)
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
