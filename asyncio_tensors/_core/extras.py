"""Optional dependencies, imported on first use."""

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say how to install it. This blocks: call it on a worker."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {module}; in a checkout of asyncio_tensors, "
            f'run: pip install ".[{extra}]"',
            name=module,
        ) from None
