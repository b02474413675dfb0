"""A save never lets anybody read what they could not read before."""

import errno
import os
import stat
import struct

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._io import file_sinks

from ..support.disk import Disk, needs_model

pytestmark = needs_model

TENSORS = {"a": np.ones(9), "b": np.ones(9)}
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
GUEST = 12345


def acl(*, group):
    """As `setfacl -m u:12345:rw` leaves a file that others cannot read."""
    entries = [(1, 6, -1), (2, 6, GUEST), (4, group, -1), (16, 6, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def set_acl(path, kind, value):
    try:
        os.setxattr(path, kind, value)
    except OSError:
        pytest.skip("the file system has no ACLs")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True, params=["nameless", "named"])
def open_to_all(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(file_sinks, "_nameless_file", lambda *_: None)
    umask = os.umask(0o022)
    yield
    os.umask(umask)


every_layout = pytest.mark.parametrize(
    ("old", "new"), [(None, None), (None, 72), (72, None), (72, 72), (72, 1000)]
)


@every_layout
@pytest.mark.parametrize("atomic", [True, False])
def test_private_tensors_are_never_open_even_briefly(old, new, atomic, tmp_path):
    at.sync.save(path := tmp_path / "model.safetensors", TENSORS, max_shard_bytes=old)
    for each in tmp_path.iterdir():
        each.chmod(0o600)
    with Disk(tmp_path) as disk:
        at.sync.save(path, TENSORS, max_shard_bytes=new, atomic=atomic)
    assert set().union(*(v for k, v in disk.modes.items() if ".lock" not in k)) == {0o600}


@every_layout
def test_an_acl_and_the_owner_are_kept(old, new, tmp_path):
    at.sync.save(path := tmp_path / "model.safetensors", TENSORS, max_shard_bytes=old)
    owner = (GUEST + 1, GUEST + 2) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for each in tmp_path.glob("*.safetensors"):
        set_acl(each, ACCESS, acl(group=0))
        os.chown(each, *owner)
    at.sync.save(path, TENSORS, max_shard_bytes=new)
    for each in tmp_path.glob("*.safetensors"):
        assert os.getxattr(each, ACCESS) == acl(group=0)
        assert (each.stat().st_uid, each.stat().st_gid) == owner


def test_shards_follow_the_most_private_one_and_the_index_itself(tmp_path):
    at.sync.save(tmp_path, TENSORS, max_shard_bytes=72)
    (tmp_path / "model-00002-of-00002.safetensors").chmod(0o640)
    at.sync.save(tmp_path, TENSORS, max_shard_bytes=72)
    assert [mode(each) for each in sorted(tmp_path.iterdir())] == [0o640, 0o640, 0o644]


def test_the_folders_default_acl_is_only_for_what_is_new(tmp_path):
    np.save(path := tmp_path / "a.npy", 1)
    path.chmod(0o640)
    set_acl(tmp_path, DEFAULT, acl(group=4))
    for name in "a.npy", "b.npy":
        at.sync.save(tmp_path / name, np.ones(1))
    assert (ACCESS in os.listxattr(path), mode(path)) == (False, 0o640)
    assert ACCESS in os.listxattr(tmp_path / "b.npy")


@pytest.mark.parametrize("shard_bytes", [None, 72])
@pytest.mark.parametrize("existed", [False, True])
def test_a_target_that_becomes_private_on_the_way_stays_so(existed, shard_bytes, tmp_path):
    path, specs = tmp_path / "model.safetensors", [at.TensorSpec(name, "f8", 9) for name in "ab"]
    if existed:
        path.touch()
    with at.sync.open_writer(path, specs=specs, max_shard_bytes=shard_bytes) as writer:
        for array in TENSORS.values():
            writer.write(array)
        path.touch()
        path.chmod(0o600)
    assert set(map(mode, tmp_path.iterdir())) == {0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can set this up")
def test_a_group_that_cannot_be_kept_gives_its_rights_to_no_other(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "fchown", refuse)
    paths = plain, shared = tmp_path / "a.npy", tmp_path / "b.npy"
    for path in paths:
        path.touch()
        os.chown(path, -1, GUEST)
    plain.chmod(0o660)
    set_acl(shared, ACCESS, acl(group=6))
    for path in paths:
        at.sync.save(path, np.ones(1))
    assert (mode(plain), os.getxattr(shared, ACCESS)) == (0o600, acl(group=0))
