"""Any view of any array can be copied anywhere."""

import anyio
import ml_dtypes
import numpy as np
import pytest
from numpy import s_

import asyncio_tensors as at

from .rigs import same, values

pytestmark = pytest.mark.anyio

routes = pytest.mark.parametrize(
    ("origin", "goal"),
    [
        ("cpu", "cpu"),
        ("cpu", "device"),
        ("device", "cpu"),
        ("pinned", "device"),
        ("device", "pinned"),
        ("device", "device"),
        ("device", "other"),
    ],
)
COLUMNS = [((200, 500), s_[:, a:b]) for a, b in [(0, 1), (499, 500), (0, 499), (1, 500), (12, 21)]]
VIEWS = [
    *COLUMNS,
    ((200, 500), s_[...]),
    ((12, 8, 9), s_[:, 2:4]),
    ((12, 8, 9), s_[::4, ::2, ::3]),
    ((12, 8, 9), s_[::-1, :, ::-2]),
    ((12, 8, 9), s_[-3:-1, -1:-6:-2]),
    ((12, 8, 9), s_[3, 4, 5, ...]),
    ((12, 8, 9), s_[4:4]),
    ((233_333,), s_[::3]),
    ((233_333,), s_[::-1]),
    ((), s_[...]),
    ((0, 3), s_[...]),
]


@routes
async def test_a_view_as_the_source(rig, pool, origin, goal):
    for shape, index in VIEWS:
        host = values(shape)
        target = rig.put(values(host[index].shape, seed=1), rig.place(goal))
        await at.copy(target, rig.put(host, rig.place(origin))[index], pool=pool)
        assert rig.holds(target, host[index]), (shape, index)


@routes
async def test_a_view_as_the_target_leaves_the_rest_of_its_base(rig, pool, origin, goal):
    for shape, index in VIEWS:
        expected = values(shape)
        base = rig.put(expected, rig.place(goal))
        expected[index] = new = values(expected[index].shape, seed=1)
        await at.copy(base[index], rig.put(new, rig.place(origin)), pool=pool)
        assert rig.holds(base, expected), (shape, index)


@routes
async def test_both_sides_strided_and_transposed(rig, pool, origin, goal):
    host, expected = values((300, 200), np.int16), values((200, 450), np.int16, seed=1)
    source, base = rig.put(host, rig.place(origin)), rig.put(expected, rig.place(goal))
    await at.copy(base[::-1, 1::3], source[::2].T, pool=pool)
    expected[::-1, 1::3] = host[::2].T
    assert rig.holds(base, expected)


@routes
async def test_a_broadcast_source(rig, pool, origin, goal):
    row = values((1, 300))
    source, target = rig.put(row, rig.place(origin)), rig.put(values((90, 300)), rig.place(goal))
    await at.copy(target, np.broadcast_to(source, (90, 300)), pool=pool)
    assert rig.holds(target, np.broadcast_to(row, (90, 300)))
    with pytest.raises(ValueError, match=r"broadcast|read-only"):
        await at.copy(np.broadcast_to(source, (90, 300)), target, pool=pool)


@pytest.mark.parametrize("where", ["cpu", "pinned", "device"])
@pytest.mark.parametrize(
    "views",
    [
        lambda a: (a[1:], a[:-1]),
        lambda a: (a[:-1], a[1:]),
        lambda a: (a, a[::-1]),
        lambda a: (a, a.T),
        lambda a: (a[:, ::2], a[:, 1::2]),
        lambda a: (a, a),
    ],
)
async def test_overlapping_views_copy_as_through_a_temporary(rig, pool, where, views):
    expected = values((400, 400))
    array = rig.put(expected, rig.place(where))
    await at.copy(*views(array), pool=pool)
    target, source = views(expected)
    target[...] = source.copy()
    assert rig.holds(array, expected)


@pytest.mark.parametrize("goal", ["device", "other", "pinned", "cpu"])
async def test_to_device_gives_a_dense_copy(rig, pool, goal):
    host = values((60, 70, 8))
    source = rig.put(host)
    result = await at.to_device(source[::-2, 3:].T, rig.place(goal), pool=pool)
    assert rig.holds(result, host[::-2, 3:].T)
    assert result.flags.c_contiguous
    if goal in ("cpu", "pinned"):
        assert type(result) is np.ndarray
    else:
        assert rig.owns(result, rig.place(goal))


async def test_every_numeric_dtype_goes_there_and_back(rig, pool):
    extensions = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    for dtype in [*"?bBhHiIqQefdFD", *extensions, ">i2", ">f4", ">c16"]:
        host = values((33, 10), dtype)[:, ::3]
        there = await at.to_device(host, rig.name, pool=pool)
        assert rig.holds(there, host), dtype
        assert same(await at.to_device(there[::-1], None, pool=pool), host[::-1]), dtype


async def test_a_gpu_converts_byte_order_in_both_directions(cuda, pool):
    host = values((100, 300), ">c8")
    array = cuda.device.empty(host.shape, "c8")
    await at.copy(array, host, pool=pool)
    assert cuda.holds(array, host)
    back = cuda.put(np.zeros_like(host), "pinned")
    await at.copy(back, array, pool=pool)
    assert back.tobytes() == host.tobytes()


async def test_a_mismatch_is_refused_before_any_write(rig, pool):
    before = values((4, 5))
    target = rig.put(before)
    for wrong in (np.zeros((5, 4), "f4"), np.zeros((4, 5), "i4"), np.zeros(5, "f4")):
        with pytest.raises(ValueError, match=r"but dst is float32 \(4, 5\)"):
            await at.copy(target, wrong, pool=pool)
    with pytest.raises(TypeError, match="not list"):
        await at.copy(target, [[0.0] * 5] * 4, pool=pool)
    assert rig.holds(target, before)


@pytest.mark.parametrize("where", ["device", "pinned", "cpu"])
@pytest.mark.parametrize(
    ("shape", "axis", "strides"),
    [
        ((1, 1, 1, 1, 4), 2, (64, 64, 16, 16, 4)),
        ((3, 5, 2, 3), 2, (320, 64, 12, 4)),
        ((7, 17), None, (128, 4)),
        ((7, 16), -1, (64, 4)),
    ],
)
async def test_padded_rows_survive_a_copy_in_and_out(rig, pool, where, shape, axis, strides):
    array = at.get_device(rig.place(where)).empty(shape, "f4", row_axis=axis, row_align=64)
    assert array.strides == strides
    host = values(shape)
    await at.copy(array, host, pool=pool)
    assert array.strides == strides
    assert rig.holds(array, host)
    assert same(await at.to_device(array, None, pool=pool), host)


def test_empty_checks_its_arguments(rig):
    empty = rig.device.empty
    assert empty((0, 3), "f4", row_align=64).shape == (0, 3)
    assert rig.owns(empty(0, "f4"))
    with pytest.raises(IndexError, match="row_axis"):
        empty((2, 3), "f4", row_axis=2, row_align=64)
    with pytest.raises(ValueError, match="power of two"):
        empty((2, 3), "f4", row_align=48)
    with pytest.raises(ValueError, match="needs row_align"):
        empty((2, 3), "f4", row_axis=1)
    with pytest.raises(ValueError, match="-1"):
        empty((-1,), "f4")
    with pytest.raises(TypeError, match="objects"):
        empty(3, object)
    with pytest.raises(at.DeviceError, match=rig.name):
        empty(2**50, "u1") if rig.double is None else empty(3, "U3")


@pytest.mark.parametrize("name", ["cuda:999", "tpu:0", "cpu:-1", "cuda:x", ""])
def test_an_unknown_device(rig, pool, name):
    with pytest.raises(at.DeviceError):
        at.get_device(name).empty(1, "f4")
    with pytest.raises(at.DeviceError):
        anyio.run(lambda: at.to_device(np.zeros(1), name, pool=pool))


async def test_names(cuda, pool):
    for name in ("auto", "cuda", "cuda:0"):
        assert await at.open_device(name, pool=pool) == at.get_device(name) == cuda.device
    assert (str(at.get_device()), str(at.get_device("cpu:03"))) == ("cpu", "cpu:3")


async def test_cpu_devices_and_gpus_copy_between_each_other(cuda, pool):
    host = values((300, 300))
    there = await at.to_device(cuda.put(host, "cpu:0").T, "cuda:0", pool=pool)
    assert cuda.holds(there, host.T)
    assert same(await at.to_device(there.T, "cpu:1", pool=pool), host)


@pytest.mark.parametrize("size", [1000, 3 << 20])
async def test_pinned_memory_bypasses_the_ring(cuda, pool, size):
    host = values((size // 100, 100), np.uint8)
    pinned = cuda.put(host, "pinned")
    foreign = np.asarray(memoryview(pinned))  # pinned, but with no sign of where it came from
    for source, expected in ((pinned, host), (foreign, host), (pinned[:, :80], host[:, :80])):
        assert cuda.holds(await at.to_device(source, "cuda:0", pool=pool), expected)
    assert pool.stats().slots == 0


async def test_rearranging_takes_no_more_gpu_memory_than_a_slot(fake, pool):
    host = values((1000, 1000))
    result = await at.to_device(fake.put(host, "pinned").T, "cuda:0", pool=pool)
    await at.copy(result.T, fake.put(host, "pinned"), pool=pool)
    assert fake.holds(result, host.T)
    assert fake.double.gpus[0].peak <= host.nbytes + (64 << 10)
    assert fake.double.pageable_copies == 1  # the check's own


@pytest.mark.parametrize("enabled", [set(), {(1, 0)}], ids=["first", "after torch"])
async def test_a_copy_between_gpus_enables_peer_access_once(fake, pool, enabled):
    fake.double.peers |= enabled
    source = fake.put(host := values(1000))
    for _ in range(2):
        assert fake.holds(await at.to_device(source, "cuda:1", pool=pool), host)
    assert fake.double.peers == {(0, 1), (1, 0)}
    assert fake.double.calls["deviceEnablePeerAccess"] == 2
