"""The memory of a result is reused, but only when nothing at all refers to it."""

import ctypes
import gc
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._runtime.memory import CACHE_BYTES, block_cache, host_empty

from ..support.arrays import assert_same, noise, npy, owner_bytes, safetensors
from ..support.children import run_child
from ..support.peers import on_one_loop

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the block cache"),
]

KIB, MIB = 1 << 10, 1 << 20


def torch_tensor(array):
    return pytest.importorskip("torch").from_numpy(array)


def torch_dlpack(array):
    return pytest.importorskip("torch").from_dlpack(array)


class Capsule:
    """An export that no consumer has taken yet."""

    def __init__(self, array):
        self._capsule = array.__dlpack__()

    def __dlpack__(self, **_):
        return self._capsule

    def __dlpack_device__(self):
        return 1, 0


HOLDERS = {  # how to refer to an array's memory, and how to get its values from that
    "the array": (lambda a: a, np.asarray),
    "a view of a view": (lambda a: a[::-1].view("i1")[::-1], lambda view: view.view("u1")),
    "as_strided": (np.lib.stride_tricks.as_strided, np.asarray),
    "a memoryview": (memoryview, np.asarray),
    "frombuffer": (lambda a: np.frombuffer(a.data, "u1"), np.asarray),
    "ctypes": (lambda a: (ctypes.c_uint8 * a.size).from_buffer(a), np.asarray),
    "a pickle buffer": (pickle.PickleBuffer, lambda buffer: np.asarray(buffer.raw())),
    "an iterator": (lambda a: a.flat, np.array),
    "DLPack": (np.from_dlpack, np.asarray),
    "a DLPack capsule": (Capsule, np.from_dlpack),
    "torch.from_numpy": (torch_tensor, np.asarray),
    "torch.from_dlpack": (torch_dlpack, np.asarray),
    "a view in torch": (lambda a: torch_tensor(a)[:].detach(), np.asarray),
}


def overwrite_all_that_is_free():
    gc.collect()
    taken = []
    while block_cache._by_size:
        taken.append(block_cache.take(block_cache._by_size[-1].nbytes))
        taken[-1][:] = 0


@pytest.fixture(autouse=True)
def empty_cache():
    gc.collect()
    block_cache.trim(0)


async def from_a_reader(arrays, path):
    path.write_bytes(npy(*arrays))
    async with at.open_reader(path) as reader:
        return [array async for _, array in reader]


async def from_load_dict(arrays, path):
    path.write_bytes(safetensors({str(n): array for n, array in enumerate(arrays)}))
    return list((await at.load_dict(path)).values())


@on_one_loop
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("read", [from_a_reader, from_load_dict])
@pytest.mark.parametrize("size", [20 * KIB, 256 * KIB, 3 * MIB])
async def test_whatever_refers_to_a_result_keeps_its_values(holder, read, size, tmp_path):
    hold, values_of = HOLDERS[holder]
    arrays = [noise(size, seed=seed) for seed in range(8)]
    held = hold((await read(arrays, tmp_path / "a"))[5])
    overwrite_all_that_is_free()
    await read([np.zeros(size, "u1")] * 8, tmp_path / "b")
    block_cache.trim(0)  # this turns what it holds to zeros
    assert_same(values_of(held), arrays[5])


def test_the_memory_of_a_dropped_array_is_reused():
    address = host_empty((MIB,)).ctypes.data
    kept = host_empty((MIB,))
    assert kept.ctypes.data == address != host_empty((MIB,)).ctypes.data


def test_a_weak_reference_dies_before_the_memory_is_reused(monkeypatch):
    array, seen, put = host_empty((MIB,)), [], block_cache.put
    weak = weakref.ref(array)
    monkeypatch.setattr(block_cache, "put", lambda block: (seen.append(weak()), put(block)))
    del array
    assert (seen, block_cache.nbytes) == ([None], MIB)


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_an_array_that_a_finalizer_brings_back_keeps_its_values(in_a_cycle):
    rescued = []

    class Owner:
        def __del__(self):
            rescued.append(self.array)

    owner = Owner()
    owner.array, owner.cycle = host_empty((MIB,)), owner if in_a_cycle else None
    owner.array[:] = 7
    del owner
    overwrite_all_that_is_free()
    assert (rescued[0] == 7).all()


def test_the_cache_is_bounded():
    arrays = [host_empty((3 * MIB,)) for _ in range(60)]
    del arrays[::2]  # so that no free block has a free neighbour
    assert CACHE_BYTES - 3 * MIB < block_cache.nbytes <= CACHE_BYTES


def test_a_small_array_cut_from_a_large_free_block_keeps_only_its_own_part():
    host_empty((30 * MIB,))
    small = host_empty((100 * KIB,))
    assert owner_bytes(small) == 100 * KIB
    assert block_cache.nbytes == 30 * MIB - 100 * KIB


def test_arrays_of_several_threads_never_overlap():
    faults = []

    def churn(number):
        rng, kept = np.random.default_rng(number), {}
        for step in range(400):
            array, mark = (
                host_empty((int(rng.integers(64 * KIB, 2 * MIB)),)),
                number * 50 + step % 50,
            )
            array[::KIB] = mark
            old, old_mark = kept.get(place := rng.integers(12), (array, mark))
            kept[place] = array, mark
            if (old[::KIB] != old_mark).any():
                faults.append(number)

    threads = [threading.Thread(target=churn, args=[number]) for number in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not faults


def test_a_forked_child_has_its_own_copy_of_results_and_of_free_memory(tmp_path):
    np.save(tmp_path / "ones.npy", np.ones(MIB, "u1"))
    np.save(tmp_path / "twos.npy", np.full(MIB, 2, "u1"))
    code = """
        os.chdir(sys.argv[1])
        kept, dropped = at.sync.load("ones.npy"), at.sync.load("ones.npy")
        del dropped
        if not (child := os.fork()):
            inherited = (kept == 1).all()
            del kept
            os._exit(int(not (inherited and (at.sync.load("twos.npy") == 2).all())))
        print(os.waitpid(child, 0)[1], (kept == 1).all())
    """
    assert run_child(code, tmp_path) == "0 True"


def test_results_that_are_dropped_at_exit_do_not_wait_for_a_daemon_thread():
    code = """
        from asyncio_tensors._runtime.memory import block_cache, host_empty

        def allocate_for_ever():
            with block_cache._lock:
                inside.set()
                threading.Event().wait()

        sys.kept, inside = host_empty((1 << 20,)), threading.Event()
        threading.Thread(target=allocate_for_ever, daemon=True).start()
        print(inside.wait())
    """
    assert run_child(code) == "True"


def test_a_forked_child_frees_the_arrays_of_a_thread_that_was_inside_the_cache():
    """Python does that before it runs any fork hook."""
    code = """
        import os, signal, warnings
        from asyncio_tensors._runtime.memory import block_cache, host_empty

        local, inside, forked = threading.local(), threading.Event(), threading.Event()

        def hold():
            local.array = host_empty((1 << 20,))
            with block_cache._lock:
                inside.set()
                forked.wait()

        threading.Thread(target=hold).start()
        inside.wait()
        warnings.simplefilter("ignore")
        if not (child := os.fork()):
            os._exit(host_empty((1 << 20,)).nbytes >> 20)
        forked.set()
        signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
        signal.alarm(20)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_child(code).strip() == "1"
