import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors.testing import FaultyStream

from ..support.arrays import assert_all_same, assert_same, noise, npy, safetensors
from ..support.children import run_child
from ..support.endpoints import source_of
from ..support.peers import PATIENCE, Feed, Ranged, on_host_and_device, on_one_loop, open_under

pytestmark = pytest.mark.anyio

A = np.arange(20, dtype="f4").reshape(4, 5)
NAMED = {"w": A, "b": np.arange(3), "big": noise(300_000)}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy(A))
    yield tmp_path / "a.npy"
    assert not open_under(tmp_path)


@on_host_and_device
@pytest.mark.parametrize("index", [np.s_[2], np.s_[2, ::-1], np.s_[:, 1]])
async def test_a_view_is_filled_in_place_and_its_neighbours_are_not(index, device, path, pool):
    for source in path, npy(A), npy(np.asfortranarray(A)):
        batch = at.get_device(device).empty((4, 4, 5), "f4")
        batch[...] = -1
        expected = batch.copy()
        expected[index] = A
        out = batch[index]
        assert await at.load(source, out=out, pool=pool) is out
        assert_same(batch, expected)


@on_one_loop
@pytest.mark.parametrize(
    ("shape", "dtype", "says"),
    [
        ((5, 4), "f4", r"\(4, 5\).*\(5, 4\)"),
        ((20,), "f4", r"\(20,\)"),
        ((4, 5), "i4", "float32.*int32"),
        ((4, 5), ">f4", ">f4"),
        ((4, 5), "f4", "read-only"),
    ],
)
async def test_a_wrong_out_is_refused_before_any_write(shape, dtype, says, path):
    out = np.zeros(shape, dtype)
    out.flags.writeable = says != "read-only"
    for source in path, npy(A), Feed(npy(A)):
        with pytest.raises(ValueError, match=says):
            await at.load(source, out=out)
    assert not out.any()


@on_one_loop
async def test_out_must_be_on_the_device_that_was_named(path):
    with pytest.raises(ValueError, match=r"cpu:1.*cpu:0"):
        await at.load(path, out=at.get_device("cpu:1").empty((4, 5), "f4"), device="cpu:0")


@pytest.mark.parametrize("kind", ["path", "bytes", "socket"])
async def test_a_tensor_by_name(kind, tmp_path):
    for data, name in (safetensors(NAMED), "b"), (npy(*NAMED.values()), "arr_1"):
        async with source_of(kind, [data], tmp_path) as source:
            assert_same(await at.load(source, name), NAMED["b"])
        async with source_of(kind, [data], tmp_path) as source:
            with pytest.raises(KeyError, match=f"'absent'.*'{name}'"):
                await at.load(source, "absent")


async def test_without_a_name_a_whole_file_must_hold_one_tensor(path):
    assert_same(await at.load(safetensors({"w": A})), A)
    for data in npy(A, A), safetensors(NAMED):
        path.write_bytes(data)
        for source in path, data:
            with pytest.raises(ValueError, match="load_dict"):
                await at.load(source)


async def test_safetensors_files_back_to_back_on_a_stream():
    feed = Feed(safetensors(NAMED) * 3 + npy(A))
    assert_all_same(await at.load_dict(feed), NAMED)
    assert_all_same(await at.load_dict(feed, ["w"]), {"w": A})
    assert_same(await at.load(feed, "w"), A)
    assert_same(await at.load(feed), A)


async def test_tensors_that_were_not_asked_for_are_not_fetched():
    source = Ranged(safetensors({"w": A, "big": noise(8 << 20), "b": A}))
    assert_all_same(await at.load_dict(source, ["b", "w"]), {"b": A, "w": A})
    assert source.given < 1 << 20


@pytest.mark.parametrize("data", [safetensors({"arr_0": A, "arr_1": A}), npy(A, A)], ids=len)
async def test_every_fault_of_out_is_named_before_any_write(data):
    good = np.zeros_like(A)
    with pytest.raises(ValueError, match="arr_1"):
        await at.load_dict(data, out={"arr_0": good, "arr_1": np.zeros(3)})
    with pytest.raises(KeyError, match=r"absent.*arr_1.*float64"):
        await at.load_dict(data, out={"arr_0": good, "arr_1": np.zeros(3), "absent": np.zeros(3)})
    assert not good.any()


async def test_tied_weights_need_only_one_stored_copy():
    shared = np.zeros_like(A)
    found = await at.load_dict(safetensors({"w": A}), out={"w": shared, "tied": shared[:]})
    assert_all_same(found, {"w": A, "tied": A})


@on_host_and_device
async def test_results_share_no_memory_with_the_source_or_each_other(device, pool):
    source = bytearray(npy(A, A, A))
    found = await at.load_dict(source, device=device, pool=pool)
    source[:] = bytes(len(source))
    found["arr_1"][...] = 0
    assert_all_same(list(found.values()), [A, A * 0, A])


@on_host_and_device
async def test_load_many_keeps_the_order_of_any_mix_of_sources(device, tmp_path, pool):
    arrays = [noise((5 << 20) if index == 50 else 7 * index, seed=index) for index in range(300)]
    sources = []
    for index, array in enumerate(arrays):
        data = safetensors({"w": array}) if index % 41 == 0 else npy(array)
        (tmp_path / str(index)).write_bytes(data)
        sources.append({0: data, 1: Feed(data)}.get(index % 23, tmp_path / str(index)))
    assert_all_same(await at.load_many(iter(sources), device=device, pool=pool), arrays)
    assert await at.load_many([], device=device, pool=pool) == []


async def test_small_loads_made_at_once_keep_their_own_outcomes(tmp_path, pool):
    found = {}

    async def load(index):
        with anyio.CancelScope() as scope:
            if index % 5 == 1:
                scope.cancel()
            try:
                found[index] = (await at.load(tmp_path / str(index), pool=pool)).item()
            except FileNotFoundError:
                found[index] = None

    for index in range(100):
        if index % 5:
            (tmp_path / str(index)).write_bytes(npy(np.array(index)))
    async with anyio.create_task_group() as group:
        for index in range(100):
            group.start_soon(load, index)
    assert found == {index: index if index % 5 else None for index in range(100) if index % 5 != 1}


@on_host_and_device
async def test_load_many_fills_a_batch(device, path, pool):
    batch = at.get_device(device).empty((3, 4, 5), "f4")
    found = await at.load_many([path, npy(-A), path], out=batch, pool=pool)
    assert_same(batch, np.stack([A, -A, A]))
    assert all(np.shares_memory(array, batch) for array in found)
    with pytest.raises(ValueError, match=r"2 sources.*3 arrays"):
        await at.load_many([path, path], out=batch)


async def test_a_stream_listed_twice_gives_its_records_in_order():
    arrays = [noise(300_000), A, -A]
    for stream in FaultyStream(npy(*arrays), max_read=1000), at.MemoryStream(npy(*arrays)):
        assert_all_same(await at.load_many([stream] * 3), arrays)


@pytest.mark.parametrize("waiting", [1, 2])
async def test_the_first_error_of_load_many_stops_the_rest(waiting, path, pool):
    with anyio.fail_after(PATIENCE), pytest.raises(FileNotFoundError, match="absent"):
        await at.load_many(
            [path.with_name("absent"), *[FaultyStream(b"", stall_at=0)] * waiting, path], pool=pool
        )


def test_load_many_works_under_a_low_limit_on_descriptors(path):
    code = """
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(sum(array.sum() for array in at.sync.load_many([sys.argv[1]] * 1000)))
    """
    assert float(run_child(code, path)) == 1000 * A.sum()


@on_one_loop
@pytest.mark.parametrize(
    ("call", "options", "says"),
    [
        (at.load, {"name": 0}, "name"),
        (at.load, {"out": [1]}, "out"),
        (at.load, {"device": 0}, "device"),
        (at.load, {"limits": 5}, "Limits"),
        (at.load, {"pool": 5}, "ProactorPool"),
        (at.load, {"progress": "yes"}, "progress"),
        (at.load_dict, {"names": "w"}, r"\['w'\]"),
        (at.load_dict, {"out": A}, "out"),
        (at.load_many, {}, "list"),
    ],
)
async def test_an_argument_of_the_wrong_type_is_named(call, options, says, path):
    with pytest.raises(TypeError, match=says):
        await call(path, **options)


def test_an_out_whose_file_was_cut_short_is_an_error(tmp_path):
    code = """
        from functools import partial
        from pathlib import Path

        folder = Path(sys.argv[1])
        for size in 5000, 100_000:
            out = np.memmap(folder / f"out{size}", "u1", "w+", shape=size)
            os.truncate(out.filename, 0)
            at.sync.save(small := folder / "a.npy", np.ones(size, "u1"))
            at.sync.save(named := folder / "a.safetensors", {"a": np.ones(size, "u1")})
            for call in [
                partial(at.load, small, out=out),
                partial(at.load, small.read_bytes(), out=out),
                partial(at.load_many, [small, small], out=[None, out]),
                partial(at.load_dict, named, out={"a": out}),
                partial(at.load, small, out=out, device="cpu:0"),
                partial(at.load, at.VectoredStream([small.read_bytes()]), out=np.asarray(out)),
            ]:
                try:
                    asyncio.run(call())
                except OSError as error:
                    print("cut short" in str(error))
    """
    assert run_child(code, tmp_path).split() == ["True"] * 12


@pytest.mark.parametrize("kept", [200 * 65_664, 4096])
def test_a_mapped_source_that_is_cut_short_is_an_error_and_is_let_go(kept, tmp_path):
    code = f"""
        import mmap

        async def main(mapped):
            async with at.open_reader(mapped, read_ahead=1 << 20) as reader:
                await reader.read()
                file.truncate({kept})
                async for _ in reader:
                    pass

        with open(sys.argv[1] + "/records", "w+b", buffering=0) as file:
            for number in range(400):
                np.save(file, np.full(16_384, number, "f4"))
            with mmap.mmap(file.fileno(), 0) as mapped:
                try:
                    asyncio.run(main(mapped))
                except (OSError, at.FormatError):
                    mapped.close()
                    print("refused")
    """
    assert run_child(code, tmp_path).split() == ["refused"]


def test_threads_that_an_upload_starts_block_no_signal(tmp_path):
    code = """
        import signal, threading

        class Peer:
            def read(self, _):
                together.wait()
                print(len(signal.pthread_sigmask(signal.SIG_BLOCK, ())), end=" ")
                raise OSError

        async def main(path):
            await at.save(path, np.ones(8 << 20, "f4"))
            await at.load(path, device="cpu:0", dtype="f2")
            await asyncio.gather(*[at.load(Peer()) for _ in range(6)], return_exceptions=True)

        together = threading.Barrier(6)
        asyncio.run(main(sys.argv[1] + "/a.npy"))
    """
    assert set(run_child(code, tmp_path)) == set("0 ")
