import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._core import jsonscan
from asyncio_tensors._reading import sharded

from ..support.arrays import assert_all_same, assert_same, noise
from ..support.cancelling import every_way
from ..support.peers import open_under

pytestmark = pytest.mark.anyio

INDEX = "model.safetensors.index.json"
USUAL = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


def weights(seed):
    return {f"w{index}": noise(size, "f4", seed) for index, size in enumerate([10, 15, 100, 20])}


def write_index(folder, weight_map, encoding="utf-8"):
    index = {"metadata": {"total_size": 0}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=1), encoding)


@pytest.fixture
def folder(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(3)}, tmp_path / "A")
    safetensors.numpy.save_file({"w": np.zeros(3), "x": np.arange(4)}, tmp_path / "B")
    write_index(tmp_path, {"x": "B", "w": "A"})
    return tmp_path


EXPECTED = {"x": np.arange(4), "w": np.ones(3)}


async def test_the_index_decides_which_shard_gives_a_tensor(folder):
    for source in (folder, folder / INDEX):
        assert_all_same(await at.load_dict(source), EXPECTED)
        assert_same(await at.load(source, "w", region=np.s_[1:]), np.ones(2))
        async with at.open_archive(source) as archive:
            assert list(archive.specs) == ["x", "w"]
        async with at.open_reader(source) as reader:
            assert [name async for name, _ in reader] == ["w", "x"]
    assert open_under(folder) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_an_index_saved_by_windows(folder, encoding):
    write_index(folder, {"x": "./B", "w": ".\\A"}, encoding)
    assert_all_same(await at.load_dict(folder), EXPECTED)


@pytest.mark.parametrize("kept", range(1, 7))
def test_a_number_at_the_edge_of_the_parsers_window(folder, kept):
    opening = '{"metadata": {"scale":'.ljust(jsonscan._WINDOW - kept)
    (folder / INDEX).write_text(opening + '1.5e-3}, "weight_map": {"x": "B", "w": "A"}}')
    assert_all_same(at.sync.load_dict(folder), EXPECTED)


async def test_a_missing_shard_is_named_and_blocks_no_other(folder):
    (folder / "A").unlink()
    with pytest.raises(FileNotFoundError, match="shard 'A'"):
        await at.load_dict(folder)
    assert_same(await at.load(folder, "x"), np.arange(4))
    assert open_under(folder) == []


@pytest.mark.parametrize("shard", ["../A", "sub/../../A", "..\\A", "{}/A", "C:\\A", "", 3, ["A"]])
async def test_an_index_cannot_point_outside_its_folder(folder, shard):
    (folder / "inner").mkdir()
    write_index(folder / "inner", {"w": shard.format(folder) if isinstance(shard, str) else shard})
    with pytest.raises(at.FormatError, match=r"outside|not a string"):
        await at.load_dict(folder / "inner")


async def test_a_cache_of_symbolic_links_is_read(folder):
    (snapshot := folder / "snapshot").mkdir()
    for name in ("A", "B", INDEX):
        (folder / name).rename(folder / f"blob-{name}")
        (snapshot / name).symlink_to(f"../blob-{name}")
    assert_all_same(await at.load_dict(snapshot), EXPECTED)


async def test_other_faults_are_named(folder):
    write_index(folder, {"x": "A"})
    with pytest.raises(at.FormatError, match="'x' is not in the shard 'A'"):
        await at.load(folder, "x")
    (folder / "A").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(at.FormatError, match=r"/A'.*Git LFS"):
        await at.load_dict(folder)
    (folder / INDEX).write_text('{"architectures": ["GPT2"]}')
    with pytest.raises(at.FormatError, match="no shard index"):
        await at.load_dict(folder)


async def test_a_folder_with_one_file_or_only_some_shards(tmp_path):
    await at.save(tmp_path / USUAL[0], EXPECTED)
    with pytest.raises(IsADirectoryError, match=USUAL[0]):
        await at.load_dict(tmp_path)
    (tmp_path / USUAL[0]).rename(tmp_path / "adapter.safetensors")
    assert_all_same(await at.load_dict(tmp_path), EXPECTED)


@pytest.mark.parametrize(
    ("sharded", "single"),
    [
        ("model.safetensors", "model.safetensors"),
        ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors"),
        ("model.safetensors.index.fp16.json", "model.fp16.safetensors"),
    ],
)
async def test_one_file_takes_the_place_of_its_own_shards(sharded, single, tmp_path):
    await at.save(tmp_path / sharded, weights(0), max_shard_bytes=100)
    await at.save(tmp_path / single, weights(1))
    assert os.listdir(tmp_path) == [single]
    assert_all_same(await at.load_dict(tmp_path), weights(1))


def test_one_file_leaves_other_checkpoints_and_shards_with_no_index(tmp_path):
    at.sync.save(tmp_path / "model.fp16.safetensors", weights(0), max_shard_bytes=100)
    at.sync.save(tmp_path / USUAL[0], weights(0))
    before = os.listdir(tmp_path)
    at.sync.save(tmp_path / "model.safetensors", weights(1))
    assert sorted(os.listdir(tmp_path)) == sorted([*before, "model.safetensors"])


def test_a_file_that_the_index_lists_is_only_a_shard(tmp_path):
    at.sync.save(tmp_path, weights(0), max_shard_bytes=100)
    write_index(tmp_path, {"w0": "model.safetensors", "w2": USUAL[1]})
    at.sync.save(tmp_path / "model.safetensors", {"w0": weights(1)["w0"]})
    assert_all_same(at.sync.load_dict(tmp_path), {"w0": weights(1)["w0"], "w2": weights(0)["w2"]})


def test_one_file_that_another_program_saved_over_shards_wins(tmp_path):
    at.sync.save(tmp_path, weights(0), max_shard_bytes=100)
    safetensors.numpy.save_file(weights(1), tmp_path / "model.safetensors")
    assert_all_same(at.sync.load_dict(tmp_path), weights(1))


def test_shards_under_one_index_name_replace_those_under_the_other(tmp_path):
    at.sync.save(tmp_path / "model.safetensors.index.fp16.json", weights(0), max_shard_bytes=1)
    at.sync.save(tmp_path / "model.fp16.safetensors", weights(1), max_shard_bytes=1000)
    names = ["model.fp16-00001-of-00001.safetensors", "model.fp16.safetensors.index.json"]
    assert sorted(os.listdir(tmp_path)) == names


@pytest.mark.parametrize(("first", "then"), [(100, None), (None, 100)])
def test_an_old_entry_that_cannot_be_removed_is_an_error(first, then, tmp_path, monkeypatch):
    def unlink(path, real=os.unlink):
        if os.path.basename(path) in (INDEX, "model.safetensors"):
            raise PermissionError(1, "Operation not permitted", path)
        real(path)

    at.sync.save(target := tmp_path / "model.safetensors", weights(0), max_shard_bytes=first)
    monkeypatch.setattr(os, "unlink", unlink)
    with pytest.raises(PermissionError, match="may still give the old weights"):
        at.sync.save(target, weights(1), max_shard_bytes=then)
    assert_all_same(stock_reads(tmp_path), weights(0 if first else 1))


def test_one_file_does_not_remove_the_shards_of_a_save_that_is_running(tmp_path):
    at.sync.save(tmp_path, weights(0), max_shard_bytes=100)
    specs = [at.TensorSpec(name, array.dtype, array.shape) for name, array in weights(1).items()]
    with at.sync.open_writer(tmp_path, specs=specs, max_shard_bytes=100) as writer:
        for array in weights(1).values():
            writer.write(array)
        with pytest.raises(BlockingIOError, match="Another writer"):
            at.sync.save(tmp_path / "model.safetensors", weights(2))
    assert_all_same(at.sync.load_dict(tmp_path), weights(1))


@every_way
async def test_a_cancelled_save_of_one_file_leaves_it_or_the_shards(canceller, tmp_path):
    for step in canceller.steps():
        await at.save(tmp_path, weights(0), max_shard_bytes=100, durable=False)
        await canceller.cancels(step, lambda: at.save(tmp_path / "model.safetensors", weights(1)))
        assert sorted(os.listdir(tmp_path)) in ([*USUAL, INDEX], ["model.safetensors"])
        assert open_under(tmp_path) == []


def stock_reads(folder):
    index = json.loads((folder / INDEX).read_text())
    files = index["weight_map"]
    found = {name: safetensors.numpy.load_file(folder / file)[name] for name, file in files.items()}
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in found.values())
    return found


async def test_shards_are_written_in_hugging_faces_layout(tmp_path):
    folder = tmp_path / "new" / "model"
    await at.save(folder, weights(1), max_shard_bytes=100, checksum=True, durable=True)
    assert sorted(os.listdir(folder)) == [*USUAL, INDEX]
    assert_all_same(stock_reads(folder), weights(1))
    assert_all_same(await at.load_dict(folder), weights(1))
    with safetensors.safe_open(folder / USUAL[0], "numpy") as file:
        assert (file.keys(), file.metadata()["format"]) == (["w0", "w1"], "pt")


def test_hugging_faces_own_loader_reads_them(tmp_path):
    torch, hub = pytest.importorskip("torch"), pytest.importorskip("huggingface_hub")
    saved, loaded = torch.nn.Linear(8, 4), torch.nn.Linear(8, 4)
    at.sync.save(tmp_path, saved.state_dict(), max_shard_bytes=100)
    hub.load_torch_model(loaded, tmp_path, strict=True)
    assert torch.equal(loaded.weight, saved.weight)
    saved.reset_parameters()
    at.sync.save(tmp_path / "model.safetensors", saved.state_dict())
    hub.load_torch_model(loaded, tmp_path, strict=True)  # it prefers an index
    assert torch.equal(loaded.weight, saved.weight)


async def test_saving_again_replaces_the_checkpoint_and_nothing_else(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    await at.save(tmp_path / "model.safetensors", weights(0))
    await at.save(tmp_path, weights(1), max_shard_bytes=1)
    await at.save(tmp_path, weights(2), max_shard_bytes=100)
    specs = [at.TensorSpec(name, array.dtype, array.shape) for name, array in weights(3).items()]
    async with at.open_writer(tmp_path / INDEX, specs=specs, max_shard_bytes=100) as writer:
        for array in weights(3).values():
            await writer.write(array)
            assert_all_same(stock_reads(tmp_path), weights(2))
        with pytest.raises(BlockingIOError, match="Another writer"):
            await at.save(tmp_path, weights(4), max_shard_bytes=100)
    assert sorted(os.listdir(tmp_path)) == ["config.json", *USUAL, INDEX]
    assert_all_same(stock_reads(tmp_path), weights(3))


async def test_a_save_keeps_a_checkpoint_with_a_date_in_its_name(tmp_path):
    await at.save(tmp_path / "model.20240101.safetensors", weights(0), max_shard_bytes=100)
    await at.save(tmp_path, weights(1), max_shard_bytes=100)
    dated = await at.load_dict(tmp_path / "model.20240101.safetensors.index.json")
    assert_all_same(dated, weights(0))


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize("size", [None, 100, 1000])
def test_a_save_into_a_folder_of_links_leaves_the_original(link, atomic, size, tmp_path):
    at.sync.save(base := tmp_path / "base", weights(0), max_shard_bytes=100)
    (tuned := tmp_path / "tuned").mkdir()
    for path in base.iterdir():
        link(path, tuned / path.name)
    at.sync.save(tuned / "model.safetensors", weights(1), max_shard_bytes=size, atomic=atomic)
    assert_all_same(stock_reads(base), weights(0))
    assert_all_same(at.sync.load_dict(tuned), weights(1))


@pytest.mark.parametrize("keep", [os.rename, shutil.copy])
@pytest.mark.parametrize("size", [None, 100, 1000])
def test_the_shards_of_another_index_are_spared(keep, size, tmp_path):
    at.sync.save(tmp_path, weights(0), max_shard_bytes=100)
    keep(tmp_path / INDEX, best := tmp_path / "best.safetensors.index.json")
    for seed in 1, 2:
        at.sync.save(tmp_path / "model.safetensors", weights(seed), max_shard_bytes=size)
        assert_all_same(at.sync.load_dict(best), weights(0))
        assert_all_same(at.sync.load_dict(tmp_path), weights(seed))
    assert len(os.listdir(tmp_path)) == 4 + {None: 1, 100: 4, 1000: 2}[size]


def test_a_link_to_the_index_follows_a_save(tmp_path):
    at.sync.save(tmp_path, weights(0), max_shard_bytes=100)
    (latest := tmp_path / "latest.index.json").symlink_to(INDEX)
    at.sync.save(tmp_path, weights(1), max_shard_bytes=100)
    assert sorted(os.listdir(tmp_path)) == [latest.name, *USUAL, INDEX]
    assert_all_same(at.sync.load_dict(latest), weights(1))


def test_shards_do_not_replace_a_single_file_that_another_index_lists(tmp_path):
    at.sync.save(tmp_path / "model.safetensors", weights(0))
    write_index(tmp_path, dict.fromkeys(weights(0), "model.safetensors"))
    os.rename(tmp_path / INDEX, best := tmp_path / "best.safetensors.index.json")
    with pytest.raises(ValueError, match=f"which '{best.name}' lists"):
        at.sync.save(tmp_path, weights(1), max_shard_bytes=100)
    assert sorted(os.listdir(tmp_path)) == [best.name, "model.safetensors"]


def test_a_save_that_a_steps_manifest_would_hide_is_refused(tmp_path):
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, weights(0))
    before = sorted(os.listdir(step := tmp_path / "step-00000001"))
    for target, size in (step, 100), (step / "model.safetensors", None):
        with pytest.raises(ValueError, match="is a checkpoint's step"):
            at.sync.save(target, weights(1), max_shard_bytes=size)
    assert sorted(os.listdir(step)) == before
    at.sync.save(step / "ema.safetensors", weights(1), max_shard_bytes=100)
    assert_all_same(at.sync.load_dict(step / "ema.safetensors.index.json"), weights(1))


async def test_shards_that_a_log_would_hide_are_refused(tmp_path):
    async with ingest.ShardWriter(tmp_path) as log:
        await log({"x": np.arange(3)})
    with pytest.raises(ValueError, match="holds a log"):
        await at.save(tmp_path, weights(0), max_shard_bytes=100)


async def test_two_checkpoints_are_saved_to_one_folder_at_once(tmp_path):
    specs = [at.TensorSpec("x", "f8", 1)]
    async with at.open_writer(
        tmp_path / "adam.safetensors", specs=specs, max_shard_bytes=1
    ) as adam:
        await adam.write(np.ones(1))
        await at.save(tmp_path, weights(0), max_shard_bytes=100)
    assert_all_same(stock_reads(tmp_path), weights(0))
    assert_same(await at.load(tmp_path / "adam.safetensors.index.json"), np.ones(1))


@every_way
async def test_a_cancelled_save_leaves_one_whole_version(canceller, tmp_path):
    await at.save(tmp_path, weights(0), max_shard_bytes=100)
    old = 0
    for step in canceller.steps():
        new = weights(step + 1)
        await canceller.cancels(step, lambda new=new: at.save(tmp_path, new, max_shard_bytes=100))
        found = stock_reads(tmp_path)
        old = step + 1 if found["w0"].tobytes() == new["w0"].tobytes() else old
        assert_all_same(found, weights(old))
        assert (sorted(os.listdir(tmp_path)), open_under(tmp_path)) == ([*USUAL, INDEX], [])


async def test_a_checkpoint_replaced_between_its_shards_is_not_mixed(tmp_path, monkeypatch):
    await at.save(tmp_path, weights(0), max_shard_bytes=100)
    open_shard = sharded._open_shard

    async def replace_after_the_first(*arguments):
        if USUAL[1] in arguments:
            at.sync.save(tmp_path, weights(1), max_shard_bytes=100)
        return await open_shard(*arguments)

    monkeypatch.setattr(sharded, "_OPEN_AT_ONCE", 1)
    monkeypatch.setattr(sharded, "_open_shard", replace_after_the_first)
    with pytest.raises(at.SourceChangedError):
        await at.load_dict(tmp_path)
