"""Applies the user's functions to a batch.

Users resume runs by the seeding of `random_transform`, so it must never change.
"""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .._core import Ragged, quote
from .gather import Batch

Transform: TypeAlias = Callable[[Batch], Mapping[str, Any]]
RandomTransform: TypeAlias = Callable[[Batch, "np.random.Generator"], Mapping[str, Any]]


def _generator(seed: int, epoch: int, position: int) -> "np.random.Generator":
    key = f"asyncio_tensors transform {seed} {epoch} {position}".encode()
    entropy = int.from_bytes(hashlib.shake_256(key).digest(16), "little")
    return np.random.Generator(np.random.PCG64(entropy))


def _called(role: str, function: Callable[..., object], *args: object) -> Batch:
    try:
        result = function(*args)
    except (StopIteration, StopAsyncIteration) as error:  # it would end the epoch in silence
        raise RuntimeError(f"{role} raised {type(error).__name__}") from error
    if not isinstance(result, Mapping):
        raise TypeError(f"{role} must return a mapping, not {type(result).__name__}")
    return dict(result)


@dataclass(frozen=True, slots=True)
class Transforms:
    """The arguments of `Dataset.batches`, in the order of their use. It is false with neither."""

    transform: Transform | None
    random_transform: RandomTransform | None

    def __post_init__(self) -> None:
        for role, each in (
            ("transform", self.transform),
            ("random_transform", self.random_transform),
        ):
            if each is not None and (not callable(each) or inspect.iscoroutinefunction(each)):
                raise TypeError(f"{role} must be a plain function: it is called on a thread")

    def __bool__(self) -> bool:
        return self.transform is not None or self.random_transform is not None

    def apply(self, batch: Batch, seed: int, epoch: int, position: int, to_move: bool) -> Batch:
        """With `to_move`, the result is yet to be uploaded or cast. This blocks."""
        role = "transform"
        if self.transform is not None:
            batch = _called(role, self.transform, batch)
        if self.random_transform is not None:
            role = "random_transform"
            batch = _called(role, self.random_transform, batch, _generator(seed, epoch, position))
        for name, value in batch.items() if to_move else ():
            values = value.values if isinstance(value, Ragged) else value
            if not isinstance(values, (np.ndarray, np.generic)):
                raise TypeError(
                    f"with a device or dtype, {role} must return NumPy arrays, but {quote(name)} "
                    f"is a {type(values).__name__}"
                )
            values = np.asarray(values, order="C")
            batch[name] = Ragged(values, value.offsets) if isinstance(value, Ragged) else values
        return batch
