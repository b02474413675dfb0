import json
import os
from pathlib import Path

import numpy as np
import pytest

import asyncio_tensors as at

from .files import records, sample, write

TENSORS = {"w": np.zeros((1024, 3), "bfloat16"), "step": np.array(7)}


def test_the_table(cli):
    at.sync.save("m.safetensors", TENSORS, metadata={"by": "a test"}, checksum=True)
    assert cli("info", "m.safetensors").succeeded().out.splitlines() == [
        "safetensors, 2 tensors, 6.0 KiB, 3,073 parameters",
        "name  dtype     shape      size",
        "w     bfloat16  [1024, 3]  6.0 KiB",
        "step  int64     []         8 B",
        "metadata: by = a test",
    ]


def test_the_json(cli):
    at.sync.save("model", TENSORS, max_shard_bytes=100)
    assert json.loads(cli("info", "model", "--json").succeeded().out) == {
        "format": "safetensors",
        "nbytes": 6152,
        "parameters": 3073,
        "metadata": {"format": "pt"},
        "tensors": [
            {"name": "w", "dtype": "bfloat16", "shape": [1024, 3], "nbytes": 6144},
            {"name": "step", "dtype": "int64", "shape": [], "nbytes": 8},
        ],
        "unreadable": [],
    }


@pytest.mark.parametrize("kind", ["npy", "npz", "safetensors", "h5"])
def test_a_pipe_shows_what_its_file_does(cli, kind):
    path = write(kind, sample())
    piped = cli("info", "-", stdin=path.read_bytes()).succeeded()
    assert piped == cli("info", path)
    assert "5 tensors" in piped.out


def test_the_rest_of_a_pipe_is_not_awaited(cli):
    data = write("safetensors", sample()).read_bytes()
    reading, writing = os.pipe()
    with open(reading) as pipe, open(writing, "wb", 0) as still_open:
        still_open.write(data[: 8 + int.from_bytes(data[:8], "little")])
        assert "5 tensors" in cli("info", "/dev/fd/" + str(pipe.fileno())).succeeded().out


def test_one_request_describes_a_remote_file(cli, tensor_server):
    url = tensor_server.put("m.safetensors", {"big": np.zeros(8 << 20, "u1")})
    tensor_server.cut("m.safetensors", after=300_000, times=None)
    assert "big   uint8  [8388608]  8.0 MiB" in cli("info", url).succeeded().out
    assert tensor_server.requests("m.safetensors") == 1


def test_unreadable_tensors_are_listed(cli):
    np.savez("in.npz", x=np.ones(2), objects=np.array([{}]))
    assert "unreadable: objects cannot be read" in cli("info", "in.npz").succeeded().out
    [refused] = json.loads(cli("info", "in.npz", "--json").out)["unreadable"]
    assert (refused["name"], "pickled" in refused["reason"]) == ("objects", True)


def test_a_limit_names_the_flag_that_lifts_it(cli):
    header = records(np.ones(2))[10:-16].rstrip().ljust(2 << 20) + b"\n"
    start = b"\x93NUMPY\2\0" + len(header).to_bytes(4, "little")
    Path("in.npy").write_bytes(start + header + bytes(16))
    cli("info", "in.npy").failed("max_header_bytes", "to allow it, pass --no-limits")
    assert "arr_0  float64  [2]" in cli("info", "in.npy", "--no-limits").succeeded().out
