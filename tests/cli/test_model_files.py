"""The commands on torch and GGUF files, and across dtypes."""

import json
from pathlib import Path

import numpy as np
import pytest

import asyncio_tensors as at
from trials import model_files

from ..formats.test_torch_files import EXPECTED, FORMS, A
from ..support.arrays import assert_all_same, assert_same, npy

GGUF = model_files.gguf({"w": (0, (24,), A.tobytes()), "q": (8, (2, 32), bytes(68))})


@pytest.mark.parametrize("form", FORMS)
def test_a_torch_file(cli, form, tiny_pieces):
    value, storages = model_files.samples()
    storages["2"] = large = np.arange(600, dtype="f4")
    value["turned"] = model_files.tensor("2", large, (20, 30), (1, 20))
    value["permuted"] = model_files.tensor("2", large, (5, 10, 12), (12, 60, 1))
    expected = {**EXPECTED, "turned": large.reshape(30, 20).T}
    expected["permuted"] = large.reshape(10, 5, 12).transpose(1, 0, 2)
    Path("a.pt").write_bytes(data := FORMS[form](value, storages))
    assert cli("info", "-", stdin=data).succeeded().out.startswith("torch, 6 tensors")
    assert cli("verify", "a.pt").out.startswith("ok: read 6 tensors")
    cli("convert", "a.pt", "a.safetensors", "--allow-loss").succeeded()
    assert_all_same(at.sync.load_dict("a.safetensors"), expected)
    assert cli("diff", "a.pt", "a.safetensors").out == "identical: 6 tensors\n"
    cli("convert", "a.pt", "a.pt", "--format", "npz").failed("the target is the source")


@pytest.mark.parametrize("view", [((300,), (1,), 7), ((100,), (3,), 0)])
def test_verify_checks_the_storage_of_a_large_view(cli, tiny_pieces, view):
    storage = np.arange(600, dtype="f4")
    data = bytearray(model_files.torch_zip(model_files.tensor("0", storage, *view), {"0": storage}))
    data[data.index(storage.tobytes()) + 2399] ^= 1
    cli("verify", "-", stdin=data).failed("CRC-32", status=1)


def test_packed_tensors_are_never_passed_off_as_bytes(cli):
    Path("a.gguf").write_bytes(GGUF)
    info = json.loads(cli("info", "a.gguf", "--json").out)
    assert (info["parameters"], info["tensors"][1]["packed"]) == (24 + 64, "Q8_0")
    assert "88 parameters" in (text := cli("info", "a.gguf").out)
    assert "Q8_0, as uint8" in text
    cli("convert", "a.gguf", "a.npz").failed("'q', which is packed as Q8_0", "--allow-loss")
    cli("convert", "a.gguf", "a.npz", "--exclude", "q").succeeded()
    at.sync.save("b.npz", {"w": A, "q": at.sync.load("a.gguf", "q").view("uint8")})
    assert "q: the dtypes are Q8_0 and uint8" in cli("diff", "a.gguf", "b.npz", "--atol", 1).out
    cli("diff", "a.gguf", "-", stdin=GGUF).succeeded()
    cli("verify", "a.gguf", "--finite").failed("cannot look into the packed 'q'", status=1)


def test_convert_casts_and_diff_compares_across_dtypes(cli, tiny_pieces):
    tensors = {"w": np.linspace(0, 1, 999, dtype="f4"), "ids": np.arange(3)}
    at.sync.save("a.npz", tensors)
    cli("convert", "a.npz", "b.safetensors", "--dtype", "bfloat16").succeeded()
    expected = {**tensors, "w": tensors["w"].astype("bfloat16")}
    assert_all_same(at.sync.load_dict("b.safetensors"), expected)
    assert "the dtypes are float32 and bfloat16" in cli("diff", "a.npz", "b.safetensors").out
    cli("diff", "a.npz", "b.safetensors", "--rtol", 2**-8).succeeded()
    assert "of 999 values differ" in cli("diff", "a.npz", "b.safetensors", "--rtol", 1e-4).out
    piped = cli("convert", "-", "-", "--dtype", "f2", stdin=npy(np.arange(3)))
    assert_same(at.sync.load(piped.data), np.arange(3, dtype="f2"))
    cli("convert", "a.npz", "c.npz", "--dtype", "text").failed("type of number")


@pytest.mark.parametrize("dtype", ["f4", "bfloat16", "c8"])
def test_verify_finite(cli, dtype):
    bad = np.array([1, np.nan, -np.inf]).astype(dtype)
    at.sync.save("a.safetensors", {"good": bad[:1], "ids": np.arange(2)})
    assert "no NaN or infinity" in cli("verify", "a.safetensors", "--finite").succeeded().out
    at.sync.save("a.safetensors", {"bad": bad})
    cli("verify", "a.safetensors").succeeded()
    cli("verify", "a.safetensors", "--finite").failed("'bad', 2 of 3 values", status=1)
