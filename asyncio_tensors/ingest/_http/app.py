"""`asgi_app`: routes, the bearer token, and the replies."""

import hashlib
import hmac
import json
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from ... import __version__
from ..._api import DeviceChoice, DeviceLike, Operation, ProactorPool, inner_pool, save, to_device
from ..._core import FormatError, Limits, TensorSpec, whole_number
from ..._runtime import cancel_and_wait, current_scheduler, spawn
from .._bounds import (
    BUFFERED_BYTES,
    IDLE_SECONDS,
    MIN_BYTES_PER_SECOND,
    TENSOR_BYTES,
    SpecsLike,
    Tensors,
    TimeoutPolicy,
    by_name,
    server_limits,
)
from .._faults import (
    ColumnsError,
    Counters,
    PeerGoneError,
    Stats,
    TooSlowError,
    current_client,
    log,
    report,
)
from .._memory import Memory
from .._shards import check_columns
from . import kserve
from .body import Body, Message, Receive, Response, Send, size_header
from .decoding import Decoding

Handler: TypeAlias = Callable[[Tensors], Awaitable[Any]]

_HEADER_BYTES = 1 << 20
_TENSORS = 10_000
_TURNS_TO_NOTICE = 4
_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/infer|/ready|/config)?")
_STATISTICS = "/v2/models/stats"
_HEALTH = {"/v2/health/live": {"live": True}, "/v2/health/ready": {"ready": True}}
_SERVER = {"name": "asyncio_tensors", "version": __version__, "extensions": ["binary_tensor_data"]}
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    503: {"retry-after": "1"},
}
_BINARY = "application/octet-stream"


def _digest(secret: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away the token's."""
    return hashlib.sha256(secret).digest()


def _route(scope: Message) -> str:
    path: str = scope["path"]
    root: str = scope.get("root_path", "").rstrip("/")
    return (path[len(root) :] if f"{path}/".startswith(f"{root}/") else path).rstrip("/")


async def _reply(response: Response, value: object, status: int = 200, **headers: str) -> None:
    response.headers = {"content-type": "application/json", **_ERROR_HEADERS.get(status, headers)}
    await response.send_whole([json.dumps(value).encode()], status=status)


class App:
    """An ASGI 3 application that hands tensors to a handler; get one from `asgi_app`."""

    def __init__(
        self,
        _handler: Handler,
        _specs: dict[str, TensorSpec] | None,
        _token: str | None,
        _device: DeviceLike,
        _max_request_bytes: int,
        _memory: Memory,
        _timeouts: TimeoutPolicy,
        _limits: Limits,
        _pool: ProactorPool | None,
    ) -> None:
        self._handler = _handler
        self._specs = _specs
        self._token = None if _token is None else _digest(_token.encode())
        self._device = _device
        self._max_request_bytes = _max_request_bytes
        self._memory = _memory
        self._timeouts = _timeouts
        self._limits = _limits
        self._pool = _pool
        self._counters = Counters()
        self._check_sink()

    def stats(self) -> Stats:
        """Its counters as they are now. Any thread may call this."""
        memory = self._memory
        return self._counters.snapshot(queue_depth=memory.waiting(), buffered_bytes=memory.lent)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
            return
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        client = "{}:{}".format(*scope["client"]) if scope.get("client") else "a local client"
        response = Response(send, self._timeouts, head=scope["method"] == "HEAD")
        self._counters.add(active=1)
        try:
            await self._answer(scope, client, receive, response)
        except Exception as error:
            status, reason = await report(
                inner_pool(self._pool).choose(), error, client, self._counters
            )
            if not response.started:  # else the body is unfinished, so the server cuts it off
                with suppress(OSError, TooSlowError):
                    await _reply(response, {"error": reason}, status)
        finally:
            self._counters.add(active=-1)

    def _check_sink(self) -> None:
        if self._specs is not None:
            check_columns(self._handler, self._specs)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            self._check_sink()
        except ValueError as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        await send({"type": "lifespan.startup.complete"})
        await send({"type": (await receive())["type"] + ".complete"})

    def _is_allowed(self, headers: dict[bytes, bytes]) -> bool:
        if self._token is None:
            return True
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        right = hmac.compare_digest(_digest(token.strip()), self._token)
        return right and scheme.lower() == b"bearer"

    async def _answer(
        self, scope: Message, client: str, receive: Receive, response: Response
    ) -> None:
        route, headers = _route(scope), {name.lower(): value for name, value in scope["headers"]}
        model = None if route == _STATISTICS else _MODEL.fullmatch(route)
        if route not in _HEALTH and not self._is_allowed(headers):
            self._counters.add(refusals=1)
            log.info("refused %s: no valid bearer token", client)
            await _reply(response, {"error": "a valid bearer token is needed"}, 401)
            return
        plain = not f"{route}/".startswith("/v2/")
        method = "POST" if plain or (model and model[3] == "/infer") else "GET"
        if not (plain or model or route in _HEALTH or route == "/v2"):
            await _reply(response, {"error": "there is no such route"}, 404)
        elif scope["method"].replace("HEAD", "GET") != method:
            await _reply(response, {"error": f"this route takes {method}"}, 405, allow=method)
        elif method == "POST":
            await self._post(headers, model, receive, response)
        elif model is None:
            await _reply(response, _HEALTH.get(route, _SERVER))
        elif model[3] == "/ready":
            await _reply(response, {"name": model[1], "ready": True})
        else:
            about = kserve.describe(model[1], self._specs or {}, config=model[3] == "/config")
            await _reply(response, about)

    async def _post(
        self,
        headers: dict[bytes, bytes],
        model: re.Match[str] | None,
        receive: Receive,
        response: Response,
    ) -> None:
        if headers.get(b"content-type", b"").lower().startswith(b"multipart/form-data"):
            raise FormatError("the request is a form; send the file itself as the body")
        operation = Operation("bytes_read", self._pool, self._limits, None)
        most = self._max_request_bytes
        body = Body(headers, receive, most, self._timeouts, self._memory, operation.proactor)
        try:
            async with operation:
                decoding = Decoding(
                    body, operation, await DeviceChoice(self._device).open(operation), self._specs
                )
                if model is None:
                    format, tensors = await decoding.file()
                else:
                    json_bytes = size_header(headers, kserve.HEADER_LENGTH)
                    request, tensors = await kserve.decode(decoding, json_bytes)
            self._counters.took(len(tensors), decoding.nbytes)
            result = await self._handle(body, tensors)
            del tensors
            if result is not None and not isinstance(result, Mapping):
                result = {"output": result}
            if model is None:
                await self._send_file(response, format, result)
            else:
                await self._send_outputs(response, operation, request, model, result or {})
        finally:
            body.release()

    async def _handle(self, body: Body, tensors: Tensors) -> Any:
        """A request that had to wait is dropped if its client has gone. One that runs goes on."""
        watcher, token = spawn(body.watch_client), current_client.set(body)
        try:
            if body.queued:
                for _ in range(_TURNS_TO_NOTICE):
                    await current_scheduler().checkpoint()
                if body.gone:
                    raise PeerGoneError("the client left while its request waited for memory")
            return await self._handler(tensors)
        except ColumnsError as error:
            error.fitted_specs |= self._specs is not None
            raise
        finally:
            current_client.reset(token)
            await cancel_and_wait([watcher])
            body.gone = False  # for tasks that the handler has left running

    async def _send_file(self, response: Response, format: str, result: Tensors | None) -> None:
        if not result:
            await _reply(response, {})
            return
        if format == "npy":
            result = {f"arr_{index}": array for index, array in enumerate(result.values())}
        response.headers = {"content-type": _BINARY}
        try:
            await save(SimpleNamespace(send=response.send), result, format=format, pool=self._pool)
        except ValueError as error:  # a FormatError here is no fault of the client's
            raise RuntimeError(f"the handler's result cannot be sent as {format}") from error
        await response.send(b"", more=False)

    async def _send_outputs(
        self,
        response: Response,
        operation: Operation,
        request: kserve.Request,
        model: re.Match[str],
        result: Tensors,
    ) -> None:
        arrays = {name: result[name] for name in kserve.chosen_outputs(request, result)}
        for name, array in arrays.items():
            if type(array) is not np.ndarray:
                arrays[name] = await to_device(array, None, pool=self._pool)
        about = {"model_name": model[1], "model_version": model[2] or "1"}
        text, parts = await kserve.encode(operation, request, about, arrays)
        response.headers = {"content-type": _BINARY if parts else "application/json"}
        if parts:
            response.headers[kserve.HEADER_LENGTH.lower()] = len(text)
        await response.send_whole([text, *parts])


def asgi_app(
    handler: Handler,
    *,
    specs: SpecsLike | None = None,
    token: str | None = None,
    device: DeviceLike = None,
    max_request_bytes: int | None = None,
    max_buffered_bytes: int = BUFFERED_BYTES,
    idle_timeout: float | None = IDLE_SECONDS,
    min_bytes_per_second: int = MIN_BYTES_PER_SECOND,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
) -> App:
    """An ASGI application that takes npy, npz and safetensors bodies, and KServe v2 requests.

    It awaits `handler(tensors)` with a dict for each request. That returns None, an array, or a
    mapping of arrays, which goes back in the request's format.

    Args:
        specs: The tensors that a request must have, each as given or with a first axis of rows.
            They also name the records of an npy body, in order.
        token: Requests must bear it in `Authorization: Bearer`.
        device: Where the handler's tensors are.
        max_request_bytes: Bounds a body, also once inflated, and its tensors. By default 256 MiB.
        max_buffered_bytes: The memory for all requests. One waits up to `idle_timeout` for room.
        idle_timeout: How many seconds a client may fall behind `min_bytes_per_second`; None for no
            limit.
        limits: By default, a request may have 10,000 tensors, and a header of 1 MiB.
        pool: As for `load`.
    """
    if not callable(handler):
        raise TypeError(f"handler must be an async function, not {type(handler).__name__}")
    if token is not None and not isinstance(token, str):
        raise TypeError(f"token must be a str, not {type(token).__name__}")
    if token is not None and (not token or token != token.strip()):
        raise ValueError("token is empty, or has white space around it; for no token, pass None")
    memory = Memory(whole_number("max_buffered_bytes", max_buffered_bytes, least=1))
    most = min(TENSOR_BYTES, memory.limit) if max_request_bytes is None else max_request_bytes
    if (most := whole_number("max_request_bytes", most, least=1)) > memory.limit:
        raise ValueError(
            f"max_request_bytes={most:,} is more than max_buffered_bytes={memory.limit:,}"
        )
    bounds = server_limits(limits, memory.limit, tensor=most, header=_HEADER_BYTES)
    if bounds.max_tensors == Limits().max_tensors:
        bounds = replace(bounds, max_tensors=_TENSORS)
    inner_pool(pool), DeviceChoice(device)  # a wrong argument fails now, not at each request
    return App(
        handler,
        None if specs is None else by_name(specs),
        token,
        device,
        most,
        memory,
        TimeoutPolicy.checked(idle_timeout, min_bytes_per_second),
        bounds,
        pool,
    )
