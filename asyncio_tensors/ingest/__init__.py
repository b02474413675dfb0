"""Services that receive tensors from many clients, batch them, and store them."""

from .._core.public import publish as _publish
from ._asgi import App, asgi_app
from ._batcher import Batcher
from ._client import connect
from ._server import Server, serve
from ._shards import ShardWriter
from ._stats import Stats

__all__ = ["App", "Batcher", "Server", "ShardWriter", "Stats", "asgi_app", "connect", "serve"]

_publish(globals())
