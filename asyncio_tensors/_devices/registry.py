"""Device names. Each back end is opened once."""

import importlib.util
import os
import re
import warnings

from .._core import DeviceError, quote
from .._native import HOST_DRIVER
from .base import DeviceBackend
from .cuda import Cuda, device_count
from .cuda_driver import gpu_count, started_gpus
from .host import HOST, CpuDevice
from .pinned import Pinned

_NAME = re.compile(r"(cpu|cuda):([0-9]{1,6})")

_open: dict[str, DeviceBackend] = {"cpu": HOST}


def gpu_named(name: str, current: int | None = None) -> int | None:
    """The GPU that `name` may turn out to mean, where the caller's thread is using `current`."""
    if name in ("auto", "cuda"):
        return current or 0
    match = _NAME.fullmatch(name)
    return int(match[2]) if match and match[1] == "cuda" else None


def known_backend(name: str) -> DeviceBackend | None:
    """The back end, if getting it does not block, and does not depend on the current GPU."""
    backend = _open.get(name)
    if backend is not None or name == "pinned" or gpu_named(name) is not None:
        return backend
    match = _NAME.fullmatch(name)
    if match is None:
        raise DeviceError(
            f'there is no device {quote(name)}; the names are "cpu", "pinned", "auto", '
            '"cuda:N" and "cpu:N"'
        )
    name = f"cpu:{int(match[2])}"
    return _open.setdefault(name, CpuDevice(name, HOST_DRIVER))


def known_gpu(name: str, current: int | None) -> DeviceBackend | None:
    """The GPU that `name` means, if that is open."""
    return _open.get(f"cuda:{gpu_named(name, current)}")


def _has_gpu(name: str) -> bool:
    try:
        return device_count() > 0
    except DeviceError as error:
        if name == "auto" and importlib.util.find_spec("cupy") is None and gpu_count():
            message = f'there is a GPU, but device="auto" uses the slower CPU: {error}'
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return False


def _cuda(gpu: int) -> Cuda:
    backend = _open.get(f"cuda:{gpu}") or _open.setdefault(f"cuda:{gpu}", Cuda(gpu))
    assert isinstance(backend, Cuda)
    return backend


def _gpus_in_use() -> list[int]:
    opened = [each.gpu for each in list(_open.values()) if isinstance(each, Cuda)]
    return list(dict.fromkeys([*opened, *started_gpus()]))


def open_backend(name: str, current: int | None = None) -> DeviceBackend:
    """This may block for seconds, to import CuPy and start the driver.

    `current` is the GPU that the caller's thread is using, if any.
    """
    backend = known_backend(name) or known_gpu(name, current)
    if backend is not None:
        return backend
    if name in ("auto", "pinned") and not _has_gpu(name):
        return _open.setdefault(name, HOST)
    if name != "pinned":
        return _cuda(gpu_named(name, current) or 0)
    # Pinning starts a GPU, and torch calls GPU 0 current even where all its work is on another.
    in_use = _gpus_in_use() or [current or 0]
    gpu = current if current is not None and current in in_use else in_use[0]
    return _open.setdefault(name, Pinned(_cuda(gpu), _gpus_in_use))


def _after_fork() -> None:
    # CUDA does not survive a fork. Opening it again gives the child its own answer or error.
    for name, backend in list(_open.items()):
        if isinstance(backend, (Cuda, Pinned)):
            _inherited.append(_open.pop(name))


_inherited: list[DeviceBackend] = []

os.register_at_fork(after_in_child=_after_fork)
