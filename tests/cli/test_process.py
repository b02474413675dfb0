"""What all commands share: text, terminals, pipes, signals and memory."""

import errno
import io
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._cli import contents as values
from asyncio_tensors._cli import info
from asyncio_tensors._runtime import memory

from ..support.children import ROOT
from .files import listed, records, sample, write

NAMES = [
    "\x1b[2J",
    "a\nb",
    "\u202eevil",
    "\x9b1m",
    "\ud800",
    "重み",
    "[b]%s{0}",
    r"\x1b[2J",
    "",
    " ",
]


@contextmanager
def child(*arguments, **streams):
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "asyncio_tensors", *arguments]
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": path}, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def terminal():
    """A terminal's text stream, and a function that closes it and gives what was shown."""
    import termios

    outer, inner = os.openpty()
    termios.tcsetwinsize(inner, (24, 80))
    with open(outer, "rb", 0) as screen, open(inner, "w") as stream:

        def shown():
            stream.close()
            os.set_blocking(outer, False)  # tqdm's lock may have started a process that holds it
            data = b""
            with suppress(OSError):
                while piece := screen.read(4096):
                    data += piece
            return data

        yield stream, shown


def test_help_and_usage(cli):
    assert cli("--version").succeeded().out == f"asyncio-tensors {at.__version__}\n"
    for command in ("info", "convert", "verify", "diff", "golden", "serve", "bench"):
        assert command in cli("--help").succeeded().out
        assert cli(command, "--help").succeeded().out.startswith("usage: asyncio-tensors")
        cli(command).failed("required", f"see asyncio-tensors {command} --help")
    cli().failed("COMMAND")


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_names_stay_text(cli, encoding):
    header = {name: {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} for name in NAMES}
    text = json.dumps(header | {"__metadata__": {NAMES[0]: NAMES[2]}}).encode()
    Path("in\x1b").write_bytes(len(text).to_bytes(8, "little") + text)
    write("npz", {})
    for arguments, count in [
        (["info", "in\x1b"], len(NAMES) + 3),
        (["diff", "in\x1b", "in.npz"], len(NAMES) + 1),
        (["convert", "in\x1b", "out.npy"], 1),
        (["convert", "in\x1b", "out.npz"], 1),
        (["convert", "in\x1b", "out.npz", "--only", "重\x1b"], 1),
        (["info", "missing\x1b\udcff\u202e"], 1),
        (["info", "in.npz", "\x1b[2J\n"], 1),
    ]:
        result = cli(*arguments, encoding=encoding)
        lines = (result.out + result.err).split("\n")[:-1]
        assert len(set(lines)) == len(lines) == count
        assert all(line.isprintable() for line in lines)
    assert ("重み" in cli("info", "in\x1b", encoding=encoding).out) == (encoding == "utf-8")
    listing = json.loads(cli("info", "in\x1b", "--json", encoding=encoding).out)
    assert [each["name"] for each in listing["tensors"]] == NAMES


def test_a_full_output_is_an_error(cli):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    cli("info", write("npy", sample()), stdout=Full()).failed("No space left on device")


def test_even_a_bug_is_one_line(cli, monkeypatch):
    monkeypatch.setattr(info, "run", lambda _: {}["key"])
    cli("info", "x").failed("KeyError: 'key'")


@pytest.mark.filterwarnings("default")
def test_a_usage_error_hides_a_signature(cli):
    url = "http://user:password@127.0.0.1:1/x.npy?signature=SECRET"
    for arguments in ["info", url, url], [url], ["convert", "a", "b", f"--overflow={url}"]:
        (result := cli(*arguments)).failed("http://127.0.0.1:1/x.npy")
        assert not any(secret in result.err for secret in ("password", "SECRET"))


def test_no_binary_data_meets_a_terminal(cli, terminal):
    stream, shown = terminal
    source, device = write("npy", sample()), os.ttyname(stream.fileno())
    cli("convert", source, "-", stdout=stream).failed("standard output is a terminal")
    cli("convert", source, device, "--format", "npy").failed("is a terminal")
    cli("info", device).failed("is a terminal")
    assert shown() == b""


def test_progress_shows_on_a_terminal_only(cli, terminal):
    stream, shown = terminal
    source = write("npy", sample())
    cli("convert", source, "out.npz").succeeded()
    assert cli("convert", source, "-", stderr=stream).data == source.read_bytes()
    assert b"100%" in shown()


@pytest.mark.parametrize("arguments", [["info", "in.npy"], ["convert", "in.npy", "-"], ["--help"]])
def test_a_closed_pipe_is_quiet(cli, arguments):
    write("npy", sample())
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:  # closing it would raise, if anything were left to write
        assert cli(*arguments, stdout=pipe) == (141, b"", "")


def test_ctrl_c_leaves_no_shards(cli):
    data = at.VectoredStream()
    at.sync.save(data, {name: np.zeros(20 << 20, "u1") for name in "ab"})
    with child("convert", "-", "model", "--shard-size", "1MB") as process:
        process.stdin.write(data.getvalue()[:-1])
        process.stdin.flush()
        assert any(name.endswith(".safetensors") for name in os.listdir("model"))
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (-signal.SIGINT, b"")
    assert listed() == []


@pytest.mark.parametrize(
    ("program", "quiet"),
    [
        (["-m", "asyncio_tensors"], True),
        (["bin/asyncio-tensors"], True),
        (["bin/other"], False),
        (["-m", "other", "asyncio_tensors"], False),
    ],
)
def test_ctrl_c_during_the_imports_is_quiet_in_the_command_alone(program, quiet, tmp_path):
    (tmp_path / "ml_dtypes.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    for name in ("bin/asyncio-tensors", "bin/other", "other/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("import asyncio_tensors")
    ended = subprocess.run(
        [sys.executable, *program, "info", "x"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT]))},
        capture_output=True,
    )
    assert ended.returncode == -signal.SIGINT
    assert ended.stderr.splitlines()[-1:] == ([] if quiet else [b"KeyboardInterrupt"])


def test_a_signal_ends_a_write_that_nobody_reads(cli):
    Path("in.npy").write_bytes(records(np.zeros(1 << 20)))
    with child("convert", "in.npy", "-") as process:
        assert process.stdout.read(6) == b"\x93NUMPY"
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (-signal.SIGTERM, b"")
    assert listed() == ["in.npy"]


def test_memory_does_not_grow_with_a_tensor(cli, monkeypatch):
    monkeypatch.setattr(values, "SLAB_BYTES", 1 << 20)
    monkeypatch.setattr(memory, "HUGE_PAGE", 1 << 40)  # tracemalloc does not see mappings
    data = records(np.zeros((2048, 2560), order="F"))
    tracemalloc.start()
    try:
        cli("convert", "-", "a.safetensors", "--checksum", stdin=data).succeeded()
        cli("convert", "a.safetensors", "b.npz").succeeded()
        cli("diff", "a.safetensors", "b.npz").succeeded()
        cli("verify", "b.npz").succeeded()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 << 20 < peak < len(data) // 2
