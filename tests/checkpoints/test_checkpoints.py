import asyncio
import errno
import os
import random
import re
import struct
import sys
import threading
from collections import UserDict
from contextlib import suppress
from pathlib import Path

import anyio
import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at
from asyncio_tensors._cli import main
from asyncio_tensors._io import file_sinks, files

from ..support.cancelling import every_way
from ..support.children import python, run_child
from .states import MANIFEST, assert_same, everything, numbered, tiles

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)


@pytest.fixture
def held(monkeypatch):
    """Syncs wait until this is set."""
    go, sync = threading.Event(), file_sinks.sync_file
    monkeypatch.setattr(file_sinks, "sync_file", lambda fd: (go.wait(60), sync(fd)))
    yield go
    go.set()


@pytest.mark.parametrize("snapshot_bytes", [None, 0, 200])
async def test_a_state_comes_back_with_its_types_and_ties(tmp_path, snapshot_bytes):
    async with at.Checkpoints(tmp_path / "new", snapshot_bytes=snapshot_bytes) as checkpoints:
        await checkpoints.save(7, everything())
        assert_same(found := await checkpoints.load(), everything())
        for bare in (np.arange(3), None, [1]):
            await checkpoints.save(8, bare)
            assert_same(await checkpoints.load(), bare)
    assert found["model"]["embed"] is found["model"]["head"]
    assert not any(b"model/head" in path.read_bytes() for path in tiles(tmp_path))


def test_generators_take_their_states_back(tmp_path):
    legacy, modern, own = np.random.RandomState(1), np.random.default_rng(2), random.Random(3)
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(0, [legacy.get_state(), modern.bit_generator.state, own.getstate()])
        expected = [each.random() for each in (legacy, modern, own)]
        first, modern.bit_generator.state, third = checkpoints.load()
    legacy.set_state(first), own.setstate(third)
    assert [each.random() for each in (legacy, modern, own)] == expected


@pytest.mark.parametrize(
    "value", [{1}, object(), 1j, {1j: 0}, np.array([None]), np.zeros(1, "i1,i1"), bytearray(1)]
)
@on_asyncio
async def test_anything_else_is_named_before_anything_is_written(tmp_path, value):
    async with at.Checkpoints(tmp_path) as checkpoints:
        with pytest.raises(TypeError, match=r"state\['a'\]\[1\] "):
            await checkpoints.save(0, {"w": np.ones(1), "a": [0, value]})
        (loop := []).append(loop)
        with pytest.raises(ValueError, match="contains itself"):
            await checkpoints.save(0, loop)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("device", [None, "cpu:0"])
async def test_save_returns_before_the_disk_and_the_state_may_change(tmp_path, held, device):
    state = {"w": await at.to_device(np.arange(3_000_000, dtype="f4"), device), "seen": [1]}
    async with at.Checkpoints(tmp_path) as checkpoints:
        await checkpoints.save(1, state)
        state["w"][:], state["seen"][0] = 0, 2
        assert await checkpoints.steps() == []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(checkpoints.save, 2, state)  # it must not overwrite the snapshot yet
            await anyio.wait_all_tasks_blocked()
            held.set()
        first = await checkpoints.load(1, device=device)
    assert_same(first, {"w": np.arange(3_000_000, dtype="f4"), "seen": [1]})


async def test_the_snapshots_memory_is_kept_and_bounded(tmp_path):
    state = {str(each): np.ones(250_000, "f4") for each in range(5)}
    async with at.Checkpoints(tmp_path, snapshot_bytes=2_500_000) as checkpoints:
        await checkpoints.save(1, state)
        block = checkpoints._snapshot._block
        await checkpoints.save(2, state)
        assert checkpoints._snapshot._block is block
        assert block.nbytes == 2_000_000
        assert_same(await checkpoints.load(), state)


async def test_keep_removes_old_steps_only_after_a_commit(tmp_path, held):
    held.set()
    async with at.Checkpoints(tmp_path, keep=2) as checkpoints:
        for step in (1, 2, 10):
            await checkpoints.save(step, numbered(step))
        await checkpoints.wait()
        (tmp_path / "step-00000002" / "notes.txt").write_text("mine")
        held.clear()
        await checkpoints.save(11, numbered(11))
        assert await checkpoints.steps() == [2, 10]
        held.set()
        await checkpoints.save(5, numbered(5))
        await checkpoints.save(5, numbered(6))
        assert (await checkpoints.load(5))["step"] == 6
        assert await checkpoints.steps() == [11, 5]
        with pytest.raises(FileNotFoundError, match="no step 1; its last is 5"):
            await checkpoints.load(1)
    assert len(tiles(tmp_path)) == 2
    assert (tmp_path / "step-00000002" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("call", ["save", "wait", "aclose"])
@pytest.mark.parametrize("step", [1, 2])
async def test_a_full_disk_is_raised_once_and_harms_no_step(tmp_path, monkeypatch, call, step):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with at.Checkpoints(tmp_path, keep=1) as checkpoints:
        await checkpoints.save(1, numbered(1))
        await checkpoints.wait()
        with monkeypatch.context() as patch:
            patch.setattr(files, "write_at", full)
            await checkpoints.save(step, numbered(2))
            assert_same(await checkpoints.load(), numbered(1))
        with pytest.raises(OSError, match=f"No space(?s:.*)step {step}"):
            await getattr(checkpoints, call)(*(3, None) * (call == "save"))
        assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000001"]
        if call != "aclose":
            await checkpoints.save(3, numbered(3))
            assert_same(await checkpoints.load(), numbered(3))


def test_any_flipped_bit_is_harmless_or_names_the_step_and_the_one_before(tmp_path):
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        for step in (3, 5):
            checkpoints.save(step, numbered(step, 2))
        checkpoints.wait()
        refused, choice = 0, random.Random(0)
        for path in (tmp_path / "step-00000005").iterdir():
            whole = path.read_bytes()
            for place in range(0, len(whole), 2):
                (data := bytearray(whole))[place] ^= 1 << choice.randrange(8)
                path.write_bytes(data)
                try:
                    assert_same(checkpoints.load(), numbered(5, 2))
                except (at.FormatError, at.LimitError) as error:
                    refused += bool(re.match("step 5 is damaged.*, and step 3 is", str(error)))
            path.write_bytes(whole)
        assert refused > 350
        tiles(tmp_path)[-1].unlink()
        with pytest.raises(at.FormatError, match=r"step 5 is damaged.*missing"):
            checkpoints.load()


async def test_out_is_filled_in_place_after_all_of_it_is_checked(tmp_path):
    tied = np.ones(4)
    async with at.Checkpoints(tmp_path) as checkpoints:
        await checkpoints.save(0, {"a": tied, "b": [tied, tied], "c": np.arange(2), "n": 5})
        out = {"a": np.zeros(8)[::2], "b": [np.zeros(4)], "n": 0}
        with pytest.raises(KeyError, match=r"no array for out.+x"):
            await checkpoints.load(out={**out, "x": np.zeros(1)})
        with pytest.raises(ValueError, match="'c' is int64"):
            await checkpoints.load(out={**out, "c": np.zeros(2)})
        assert not out["a"].any()
        state = await checkpoints.load(out=out)
    assert state["a"] is out["a"] is state["b"][1]
    assert state["b"][0] is out["b"][0]
    assert_same(state, {"a": tied, "b": [tied, tied], "c": np.arange(2), "n": 5})


def test_a_step_is_a_source_for_every_reader(tmp_path, capsys):
    tied = np.arange(6.0)
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"model": {"a": tied, "b": tied}, "moments": [np.ones(1)], "lr": 0.1})
    step, copy = str(tmp_path / "step-00000001"), str(tmp_path / "copy.npz")
    expected = {"model/a": tied, "model/b": tied, "moments/0": np.ones(1)}
    assert_same(at.sync.load_dict(step), expected)
    assert safetensors.numpy.load_file(*tiles(tmp_path)).keys() == {"model/a", "moments/0"}
    assert main(["convert", step, copy]) == 2
    for command in (
        ["info", step],
        ["verify", step],
        ["convert", step, copy, "--allow-loss"],
        ["diff", step, copy],
    ):
        assert main(command) == 0
    out, err = capsys.readouterr()
    assert "7 parameters" in out
    assert "every checksum matches" in out
    assert "plain values" in err
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(2, expected)
    assert main(["convert", str(tmp_path / "step-00000002"), copy]) == 0  # it holds nothing else
    Path(step, MANIFEST).unlink()
    with pytest.raises(IsADirectoryError, match="not their index"):
        at.sync.load_dict(step)


@every_way
@pytest.mark.parametrize("snapshot_bytes", [None, 100])
async def test_a_cancelled_save_is_whole_or_absent(canceller, tmp_path, snapshot_bytes):
    async with at.Checkpoints(tmp_path, snapshot_bytes=snapshot_bytes) as checkpoints:
        for step in canceller.steps():
            state = numbered(step, 100_000)
            cancelled = await canceller.cancels(step, lambda: checkpoints.save(step, state))  # noqa: B023
            state["w"][:] = -1
            await checkpoints.wait()
            if not cancelled or step in await checkpoints.steps():
                assert_same(await checkpoints.load(step), numbered(step, 100_000))


@every_way
async def test_a_cancelled_load_leaves_out_alone(canceller, tmp_path):
    async with at.Checkpoints(tmp_path) as checkpoints:
        await checkpoints.save(1, numbered(1, 2_000_000))
        await checkpoints.wait()
        outs = []
        for step in canceller.steps():
            outs.append({"w": np.zeros(2_000_000, "f4")})
            await canceller.cancels(step, lambda: checkpoints.load(out=outs[-1]))
            outs[-1]["w"][:] = -1
            assert all((each["w"] == -1).all() for each in outs[-2:])
            del outs[:-1]


SAVES = {
    "unclosed": "save()",
    "async": "asyncio.run(at.Checkpoints(sys.argv[1]).save(1, state))",
    "exit handler": "import atexit; atexit.register(save)",
    "signal": "import signal as s; s.signal(15, lambda *_: sys.exit(save())); s.raise_signal(15)",
}


@pytest.mark.parametrize("how", SAVES)
@pytest.mark.slow
def test_a_save_in_flight_finishes_at_exit(tmp_path, how):
    code = "state = np.ones(10_000_000)\n"
    code += "def save(): at.sync.Checkpoints(sys.argv[1]).save(1, state)\n"
    run_child(code + SAVES[how], tmp_path)
    assert at.sync.Checkpoints(tmp_path).load(1).all()


UNHEARD = """
import atexit, contextlib, io, multiprocessing, sys
import asyncio_tensors as at

def job(then=lambda checkpoints: None):
    then(checkpoints := at.sync.Checkpoints("file/steps"))
    checkpoints.save(4, 0)
    print("buffered")
    return checkpoints

def handle(checkpoints):
    with contextlib.suppress(OSError):
        checkpoints.wait()

atexit.register(print, "an earlier handler")
atexit.register(setattr, sys, "stderr", sys.stderr)
unclosed = open("unclosed.txt", "w")
unclosed.write("buffered")
"""
ENDINGS = {
    "kept": ("checkpoints = job(); sys.exit(0)", 120),
    "dropped": ("job()", 120),
    "handled at exit": ("job(lambda each: atexit.register(handle, each))", 0),
    "forked": (
        "(child := multiprocessing.get_context('fork').Process(target=job)).start(); "
        "child.join(); sys.exit(child.exitcode)",
        1,
    ),
}


@pytest.mark.parametrize("how", ENDINGS)
@pytest.mark.slow
def test_a_failure_that_nothing_waits_for_fails_the_process_and_loses_nothing_else(tmp_path, how):
    (tmp_path / "file").touch()
    code, status = ENDINGS[how]
    result = python("-c", UNHEARD + code, cwd=tmp_path, text=True)
    assert result.returncode == status, result.stderr
    assert not status or re.search("saving step 4 in .*steps.* failed", result.stderr)
    assert set(result.stdout.splitlines()) == {"buffered", "an earlier handler"}
    assert "buffered" in (tmp_path / "unclosed.txt").read_text()


def test_a_failure_is_raised_after_sys_exit(tmp_path):
    def preempted():
        with at.sync.Checkpoints(tmp_path / "file" / "steps") as checkpoints:
            checkpoints.save(4, 0)
            raise SystemExit(0)

    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        preempted()


@pytest.mark.parametrize("snapshot_bytes", [None, 0])
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("fault", ["max_header_bytes", "max_tensors", MANIFEST, ".last-commit"])
def test_a_save_that_fails_to_commit_leaves_nothing(
    tmp_path, monkeypatch, fault, step, snapshot_bytes
):
    def rename(old, new, rename=os.replace):
        if new.endswith(fault):
            raise OSError(errno.EIO, "Input/output error", new)
        rename(old, new)

    state = {**numbered(2), "tied": [np.ones(1)] * 5, "history": bytes(5000)}
    limits = at.Limits(
        **{"max_header_bytes": {fault: 5000}, "max_tensors": {fault: 5}}.get(fault, {})
    )
    with at.sync.Checkpoints(tmp_path, keep=1, limits=limits, snapshot_bytes=snapshot_bytes) as run:
        run.save(1, numbered(1))
        run.wait()
        before = set(tmp_path.rglob("*"))
        monkeypatch.setattr(os, "replace", rename)
        run.save(step, state)
        with pytest.raises((at.LimitError, OSError), match=fault):
            run.wait()
        assert set(tmp_path.rglob("*")) == before
        assert_same(run.load(), numbered(1))


def test_a_save_that_fails_after_its_commit_keeps_its_files(tmp_path, monkeypatch):
    def rename(old, new, rename=os.replace):
        rename(old, new)
        if new.endswith(MANIFEST):
            raise OSError(errno.EIO, "Input/output error", new)

    monkeypatch.setattr(os, "replace", rename)
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, numbered(1))
        with pytest.raises(OSError, match="Input/output"):
            checkpoints.wait()
        assert_same(checkpoints.load(), numbered(1))


@pytest.mark.skipif(sys.platform != "linux", reason="it needs POSIX ACLs")
@pytest.mark.parametrize("name", ["step-00000001", "step-1"])
def test_a_step_that_is_saved_again_keeps_its_permissions(tmp_path, name):
    def permissions(path):
        return path.stat().st_mode & 0o777, [os.getxattr(path, k) for k in os.listxattr(path)]

    entries = (1, 6, -1), (2, 4, 12345), (4, 0, -1), (16, 4, -1), (32, 0, -1)  # one more reader
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    with at.sync.Checkpoints(tmp_path, snapshot_bytes=100) as checkpoints:
        checkpoints.save(1, numbered(1))
        checkpoints.wait()
        step = (tmp_path / "step-00000001").rename(tmp_path / name)
        (step / MANIFEST).chmod(0o660)
        for path in tiles(step):
            path.chmod(0o600)
            with suppress(OSError):  # a file system without them
                os.setxattr(path, "system.posix_acl_access", acl)
        before = [permissions(path) for path in sorted(step.iterdir())]
        checkpoints.save(1, numbered(2))
    assert [permissions(path) for path in sorted(tmp_path.glob("step-*/*"))] == before


async def test_an_out_that_cannot_be_filled_is_refused(tmp_path):
    async with at.Checkpoints(tmp_path) as checkpoints:
        await checkpoints.save(1, {"model": {"w": np.ones(2)}})
        with pytest.raises(TypeError, match=r"out\['model'\] is of type UserDict"):
            await checkpoints.load(out={"model": UserDict(w=np.zeros(2))})


@on_asyncio
@pytest.mark.parametrize("call", ["aclose", "wait", "load"])
async def test_a_save_that_has_begun_is_waited_for(tmp_path, call):
    saves = []
    async with at.Checkpoints(tmp_path) as checkpoints:
        state = [np.ones(1) for _ in range(3000)]
        saves.append(asyncio.ensure_future(checkpoints.save(1, state)))
        await asyncio.sleep(0)
        await getattr(checkpoints, call)()
        assert (tmp_path / "step-00000001" / MANIFEST).exists()
    await saves[0]


async def test_saving_again_replaces_a_step_of_another_name(tmp_path):
    async with at.Checkpoints(tmp_path) as checkpoints:
        await checkpoints.save(7, "old")
        await checkpoints.wait()
        (tmp_path / "step-00000007").rename(tmp_path / "step-7")
        await checkpoints.save(7, "new")
        assert await checkpoints.load() == "new"
    assert not (tmp_path / "step-7").exists()
