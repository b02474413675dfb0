"""`asgi_app`: routes, the bearer token, and the replies."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import parse_qsl

import numpy as np

from ... import __version__
from ..._api import DeviceChoice, DeviceLike, Operation, ProactorPool, inner_pool, save, to_device
from ..._core import FormatError, Limits, Ragged, TensorSpec, listing, quote, whole_number
from ..._files import Message as TensorMessage
from ..._io import checked_headers
from ..._runtime import cancel_and_wait, current_scheduler, spawn, wait_detached
from .._batcher import Batcher
from .._bounds import (
    BUFFERED_BYTES,
    IDLE_SECONDS,
    MIN_BYTES_PER_SECOND,
    TENSOR_BYTES,
    SpecsLike,
    Tensors,
    TimeoutPolicy,
    Token,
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
from .._metrics import exposition
from .._shards import ShardWriter, check_columns
from .._store import Store, store
from . import kserve
from .body import Body, Message, Receive, Response, Send, size_header
from .decoding import Decoding
from .request import Request

Handler: TypeAlias = Callable[[Any], Awaitable[Any]]
Ready: TypeAlias = Callable[[], bool | Awaitable[bool]]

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


def _route(scope: Message) -> str:
    path: str = scope["path"]
    root: str = scope.get("root_path", "").rstrip("/")
    return (path[len(root) :] if f"{path}/".startswith(f"{root}/") else path).rstrip("/")


async def _reply(response: Response, value: object, status: int = 200, **headers: str) -> None:
    response.headers = {"content-type": "application/json", **_ERROR_HEADERS.get(status, headers)}
    await response.send_whole([json.dumps(value).encode()], status=status)


class Model(NamedTuple):
    handler: Handler
    specs: dict[str, TensorSpec] | None

    @property
    def sink(self) -> object:
        """The `ShardWriter` or `Batcher` behind its handler, if that shows."""
        handler = self.handler
        return handler._sink if isinstance(handler, Store) else getattr(handler, "__self__", None)

    async def is_ready(self) -> bool:
        sink = self.sink
        return not isinstance(sink, (ShardWriter, Batcher)) or await sink.ready()


def _model(handler: Handler, specs: SpecsLike | None) -> Model:
    if not callable(handler):
        raise TypeError(f"handler must be an async function, not {type(handler).__name__}")
    handler = store(handler) if isinstance(handler, ShardWriter) else handler
    return Model(handler, None if specs is None else by_name(specs))


def _models(handler: Handler | Mapping[str, Handler], specs: Any) -> dict[str | None, Model]:
    """The models by name. Under None is the one that takes every name."""
    if not isinstance(handler, Mapping):
        return {None: _model(handler, specs)}
    if not handler or not all(isinstance(n, str) and n and "/" not in n for n in handler):
        raise ValueError("the models need names, which are not empty and have no slash")
    if isinstance(specs, Mapping) and not any(isinstance(s, TensorSpec) for s in specs.values()):
        if unknown := [name for name in specs if name not in handler]:
            raise KeyError(f"specs names {listing(unknown)}, but the models are {listing(handler)}")
        return {name: _model(each, specs.get(name)) for name, each in handler.items()}
    shared = None if specs is None else by_name(specs)
    return {name: _model(each, shared) for name, each in handler.items()}


class App:
    """An ASGI 3 application that hands tensors to a handler; get one from `asgi_app`."""

    def __init__(
        self,
        _models: dict[str | None, Model],
        _token: Token,
        _ready: Ready | None,
        _metrics: object,
        _device: DeviceLike,
        _max_request_bytes: int,
        _memory: Memory,
        _timeouts: TimeoutPolicy,
        _limits: Limits,
        _pool: ProactorPool | None,
    ) -> None:
        self._models = _models
        self._token = _token
        self._ready = _ready
        self._metrics = _metrics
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
        for model in self._models.values():
            if model.specs is not None:
                check_columns(model.sink, model.specs)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            self._check_sink()
        except ValueError as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        await send({"type": "lifespan.startup.complete"})
        await send({"type": (await receive())["type"] + ".complete"})

    def _is_allowed(self, headers: dict[bytes, bytes], model: Model | None) -> bool:
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        given = given.strip() if scheme.lower() == b"bearer" else b""
        own = (
            model is None
            or not isinstance(model.handler, Store)
            or model.handler._token.allows(given)
        )
        return self._token.allows(given) and own

    async def _is_ready(self, models: Iterable[Model]) -> bool:
        if self._ready is None:
            return all([await model.is_ready() for model in models])
        ready = self._ready()
        return bool(await ready if inspect.isawaitable(ready) else ready)

    async def _answer(
        self, scope: Message, client: str, receive: Receive, response: Response
    ) -> None:
        route, headers = _route(scope), {name.lower(): value for name, value in scope["headers"]}
        match = None if route == _STATISTICS else _MODEL.fullmatch(route)
        name, version, action = match.groups() if match else (None, None, None)
        gets = scope["method"] in ("GET", "HEAD")
        scrape = route == "/metrics" and self._metrics is not None and gets
        if (
            plain := not f"{route}/".startswith("/v2/") and not scrape
        ) and None not in self._models:
            name = route[1:].partition("/")[0]
        model = (self._models.get(name) or self._models.get(None)) if plain or match else None
        if route not in _HEALTH and not self._is_allowed(headers, model):
            self._counters.add(refusals=1)
            log.info("refused %s: no valid bearer token", client)
            await _reply(response, {"error": "a valid bearer token is needed"}, 401)
            return
        method = "POST" if plain or action == "/infer" else "GET"
        if not (model or scrape or route in _HEALTH or route == "/v2"):
            what = (
                "route" if name is None else f"model, only {listing(list(map(str, self._models)))}"
            )
            await _reply(response, {"error": f"there is no such {what}"}, 404)
        elif scope["method"].replace("HEAD", "GET") != method:
            await _reply(response, {"error": f"this route takes {method}"}, 405, allow=method)
        elif scrape:
            job = inner_pool(self._pool).choose().waiters.submit(exposition, self._metrics)
            text, response.headers["content-type"] = await wait_detached(job)
            await response.send_whole([text])
        elif model is not None and method == "POST":
            request = Request(
                model=name,
                version=version,
                path=route or "/",
                headers={key.decode("latin-1"): v.decode("latin-1") for key, v in headers.items()},
                parameters=dict(parse_qsl(scope.get("query_string", b"").decode("latin-1"))),
            )
            await self._post(model, request, headers, receive, response)
        elif route == "/v2/health/ready" or action == "/ready":
            ready = await self._is_ready([model] if model else self._models.values())
            about: dict[str, object] = {"name": name} if model else {}
            await _reply(response, {**about, "ready": ready}, 200 if ready else 503)
        elif model is None:
            await _reply(response, _HEALTH.get(route, _SERVER))
        else:
            about = kserve.describe(name or "", model.specs or {}, config=action == "/config")
            await _reply(response, about)

    async def _post(
        self,
        model: Model,
        request: Request,
        headers: dict[bytes, bytes],
        receive: Receive,
        response: Response,
    ) -> None:
        if headers.get(b"content-type", b"").lower().startswith(b"multipart/form-data"):
            raise FormatError("the request is a form; send the file itself as the body")
        operation = Operation("bytes_read", self._pool, self._limits, None)
        most, plain = self._max_request_bytes, not request.path.startswith("/v2/")
        body = Body(headers, receive, most, self._timeouts, self._memory, operation.proactor)
        try:
            async with operation:
                destination = await DeviceChoice(self._device).open(operation)
                decoding = Decoding(body, operation, destination, model.specs)
                if plain:
                    format, tensors = await decoding.file()
                else:
                    json_bytes = size_header(headers, kserve.HEADER_LENGTH)
                    inference, tensors = await kserve.decode(decoding, json_bytes)
                    request = replace(request, parameters=inference.parameters)
            tensors = TensorMessage(decoding.fitted(tensors), decoding.metadata)
            tensors.request = request
            self._counters.took(len(tensors), decoding.nbytes)
            result = await self._handle(model, body, tensors)
            del tensors
            response.extra_headers = checked_headers(request.reply_headers)
            if result is not None and not isinstance(result, Mapping):
                result = {"output": result}
            if plain:
                await self._send_file(response, format, result)
            else:
                await self._send_outputs(response, operation, inference, request, result or {})
        finally:
            body.release()

    async def _handle(self, model: Model, body: Body, tensors: Tensors) -> Any:
        """A request that had to wait is dropped if its client has gone. One that runs goes on."""
        watcher, token = spawn(body.watch_client), current_client.set(body)
        try:
            if body.queued:
                for _ in range(_TURNS_TO_NOTICE):
                    await current_scheduler().checkpoint()
                if body.gone:
                    raise PeerGoneError("the client left while its request waited for memory")
            return await model.handler(tensors)
        except ColumnsError as error:
            error.fitted_specs |= model.specs is not None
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
        called: Request,
        result: Tensors,
    ) -> None:
        arrays = {name: result[name] for name in kserve.chosen_outputs(request, result)}
        for name, array in arrays.items():
            if isinstance(array, Ragged):
                raise TypeError(f"KServe has no rows of varying length; pad output {quote(name)}")
            if type(array) is not np.ndarray:
                arrays[name] = await to_device(array, None, pool=self._pool)
        about = {"model_name": called.model, "model_version": called.version or "1"}
        text, parts = await kserve.encode(operation, request, about, arrays)
        response.headers = {"content-type": _BINARY if parts else "application/json"}
        if parts:
            response.headers[kserve.HEADER_LENGTH.lower()] = len(text)
        await response.send_whole([text, *parts])


def asgi_app(
    handler: Handler | Mapping[str, Handler],
    *,
    specs: SpecsLike | Mapping[str, SpecsLike] | None = None,
    token: str | None = None,
    ready: Ready | None = None,
    metrics: object = None,
    device: DeviceLike = None,
    max_request_bytes: int | None = None,
    max_buffered_bytes: int = BUFFERED_BYTES,
    idle_timeout: float | None = IDLE_SECONDS,
    min_bytes_per_second: int = MIN_BYTES_PER_SECOND,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
) -> App:
    """An ASGI application that takes npy, npz and safetensors bodies, and KServe v2 requests.

    It awaits `handler(message)` for each request, with a `Message` that has the `request`. That
    returns None, an array, or a mapping of arrays, which goes back in the request's format.

    Args:
        handler: Or a mapping of models' names to handlers. Other names are then answered with 404,
            and a plain body is posted to `/NAME`.
        specs: The tensors that a request must have, each as given or with a first axis of rows.
            They also name the records of an npy body, in order. With several models, they may
            be given by model.
        token: Requests must bear it in `Authorization: Bearer`.
        ready: A plain or async function that decides the readiness routes. By default they fail
            while a handler that is a `ShardWriter`, a `store` or a `Batcher`'s `submit` does.
        metrics: A Prometheus registry or a `Metrics`, to serve at `GET /metrics`.
        device: Where the handler's tensors are.
        max_request_bytes: Bounds a body, also once inflated, and its tensors. By default 256 MiB.
        max_buffered_bytes: The memory for all requests. One waits up to `idle_timeout` for room.
        idle_timeout: How many seconds a client may fall behind `min_bytes_per_second`; None for no
            limit.
        limits: By default, a request may have 10,000 tensors, and a header of 1 MiB.
        pool: As for `load`.
    """
    if ready is not None and not callable(ready):
        raise TypeError(f"ready must be a function, not {type(ready).__name__}")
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
        _models(handler, specs),
        Token(token),
        ready,
        metrics,
        device,
        most,
        memory,
        TimeoutPolicy.checked(idle_timeout, min_bytes_per_second),
        bounds,
        pool,
    )
