"""Imports optional dependencies on first use, and gives public objects their public names."""

import importlib
import re
from typing import Any


def _requirements(extra: str) -> list[str]:
    from importlib import metadata

    try:
        lines = metadata.requires("asyncio_tensors") or []
    except metadata.PackageNotFoundError:
        return []
    marker = re.compile(rf"extra == ['\"]{extra}['\"]")
    return [line.partition(";")[0].strip() for line in lines if marker.search(line)]


def install_command(extra: str) -> str:
    """It names what the extra needs: the package's own name is not ours on any index."""
    in_checkout = f'pip install ".[{extra}]"'
    wanted = " ".join(f'"{each}"' for each in _requirements(extra))
    if not wanted:
        return f"{in_checkout} in a checkout of asyncio_tensors"
    return f"pip install {wanted} (or in a checkout of asyncio_tensors: {in_checkout})"


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say how to install it. This blocks: call it on a worker."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {module}; run: {install_command(extra)}", name=module
        ) from None


def publish(namespace: dict[str, Any]) -> None:
    """Make reprs, tracebacks and pickles name what is in a module's `__all__` by that module."""
    for name in namespace["__all__"]:
        value = namespace[name]
        if callable(value):
            value.__module__ = namespace["__name__"]
            value.__name__ = value.__qualname__ = name
