"""Services that receive tensors from many clients, batch them, and store them."""

from .._core import publish as _publish
from ._batcher import Batcher
from ._faults import Stats
from ._http.app import App, asgi_app
from ._shards import ShardWriter
from ._tcp.client import connect
from ._tcp.server import Server, serve

__all__ = ["App", "Batcher", "Server", "ShardWriter", "Stats", "asgi_app", "connect", "serve"]

_publish(globals())
