"""The order of an epoch's rows, and which of them each batch of each rank has.

Users resume runs by the order, so it must never change. It is a Feistel network over the cells of a
near-square grid, whose round functions are tables drawn from SHAKE-256: any position can be looked
up by itself, and memory goes with the square root of the row count. The core's gather does that.
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from .table import Indices

_ROUNDS = 8


def shuffle_keys(count: int, seed: int, epoch: int) -> Indices:
    """The tables of a permutation of `range(count)`, which depends on these integers alone."""
    side = math.isqrt(max(0, count - 1)) + 1
    key = f"asyncio_tensors shuffle {count} {seed} {epoch}".encode()
    words = np.frombuffer(hashlib.shake_256(key).digest(8 * side * _ROUNDS), "<u8")
    keys: Indices = (words % np.uint64(side)).astype(np.int64)
    return keys.reshape(_ROUNDS, side)


@dataclass(frozen=True, slots=True)
class Schedule:
    """One rank's batches. Each step takes the next `size * world_size` positions of the order.

    If the last step would have fewer rows than there are ranks, the last two share theirs evenly.

    Attributes:
        rows, start: How many positions the epoch has, and where its step 0 begins.
    """

    rows: int
    size: int
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    start: int = 0

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.rows - self.start, self.size * self.world_size)
        return whole + (rest > 0 and not self.drop_last)

    def check(self) -> None:
        """Raise if some rank would be given a batch of no rows."""
        left = self.rows - self.start
        if left < self.steps * self.world_size:
            raise ValueError(
                f"{left:,} rows cannot give each of {self.world_size:,} ranks the same number of "
                f"batches of at most {self.size:,}, none of them empty; pass drop_last=True to "
                f"leave out the last {left % self.world_size:,}, or use data.shard(rank, "
                "world_size) if the ranks need not stay in step"
            )

    def position(self, step: int) -> int:
        """How many rows all ranks have been given before this step."""
        whole = self.size * self.world_size
        left = self.rows - self.start - step * whole
        if 0 < left < self.world_size and step and not self.drop_last:
            left = (whole + left) // 2
        return self.rows - max(0, left)

    def batch(self, step: int) -> range:
        """This rank's positions. A short step is divided as evenly as can be."""
        first = self.position(step)
        each, spare = divmod(self.position(step + 1) - first, self.world_size)
        first += self.rank * each + min(self.rank, spare)
        return range(first, first + each + (self.rank < spare))

    def starts(self, steps: range) -> list[int]:
        """This rank's first position in each of these steps."""
        whole, first = self.size * self.world_size, self.start + self.rank * self.size
        last = [self.batch(step).start for step in steps[-2:]]
        return [first + step * whole for step in steps[:-2]] + last

    def count(self, steps: range) -> int:
        """How many rows this rank has in these steps."""
        return len(steps[:-2]) * self.size + sum(len(self.batch(step)) for step in steps[-2:])
