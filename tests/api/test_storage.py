"""Writing without losing a file: appends, syncs, full disks and killed processes."""

import errno
import os
import stat
import sys
from contextlib import suppress
from textwrap import dedent

import anyio
import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at
from asyncio_tensors._io import file_sinks

from ..support.arrays import assert_all_same, assert_same, noise, npy
from ..support.cancelling import every_way
from ..support.children import PRELUDE, python, run_child
from ..support.peers import Drain, open_under
from ..support.system import writes_through_os

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["nameless", "named"])
def either_temporary(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(file_sinks, "_nameless_file", lambda *_: None)


@pytest.fixture
def attributes(tmp_path):
    try:
        os.setxattr(tmp_path, "user.test", b"")
    except (AttributeError, OSError):
        pytest.skip("the file system has no extended attributes")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_declared_tensors_go_to_a_pipe_one_at_a_time():
    script = """
def peak():
    return int(next(l for l in open("/proc/self/status") if "VmHWM" in l).split()[1]) >> 10
before = peak()
specs = [at.TensorSpec(f"t{i}", "u1", 8 << 20) for i in range(32)]
with at.sync.open_writer("/dev/stdout", specs=specs) as writer:
    for i in range(32):
        writer.write(np.full(8 << 20, i, "u1"))
print(peak() - before, file=sys.stderr)
"""
    result = python("-c", PRELUDE + script)
    assert int(result.stderr) < 3 * 8
    tensors = safetensors.numpy.load(result.stdout)
    assert [(tensors[f"t{i}"] == i).sum() for i in range(32)] == [8 << 20] * 32


async def test_a_declared_tensor_that_is_missing_is_an_error(tmp_path):
    specs = [at.TensorSpec(name, "f8", 2) for name in "ab"]
    for target in (Drain(), tmp_path / "a"):
        with pytest.raises(ValueError, match="not written: 'b'"):
            async with at.open_writer(target, specs=specs) as writer:
                await writer.write(np.zeros(2))
    assert os.listdir(tmp_path) == []


@pytest.mark.usefixtures("either_temporary")
async def test_permissions_and_links_are_kept(tmp_path):
    path, link = tmp_path / "a.npy", tmp_path / "link.npy"
    umask = os.umask(0o022)
    try:
        await at.save(path, np.zeros(1))
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    path.chmod(0o640)
    link.symlink_to("a.npy")
    await at.save(link, np.ones(1))
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o640)
    assert_same(np.load(path), np.ones(1))


async def test_a_fifo_and_redirected_output_are_written_in_place(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    async with anyio.create_task_group() as group:
        group.start_soon(at.save, fifo, noise(1 << 20))
        assert await anyio.Path(fifo).read_bytes() == npy(noise(1 << 20))
    assert fifo.is_fifo()
    with (tmp_path / "log").open("ab", buffering=0) as log:
        log.write(b"before")
        await at.save(f"/dev/fd/{log.fileno()}", np.arange(3))
    assert (tmp_path / "log").read_bytes() == b"before" + npy(np.arange(3))


@pytest.mark.usefixtures("either_temporary")
@pytest.mark.parametrize("failing", ["pwritev", "fsync", "replace"])
@pytest.mark.usefixtures("patchable_writes")
async def test_a_full_disk_leaves_the_old_file(failing, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    np.save(path := tmp_path / "a.npy", np.arange(3))
    monkeypatch.setattr(os, failing, full, raising=False)
    with pytest.raises(OSError, match="No space"):
        await at.save(path, noise(3 << 20), durable=True)
    assert (os.listdir(tmp_path), open_under(tmp_path)) == (["a.npy"], [])
    assert_same(np.load(path), np.arange(3))


def test_a_real_limit_on_file_size_leaves_the_old_file(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(3))
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        for options in ({}, {"append": True}):
            try:
                with at.sync.open_writer(sys.argv[1], **options) as writer:
                    writer.write(np.zeros(1_500_000, "u1"))
            except OSError as error:
                print(error.errno)
    """
    assert run_child(script, path).split() == [str(errno.EFBIG)] * 2
    assert (os.listdir(tmp_path), path.read_bytes()) == (["a.npy"], npy(np.arange(3)))


async def test_durable_syncs_the_file_then_renames_then_syncs_the_folder(tmp_path, monkeypatch):
    steps, fsync, replace = [], os.fsync, os.replace

    def synced(fd):
        status = os.fstat(fd)
        steps.append("folder" if stat.S_ISDIR(status.st_mode) else status.st_size)
        fsync(fd)

    monkeypatch.setattr(os, "fsync", synced)
    monkeypatch.setattr(os, "replace", lambda *paths: (steps.append("rename"), replace(*paths)))
    for size in (10, 20 << 20):
        await at.save(tmp_path / "a.npy", noise(size), durable=True)
        assert steps[-3:] == [128 + size, "rename", "folder"]
        assert_same(np.load(tmp_path / "a.npy"), noise(size))
        steps.clear()
    await at.save(tmp_path / "a.npy", noise(10), durable=True, atomic=False)
    assert steps == [138, "folder"]


async def test_without_atomic_the_file_is_written_in_place(tmp_path, monkeypatch):
    np.save(path := tmp_path / "a.npy", np.zeros(1000))
    inode = path.stat().st_ino
    monkeypatch.setattr(os, "replace", None)
    await at.save(path, np.arange(3), atomic=False)
    assert (path.stat().st_ino, path.read_bytes()) == (inode, npy(np.arange(3)))


async def append(path, *arrays):
    async with at.open_writer(path, append=True) as writer:
        for array in arrays:
            await writer.write(array)
            assert path.read_bytes().endswith(npy(array))


async def test_appends_follow_what_is_there(tmp_path):
    arrays = [*noise((300, 4), "f4"), noise(1 << 20), np.arange(2)]
    await append(tmp_path / "log", *arrays[:-1])
    await append(tmp_path / "log", arrays[-1])
    assert_all_same(list((await at.load_dict(tmp_path / "log")).values()), arrays)


def die_in(path, write, kept, monkeypatch):
    """Leave the file as a writer does that is killed once `kept` bytes of a write are in it."""

    def die(fd, views, offset):
        os.pwrite(fd, b"".join(views)[:kept], offset)
        raise OSError(errno.EOWNERDEAD, "killed")

    with monkeypatch.context() as patch, writes_through_os():
        patch.setattr(os, "pwritev", die)
        patch.setattr(file_sinks.AppendSink, "_release", lambda _: None)
        with pytest.raises(OSError, match=os.strerror(errno.EOWNERDEAD)):
            with at.sync.open_writer(path, append=True) as writer:
                write(writer)


@pytest.mark.usefixtures("attributes")
@pytest.mark.parametrize("before", [0, 1, 50])
@pytest.mark.parametrize("kept", [1, 7, 9, 40, 128, 151])
@pytest.mark.parametrize("message", [False, True])
def test_an_append_removes_what_a_killed_writer_began(before, kept, message, tmp_path, monkeypatch):
    (path := tmp_path / "log").write_bytes(whole := npy(*[np.arange(3)] * before))
    array = np.arange(30)
    die_in(path, lambda w: w.send({"a": array}) if message else w.write(array), kept, monkeypatch)
    assert path.stat().st_size == len(whole) + kept
    with at.sync.open_writer(path, append=True) as writer:
        writer.write(np.ones(1, "u1"))
    assert (path.read_bytes(), os.listxattr(path)) == (whole + npy(np.ones(1, "u1")), [])


@pytest.mark.usefixtures("attributes")
def test_an_append_goes_on_after_a_real_kill(tmp_path):
    script = """
        with at.sync.open_writer(sys.argv[1], append=True) as writer:
            writer.write(np.arange(3))
            writer.write(np.ones(1))
            from tests.support.system import replaced
            die = lambda real, fd, v, _, at: (real(fd, v, 1, at), os.kill(os.getpid(), 9))
            with replaced("pwritev", die):
                writer.write(np.ones((2000, 2000), "u1").T[::2])
    """
    path = tmp_path / "log"
    assert python("-c", PRELUDE + dedent(script), path).returncode == -9
    assert path.stat().st_size > len(npy(np.arange(3), np.ones(1)))
    with at.sync.open_writer(path, append=True) as writer:
        writer.write(np.arange(2))
    assert path.read_bytes() == npy(np.arange(3), np.ones(1), np.arange(2))


@pytest.mark.parametrize("killed", [None, 0, 9], ids=["closed", "killed between", "killed within"])
def test_no_flipped_bit_makes_an_append_remove_anything(killed, tmp_path, monkeypatch):
    with at.sync.open_writer(path := tmp_path / "log", append=True) as writer:
        writer.write(np.ones(1, "u1"))
        writer.send({"x": np.ones(1, "u1")})
    acknowledged = path.stat().st_size
    if killed is not None:
        die_in(path, lambda writer: writer.write(np.ones(40)), killed, monkeypatch)
    good = path.read_bytes()
    digits = [n for n, byte in enumerate(good[:acknowledged]) if chr(byte).isdigit()]
    for place in [8, 9, 129, 130, 131, *digits]:  # the lengths, shapes and offsets
        for bit in 1, 8:
            damaged = bytearray(good)
            damaged[place] ^= bit
            path.write_bytes(damaged)
            with suppress(at.TensorIOError), at.sync.open_writer(path, append=True):
                pass
            assert path.read_bytes()[:acknowledged] == damaged[:acknowledged]


def test_a_file_that_was_cut_off_is_refused_with_the_way_on(tmp_path):
    (path := tmp_path / "log").write_bytes(content := npy(1, np.arange(100))[:-8])
    with pytest.raises(at.FormatError, match=r"offset 136.* os.truncate\(path, 136\)"):
        at.sync.open_writer(path, append=True).__enter__()
    assert path.read_bytes() == content
    os.truncate(path, 136)
    with at.sync.open_writer(path, append=True) as writer:
        writer.write(np.arange(2))
    assert path.read_bytes() == npy(1, np.arange(2))


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        npy(1) + b"junk, not a record",
        b"PK\5\6" + bytes(18),
        npy(1, np.zeros(100), 2, 3).replace(b"(100,)", b"(900,)"),
        npy(np.zeros(1 << 20))[: (256 << 10) - 20] + npy(np.arange(3)),
        npy(np.zeros(900)).replace(b"(900,)", b"(100,)"),
    ],
    ids=["text", "junk", "npz", "a damaged shape", "a record after a cut one", "zeros"],
)
async def test_an_append_leaves_other_content_alone(content, tmp_path):
    (path := tmp_path / "log").write_bytes(content)
    with pytest.raises(at.FormatError):
        await append(path, np.ones(1))
    assert (path.read_bytes(), open_under(tmp_path)) == (content, [])


async def test_one_appender_at_a_time_and_only_for_npy(tmp_path):
    async with at.open_writer(tmp_path / "log", append=True):
        with pytest.raises(BlockingIOError, match="Another writer"):
            await append(tmp_path / "log")
    with pytest.raises(ValueError, match="only npy"):
        at.open_writer(tmp_path / "a.npz", append=True)


def test_a_child_forked_during_a_write_keeps_no_lock(tmp_path):
    script = """
        ended, end = os.pipe()
        specs = [at.TensorSpec("x", "f8", 1)]
        for name, options in [("log", {"append": True}), ("shards", {"max_shard_bytes": 1})] * 2:
            with at.sync.open_writer(f"{sys.argv[1]}/{name}", specs=specs, **options) as writer:
                writer.write(np.ones(1))
                if os.fork() == 0:
                    os.close(end)
                    os.read(ended, 1)
                    os._exit(0)
        print(len(at.sync.load_dict(sys.argv[1] + "/log")))
    """
    assert run_child(script, tmp_path) == "2"


@every_way
async def test_a_cancelled_append_leaves_whole_records(canceller, tmp_path):
    path, array = tmp_path / "log", noise(300_000)
    for step in canceller.steps():
        path.write_bytes(npy(array))
        await canceller.cancels(step, lambda: append(path, array, array))
        assert path.read_bytes() in [npy(*[array] * count) for count in (1, 2, 3)]


@pytest.mark.slow
def test_200_saves_killed_at_random_moments_leave_whole_files(tmp_path):
    script = """
        import random, signal, time
        import safetensors.numpy, json
        random.seed(0)
        kinds = [("a.safetensors", {}), ("a.npz", {}), ("shards", {"max_shard_bytes": 1})]

        def save(name, options, value):
            tensors = {key: np.full(1 << 18, value, "i4") for key in "xyz"}
            at.sync.save(os.path.join(sys.argv[1], name), tensors, **options)

        def stock_load(path):
            if os.path.isdir(path):
                with open(path + "/model.safetensors.index.json") as index:
                    files = json.load(index)["weight_map"]
                return {k: safetensors.numpy.load_file(f"{path}/{f}")[k] for k, f in files.items()}
            if path.endswith("npz"):
                with np.load(path) as file:
                    return dict(file)
            return safetensors.numpy.load_file(path)

        for trial in range(200):
            name, options = kinds[trial % 3]
            saved, tell = os.pipe()
            if (child := os.fork()) == 0:
                try:
                    save(name, options, 0)
                    os.write(tell, b"!")
                    for value in range(1, 10_000):
                        save(name, options, value)
                finally:
                    os._exit(1)
            os.close(tell)
            assert os.read(saved, 1)
            time.sleep(random.uniform(0, 0.03))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            os.close(saved)
            tensors = stock_load(os.path.join(sys.argv[1], name))
            values = np.stack([tensors[key] for key in "xyz"])
            assert values.shape == (3, 1 << 18) and (values == values[0, 0]).all()
        print("whole")
    """
    assert run_child(script, tmp_path) == "whole"
