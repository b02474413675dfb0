"""TLS over a wire. One lock guards the TLS state, and is never held across a wait."""

import socket
import ssl
import threading
from contextlib import suppress

from ..._runtime import Proactor, pace
from .._bounds import TimeoutPolicy
from .._faults import PeerGoneError
from .connection import Connection

_RECEIVE_BYTES = 64 << 10
_ENCRYPT_BYTES = 256 << 10
_RECORD_BYTES = 16 << 10


def check_context(context: object) -> None:
    if context is not None and not isinstance(context, ssl.SSLContext):
        raise TypeError(f"ssl must be an ssl.SSLContext, not {type(context).__name__}")


class TlsConnection(Connection):
    """It is the server's side if there is no `hostname`."""

    watchable = False  # input may lie in the TLS state

    def __init__(
        self,
        sock: socket.socket,
        label: str,
        timeouts: TimeoutPolicy,
        proactor: Proactor,
        context: ssl.SSLContext,
        hostname: str | None,
    ) -> None:
        super().__init__(sock, label, timeouts, proactor)
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._server = hostname is None
        self._tls = context.wrap_bio(self._in, self._out, self._server, hostname)
        self._lock = threading.Lock()
        self._raw = memoryview(bytearray(_RECEIVE_BYTES))
        self._ended = False

    def _broken(self, error: ssl.SSLError) -> OSError:
        return PeerGoneError(f"{self.label}: TLS failed: {error}") if self._server else error

    async def _feed(self) -> bool:
        count = await super().receive(self._raw)
        with self._lock:
            self._in.write(self._raw[:count])
        return count > 0

    async def _flush(self) -> None:
        with self._lock:
            data = self._out.read()
        if data:
            await super().send([memoryview(data)])

    async def shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                if not await self._feed():
                    raise PeerGoneError(f"{self.label} left during the TLS handshake") from None
            except ssl.SSLError as error:
                with suppress(OSError):
                    await self._flush()  # the alert that says why
                raise self._broken(error) from None
            else:
                return await self._flush()

    def available(self) -> int:
        with self._lock:
            return self._tls.pending()

    async def receive(self, *views: memoryview) -> int:
        view, done = views[0], 0
        while done < len(view):
            rest = view[done : done + _RECORD_BYTES]
            try:
                with self._lock:
                    count: int = self._tls.read(len(rest), rest)  # type: ignore[assignment]
            except ssl.SSLZeroReturnError:
                break
            except ssl.SSLWantReadError:
                # Most clients close without notice. A record that is cut short is still found.
                if done or not await self._feed():
                    break
            except ssl.SSLError as error:
                if done:
                    break
                raise self._broken(error) from None
            else:
                if not count:
                    break
                done += count
        return done

    def send_now(self, views: list[memoryview]) -> int:
        return 0  # what is encrypted cannot be taken back if the socket has no room

    async def send(self, views: list[memoryview]) -> None:
        for view in views:
            for start in range(0, len(view), _ENCRYPT_BYTES):
                try:
                    with self._lock:
                        self._tls.write(view[start : start + _ENCRYPT_BYTES])
                except ssl.SSLError as error:
                    raise self._broken(error) from None
                if self._out.pending >= _ENCRYPT_BYTES:
                    await self._flush()
                    await pace()
        await self._flush()

    async def send_end(self) -> None:
        with self._lock:
            # Shutting down also reads, and fails on any data that it finds: so it must find none.
            if not self._ended and not self._tls.pending():
                unread = self._in.read()
                with suppress(ssl.SSLError):
                    self._tls.unwrap()
                self._in.write(unread)
            self._ended = True
        with suppress(OSError):
            await self._flush()
        await super().send_end()
