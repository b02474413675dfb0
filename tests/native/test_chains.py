import errno
import fcntl
import os

import pytest

from asyncio_tensors._native import Call, Chain

from ..support.system import replaced, writes_through_os


@pytest.fixture
def file(tmp_path):
    with open(tmp_path / "a", "w+b", buffering=0) as file:
        yield file


def test_writes_go_on_after_short_counts_and_interruptions(file, monkeypatch):
    fd, pwritev, calls = file.fileno(), os.pwritev, []

    def reluctant(fd, views, offset):
        calls.append(offset)
        if len(calls) % 2:
            raise InterruptedError(errno.EINTR, "interrupted")
        return pwritev(fd, [views[0][:3]], offset)

    monkeypatch.setattr(os, "pwritev", reluctant)
    with writes_through_os():
        Chain(
            [Call.write(fd, 2, b"abcdefg"), Call.write(fd, 9, b""), Call.write(fd, 0, b"xy")]
        ).run()
    assert file.read() == b"xyabcdefg"
    assert calls == [2, 2, 5, 5, 8, 8, 0, 0]


@pytest.mark.parametrize(
    ("call", "result", "code", "done"),
    [
        ("fdatasync", -errno.EIO, errno.EIO, 1),
        ("pwritev", -errno.ENOSPC, errno.ENOSPC, 0),
        ("pwritev", 0, errno.EIO, 0),
    ],
)
def test_it_ends_at_the_first_error(file, call, result, code, done):
    fd = file.fileno()
    chain = Chain([Call.write(fd, 0, b"a"), Call.sync(fd), Call.write(fd, 1, b"b")])
    with replaced(call, lambda *_: result), pytest.raises(OSError, match=os.strerror(code)):
        chain.run()
    assert (chain.done, file.read()) == (done, b"a" * done)


def test_a_lock_is_held_between_its_calls_and_never_waited_for(file):
    with open(file.name) as other:
        Chain([Call.lock(file.fileno())]).run()
        with pytest.raises(BlockingIOError):
            Chain([Call.lock(other.fileno())]).run()
        Chain([Call.unlock(file.fileno())]).run()
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_check_goes_by_name_and_size(file, tmp_path):
    def outcome(path, *size):
        try:
            Chain([Call.check(file.fileno(), str(path), *size)]).run()
        except OSError as error:
            return error.errno
        return 0

    file.write(b"abc")
    (twin := tmp_path / "b").write_bytes(b"abc")
    assert [outcome(file.name, *size) for size in ([], [3], [0])] == [0, 0, errno.ESTALE]
    assert [outcome(path) for path in (twin, twin / "a", tmp_path / "c")] == [errno.ENOENT] * 3
