"""`serve`: a `ShardWriter` behind `asgi_app` under uvicorn, and behind a port for producers."""

import logging
import os
import socket
import ssl
import sys
from argparse import Namespace
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import uvicorn

from .._api import Operation
from .._core import TensorIOError, TensorSpec, quote, quote_path
from .._formats import row_dtype
from .._reading import Message
from .._runtime import Place, block_on, spawn, wait_detached, wait_shielded
from ..ingest import Metrics, ShardWriter, asgi_app, serve, store
from ..ingest._access import check_protected
from ..ingest._columns import fit_rows
from . import terminal
from .arguments import TOKEN_VARIABLE
from .logs import logged
from .process import explain

_GRACE_SECONDS = 5
_LOG_LEVELS = {"asyncio_tensors.ingest": logging.INFO, "uvicorn": logging.WARNING}


def _token(options: Namespace) -> str | None:
    """The token, from a file or the environment. Any user could read it as an argument."""
    if options.token_file is not None:
        origin = quote_path(options.token_file)
        data = sys.stdin.buffer.read() if origin == "'-'" else Path(options.token_file).read_bytes()
        token = data.decode("utf-8-sig", "replace").strip()
    elif TOKEN_VARIABLE in os.environ and not options.no_token:
        origin, token = TOKEN_VARIABLE, os.environ[TOKEN_VARIABLE].strip()
    else:
        return None
    if not (token and token.isascii() and token.isprintable()):
        raise ValueError(f"the token in {origin} must be one line of ASCII text, and not empty")
    return token


def _address(options: Namespace, token: str | None) -> tuple[socket.AddressFamily, Any]:
    """The name is resolved once, so that the address that is judged is the one that is used."""
    host = options.host.removeprefix("[").removesuffix("]") or "0.0.0.0"
    try:
        found = socket.getaddrinfo(host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--host {quote(host)}: {explain(error)}") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not options.insecure:
        advice = f"set {TOKEN_VARIABLE}, or pass --token-file", "pass --tls-cert", "--insecure"
        tls = options.tls_cert is not None
        check_protected(str(address[0]), token=token is not None, tls=tls, advice=advice)
    return family, address


def _url(address: Any, scheme: str) -> str:
    host, port = address[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _listen(family: socket.AddressFamily, address: Any, scheme: str) -> socket.socket:
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise OSError(f"cannot listen at {_url(address, scheme)}: {reason}") from None


def _tls(options: Namespace) -> ssl.SSLContext | None:
    if options.tls_cert is None:
        if options.tls_key is not None:
            raise ValueError("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key)
    except OSError as error:
        raise OSError(f"cannot use {quote_path(options.tls_cert)} for TLS: {error}") from None
    return context


class _Service:
    def __init__(self, options: Namespace, token: str | None) -> None:
        self._options, self._token = options, token
        self._tls = _tls(options)
        self._columns: list[TensorSpec] = options.column
        row_dtype(self._columns)  # which refuses what a shard cannot hold
        self.sink = ShardWriter(
            options.folder,
            specs=self._columns or None,
            max_shard_bytes=options.shard_size,
            max_shard_seconds=options.shard_time,
            retain_bytes=options.retain_size,
            retain_seconds=options.retain_time,
            backup=options.backup,
        )
        self._store = store(self.sink, token)
        self.failure: Exception | None = None

    async def _store_request(self, message: Message) -> None:
        if self._columns and fit_rows(first := self._columns[0], message[first.name])[1] is None:
            message.update({name: array[np.newaxis] for name, array in message.items()})  # one row
        await self._store(message)

    async def _open_sink(self, stack: AsyncExitStack) -> None:
        try:
            await stack.enter_async_context(self.sink)
        except ValueError as error:  # else every client would be blamed
            if isinstance(error, TensorIOError):
                raise
            raise ValueError(f"--column does not fit the rows in the folder: {error}") from None

    async def _stop(self, stack: AsyncExitStack) -> None:
        """A signal is no failure, so producers are drained and the backup is finished."""
        try:
            await stack.aclose()
        except (OSError, TensorIOError) as error:
            self.failure = error

    async def run(
        self, http: socket.socket, producers: socket.socket | None, greeting: str
    ) -> None:
        services: dict[str, Any] = {"log": self.sink}
        app = services["http"] = asgi_app(
            self._store_request,
            specs=self._columns or None,
            store=self._store,
            token=self._token,
            metrics=Metrics(services),
        )
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        config.load()
        config.ssl = self._tls
        server = uvicorn.Server(config)
        async with AsyncExitStack() as stack:
            await self._open_sink(stack)
            if producers is not None:
                services["producers"] = await stack.enter_async_context(
                    serve(
                        self._store,
                        sock=producers,
                        ssl=self._tls,
                        insecure=self._options.insecure,
                        drain_timeout=_GRACE_SECONDS,
                    )
                )
            terminal.show([greeting])
            serving = spawn(server.serve, [http])
            try:
                await wait_detached(serving)
            finally:  # the requests that have begun are answered first
                server.should_exit = True
                await wait_shielded(serving)
                await wait_shielded(spawn(self._stop, stack.pop_all()))


def run(options: Namespace) -> int:
    if options.folder == "-":
        raise ValueError("the shards need a folder, not standard output")
    token = _token(options)
    family, address = _address(options, token)
    service, folder = _Service(options, token), terminal.name(options.folder)
    web, own = ("http", "tcp") if options.tls_cert is None else ("https", "tls")
    with ExitStack() as stack:
        http, producers = stack.enter_context(_listen(family, address, web)), None
        access = "with a token" if token else "without a token"
        greeting = (
            f"listening at {_url(http.getsockname(), web)} {access}; storing rows in {folder}"
        )
        if options.producer_port is not None:
            place = (address[0], options.producer_port, *address[2:])
            producers = stack.enter_context(_listen(family, place, own))
            greeting += f"; producers connect to {_url(producers.getsockname(), own)}"
        operation = Operation("bytes_read", None, None, None)
        with logged(_LOG_LEVELS), suppress(KeyboardInterrupt):  # a signal is how it is meant to end
            block_on(
                operation.execute, Place.POOL_LOOP, partial(service.run, http, producers, greeting)
            )
    if service.failure is not None:
        raise OSError(f"the last rows are stored, but not backed up: {explain(service.failure)}")
    with suppress(BrokenPipeError):  # its reader may have wanted only the address
        terminal.show([f"stopped; stored {terminal.size(service.sink.stats().bytes)} in {folder}"])
    return 0
