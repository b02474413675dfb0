"""Other ways to get a checkpoint onto the device. Each gives a dict of arrays that it owns."""

from functools import partial
from pathlib import Path

import numpy as np

from ..harness import Contender
from .targets import Cpu, Gpu, installed

NUMPY, PREFETCH = "np.load, then upload", "safetensors with prefetch"


def _safetensors(path: Path, target: Cpu) -> dict:
    import safetensors.torch

    return safetensors.torch.load_file(path, device=target.torch_device)


def _prefetch(path: Path, target: Cpu) -> dict:
    """From safetensors 0.9 on."""
    from safetensors import safe_open

    with safe_open(path, "pt", device=target.torch_device) as file, file.prefetch() as loader:
        return dict(loader)


def _fastsafetensors(path: Path, target: Cpu) -> dict:
    from fastsafetensors import fastsafe_open

    with fastsafe_open([str(path)], nogds=True, device=target.torch_device) as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def _instanttensor(path: Path, target: Cpu) -> dict:
    import instanttensor

    device = target.torch.device(target.torch_device)
    with instanttensor.safe_open([str(path)], framework="pt", device=device, copy=True) as file:
        return dict(file.tensors())


def _numpy(path: Path, target: Cpu) -> dict:
    return {file.stem: target.upload(np.load(file)) for file in path.parent.glob("*.npy")}


TARGETS = {NUMPY: 3, "safetensors": 3, PREFETCH: 1, "fastsafetensors": 1.5, "instanttensor": 1}
_NEED_TORCH = {
    "safetensors": _safetensors,
    PREFETCH: _prefetch,
    "fastsafetensors": _fastsafetensors,
    "instanttensor": _instanttensor,
}


def loaders(path: Path, target: Cpu) -> dict[str, Contender]:
    """Those that are installed and work. Beside `path` lies an npy file for each tensor."""
    found = {NUMPY: _numpy}
    for name, load in _NEED_TORCH.items():
        if target.torch is None or not installed(name.split()[0]):
            print(f"{name} is skipped: it, or a torch for this device, is not installed")
        elif name not in (PREFETCH, "instanttensor") or isinstance(target, Gpu):
            try:
                load(path, target)
                found[name] = load
            except Exception as error:
                print(f"{name} is skipped: {type(error).__name__}: {error}")
    return {name: partial(_finished, load, path, target) for name, load in found.items()}


def _finished(load, path: Path, target: Cpu) -> dict:
    return target.finished(load(path, target))
