"""Fails each write and sync of a log in turn, on a model disk that loses what is not synced."""

import errno
import itertools
import os
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._log import head
from asyncio_tensors._log import writer as log_writer

from ..support import disk as model
from ..support.system import writes_through_os
from .tools import on_asyncio

pytestmark = [
    pytest.mark.anyio,
    on_asyncio,
    pytest.mark.skipif(sys.platform != "linux", reason="the model tells files apart by inode"),
]
BATCHES = 5
OPTIONS = {"max_shard_bytes": 400}


class Disk:
    """Knows what a power cut would leave of a folder, and fails one step.

    As on Linux, a failed sync drops the writes: they stay readable, but no later sync stores them.
    """

    def __init__(self, root, failing, patch):
        self.root, self.failing, self.steps = root, failing, 0
        self.pending, self.content = defaultdict(list), defaultdict(bytearray)
        self.names, self.pins, self.at_failure = {}, [], None
        self.real_write = os.pwritev
        patch.setattr(os, "pwritev", self.write)
        patch.setattr(os, "fdatasync", self.sync)
        for module in head, log_writer:
            patch.setattr(module, "sync_folder", self.sync_folder)

    def fails(self):
        self.steps += 1
        if self.steps - 1 == self.failing:
            self.at_failure = self.images()
        return self.steps - 1 == self.failing

    def inode(self, fd):
        self.pins.append(os.dup(fd))  # so that no other file gets its number
        status = os.fstat(fd)
        self.pending[status.st_ino].append((status.st_size, None))
        return status.st_ino

    def write(self, fd, parts, offset):
        data = b"".join(parts)
        if (failed := self.fails()) and offset > 64:  # a header's sector is never torn
            data = data[: len(data) // 2]
        self.pending[self.inode(fd)].append((offset, data))
        self.real_write(fd, [memoryview(data)], offset)
        if failed:
            raise OSError(errno.EIO, "failed")
        return len(data)

    def sync(self, fd):
        failed, inode = self.fails(), self.inode(fd)
        content = self.content[inode]
        for offset, data in self.pending.pop(inode):
            content += bytes(max(0, offset - len(content)))
            if data is None:
                del content[offset:]
            elif not failed:
                content[offset : offset + len(data)] = data
        if failed:
            raise OSError(errno.EIO, "failed")

    def sync_folder(self, path):
        if self.fails():
            raise OSError(errno.EIO, "failed")
        self.names[path] = {p: p.stat().st_ino for p in Path(path).iterdir() if p.is_file()}

    def images(self):
        """What may be left: only what was synced; that, under today's names; or everything."""
        now = {path: path.stat().st_ino for path in self.root.rglob("*") if path.is_file()}
        synced = {path: inode for each in self.names.values() for path, inode in each.items()}
        return [
            *({p: bytes(self.content[i]) for p, i in each.items()} for each in (synced, now)),
            {path: path.read_bytes() for path in now},
        ]

    def restore(self, image, folder):
        for path, data in image.items():
            (target := folder / path.relative_to(self.root)).parent.mkdir(
                exist_ok=True, parents=True
            )
            target.write_bytes(data)


async def append(sink, number):
    batch = {"id": np.array([number]), "tokens": [np.full(number + 1, number)]}
    await sink.append(batch, producer="p", sequence=number)


async def check(folder, acknowledged):
    """A producer that resumes from the log's number leaves each batch there once."""
    async with ingest.ShardWriter(folder, **OPTIONS) as sink:
        last = await sink.last_sequence("p")
        assert acknowledged <= sink.offset == (0 if last is None else last + 1)
        for number in range(BATCHES):
            await append(sink, number)
    found = await at.load_dict(folder)
    assert found["id"].tolist() == list(range(BATCHES))
    assert [row.tolist() for row in found["tokens"]] == [[n] * (n + 1) for n in range(BATCHES)]


@pytest.fixture
def loop_is_never_blocked():
    """The checks block on purpose."""


@pytest.mark.slow
async def test_each_batch_is_stored_once_whichever_step_fails(tmp_path, monkeypatch):
    for failing in itertools.count():
        root, before_failure = tmp_path / f"{failing}", 0
        with monkeypatch.context() as patch, writes_through_os():
            disk, done = Disk(root, failing, patch), 0
            while done < BATCHES:
                with suppress(OSError):  # only opening gets this far
                    async with ingest.ShardWriter(root, **OPTIONS) as sink:
                        while done < BATCHES:
                            with suppress(OSError):
                                await append(sink, done)
                                done += 1
                            before_failure = before_failure if disk.at_failure else done
                        at_end = disk.images()
        for fd in disk.pins:
            os.close(fd)
        cuts = [(image, BATCHES) for image in at_end]
        cuts += [(image, before_failure) for image in disk.at_failure or ()]
        for number, (image, acknowledged) in enumerate(cuts):
            disk.restore(image, folder := tmp_path / f"{failing}-{number}")
            await check(folder, acknowledged)
        if disk.at_failure is None:
            break
    assert failing > 8 * BATCHES
    assert len(list(root.glob("*.npy"))) in range(2, BATCHES)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.slow
async def test_a_power_cut_at_any_step_of_two_writers_with_retention(tmp_path, named):
    (folder := tmp_path / "log").mkdir()
    options = {"max_shard_bytes": 220, "retain_bytes": 1400}
    with model.Disk(folder) as disk:
        async with (
            ingest.ShardWriter(folder, **options) as one,
            ingest.ShardWriter(folder, **options) as other,
        ):
            for n in range(9):
                tag = {"producer": "p", "sequence": n} if named else {}
                await (one, other)[n % 3 == 2].append({"id": np.full(4, n)}, **tag)
                disk.mark(n)
    assert not (folder / "00000000.rows.npy").exists()
    for cut in disk.cuts(tmp_path / "cut"):
        acknowledged = sum(isinstance(mark, int) for mark in cut.marks)
        if acknowledged:
            assert (await at.load_dict(cut.folder))["id"][-1] >= acknowledged - 1, cut
        async with ingest.ShardWriter(cut.folder) as sink:
            assert sink.offset in (4 * acknowledged, 4 * acknowledged + 4), cut
            if named:
                assert (await sink.last_sequence("p") or 0) == max(0, sink.offset // 4 - 1), cut
            await sink({"id": np.full(4, sink.offset // 4)})
        found = (await at.load_dict(cut.folder))["id"].tolist()
        assert found == np.arange(sink.offset // 4).repeat(4).tolist()[-len(found) :], cut
