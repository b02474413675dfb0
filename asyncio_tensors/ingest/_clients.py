"""Whom the current task is serving, for the stores, batchers and logs that a handler calls."""

from contextvars import ContextVar

from ._faults import NumberingError
from ._http.request import Headers, Request


class Client:
    """A connection, or a request while its handler runs.

    Attributes:
        label: How the log names it.
        exposed: It has come to a server that strangers can reach, so a store needs a token.
        gone: It has left. That shows only after `watch`.
        numbered: It has numbered its rows, and they are yet to be stored under that number.
    """

    label = ""
    exposed = gone = numbered = False
    request: Request | None = None

    @property
    def number_was_read(self) -> bool:
        headers = self.request and self.request.headers
        return isinstance(headers, Headers) and headers.number_was_read

    def watch(self) -> None:
        """Its work must wait, so it is worth knowing if it leaves."""


current_client: ContextVar[Client | None] = ContextVar("asyncio_tensors_client", default=None)


def check_numbering(*, numbered: bool) -> None:
    """Rows are about to be stored. Refuse those that a retry of this request would store again."""
    client = current_client.get()
    if client is not None and client.numbered:
        if not (numbered and client.number_was_read):
            raise NumberingError
        client.numbered = False
