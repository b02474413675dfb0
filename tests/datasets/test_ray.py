"""Each cluster is started by a child process, on loopback, as the example starts its own."""

import asyncio
import json
import os
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._dataset import ray_source

from ..io.remote.test_buckets import KEYS, s3  # noqa: F401
from ..support.children import python

needs_ray = pytest.mark.skipif(
    not find_spec("ray") and not os.environ.get("TENSORS_NEED_RAY"), reason="Ray is not installed"
)

ON_A_CLUSTER = """
import asyncio, json, os, pathlib, sys, time
import numpy as np
import asyncio_tensors as at
from examples.ray_statistics import start_local_cluster

folder = pathlib.Path(sys.argv[1])
data = asyncio.run(at.Dataset.scan(folder / "*.npz"))
start_local_cluster(folder)
import ray

def note(batch):
    (folder / f"worker-{os.getpid()}").touch()
    deadline = time.monotonic() + 60
    while len(list(folder.glob("worker-*"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.05)  # so that one worker cannot take every task
    return {**batch, "pid": np.full(len(batch["y"]), os.getpid())}

try:
    rows = at.ray.read(data, override_num_blocks=4)
    found = {"types": [str(kind) for kind in rows.schema().types], "count": rows.count()}
    batches = list(rows.map_batches(note, batch_size=None).iter_batches(batch_size=None))
    found["address"] = ray.util.get_node_ip_address()
    np.savez(path := folder / "tokens.npz", t=np.arange(9), o=[0, 2, 2, 9])
    ragged = at.sync.scan(path, ragged={"t": "o"}).select([2, 0])
    found["ragged"] = [list(map(int, row["t"])) for row in at.ray.read(ragged).take_all()]
    windows = at.sync.scan({"t": path}).windows(4, stride=3)
    sums = at.ray.read(windows, transform=lambda batch: {"sum": batch["t"].sum(1)})
    found["sums"] = [int(row["sum"]) for row in sums.take_all()]
    found["empty"] = at.ray.read(data.split(0)[1]).take_all()
finally:
    ray.shutdown()
found["sizes"] = [len(batch["y"]) for batch in batches]
columns = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
np.savez(folder / "result", **columns | {"name": columns["name"].astype(str)})
(folder / "found.json").write_text(json.dumps(found))
"""


@needs_ray
def test_two_workers_read_every_row_exactly_once(tmp_path):
    rng = np.random.default_rng(0)
    whole = {
        "x": rng.random((1000, 4, 3), np.float32),
        "y": np.arange(1000),
        "big": rng.integers(99, size=(1000, 1)).astype(">i2"),
        "mask": rng.random((1000, 3)) < 0.5,
        "half": rng.random(1000).astype(np.float16),
        "name": np.arange(1000).astype("U3"),
    }
    for index, rows in enumerate([slice(900), slice(900, 901), slice(901, None)]):
        np.savez(tmp_path / f"{index}.npz", **{name: whole[name][rows] for name in whole})
    result = python("-c", ON_A_CLUSTER, tmp_path, text=True)
    assert result.returncode == 0, result.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    assert (found["count"], found["sizes"], found["empty"]) == (1000, [250] * 4, [])
    assert (sorted(found["ragged"]), sorted(found["sums"])) == ([[0, 1], [*range(2, 9)]], [6, 18])
    assert found["address"] == "127.0.0.1"
    assert "Tensor" in found["types"][0]
    assert "shape=(4, 3)" in found["types"][0]
    assert found["types"][1] == "int64"
    with np.load(tmp_path / "result.npz") as got:
        order = np.argsort(got["y"])
        for name, values in whole.items():
            assert got[name].dtype == values.dtype.newbyteorder("=")
            assert np.array_equal(got[name][order], values)
        assert len(set(got["pid"])) >= 2


A_LOG_ON_A_CLUSTER = """
import json, pathlib, sys
import asyncio_tensors as at
from examples.ray_statistics import start_local_cluster

folder, url, options = pathlib.Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
data = at.sync.scan(url, storage_options=options)
start_local_cluster(folder)
import ray

try:
    rows = at.ray.read(data, override_num_blocks=3).take_all()
finally:
    ray.shutdown()
found = sorted([int(row["id"]), list(map(int, row["tokens"])), row["label"]] for row in rows)
(folder / "found.json").write_text(json.dumps(found))
"""


@needs_ray
def test_a_cluster_reads_a_log_from_a_bucket(tmp_path, s3, monkeypatch):  # noqa: F811
    rows, url = [[n, [n] * (n % 3), f"名{n}"] for n in range(20)], s3.url("log")

    async def write():
        options = {"max_shard_bytes": 1, "backup": url, "storage_options": s3.options}
        async with ingest.ShardWriter(tmp_path / "log", **options) as sink:
            for part in rows[:15], rows[15:]:
                ids, tokens, labels = zip(*part, strict=True)
                tokens = [np.array(each, "i4") for each in tokens]
                await sink({"id": np.array(ids), "tokens": tokens, "label": list(labels)})

    asyncio.run(write())
    for key, value in KEYS.items():  # the workers are sent no credentials
        monkeypatch.setenv(key.upper(), value)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", s3.options["endpoint"])
    result = python("-c", A_LOG_ON_A_CLUSTER, tmp_path, url, json.dumps(s3.options), text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "found.json").read_text()) == rows


def test_what_ray_cannot_hold_is_refused(tmp_path):
    for dtype in (ml_dtypes.bfloat16, np.complex64):
        np.zeros((4, 2), dtype).tofile(tmp_path / "h")
        data = asyncio.run(at.Dataset.raw({tmp_path / "h": [at.TensorSpec("h", dtype, 2)]}))
        with pytest.raises(TypeError, match=f"column 'h', whose rows are {np.dtype(dtype)}"):
            at.ray.read(data)


def test_without_ray_the_error_gives_the_install_command(tmp_path, monkeypatch):
    def missing(name):
        raise ModuleNotFoundError(name="ray")

    np.save(tmp_path / "a.npy", np.arange(3))
    data = asyncio.run(at.Dataset.scan(tmp_path))
    monkeypatch.setattr("importlib.import_module", missing)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[ray\]"):
        at.ray.read(data)


@needs_ray
def test_strings_and_times_keep_their_values(tmp_path):
    columns = {
        "bytes": np.array([b"\1\0\2\3"], "S4"),
        "text": np.array(["a\0b"]),
        "hour": np.array(["2026-01-02T03"], "M8[h]"),
        "month": np.array(["2026-02"], "M8[M]"),
        "days": np.array([3], "m8[D]"),
    }
    np.savez(tmp_path / "a.npz", **columns)
    [block] = ray_source._blocks(asyncio.run(at.Dataset.scan(tmp_path)), 1000)
    assert block.to_pydict() == {name: values.tolist() for name, values in columns.items()}


def test_a_time_that_arrow_cannot_hold_is_refused_at_the_call(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(2, "m8[M]"))
    with pytest.raises(TypeError, match=r"timedelta64\[M\]"):
        at.ray.read(asyncio.run(at.Dataset.scan(tmp_path)))


def test_what_a_transform_returns_is_never_cast(tmp_path):
    pytest.importorskip("pyarrow")
    np.save(tmp_path / "a.npy", np.arange(2))
    data = at.sync.scan(tmp_path)
    columns = {"text": ["007", "12"], "large": [2**60 + 1, 3]}
    for form in list, lambda values: np.array(values, object):
        made = {name: form(values) for name, values in columns.items()}
        [block] = ray_source._blocks(data, 1000, lambda _, made=made: made)
        assert block.to_pydict() == columns
    with pytest.raises(TypeError, match=r"column 'z'.*complex128"):
        list(ray_source._blocks(data, 1000, lambda _: {"z": np.array([1 + 2j, 3j])}))
