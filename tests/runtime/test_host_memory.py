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
from asyncio_tensors._native import trim_blocks
from asyncio_tensors._runtime.memory import CACHE_BYTES, host_empty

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
    for array in [host_empty((64 * KIB,)) for _ in range(CACHE_BYTES // (64 * KIB))]:
        array[:: 4 * KIB] = 0


@pytest.fixture(autouse=True)
def empty_cache():
    gc.collect()
    trim_blocks()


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
    trim_blocks()  # this unmaps what it holds
    assert_same(values_of(held), arrays[5])


def test_the_memory_of_a_dropped_array_is_reused():
    address = host_empty((MIB,)).ctypes.data
    kept = host_empty((MIB,))
    assert kept.ctypes.data == address != host_empty((MIB,)).ctypes.data


def test_no_weak_reference_brings_back_memory_that_may_be_reused():
    array = host_empty((MIB,))
    weak = weakref.ref(array.base)
    with pytest.raises(TypeError):
        weakref.ref(array.base.base)
    del array
    assert (weak(), trim_blocks()) == (None, MIB)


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
    assert CACHE_BYTES - 3 * MIB < trim_blocks() <= CACHE_BYTES


def test_a_small_array_cut_from_a_large_free_block_keeps_only_its_own_part():
    host_empty((30 * MIB,))
    small = host_empty((100 * KIB,))
    assert owner_bytes(small) == 100 * KIB
    assert trim_blocks() == 30 * MIB - 100 * KIB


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


def test_a_child_can_allocate_whatever_another_thread_was_doing_at_the_fork():
    code = """
        import signal
        from asyncio_tensors._runtime.memory import host_empty

        def churn():
            while True:
                local.array = host_empty((1 << 20,))

        local, codes = threading.local(), set()
        threading.Thread(target=churn, daemon=True).start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(host_empty((1 << 20,)).nbytes >> 20)
            codes.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        sys.kept = host_empty((1 << 20,))
        print(codes)
    """
    assert run_child(code) == "{1}"


MAPPED = """
        from asyncio_tensors._runtime.memory import host_empty

        def mapped():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
"""


def test_a_result_that_is_kept_does_not_keep_the_address_space_of_its_neighbours():
    code = """
        before, kept = mapped(), []
        for _ in range(100):
            kept.append([host_empty((size,)) for size in [8 << 20] * 16 + [70_000]][-1])
        print(mapped() - before >> 20)
    """
    assert int(run_child(MAPPED + code)) < 7 + 64 + 64 + 8  # results, cache, arena, Python's own


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_results_need_little_more_than_their_size_under_a_limit(limit, tmp_path):
    np.save(tmp_path / "a.npy", np.ones(800_000, "u1"))
    sizes = [30 * MIB, 40 * MIB, 20 * MIB, 32 * MIB, 100_000]
    code = f"""
        import resource
        from asyncio_tensors._native import trim_blocks
        from asyncio_tensors._runtime.memory import host_empty

        first = at.sync.load(sys.argv[1])  # this starts the threads
        trim_blocks()
        field = "VmSize:" if "{limit}" == "RLIMIT_AS" else "VmData:"
        with open("/proc/self/status") as file:
            most = (int(file.read().split(field)[1].split()[0]) << 10) + (50 << 20)
        resource.setrlimit(resource.{limit}, (most, most))
        print([host_empty((size,)).size for size in {sizes}], at.sync.load(sys.argv[1]).sum())
    """
    assert run_child(code, tmp_path / "a.npy") == f"{sizes} 800000"


@pytest.mark.slow
def test_results_that_are_kept_in_turn_leave_the_process_room_for_more_mappings():
    code = """
        kept = [host_empty((64 << 10,)) for _ in range(90_000)][::2]
        with open("/proc/self/maps") as file:
            print(sum(1 for _ in file))
    """
    assert int(run_child(MAPPED + code)) < 40_000
