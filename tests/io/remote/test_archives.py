"""Regions, archives and shards behind URLs."""

import io
import json
import struct

import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at
from asyncio_tensors.testing import assert_close
from asyncio_tensors.testing._http import Behaviour

from .support import MIB, SECRET, checkpoint, noise

ROWS = COLUMNS = 16384
TENSORS, FILE = checkpoint()


def npy_header():
    file = io.BytesIO()
    described = {"descr": "<f4", "fortran_order": False, "shape": (ROWS, COLUMNS)}
    np.lib.format.write_array_header_1_0(file, described)
    return file.getvalue()


def safetensors_header():
    table = {"dtype": "F32", "shape": [ROWS, COLUMNS], "data_offsets": [0, 1 << 30]}
    text = json.dumps({"table": table, "__metadata__": {"long": "x" * 300_000}}).encode()
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize("header", [npy_header, safetensors_header])
@pytest.mark.parametrize("index", [0, 9000, ROWS - 1])
def test_one_row_of_a_gibibyte_costs_three_requests_and_a_mebibyte(server, tmp_path, header, index):
    row, path = np.random.default_rng(0).random(COLUMNS, np.float32), tmp_path / "sparse"
    with path.open("wb") as file:
        start = file.write(header())
        file.truncate(start + ROWS * row.nbytes)
        file.seek(start + index * row.nbytes)
        file.write(row)
    assert_close(at.sync.load(server.put("a", path), region=index), row, rtol=0, atol=0)
    assert len(server.requests) <= 3
    assert server.bytes_sent <= MIB


def test_one_row_of_an_npz_costs_no_more(server):
    file, table = io.BytesIO(), noise(16 * MIB).reshape(1024, -1)
    np.savez(file, table=table)
    assert_close(at.sync.load(server.put("a", file.getvalue()), region=500), table[500])
    assert len(server.requests) <= 3
    assert server.bytes_sent <= MIB


def test_a_slice_of_columns_is_not_a_request_for_each_row(server):
    part = at.sync.load(server.put("a", FILE), "big", region=np.s_[:, 128:256])
    assert_close(part, TENSORS["big"][:, 128:256])
    assert len(server.requests) < len(part) / 100


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_is_read_with_or_without_ranges(server, save, ranges):
    save(file := io.BytesIO(), **TENSORS)
    server.behaviour = Behaviour(ranges=ranges)
    assert_close(at.sync.load_dict(server.put("a", file.getvalue())), TENSORS)


def test_an_archive_keeps_to_the_version_that_it_opened(server):
    with at.sync.open_archive(server.put("a", FILE)) as archive:
        assert_close(archive.read("big", region=1000), TENSORS["big"][1000])
        server.put("a", checkpoint(seed=100)[1])
        with pytest.raises(at.SourceChangedError):
            archive.read("big", region=2000)


@pytest.mark.parametrize("entry", ["model", "model/", "model/model.safetensors.index.json"])
@pytest.mark.parametrize("compressed", [False, True])
def test_shards_are_found_beside_their_index(server, entry, compressed):
    shards = {"a": "part 1#.safetensors", "b": "part%202.safetensors"}
    tensors = {name: noise(MIB, seed) for seed, name in enumerate(shards)}
    for name, shard in shards.items():
        server.put(f"model/{shard}", safetensors.numpy.save({name: tensors[name]}))
    server.put("model/model.safetensors.index.json", json.dumps({"weight_map": shards}).encode())
    server.script = lambda request: Behaviour(gzip=compressed and request.name.endswith(".json"))
    url = f"{server.url(entry)}?sig={SECRET}"
    assert_close(at.sync.load_dict(url, headers={"X-Key": SECRET}), tensors)
    for request in server.requests:
        assert request.target.endswith(f"?sig={SECRET}")
        assert request.headers["x-key"] == SECRET


def test_a_folder_may_have_a_dot_in_its_name(server):
    server.put("Llama-3.1-8B/model.safetensors", FILE)
    assert_close(at.sync.load_dict(server.url("Llama-3.1-8B")), TENSORS)


def test_a_folder_is_read_although_its_server_would_list_it(server):
    server.put("model/model.safetensors", FILE)
    assert_close(at.sync.load_dict(server.put("model/", b"<html>a listing</html>")), TENSORS)


def test_a_url_that_ends_in_a_slash_may_still_be_a_file(server):
    assert_close(at.sync.load_dict(server.put("latest/", FILE)), TENSORS)
