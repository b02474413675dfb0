"""`Path("s3://bucket")` is a local folder called "s3:", which nobody means."""

import os
from pathlib import Path

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._cli import main

from .remote.support import SECRET, everything_in

A = {"a": np.ones(2)}
URL = f"http://me:{SECRET}@127.0.0.1:1/run/x.safetensors?signature={SECRET}"


async def enter(manager):
    async with manager:
        pass


async def save_step(path):
    async with at.Checkpoints(path) as checkpoints:
        await checkpoints.save(1, A)


async def log_rows(path):
    async with ingest.ShardWriter(path) as sink:
        await sink(A)


CALLS = {
    "load": at.load,
    "load_dict": at.load_dict,
    "load_many": lambda path: at.load_many([path]),
    "open_reader": lambda path: enter(at.open_reader(path)),
    "open_archive": lambda path: enter(at.open_archive(path)),
    "scan": at.Dataset.scan,
    "FileStream": at.FileStream.open,
    "save": lambda path: at.save(path, A),
    "shards": lambda path: at.save(path, A, max_shard_bytes=1),
    "append": lambda path: enter(at.open_writer(path, append=True)),
    "Checkpoints": save_step,
    "ShardWriter": log_rows,
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("change", [Path, os.path.normpath, os.path.abspath])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
async def test_every_call_refuses_one_and_prints_no_secret(call, change):
    for url in "s3://bucket/run", URL:
        with pytest.raises(ValueError, match="pass the URL as a str") as caught:
            await call(change(url))
        assert SECRET not in everything_in(caught.value)
        assert os.listdir() == []


def test_so_do_a_follower_and_the_commands(capsys):
    with pytest.raises(ValueError, match="pass the URL as a str"):
        ingest.follow(Path(URL))
    assert main(["info", str(Path(URL))])
    printed = capsys.readouterr()
    assert "pass the URL" in printed.err
    assert SECRET not in printed.out + printed.err


def test_a_real_folder_of_that_name_opens_by_its_absolute_path(tmp_path):
    (tmp_path / "s3:").mkdir()
    at.sync.save(tmp_path / "s3:" / "run", A, max_shard_bytes=1)
    assert list(at.sync.load_dict(tmp_path / "s3:" / "run")) == ["a"]
    with pytest.raises(ValueError, match="absolute path"):
        at.sync.load_dict(Path("s3://run"))
