"""Services that receive tensors from many clients, batch them, and store them in a log."""

from .._core import publish as _publish
from .._log import OffsetError
from ._backups import backup
from ._batcher import Batcher
from ._blocking import BlockingProducer
from ._faults import ConflictError, OverloadedError, RefusedError, Stats
from ._follow import Follower, follow
from ._http.app import App, asgi_app
from ._http.request import Request
from ._metrics import Metrics
from ._producer import Producer
from ._shards import ShardWriter
from ._store import Store, store
from ._tcp.client import connect
from ._tcp.server import Server, serve

__all__ = [
    "App",
    "Batcher",
    "BlockingProducer",
    "ConflictError",
    "Follower",
    "Metrics",
    "OffsetError",
    "OverloadedError",
    "Producer",
    "RefusedError",
    "Request",
    "Server",
    "ShardWriter",
    "Stats",
    "Store",
    "asgi_app",
    "backup",
    "connect",
    "follow",
    "serve",
    "store",
]

_publish(globals())
