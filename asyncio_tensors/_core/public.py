"""Gives public objects their public names."""

from typing import Any


def publish(namespace: dict[str, Any]) -> None:
    """Make reprs, tracebacks and pickles name what is in a module's `__all__` by that module."""
    for name in namespace["__all__"]:
        value = namespace[name]
        if callable(value):
            value.__module__ = namespace["__name__"]
            value.__name__ = value.__qualname__ = name
