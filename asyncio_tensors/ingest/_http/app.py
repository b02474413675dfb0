"""`asgi_app`: routes, the bearer token, and the replies."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import parse_qsl

from ... import __version__
from ..._api import DeviceChoice, DeviceLike, Operation, ProactorPool, inner_pool, save
from ..._core import FormatError, LimitError, Limits, listing, whole_number
from ..._engine import ON_HOST
from ..._io import checked_headers
from ..._reading import Message as TensorMessage
from ..._runtime import cancel_and_wait, current_scheduler, wait_detached
from .._access import Token
from .._bounds import (
    BUFFERED_BYTES,
    IDLE_SECONDS,
    MIN_BYTES_PER_SECOND,
    TENSOR_BYTES,
    TimeoutPolicy,
    server_limits,
)
from .._clients import current_client
from .._columns import SpecsLike, Tensors
from .._faults import (
    ColumnsError,
    Counters,
    NumberingError,
    PeerGoneError,
    Stats,
    TokenError,
    TooSlowError,
    blame,
    report,
)
from .._memory import Memory
from .._metrics import exposition
from . import kserve
from .body import BINARY, JSON, Body, Bounds, Fields, Message, Receive, Response, Send, size_header
from .decoding import Decoding
from .models import Handler, Model, Models, StoreLike, metrics_tokens, models_of
from .origins import Origins
from .request import Headers, Request, bearer

Ready: TypeAlias = Callable[[], bool | Awaitable[bool]]

_HEADER_BYTES = 1 << 20
_TENSORS = 10_000
_TURNS_TO_NOTICE = 4
_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(infer|ready|config))?")
_PRODUCERS = "/producers/"
_STATISTICS = "/v2/models/stats"
_HEALTH = {"/v2/health/live": {"live": True}, "/v2/health/ready": {"ready": True}}
_SERVER = {"name": "asyncio_tensors", "version": __version__, "extensions": ["binary_tensor_data"]}
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
_EMPTY_REPLY: dict[str, object] = {"content-type": JSON, "content-length": "2"}


def _path(scope: Message) -> str:
    """Below where the app is mounted."""
    path: str = scope["path"]
    root: str = scope.get("root_path", "").rstrip("/")
    return path[len(root) :] if root and f"{path}/".startswith(f"{root}/") else path


def _query(scope: Message) -> Mapping[str, Any]:
    return dict(parse_qsl(query.decode("latin-1"))) if (query := scope.get("query_string")) else {}


def _label(scope: Message) -> str:
    return "{}:{}".format(*scope["client"]) if scope.get("client") else "a local client"


async def _reply(response: Response, value: object, status: int = 200, **headers: str) -> None:
    response.headers = {"content-type": JSON, **_ERROR_HEADERS.get(status, headers)}
    await response.send_whole([json.dumps(value).encode()], status=status)


class _Route(NamedTuple):
    """What a request is for.

    Attributes:
        kind: "post", "infer", "producer", "metrics", "ready", "config" or "metadata"; or, for
            the routes of no model, "health", "server" or "unknown".
        name: The model's, as it was asked for.
    """

    kind: str
    path: str
    model: Model | None = None
    name: str | None = None
    version: str | None = None
    producer: str = ""


class App:
    """An ASGI 3 application that hands tensors to a handler; get one from `asgi_app`."""

    def __init__(
        self,
        _models: Models,
        _token: Token,
        _origins: Origins,
        _ready: Ready | None,
        _metrics: object,
        _device: DeviceLike,
        _bounds: Bounds,
        _pool: ProactorPool | None,
    ) -> None:
        self._models, self._ready, self._metrics = _models, _ready, _metrics
        self._token, self._origins, self._bounds = _token, _origins, _bounds
        self._device, self._pool = _device, _pool
        self._counters = Counters()
        self._route = lru_cache(maxsize=64)(self._find_route)
        self._responses: set[Response] = set()
        self._check_sink()

    def stats(self) -> Stats:
        """Its `Stats`, as they are now. Any thread may call this."""
        memory = self._bounds.memory
        return self._counters.snapshot(
            active=len(self._responses), queue_depth=memory.waiting(), buffered_bytes=memory.lent
        )

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
            return
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        timeouts, scheduler = self._bounds.timeouts, current_scheduler()
        response = Response(send, timeouts, scheduler, head=scope["method"] == "HEAD")
        self._responses.add(response)
        try:
            await self._answer(scope, receive, response)
        except Exception as error:
            proactor = inner_pool(self._pool).choose()
            status, reason = await report(proactor, error, _label(scope), self._counters)
            if not response.started:  # else the body is unfinished, so the server cuts it off
                with suppress(OSError, TooSlowError):
                    await _reply(response, {"error": reason}, status)
        finally:
            self._responses.remove(response)

    def _check_sink(self) -> None:
        for model in self._models.values():
            model.check_columns()

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            self._check_sink()
        except ValueError as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        await send({"type": "lifespan.startup.complete"})
        await send({"type": (await receive())["type"] + ".complete"})

    async def _is_ready(self, models: Iterable[Model]) -> bool:
        if self._ready is None:
            return all([await model.is_ready() for model in models])
        ready = self._ready()
        return bool(await ready if inspect.isawaitable(ready) else ready)

    def _find_route(self, whole: str, gets: bool) -> _Route:
        models, path = self._models, whole.rstrip("/")
        if path == "/v2" or path.startswith("/v2/"):
            if path == _STATISTICS or (match := _MODEL.fullmatch(path)) is None:
                other = "server" if path == "/v2" else "unknown"
                return _Route("health" if path in _HEALTH else other, path)
            name, version, action = match.groups()
            model = models.get(name) or models.get(None)
            return _Route(action or "metadata", path, model, name, version)
        if gets and path == "/metrics" and self._metrics is not None:
            return _Route("metrics", path)
        name, rest = None, whole
        if None not in models:
            name, _, rest = whole[1:].partition("/")
            rest = f"/{rest}"
        if gets and name in models and rest.startswith(_PRODUCERS):
            return _Route("producer", path, models[name], name, None, rest.removeprefix(_PRODUCERS))
        if gets and whole.startswith(_PRODUCERS):  # no model need be named if there is one store
            storing = {each.store: each for each in models.values() if each.store is not None}
            model = storing.popitem()[1] if len(storing) == 1 else None
            return _Route("producer", path, model, None, None, whole.removeprefix(_PRODUCERS))
        return _Route("post", path or "/", models.get(name), name)

    def _check_access(self, scope: Message, headers: Fields, route: _Route) -> None:
        tokens = []
        if route.kind == "metrics":
            tokens = metrics_tokens(self._models, self._metrics)
        elif route.model is not None and route.model.store is not None:
            tokens = [route.model.store._token]
        guarded = any(tokens) or bool(self._token)
        if b"origin" in headers:
            self._origins.check_page(headers, has_token=guarded)
        if guarded:
            given = bearer(headers.get(b"authorization", b""))
            if not self._token.allows(given) or (
                tokens and not any(t.allows(given) for t in tokens)
            ):
                raise TokenError
        elif route.kind in ("metrics", "producer"):
            self._origins.check_host(headers, (scope.get("server") or [""])[0])

    def _missing(self, route: _Route, headers: Fields) -> str | None:
        """What there is none of, if that is so."""
        if route.kind == "producer" and (route.model is None or route.model.store is None):
            return "log: name the model before /producers, or give asgi_app the handler's store="
        if route.kind == "unknown":
            return "route"
        if route.model is None and route.name is not None:
            given = bearer(headers.get(b"authorization", b""))
            names = [str(name) for name, each in self._models.items() if each.allows(given)]
            return f"model, only {listing(names)}"
        if route.version not in (None, kserve.VERSION):
            return f"version, only {kserve.VERSION}"
        return None

    async def _answer(self, scope: Message, receive: Receive, response: Response) -> None:
        headers = {name.lower(): value for name, value in scope["headers"]}
        route = self._route(_path(scope), gets := scope["method"] in ("GET", "HEAD"))
        if route.kind != "health":
            self._check_access(scope, headers, route)
        method = "POST" if route.kind in ("post", "infer") else "GET"
        if (what := self._missing(route, headers)) is not None:
            await _reply(response, {"error": f"there is no such {what}"}, 404)
        elif method != ("GET" if gets else scope["method"]):
            await _reply(response, {"error": f"this route takes {method}"}, 405, allow=method)
        elif gets:
            await self._get(route, response)
        else:
            await self._post(scope, route, headers, receive, response)

    async def _get(self, route: _Route, response: Response) -> None:
        kind, path, model = route[:3]
        if kind == "metrics":
            job = inner_pool(self._pool).choose().waiters.submit(exposition, self._metrics)
            text, response.headers["content-type"] = await wait_detached(job)
            await response.send_whole([text])
        elif kind == "ready" or path == "/v2/health/ready":
            ready = await self._is_ready([model] if model else self._models.values())
            about: dict[str, object] = {"name": route.name} if model else {}
            await _reply(response, {**about, "ready": ready}, 200 if ready else 503)
        elif model is None:
            await _reply(response, _HEALTH.get(path, _SERVER))
        elif kind == "producer":
            assert model.store is not None
            progress = await model.store._sink._progress(route.producer)
            response.extra_headers = {"cache-control": "no-store"}
            await _reply(response, progress)
        else:
            about = kserve.describe(route.name or "", model.specs or {}, config=kind == "config")
            await _reply(response, about)

    async def _post(
        self, scope: Message, route: _Route, headers: Fields, receive: Receive, response: Response
    ) -> None:
        model, bounds, body, handling = route.model, self._bounds, None, False
        assert model is not None
        operation = Operation("bytes_read", self._pool, bounds.limits, None)
        try:
            body = Body(headers, receive, bounds, operation.proactor, response.scheduler)
            body.numbered = b"tensor-sequence" in headers or b"tensor-producer" in headers
            if body.numbered and model.batcher is not None:
                raise NumberingError
            async with operation:
                device = self._device
                to = ON_HOST if device is None else await DeviceChoice(device).open(operation)
                decoding = Decoding(body, operation, to, model.specs)
                if route.kind == "post":
                    format, tensors = await decoding.file()
                    parameters = _query(scope)
                else:
                    json_bytes = size_header(headers, kserve.HEADER_LENGTH)
                    inference, tensors = await kserve.decode(decoding, json_bytes)
                    parameters = inference.parameters
            request = Request(
                model=route.name,
                version=route.version,
                path=route.path,
                headers=Headers(headers),
                parameters=parameters,
            )
            tensors = TensorMessage(decoding.fitted(tensors), decoding.metadata)
            tensors.request = body.request = request
            self._counters.took(len(tensors), decoding.nbytes)
            handling = True
            result = await self._handle(model, body, tensors)
            handling = False
            del tensors
            if request.reply_headers:
                response.extra_headers = checked_headers(request.reply_headers)
            if result is not None and not isinstance(result, Mapping):
                result = {"output": result}
            if route.kind == "post" and not result:
                response.headers = _EMPTY_REPLY.copy()
                await response.send(b"{}", more=False)
            elif route.kind == "post":
                await self._send_file(response, format, result)
            else:
                await kserve.respond(response, self._pool, inference, route.name, result or {})
        except (FormatError, LimitError) as error:
            if not handling:
                blame(error, _label(scope))
            raise
        finally:
            if body is not None:
                body.release()

    async def _handle(self, model: Model, body: Body, tensors: Tensors) -> Any:
        """A request that had to wait is dropped if its client has gone. One that runs goes on."""
        token = current_client.set(body)
        try:
            if body.queued:
                body.watch()
                for _ in range(_TURNS_TO_NOTICE):
                    await current_scheduler().checkpoint()
                if body.gone:
                    raise PeerGoneError("the client left while its request waited for memory")
            result = await model.handler(tensors)
            if body.numbered and not body.number_was_read:
                raise NumberingError
            return result
        except ColumnsError as error:
            error.fitted_specs |= model.specs is not None
            raise
        finally:
            current_client.reset(token)
            body.request, body.numbered = None, False  # for tasks that the handler has left running
            if body.watcher is not None:
                await cancel_and_wait([body.watcher])
                body.gone = False

    async def _send_file(self, response: Response, format: str, result: Tensors) -> None:
        if format == "npy":
            result = {f"arr_{index}": array for index, array in enumerate(result.values())}
        response.headers = {"content-type": BINARY}
        try:
            await save(SimpleNamespace(send=response.send), result, format=format, pool=self._pool)
        except ValueError as error:  # a FormatError here is no fault of the client's
            raise RuntimeError(f"the handler's result cannot be sent as {format}") from error
        await response.send(b"", more=False)


def asgi_app(
    handler: Handler | Mapping[str, Handler],
    *,
    specs: SpecsLike | Mapping[str, SpecsLike] | None = None,
    store: StoreLike | Mapping[str, StoreLike] | None = None,
    token: str | None = None,
    origins: Iterable[str] = (),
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

    A body is decoded as it arrives, but an npz that comes in pieces first goes to a temporary file,
    since its index is at its end. A request that waits, for memory or a `Batcher`, is dropped if
    its client has gone.

    The headers `Tensor-Producer` and `Tensor-Sequence` are honoured by a `store` or a `ShardWriter`
    as the handler, by a handler that calls a `store`, and by one that passes them to
    `ShardWriter.append`. Any other refuses them with 400, before a log stores a row.

    Args:
        handler: Or a mapping of models' names to handlers. Other names are then answered with 404,
            and a plain body is posted to `/NAME`.
        specs: The tensors that a request must have, each as given or with a first axis of rows.
            They also name the records of an npy body, in order; without them, those are `arr_0`,
            `arr_1`, and so on. With several models, they may be given by model.
        store: The `store` or `ShardWriter` that the handler calls, for `GET /producers/NAME` and
            readiness; by model, if there are several. One that is the handler need not be given.
            With several logs, the route is `/MODEL/producers/NAME`.
        token: Requests must bear it in `Authorization: Bearer`.
        origins: The web pages that may use it from a browser, as "https://HOST[:PORT]", or "*" for
            all. Others get 403. It sends no CORS headers: a middleware does that.
        ready: A plain or async function that decides the readiness routes. By default they fail
            while a handler that is a `ShardWriter`, a `store` or a `Batcher`'s `submit` does, or
            while `store` does. What else a handler calls is not seen.
        metrics: A Prometheus registry or a `Metrics`, to serve at `GET /metrics`. If it shows
            several logs, the token of any one will do.
        device: Where the handler's tensors are.
        max_request_bytes: Bounds a body, also once inflated, and its tensors. By default 256 MiB.
        max_buffered_bytes: The memory for all requests. One waits up to `idle_timeout` for room;
            if its size shows only as it goes, only for its first part. A 16th is reserved for small
            requests.
        idle_timeout: How many seconds a client may fall behind; None for no limit.
        min_bytes_per_second: The rate that it must keep up.
        limits: By default, a request may have 10,000 tensors, and a header of 1 MiB. For KServe,
            that is all JSON but the `data` lists.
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
    limits = server_limits(limits, memory.limit, tensor=most, header=_HEADER_BYTES)
    if limits.max_tensors == Limits().max_tensors:
        limits = replace(limits, max_tensors=_TENSORS)
    inner_pool(pool), DeviceChoice(device)  # a wrong argument fails now, not at each request
    bounds = Bounds(most, memory, TimeoutPolicy.checked(idle_timeout, min_bytes_per_second), limits)
    models = models_of(handler, specs, store)
    return App(models, Token(token), Origins(origins), ready, metrics, device, bounds, pool)
