"""The model disk, against programs whose fate is known."""

import os

import pytest

from .disk import DONE, Disk, needs_model

pytestmark = needs_model


def outcomes(tmp_path, *steps):
    """What the file holds after the cuts during these steps of a replacement, and after the end."""
    (root := tmp_path / "disk").mkdir()
    (root / "a").write_bytes(b"old")
    with Disk(root) as disk:
        folder, fd = os.open(root, os.O_RDONLY), os.open(root, os.O_TMPFILE | os.O_RDWR)
        actions = {
            "size": lambda: os.posix_fallocate(fd, 0, 4),
            "write": lambda: os.pwrite(fd, b"new!", 0),
            "link": lambda: os.link(f"/proc/self/fd/{fd}", root / "b", src_dir_fd=fd),
            "sync": lambda: os.fsync(fd),
            "rename": lambda: os.replace(root / "b", root / "a"),
            "folder": lambda: os.fsync(folder),
        }
        for step in steps:
            actions[step]()
        os.close(fd)
        os.close(folder)
    found = [(DONE in cut.marks, (cut.folder / "a").read_bytes()) for cut in disk.cuts(tmp_path)]
    return {data for _, data in found}, {data for done, data in found if done}


def test_a_careful_replacement_is_whole_and_then_stored(tmp_path):
    during, after = outcomes(tmp_path, "write", "link", "sync", "rename", "folder")
    assert (during, after) == ({b"old", b"new!"}, {b"new!"})


@pytest.mark.parametrize(
    ("steps", "left"),
    [
        ("write link sync rename", b"old"),
        ("write link rename folder", b""),
        ("write link rename folder", b"ne"),
        ("write sync link rename folder", b""),
        ("size write link rename folder", bytes(4)),
    ],
)
def test_a_careless_one_is_not(steps, left, tmp_path):
    assert left in outcomes(tmp_path, *steps.split())[1]


def test_a_new_folder_needs_its_parents_sync(tmp_path):
    (root := tmp_path / "disk").mkdir()
    with Disk(root) as disk:
        (root / "inner").mkdir()
        (root / "inner" / "a").touch()
        os.fsync(fd := os.open(root / "inner", os.O_RDONLY))
        os.close(fd)
    assert {tuple(cut.sizes) for cut in disk.cuts(tmp_path) if cut.marks} == {(), ("inner/a",)}
