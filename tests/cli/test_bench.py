import os

import numpy as np
import pytest

from asyncio_tensors._cli import bench

from .files import sample, write


def stages(result):
    return [line.split()[0] for line in result.succeeded().out.splitlines()[2:-2]]


@pytest.mark.parametrize("kind", ["npy", "deflated.npz", "safetensors", "chunked.h5"])
def test_every_format(cli, kind):
    result = cli("bench", write(kind, sample()))
    assert stages(result) == ["read", "decode", "memory", "load"]
    assert "3.9 KiB, to cpu; " in result.out
    assert "from the page cache" in result.out


def test_a_simulated_device_is_not_called_a_gpu(cli):
    result = cli("bench", write("npz", sample()), "--device", "cpu:1")
    assert "upload" in stages(result)
    assert "simulating a device" in result.out
    assert "gpu" not in result.out.lower()


def test_only_a_sample_is_loaded(cli):
    source = write("npz", {"a": np.ones((100, 8), "u1", order="F"), "b": np.ones(800, "u1")})
    assert "800 B of 1.6 KiB" in cli("bench", source, "--sample", "1KB").succeeded().out
    assert "300 B of 1.6 KiB" in cli("bench", source, "--sample", "350").succeeded().out
    assert "1 B of 1.6 KiB" in cli("bench", source, "--sample", "1").succeeded().out


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the page cache cannot be dropped")
def test_cold_and_remote(cli, tensor_server):
    assert "from the disk" in cli("bench", write("npz", sample()), "--cold").succeeded().out
    url = tensor_server.put("m.safetensors", sample())
    assert "from the network" in cli("bench", url).succeeded().out
    cli("bench", url, "--cold").failed("local file")


def test_the_slowest_stage_is_the_bottleneck():
    times = {"read": (0.25, ""), "decode": (0.0, ""), "upload": (1.0, "")}
    _, read, decode, *_, verdict = bench._report(times, 1.25, 1 << 30)
    assert read.split() == ["read", "250.0", "ms", "4.0", "GiB/s"]
    assert decode.split()[-1] == "-"
    assert verdict.startswith("bottleneck: upload; the load reaches 80% of its rate; ")
    assert verdict.endswith("add up to 1,250.0 ms")


def test_what_cannot_be_measured(cli):
    source = write("npz", sample())
    cli("bench", "-", stdin=source.read_bytes()).failed("only once")
    cli("bench", source, "--device", "tpu").failed("no device 'tpu'")
    cli("bench", write("npz", {}, "none")).failed("no values")
