"""What a power cut leaves at each step of a write, on the model disk."""

import ctypes
import errno
import io
import json
import os
import stat

import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._io import file_sinks, files

from ..api.test_storage import attributes, die_in  # noqa: F401
from ..support.arrays import npy
from ..support.disk import DONE, Disk, needs_model

pytestmark = needs_model

OLD, NEW = 1, 2
ONE, SHARDS = None, 64


def tensors(value):
    return {name: np.full(64, value, "u1") for name in "ab"}


SPECS = [at.TensorSpec(name, "u1", 64) for name in "ab"]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk"


@pytest.fixture(params=["nameless", "named"])
def either_temporary(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(file_sinks, "_nameless_file", lambda *_: None)


def save(path, value, **options):
    at.sync.save(path, tensors(value), **options)


def write(path, value, meanwhile=lambda: None, **options):
    with at.sync.open_writer(path, specs=SPECS, **options) as writer:
        for array in tensors(value).values():
            writer.write(array)
        meanwhile()


def value_of(found):
    assert found.keys() == {"a", "b"}
    [value] = np.unique(list(found.values()))
    return value


def loaded(folder):
    """By our reader, and by loaders that prefer the single file or the index, as others do."""
    values = {value_of(at.sync.load_dict(folder))}
    for single in folder.glob("*model.safetensors"):
        values.add(value_of(safetensors.numpy.load_file(single)))
    for index in folder.glob("*.json"):
        shards = json.loads(index.read_text())["weight_map"].items()
        values.add(value_of({k: safetensors.numpy.load_file(folder / f)[k] for k, f in shards}))
    return values


def assert_replaced(disk, scratch, since=None):
    for cut in disk.cuts(scratch):
        if DONE in cut.marks:
            assert loaded(cut.folder) == {NEW}, cut
            assert set(cut.sizes) == set(os.listdir(scratch / "disk")), cut
        elif since is None or since in cut.marks:
            assert loaded(cut.folder) <= {OLD, NEW}, cut


@pytest.mark.usefixtures("either_temporary")
@pytest.mark.parametrize("how", [save, write])
@pytest.mark.parametrize("name", ["model", "diffusion_pytorch_model"])
@pytest.mark.parametrize("new", [ONE, SHARDS], ids=["one file", "shards"])
@pytest.mark.parametrize("old", [ONE, SHARDS, 1000], ids=["one file", "shards", "other shards"])
def test_a_replacement_leaves_the_old_or_the_new(old, new, name, how, root, tmp_path):
    save(path := root / f"{name}.safetensors", OLD, max_shard_bytes=old)
    with Disk(root) as disk:
        how(path, NEW, max_shard_bytes=new)
    assert_replaced(disk, tmp_path)


def test_shards_are_replaced_where_there_are_no_links(root, tmp_path, monkeypatch):
    def link(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(file_sinks, "_nameless_file", lambda *_: None)
    monkeypatch.setattr(os, "link", link)
    save(root, OLD, max_shard_bytes=SHARDS)
    with Disk(root) as disk:
        save(root, NEW, max_shard_bytes=SHARDS)
    assert_replaced(disk, tmp_path)


@pytest.mark.usefixtures("either_temporary")
@pytest.mark.parametrize(("old", "new"), [(ONE, ONE), (SHARDS, ONE), (ONE, SHARDS)])
def test_so_does_one_whose_target_appears_on_the_way(old, new, root, tmp_path):
    def appear():
        save(path, OLD, max_shard_bytes=old, durable=True)
        disk.mark("appeared")

    path = root / "model.safetensors"
    with Disk(root) as disk:
        write(path, NEW, appear, max_shard_bytes=new)
    assert_replaced(disk, tmp_path, "appeared")


def test_a_link_to_another_folder_has_that_folder_synced(root, tmp_path):
    (root / "real").mkdir()
    save(root / "real" / "model.safetensors", OLD)
    (link := tmp_path / "link.safetensors").symlink_to(root / "real" / "model.safetensors")
    with Disk(root) as disk:
        save(link, NEW)
    for cut in disk.cuts(tmp_path):
        assert loaded(cut.folder / "real") <= ({NEW} if cut.marks else {OLD, NEW}), cut


@pytest.mark.parametrize("how", [save, write])
@pytest.mark.parametrize("shard_bytes", [ONE, SHARDS])
@pytest.mark.parametrize("durable", [None, True])
def test_what_is_new_is_whole_or_an_error(durable, shard_bytes, how, root, tmp_path):
    inner = "a/b" if shard_bytes else ""
    with Disk(root) as disk:
        how(root / inner / "model.safetensors", NEW, max_shard_bytes=shard_bytes, durable=durable)
    assert ("fsync" in disk.steps) == bool(durable)
    for cut in disk.cuts(tmp_path):
        try:
            assert loaded(cut.folder / inner) == {NEW}, cut
        except (OSError, at.TensorIOError):
            assert not (durable and cut.marks), cut


def test_a_new_files_size_never_runs_ahead_of_its_data(root, tmp_path):
    whole = npy(array := np.ones(2 << 20, "u1"))
    with Disk(root) as disk:
        at.sync.save(root / "a.npy", array)
    for cut in disk.cuts(tmp_path):
        assert not cut.sizes or whole.startswith((cut.folder / "a.npy").read_bytes()), cut


@pytest.mark.parametrize("options", [{}, {"atomic": False}, {"max_shard_bytes": SHARDS}])
@pytest.mark.parametrize("old", [ONE, SHARDS])
def test_durable_false_never_syncs(old, options, root):
    save(path := root / "model.safetensors", OLD, max_shard_bytes=old)
    with Disk(root) as disk:
        save(path, NEW, durable=False, **options)
    assert ("fsync" in disk.steps, loaded(root)) == (False, {NEW})


@pytest.mark.parametrize("old", [ONE, SHARDS])
def test_a_file_that_replaces_in_place_is_stored_on_return(old, root, tmp_path):
    save(path := root / "model.safetensors", OLD, max_shard_bytes=old)
    with Disk(root) as disk:
        save(path, NEW, atomic=False)
    assert_replaced(disk, tmp_path, DONE)


@pytest.mark.parametrize("options", [{}, {"atomic": False}, {"append": True}])
def test_flush_does_not_sync_unless_it_is_asked_to(options, root):
    np.save(path := root / "a.npy", 1)
    with at.sync.open_writer(path, **options) as writer, Disk(root) as disk:
        writer.write(np.ones(3))
        writer.flush()
    assert "fsync" not in disk.steps


@pytest.mark.parametrize("options", [{"append": True}, {"atomic": False}])
def test_a_durable_flush_stores_what_was_written(options, root, tmp_path):
    arrays = [np.full(9, number) for number in range(3)]
    with Disk(root) as disk, at.sync.open_writer(root / "a", durable=True, **options) as writer:
        for array in arrays[:-1]:
            writer.write(array)
            writer.flush()
            disk.mark("flushed")
        writer.write(arrays[-1])
    for cut in disk.cuts(tmp_path):
        found = (cut.folder / "a").read_bytes() if cut.sizes else b""
        assert found.startswith(npy(*arrays[: len(cut.marks)])), cut
        assert npy(*arrays).startswith(found), cut


@pytest.mark.parametrize("shard_bytes", [ONE, SHARDS])
def test_a_durable_flush_is_refused_where_it_would_store_nothing(shard_bytes, root):
    options = {"specs": SPECS, "durable": True, "max_shard_bytes": shard_bytes}
    with at.sync.open_writer(root / "model.safetensors", **options) as writer:
        for array in tensors(NEW).values():
            with pytest.raises(io.UnsupportedOperation, match="append=True"):
                writer.flush()
            writer.write(array)
    assert loaded(root) == {NEW}


@pytest.mark.usefixtures("attributes")
def test_a_removed_record_never_gets_the_next_ones_values(root, tmp_path, monkeypatch):
    np.save(path := root / "a.npy", first := np.arange(3))
    die_in(path, lambda writer: writer.write(np.ones(9)), 140, monkeypatch)
    before, array = path.read_bytes(), np.arange(20)
    with Disk(root) as disk, at.sync.open_writer(path, append=True) as writer:
        writer.write(array)
    for cut in disk.cuts(tmp_path):
        found = (cut.folder / "a.npy").read_bytes()
        assert found.startswith(npy(first)), cut
        assert before.startswith(found) or npy(first, array).startswith(found), cut


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_rows_that_a_follower_gave_are_stored(root, tmp_path, monkeypatch):
    """It may see a batch just before the writer syncs it: here, the writer never gets that far."""

    async def append_unsynced(sink, value):
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda _: None)
            patch.setattr(os, "fdatasync", lambda _: None)
            await sink({"x": np.full((1, 8), value)})

    async with ingest.ShardWriter(root, max_shard_bytes=300) as sink:
        await sink({"x": np.full((1, 8), 0)})
        with Disk(root) as disk:
            async with ingest.follow(root, start=1) as follower:
                for value in range(1, 7):
                    await append_unsynced(sink, value)
                    assert (await anext(follower))[0] == value
                    disk.mark(value)
    assert len(list(root.glob("*.rows.npy"))) > 1
    for cut in disk.cuts(tmp_path):
        if cut.marks[-1:] == (DONE,):
            shards = sorted(cut.folder.glob("*.rows.npy"))
            rows = np.concatenate([np.load(shard)["x"][:, 0] for shard in shards])
            assert rows.tolist() == list(range(7)), cut


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP])
def test_a_file_system_that_cannot_sync_refuses_only_a_durable_file(code, root, monkeypatch):
    def fsync(fd):
        if stat.S_IFMT(os.fstat(fd).st_mode) in unable:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    unable = [stat.S_IFDIR]
    save(root / "new", OLD, max_shard_bytes=SHARDS, durable=True)
    unable.append(stat.S_IFREG)
    save(root / "new", NEW, max_shard_bytes=SHARDS)
    with pytest.raises(OSError, match=os.strerror(code)):
        save(root / "new", OLD, max_shard_bytes=SHARDS, durable=True)
    assert loaded(root / "new") == {NEW}


def test_a_folder_that_cannot_be_opened_is_synced_with_all_else(root, monkeypatch):
    def refuse(path, flags, *rest, real=os.open):
        if flags == os.O_RDONLY | os.O_DIRECTORY:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, flags, *rest)

    synced = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        patch.setattr(os, "sync", lambda: synced.append(os.listdir(root)))
        at.sync.save(root / "a.npy", np.ones(1), durable=True)
    assert synced == [["a.npy"]]


@pytest.mark.parametrize("code", [errno.EOPNOTSUPP, errno.ENOSPC])
def test_preallocation_is_skipped_where_there_is_none_but_finds_a_full_disk(
    code, root, monkeypatch
):
    def fallocate(*_):
        ctypes.set_errno(code)
        return -1

    monkeypatch.setattr(files, "_fallocate", lambda: fallocate)
    with Disk(root) as disk:
        try:
            at.sync.save(root / "a.npy", np.ones(2 << 20, "u1"))
        except OSError as error:
            assert error.errno == errno.ENOSPC  # noqa: PT017
    assert disk.steps.count("pwritev") == len(os.listdir(root)) == (code != errno.ENOSPC)
