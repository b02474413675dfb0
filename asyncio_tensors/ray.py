"""A dataset as a Ray Data source, for data that outgrows one machine. It needs the extra `ray`."""

from ._core import publish as _publish
from ._dataset import read

__all__ = ["read"]

_publish(globals())
