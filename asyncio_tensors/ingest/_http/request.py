"""What a handler is told of its HTTP request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """An HTTP request, as the `request` of a handler's `Message`.

    Attributes:
        model, version: Those in the path, or None.
        path: Below where the app is mounted.
        headers: With their names in lower case.
        parameters: Those of a KServe request, or else of the URL's query.
        reply_headers: What the handler puts here is sent with the response.
    """

    model: str | None
    version: str | None
    path: str
    headers: Mapping[str, str] = field(repr=False)
    parameters: Mapping[str, Any]
    reply_headers: dict[str, str] = field(default_factory=dict)
