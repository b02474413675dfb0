"""What the caller says about reaching a URL. Any of it may be secret."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ..._core import listing, quote

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")
_OWN_HEADERS = ("range", "if-range", "accept-encoding", "content-length", "transfer-encoding")


@dataclass(frozen=True, repr=False)
class Access:
    """The `headers=` and `storage_options=` of a call. Only an empty one can be pickled."""

    headers: Mapping[str, str] | None = None
    storage_options: Mapping[str, Any] | None = None

    def __repr__(self) -> str:
        given = (f"{name}=..." for name, value in vars(self).items() if value)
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


@dataclass(frozen=True, repr=False)
class RemoteOptions:
    """A checked copy of an `Access`.

    Attributes:
        timeout: The seconds for which a server may be silent.
        retries: How many failures in a row are followed by another attempt.
        rest: The storage options that only some kinds of URL understand.
    """

    headers: dict[str, str]
    timeout: float
    retries: int
    rest: dict[str, Any]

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
        return cls(checked_headers(access.headers), timeout, retries, rest)

    def allow(self, label: str, *known: str) -> None:
        if unknown := [key for key in self.rest if key not in known]:
            raise ValueError(
                f"{label}: unknown storage_options {listing(unknown)}; "
                f"this kind of URL takes {listing(['timeout', 'retries', *known])}"
            )
