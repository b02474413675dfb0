"""What a handler is told of its HTTP request."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

_CREDENTIALS = (b"authorization", b"proxy-authorization", b"cookie")
_NUMBER = "tensor-sequence"


def text_of(value: bytes) -> str:
    """Some clients send UTF-8, and others Latin-1."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


def bearer(authorization: bytes) -> bytes:
    scheme, _, token = authorization.partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


class Headers(Mapping[str, str]):
    """A request's headers. Credentials are given only to whoever asks for them by name."""

    __slots__ = ("_fields", "number_was_read")

    def __init__(self, fields: dict[bytes, bytes]) -> None:
        self._fields = fields
        self.number_was_read = False

    def __getitem__(self, name: str) -> str:
        value = self._fields.get(name.encode()) if isinstance(name, str) else None
        if value is None:
            raise KeyError(name)
        self.number_was_read |= name == _NUMBER
        return text_of(value)

    def _listed(self) -> dict[str, str]:
        return {text_of(n): text_of(v) for n, v in self._fields.items() if n not in _CREDENTIALS}

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed())

    def __len__(self) -> int:
        return len(self._listed())

    def __repr__(self) -> str:
        return repr(self._listed())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._listed(),)


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """An HTTP request, as the `request` of a handler's `Message`.

    Attributes:
        model, version: Those in the path, or None.
        path: Below where the app is mounted.
        headers: With their names in lower case. `authorization`, `proxy-authorization` and `cookie`
            can be looked up, but are left out of iteration, copies, reprs and pickles.
        parameters: Those of a KServe request, or else of the URL's query.
        reply_headers: What the handler puts here is sent with the response.
    """

    model: str | None
    version: str | None
    path: str
    headers: Mapping[str, str] = field(repr=False)
    parameters: Mapping[str, Any]
    reply_headers: dict[str, str] = field(default_factory=dict)
