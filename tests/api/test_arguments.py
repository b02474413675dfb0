"""No argument is silently ignored, and a usual mistake is named."""

import gzip
import io
import os
import socket

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import assert_all_same, npy, safetensors
from ..support.peers import Drain

A = np.arange(6, dtype="f4")


def test_durable_is_refused_where_nothing_can_be_synced(tmp_path):
    left, right = socket.socketpair()
    with left, right, gzip.open(tmp_path / "a.gz", "wb") as zipped:
        memory = bytearray(1000), io.BytesIO(), at.VectoredStream()
        for target in (*memory, left, zipped, Drain(), os.devnull):
            with pytest.raises(io.UnsupportedOperation, match="durable=True needs"):
                at.sync.save(target, A, durable=True, format="npy")


@pytest.mark.parametrize(("limit", "enough"), [("max_tensor_bytes", 24), ("max_tensors", 2)])
def test_saving_refuses_what_the_same_limits_would_not_load(limit, enough, tmp_path):
    path, data = tmp_path / "a.npz", {"a": A, "b": A}
    with pytest.raises(at.LimitError, match=limit):
        at.sync.save(path, data, limits=at.Limits(**{limit: enough - 1}))
    assert not os.listdir(tmp_path)
    at.sync.save(path, data, limits=(limits := at.Limits(**{limit: enough})))
    assert_all_same(at.sync.load_dict(path, limits=limits), data)


def test_a_progress_function_that_would_never_be_awaited_is_refused():
    async def progress(done, total):
        pass

    with pytest.raises(TypeError, match="not awaited"):
        at.sync.load(npy(A), progress=progress)


def test_a_buffer_with_objects_in_a_field_is_never_written_to():
    records = np.zeros(100, [("Offset", "i8"), ("item", object)])
    for buffer in records, memoryview(records):
        with pytest.raises(TypeError, match="Python objects"):
            at.MemoryStream(buffer)
    assert at.MemoryStream(memoryview(np.zeros(2, [("Offset", "i8")]))).size == 16


@pytest.mark.parametrize("data", [A, {"a": A}])
def test_swapped_arguments_of_save_are_named(data):
    with pytest.raises(TypeError, match="the target comes first"):
        at.sync.save(data, "a.safetensors")


@pytest.mark.parametrize("name", ["model.wte.weight", "/wte.weight", "weight"])
def test_a_name_that_differs_by_a_prefix_is_pointed_out(name):
    data = safetensors({**{f"h{index}": A for index in range(20)}, "wte.weight": A})
    with at.sync.open_archive(data) as archive:
        with pytest.raises(KeyError, match=r"did you mean 'wte\.weight'"):
            archive.read(name)


def test_shards_without_their_index_are_not_offered_as_a_checkpoint(tmp_path):
    at.sync.save(tmp_path, {"a": A, "b": A}, max_shard_bytes=24)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(IsADirectoryError, match="but not their index"):
        at.sync.load_dict(tmp_path)
