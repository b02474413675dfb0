"""A dataset as a Ray Data source, for data that outgrows one machine. It needs the extra `ray`."""

from ._api.ray_source import read
from ._core.public import publish as _publish

__all__ = ["read"]

_publish(globals())
