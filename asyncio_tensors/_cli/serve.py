"""`serve`: `asgi_app` in front of a `ShardWriter`, under uvicorn."""

import asyncio
import ipaddress
import logging
import os
import socket
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import uvicorn

from .._api import Operation
from .._core import TensorSpec, quote, quote_path
from .._files import row_dtype
from .._runtime import Place, block_on, spawn, wait_detached, wait_shielded
from ..ingest._http.app import App, asgi_app
from ..ingest._shards import ShardWriter, check_columns
from . import terminal
from .arguments import TOKEN_VARIABLE
from .process import explain

_GRACE_SECONDS = 5
_LOG_LEVELS = {"asyncio_tensors.ingest": logging.INFO, "uvicorn": logging.WARNING}


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text, error = record.getMessage().strip(), record.exc_info and record.exc_info[1]
        if isinstance(error, asyncio.CancelledError):  # uvicorn has said how many it cut off
            return
        if error:
            text += f": {explain(error)}"
        terminal.tell("error" if record.levelno >= logging.ERROR else "warning", text)


@contextmanager
def _logging() -> Iterator[None]:
    handler = _Lines()
    before = {logger: logger.level for logger in map(logging.getLogger, _LOG_LEVELS)}
    for logger in before:
        logger.addHandler(handler)
        logger.setLevel(_LOG_LEVELS[logger.name])
    try:
        yield
    finally:
        for logger, level in before.items():
            logger.removeHandler(handler)
            logger.setLevel(level)


def _token(options: Namespace) -> str | None:
    """It is never an argument, which any user could read in the list of processes."""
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
    if token is None and not options.no_token and not ipaddress.ip_address(address[0]).is_loopback:
        raise ValueError(
            f"{address[0]} is not a loopback address, so anyone could store data; set a token with "
            f"{TOKEN_VARIABLE} or --token-file, or pass --no-token"
        )
    return family, address


def _url(address: Any) -> str:
    host, port = address[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _application(sink: ShardWriter, columns: list[TensorSpec], token: str | None) -> App:
    async def store(tensors: dict[str, Any]) -> None:
        if columns and tensors[columns[0].name].shape == columns[0].shape:  # one row
            tensors = {name: array[np.newaxis] for name, array in tensors.items()}
        await sink(tensors)

    return asgi_app(store, specs=columns or None, token=token)


async def _serve(
    sink: ShardWriter, columns: list[TensorSpec], app: App, listener: socket.socket, greeting: str
) -> None:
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
    server = uvicorn.Server(config)
    async with sink:
        if columns:
            try:
                check_columns(sink, {each.name: each for each in columns})
            except ValueError as error:  # else every client would be blamed
                raise ValueError(f"--column does not fit the rows in the folder: {error}") from None
        terminal.show([greeting])
        serving = spawn(server.serve, [listener])
        try:
            await wait_detached(serving)
        finally:  # the requests that have begun are answered first
            server.should_exit = True
            await wait_shielded(serving)


def run(options: Namespace) -> int:
    if options.folder == "-":
        raise ValueError("the shards need a folder, not standard output")
    token = _token(options)
    family, address = _address(options, token)
    sink = ShardWriter(options.folder, max_shard_bytes=options.shard_size)
    app = _application(sink, options.column, token)
    row_dtype(options.column)  # which refuses what a shard cannot hold
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise OSError(f"cannot listen at {_url(address)}: {reason}") from None
    folder = terminal.name(options.folder)
    access = "with a token" if token else "without a token"
    greeting = f"listening at {_url(listener.getsockname())} {access}; storing rows in {folder}"
    operation = Operation("bytes_read", None, None, None)
    with listener, _logging(), suppress(KeyboardInterrupt):  # a signal is how it is meant to end
        work = partial(_serve, sink, options.column, app, listener, greeting)
        block_on(operation.execute, Place.POOL_LOOP, work)
    with suppress(BrokenPipeError):  # its reader may have wanted only the address
        terminal.show([f"stopped; stored {terminal.size(sink.stats().bytes)} in {folder}"])
    return 0
