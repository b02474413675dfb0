"""Files by name: odd names, atomic replacement, and files that change."""

import errno
import os
import signal
import stat

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import assert_same, noise, npy, safetensors
from ..support.children import PRELUDE, python, run_child
from ..support.peers import open_under

A = np.arange(6, dtype="f4")


@pytest.fixture(params=["nameless", "named"])
def path(request, tmp_path, monkeypatch):
    """An old file, to be replaced through either kind of temporary file."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (tmp_path / "a.npy").write_bytes(b"old")
    yield tmp_path / "a.npy"
    assert not open_under(tmp_path)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    "name",
    [
        *("a b.npy", "café.npy", "~", "~a.npy", "a[1].npy", "*.npy", "X.NPY", "bare", "a:b"),
        *("wrong.safetensors", "wrong.npz", "x" * 255, os.fsdecode(b"\xff.npy")),
    ],
    ids=lambda name: ascii(name[:20]),
)
def test_any_name_is_just_a_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "a1.npy").write_bytes(npy(-A))
    for data in npy(A), safetensors({"arr_0": A}):
        (tmp_path / name).write_bytes(data)
        assert_same(at.sync.load(name), A)
        assert_same(at.sync.load_dict(name)["arr_0"], A)
    at.sync.save(name, A, format="npy")
    assert (tmp_path / name).read_bytes() == npy(A)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    at.sync.save("~/a.npy", A)
    assert (tmp_path / "a.npy").read_bytes() == npy(A)
    assert_same(at.sync.load("~/a.npy"), A)


def test_modes_follow_the_umask_or_the_old_file(path):
    path.chmod(0o640)
    umask = os.umask(0o022)
    try:
        at.sync.save(path, A)
        at.sync.save(path.with_name("new"), A)
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.with_name("new"))] == [0o640, 0o644]


def test_a_symbolic_link_stays_and_its_target_is_replaced(path):
    (link := path.with_name("link")).symlink_to(path.name)
    at.sync.save(link, A)
    assert link.is_symlink()
    assert path.read_bytes() == npy(A)


def test_a_file_may_be_saved_from_its_own_mapping(path):
    np.save(path, array := noise(300_000))
    at.sync.save(path, np.load(path, mmap_mode="r")[::-1])
    assert_same(np.load(path), array[::-1])


@pytest.mark.parametrize("call", ["pwritev", "fsync", "replace"])
@pytest.mark.usefixtures("patchable_writes")
def test_a_failure_at_any_stage_leaves_the_old_file(call, path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, call, full)
    with pytest.raises(OSError, match="No space"):
        at.sync.save(path, noise(3 << 20), durable=True)
    assert path.read_bytes() == b"old"


def test_a_killed_save_leaves_the_old_file(tmp_path):
    (path := tmp_path / "a.npy").write_bytes(b"old")
    code = (
        "at.sync.save(sys.argv[1], np.zeros(1 << 23), progress=lambda *_: os.kill(os.getpid(), 9))"
    )
    assert python("-c", PRELUDE + code, path).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("durable", [False, None, True])
def test_durable_syncs_the_file_before_the_swap_and_the_folder_after(durable, path, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os,
        "fsync",
        lambda fd: synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), path.read_bytes())),
    )
    at.sync.save(path, A, durable=durable)
    assert synced == ([(False, b"old"), (True, npy(A))] if durable is not False else [])


def test_a_target_that_cannot_be_a_file_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"absent/a\.npy"):
        at.sync.save(path.parent / "absent" / "a.npy", A)
    with pytest.raises(IsADirectoryError):
        at.sync.save(path.parent, A)


def test_standard_input_and_output_are_used_in_place(tmp_path):
    code = "at.sync.save('/dev/stdout', at.sync.load('/dev/stdin'))"
    assert python("-c", PRELUDE + code, input=npy(A)).stdout == npy(A)
    code = """
        os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND), 1)
        at.sync.save("/dev/stdout", np.arange(6, dtype="f4"))
    """
    (tmp_path / "log").write_bytes(b"old")
    run_child(code, tmp_path / "log")
    assert (tmp_path / "log").read_bytes() == b"old" + npy(A)


@pytest.mark.parametrize("change", ["truncate", "overwrite", "replace", "append"])
def test_a_file_that_changes_during_a_read_never_gives_mixed_data(change, tmp_path):
    old, new = noise(300_000, seed=1), noise(300_000, seed=2)
    (path := tmp_path / "a").write_bytes(npy(old))
    os.utime(path, (0, 0))
    with at.sync.open_reader(path) as reader:
        reader.peek()
        if change == "replace":
            at.sync.save(path, new)
        else:
            with open(path, "ab" if change == "append" else "r+b") as file:
                file.truncate(1000) if change == "truncate" else file.write(npy(new))
        if change in ("replace", "append"):
            assert_same(reader.read()[1], old)
        else:
            with pytest.raises(at.SourceChangedError, match="/a'"):
                reader.read()


def test_an_unfinished_checkpoint_takes_back_the_folders_that_it_made(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    specs = [at.TensorSpec(name, A.dtype, A.shape) for name in "abc"]
    for folder in kept, kept / "run" / "step":
        with pytest.raises(ValueError, match="not written"):  # noqa: PT012
            with at.sync.open_writer(folder, specs=specs, max_shard_bytes=1) as writer:
                writer.write(A)
                writer.write(A)
        assert list(tmp_path.rglob("*")) == [kept]


def test_what_is_write_protected_is_refused_by_its_own_name():
    code = """
        import os, tempfile
        with tempfile.TemporaryDirectory() as folder:  # the imports, while they are allowed
            at.sync.save(folder, np.zeros(1), max_shard_bytes=9)
        try:
            os.seteuid(os.geteuid() or 65534)
        except OSError:
            sys.exit()
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            np.save("a.npy", 1), os.chmod("a.npy", 0o444), os.mkdir("model", 0o555)
            for target, options in ("a.npy", {}), ("model", {"max_shard_bytes": 9}):
                try:
                    at.sync.save(target, np.zeros(1), **options)
                except PermissionError as error:
                    print(os.path.basename(error.filename), np.load("a.npy"))
        print("done")
    """
    if not (printed := run_child(code)):
        pytest.skip("root may write anything, and cannot become another user here")
    assert printed.splitlines() == ["a.npy 1", "model 1", "done"]


def test_a_file_is_no_folder_for_shards(tmp_path):
    (tmp_path / "a").touch()
    for target in (tmp_path / "a", tmp_path / "a/b/c"):
        with pytest.raises(NotADirectoryError) as caught:
            at.sync.save(target, np.zeros(1), max_shard_bytes=9)
        assert caught.value.filename == str(tmp_path / "a")
