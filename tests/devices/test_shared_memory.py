"""Values between a device and the shared memory of a connection."""

import anyio
import pytest

from ..support.links import delivered, linked, mapped_segments, on_linux, passed
from .rigs import same, until, values

pytestmark = [pytest.mark.anyio, on_linux]


@pytest.mark.parametrize("dtype", ["<f4", ">i2"])
async def test_records_and_messages_reach_the_device_and_come_back(rig, pool, tmp_path, dtype):
    options = {"serving": {"device": rig.name, "pool": pool}, "connecting": {"pool": pool}}
    async with linked(tmp_path / "s", **options) as link:
        for seed in range(10):
            host = values((900, 700), dtype, seed)
            host = host.T if seed % 2 else host
            assert rig.owns(array := await passed(link, host))
            assert rig.holds(array, host)
            assert same(await passed(link.back, array), host)
        message = await delivered(link, {"a": host, "b": host[:2], "c": host[1:]})
    for name, expected in ("a", host), ("b", host[:2]), ("c", host[1:]):
        assert rig.holds(message[name], expected)


async def test_a_gpu_copies_straight_from_segments_that_are_pinned_once(cuda, pool, tmp_path):
    host = values(2 << 20, "u1")
    async with linked(tmp_path / "s", serving={"device": cuda.name, "pool": pool}) as link:
        for _ in range(12):
            await passed(link, host)
        held = [await pool._pool.ring(None).acquire(n) for n in range(4)]  # all of the ring
        try:
            with anyio.fail_after(30):
                assert cuda.holds(await passed(link, host[::-1]), host[::-1])
        finally:
            for slot in held:
                pool._pool.ring(None).release(slot)
    await until(lambda: not mapped_segments())
    if cuda.double is not None:
        assert sum(nbytes == host.nbytes for nbytes in cuda.double.pinned.values()) == 0
