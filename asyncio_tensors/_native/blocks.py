"""Blocks of host memory that are reused once they are dropped. blocks.c says how."""

import mmap
import os
from collections.abc import Callable

from .library import INT64, declare

_take = declare("at_block_take", INT64, INT64)
_give = declare("at_block_give", None, INT64, INT64, INT64)
trim_blocks: Callable[[], int] = declare("at_blocks_trim", INT64)


class Block:
    """`nbytes` for `np.asarray`, unless `address` is 0. They go to a cache of `cache_bytes`.

    It is the base of the array, so every view, memoryview and export keeps it alive, and no weak
    reference can bring it back. If a job has `taken` it already, that is its address.
    """

    __slots__ = ("__array_interface__", "_sizes", "address")

    def __init__(self, nbytes: int, cache_bytes: int, taken: int = 0) -> None:
        size = nbytes + -nbytes % mmap.PAGESIZE
        self._sizes = size, cache_bytes - cache_bytes % mmap.PAGESIZE
        self.address: int = taken or _take(size)
        self.__array_interface__ = {
            "version": 3,
            "data": (self.address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }

    def __del__(self, give: Callable[..., None] = _give) -> None:
        try:
            if self.address:
                give(self.address, *self._sizes)
        except AttributeError:  # a signal has interrupted `__init__`
            pass


os.register_at_fork(after_in_child=trim_blocks)  # the parent would have to copy what it reuses
