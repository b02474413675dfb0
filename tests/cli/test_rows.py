"""The folder that `serve` fills, as a source."""

from itertools import pairwise
from pathlib import Path

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest

from .files import assert_same

pytestmark = pytest.mark.usefixtures("tiny_pieces")
COLUMNS = {
    "image": np.arange(50 * 6, dtype="u2").reshape(50, 2, 3),
    "nothing": np.zeros((50, 0), "f4"),
    "score": np.arange(50).astype("bfloat16"),
    "label": np.arange(50),
}


def fill(columns, cuts=(0, 1, 30, 50)):
    async def store():
        async with ingest.ShardWriter("rows", max_shard_bytes=200) as sink:
            for start, stop in pairwise(cuts):
                await sink({name: array[start:stop] for name, array in columns.items()})

    anyio.run(store)
    return sorted(Path("rows").glob("*.npy"))


@pytest.mark.parametrize("names", [list(COLUMNS), ["label"]])
def test_each_column_is_a_tensor(cli, names):
    columns = {name: COLUMNS[name] for name in names}
    shards = fill(columns)
    assert len(shards) == 3
    with shards[-1].open("ab") as file:
        file.write(b"never committed")
    assert cli("info", "rows").succeeded().out.startswith(f"rows, {len(names)} tensor")
    cli("verify", "rows").succeeded()
    cli("convert", "rows", "out.safetensors").succeeded()
    assert_same(at.sync.load_dict("out.safetensors"), columns)
    cli("diff", "rows", "out.safetensors").succeeded()


def test_an_empty_damaged_or_later_folder(cli):
    fill(COLUMNS, cuts=())
    cli("info", "rows").failed("no rows yet")
    cli("verify", "rows").failed("no rows yet")
    first, second, _ = fill(COLUMNS)
    cli("bench", "rows").failed("name one of its files")
    second.write_bytes(second.read_bytes().replace(b"'label'", b"'other'"))
    cli("verify", "rows").failed("has other columns", status=1)
    second.write_bytes(second.read_bytes().replace(b"'other'", b"'label'"))
    first.write_bytes(first.read_bytes()[:-1])
    cli("verify", "rows").failed(first.name, "expected", status=1)
    Path("rows/.shards.json").write_text('{"format": "asyncio_tensors.shards", "version": 4}')
    cli("info", "rows").failed("version 4")


def test_a_shard_is_no_target_for_its_own_folder(cli):
    fill({"label": COLUMNS["label"]})
    cli("convert", "rows", "rows/00000000.rows.npy").failed("one of the source's own files")
    assert "read 1 tensor, 400 B" in cli("verify", "rows").succeeded().out


def test_serve_refuses_columns_that_its_folder_does_not_have(cli):
    fill({"label": COLUMNS["label"]})
    for column in ("label:float32", "label:int64:2", "other:int64"):
        cli("serve", "rows", "--port", "0", "--column", column).failed("--column does not fit")
