"""A model of the disk, which tells what a power cut could leave of a folder at every step.

    with Disk(folder) as disk:  # what the folder holds now counts as stored
        writer.write(array)
        writer.flush()
        disk.mark("flushed")
        writer.close()
    for cut in disk.cuts(scratch):  # each is a real folder, until the next is asked for
        found = read(cut.folder)
        assert found == new if DONE in cut.marks else found in (old, new), cut

`folder` must exist, and `scratch` must lie outside it. Keep the files small.

A step is one of the calls of `os` or of the core that change or sync files, on any thread. After
each, the model looks at the real folder, so it also sees changes that were made in other ways.
Syncs inside the folder are recorded, and not made. The disk is as unhelpful as POSIX allows:

- A file's sync stores its bytes, and not its name. As on btrfs, it stores nothing of a file that
  has no name. A folder's sync stores its own entries, and not its name.
- Any of a folder's changes since its last sync may be kept or dropped. A rename is one change.
- What was written since a file's last sync is all lost, all kept, kept up to its middle, or kept
  only past the old end. A size that was set ahead of the data is kept, with zeros.

Cuts leave out the library's temporary files and locks, which nothing reads. `disk.steps` has the
name of each call, and `disk.modes` every mode that each path has had, temporary files included.
It needs Linux: mark tests with `needs_model`.
"""

import itertools
import os
import re
import shutil
import stat
import sys
import threading
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from .system import writes_through_os

needs_model = pytest.mark.skipif(sys.platform != "linux", reason="the model disk needs /proc")

DONE = "done"
"""The mark of the cuts after the `with` block."""

_SYNCS = ("fsync", "fdatasync")
_WRITES = ("write", "writev", "pwrite", "pwritev")
_OTHERS = "open ftruncate truncate posix_fallocate link rename replace unlink remove mkdir rmdir"
_UNREAD = re.compile(r"\.tensors-.*\.tmp|\..*\.lock")
_ALL_SUBSETS_UP_TO = 6


class File(NamedTuple):
    stored: bytes
    current: bytes
    sized: int = 0  # a size that was set without data

    def after_cut(self, fate):
        old, new = self.stored, self.current
        if fate == "lost":
            return old.ljust(self.sized, b"\0")
        if fate == "torn":
            middle = (min(len(old), len(new)) + len(new)) // 2
            return (new[:middle] + old[middle:]).ljust(self.sized, b"\0")
        return new if fate == "kept" else old + new[len(old) :]


class Folder(NamedTuple):
    stored: dict
    current: dict
    changes: tuple = ()  # each maps names to inodes, or to None


class Cut(NamedTuple):
    folder: Path
    marks: tuple
    step: str
    sizes: dict


def _subsets(count):
    if count <= _ALL_SUBSETS_UP_TO:
        return itertools.product((False, True), repeat=count)
    places = range(count)
    tests = (int.__lt__, int.__ge__, int.__eq__, int.__ne__)
    return {tuple(test(each, pivot) for each in places) for test in tests for pivot in places}


class Disk:
    def __init__(self, folder):
        self.steps, self.modes = [], defaultdict(set)
        self._path = os.path.realpath(folder)
        self._nodes, self._pins = {}, {}
        self._moments, self._marks = [], ()
        self._lock, self._inside = threading.RLock(), False
        self._exit = ExitStack()

    def __enter__(self):
        self._root = self._pin(self._path)
        self._look()
        for inode in self._nodes:
            self._store(inode)
        self._keep("the start")
        for name in (*_SYNCS, *_WRITES, *_OTHERS.split(), "fchmod"):
            self._exit.enter_context(mock.patch.object(os, name, self._hook(name)))
        self._exit.enter_context(writes_through_os())
        return self

    def __exit__(self, *_):
        with self._exit, self._lock:
            self.mark(DONE)
            self._inside = True  # a call that is on its way records nothing

    def mark(self, name):
        """Every cut from now on has `name` in its `marks`."""
        with self._lock:
            self._marks += (name,)
            self._record(f"the mark {name!r}")

    def _hook(self, name):
        real = getattr(os, name)

        def call(target, *args, **options):
            if not self._concerns(target):
                return real(target, *args, **options)
            with self._lock:
                if self._inside:
                    return real(target, *args, **options)
                self._record(f"what came before {name}")
                result = None if name in _SYNCS else real(target, *args, **options)
                self._record(name, result if name == "open" else target)
                self.steps.append(name)
                return result

        return call

    def _concerns(self, target):
        with suppress(OSError):
            path = f"/proc/self/fd/{target}" if isinstance(target, int) else os.fsdecode(target)
            return f"{os.path.realpath(path)}/".startswith(f"{self._path}/")
        return False

    def _record(self, step, fd=None):
        self._inside = True
        try:
            inode = self._pin(f"/proc/self/fd/{fd}") if isinstance(fd, int) else None
            self._look(written=inode if step in _WRITES else None)
            if step in _SYNCS and os.fstat(fd).st_nlink:
                self._store(inode)
            self._keep(f"step {len(self.steps)}, {step}")
        finally:
            self._inside = False

    def _pin(self, path):
        """Hold it open, so that it can be read without a name, and no other gets its number."""
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(fd)
        if status.st_ino in self._pins:
            os.close(fd)
        else:
            self._exit.callback(os.close, fd)
            self._pins[status.st_ino] = fd
            is_folder = stat.S_ISDIR(status.st_mode)
            self._nodes[status.st_ino] = Folder({}, {}) if is_folder else File(b"", b"")
        return status.st_ino

    def _look(self, written=None):
        self._look_in(self._root, Path(self._path))
        for inode, node in self._nodes.items():
            if isinstance(node, File):
                fd = self._pins[inode]
                data = os.pread(fd, os.fstat(fd).st_size, 0)
                if data != node.current:
                    added = data[len(node.current) :]
                    ahead = added and inode != written and not added.strip(b"\0")
                    sized = len(data) if ahead else node.sized
                    self._nodes[inode] = File(node.stored, data, sized)

    def _look_in(self, inode, path):
        entries = {}
        for each in path.iterdir():
            self.modes[str(each.relative_to(self._path))].add(stat.S_IMODE(each.stat().st_mode))
            if not _UNREAD.fullmatch(each.name):
                entries[each.name] = self._pin(each)
                if each.is_dir():
                    self._look_in(entries[each.name], each)
        stored, last, changes = self._nodes[inode]
        if change := {n: entries.get(n) for n in entries | last if entries.get(n) != last.get(n)}:
            self._nodes[inode] = Folder(stored, entries, (*changes, change))

    def _store(self, inode):
        node = self._nodes[inode]
        self._nodes[inode] = type(node)(node.current, node.current)

    def _keep(self, step):
        if not self._moments or self._moments[-1][:2] != (self._nodes, self._marks):
            self._moments.append((dict(self._nodes), self._marks, step))

    def _images(self, nodes):
        """Each is a set of paths, with their bytes, or None for a folder."""
        folders = {inode: node for inode, node in nodes.items() if isinstance(node, Folder)}
        changes = [(inode, change) for inode, node in folders.items() for change in node.changes]

        def walk(entries, inode, path, fate):
            for name, child in entries[inode].items():
                if child in folders:
                    yield path / name, None
                    yield from walk(entries, child, path / name, fate)
                elif child is not None:
                    yield path / name, nodes[child].after_cut(fate)

        for kept in _subsets(len(changes)):
            entries = {inode: dict(node.stored) for inode, node in folders.items()}
            for inode, change in itertools.compress(changes, kept):
                entries[inode] |= change
            for fate in "lost", "kept", "torn", "appended":
                yield frozenset(walk(entries, self._root, Path(), fate))

    def cuts(self, scratch):
        """Each different state that a power cut could leave, made in turn as `scratch`/cut."""
        seen, folder = set(), Path(scratch, "cut")
        for nodes, marks, step in self._moments:
            for image in self._images(nodes):
                if (image, marks) not in seen:
                    seen.add((image, marks))
                    shutil.rmtree(folder, ignore_errors=True)
                    folder.mkdir(parents=True)
                    for path, data in sorted(image):
                        (folder / path).mkdir() if data is None else (folder / path).write_bytes(
                            data
                        )
                    sizes = {str(path): len(data) for path, data in image if data is not None}
                    yield Cut(folder, marks, f"after {step}", sizes)
