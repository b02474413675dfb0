import mmap
import sys
from itertools import pairwise

import anyio
import pytest

from asyncio_tensors._runtime.ring import Ring

from ..support.children import run_child

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("nbytes", [1, 4096, 100_000, 4 << 20, 65 << 20, 256 << 20])
def test_slots_are_page_aligned_disjoint_and_fill_the_budget(nbytes):
    ring = Ring(nbytes)
    starts = sorted(ring.try_acquire(holder).span.address for holder in range(ring.count))
    assert ring.try_acquire("another") is None
    assert not any(start % mmap.PAGESIZE for start in starts)
    assert all(b - a >= ring.slot_bytes for a, b in pairwise(starts))
    assert nbytes - ring.count * mmap.PAGESIZE < ring.nbytes <= max(nbytes, mmap.PAGESIZE)


async def test_grants_are_first_come_first_served():
    ring, order = Ring(1), []

    async def use(holder):
        slot = await ring.acquire(holder)
        order.append(holder)
        ring.release(slot)

    slot = ring.try_acquire("first")
    async with anyio.create_task_group() as group:
        for holder in "abcab":
            group.start_soon(use, holder)
            await anyio.wait_all_tasks_blocked()
        ring.release(slot)
        assert ring.try_acquire("late") is None
    assert order == list("abcab")


@pytest.mark.parametrize("granted", [False, True])
async def test_a_cancelled_waiter_passes_its_slot_on(granted):
    ring = Ring(1)
    slot = ring.try_acquire("first")
    async with anyio.create_task_group() as group:
        group.start_soon(ring.acquire, "cancelled")
        await anyio.wait_all_tasks_blocked()
        group.cancel_scope.cancel()
        if granted:
            ring.release(slot)
    if not granted:
        ring.release(slot)
    assert ring.in_use == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can keep pages from a child")
def test_a_forked_child_shares_no_page_of_the_ring():
    code = """
        from asyncio_tensors._runtime.ring import Ring
        view = Ring(1).try_acquire(None).view
        view[0] = 7
        if not os.fork():
            os._exit(view[0])
        print(os.wait()[1], view[0])
    """
    assert run_child(code) == "0 7"
