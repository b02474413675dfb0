"""Folders of torch.distributed.checkpoint's own writer, read with no torch."""

import json
import shutil
import tracemalloc
from pathlib import Path

import anyio
import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._engine import tensors as engine
from asyncio_tensors._reading import distributed, tiles
from trials.fuzz.distributed import Folder, chunk_file
from trials.model_files import Opcodes, called, inline, tensor, torch_zip

from ..cli.conftest import cli, tiny_pieces  # noqa: F401
from ..io.remote.conftest import isolated, server  # noqa: F401
from ..support.children import run_child

SAMPLE = Path(__file__).with_name("stock_fsdp2")
"""FSDP2 on two ranks of torch 2.13, from tests/models/stock_ranks.py."""
WHOLE = np.arange(40 * 30, dtype="f4").reshape(40, 30)
CUTS = {"rows": [[7, 20, 40]], "columns": [[], [1, 16]], "both": [[13], [20]]}


def assert_is_the_sample(found):
    with np.load(SAMPLE / "expected.npz") as expected:
        assert found.keys() == set(expected)
        for name, array in found.items():
            assert array.dtype == (ml_dtypes.bfloat16 if name == "columns" else np.float32)
            np.testing.assert_array_equal(array.astype("f4"), expected[name], strict=True)


def saved(folder, array=WHOLE, edges=CUTS["rows"], **options):
    (built := Folder()).tensor(("m", "w"), array, edges, **options)
    built.tensor(("b",), np.arange(3, dtype="i2"))
    return built.write(folder / "step")


def expanded(part):
    return torch_zip(tensor("0", WHOLE[0], part.shape, (0, 0)), {"0": WHOLE[0]})


def flip(step, values):
    """Damage the stored bytes of these values."""
    [path] = [each for each in step.glob("*.distcp") if values.tobytes() in each.read_bytes()]
    data = bytearray(path.read_bytes())
    data[data.index(values.tobytes())] ^= 1
    path.write_bytes(data)


@pytest.fixture
def large_chunks(monkeypatch):
    """Chunks of a few KB are then treated as those of gigabytes are."""
    monkeypatch.setattr(engine, "_VERIFIED_BYTES", 0)
    monkeypatch.setattr(engine, "_SLAB_BYTES", 256)
    monkeypatch.setattr(tiles, "_BAND_BYTES", 256)


def test_the_sample_converts_to_safetensors_with_no_torch(tmp_path):
    code = """
    sys.modules["torch"] = None
    from asyncio_tensors._cli import main
    print(main(["convert", *sys.argv[1:]]), main(["diff", *sys.argv[1:]]))
    """
    target = tmp_path / "a.safetensors"
    assert run_child(code, SAMPLE / "step", target).endswith("0 0")
    assert_is_the_sample(at.sync.load_dict(target))
    with at.sync.open_archive(target) as archive:
        assert archive.metadata["epoch"] == "3"
        assert archive.metadata["optimizer/param_groups/0/betas"] == "[0.9, 0.999]"


@pytest.mark.anyio
async def test_the_sample_opens_in_every_reader():
    found = await at.load_dict(SAMPLE / "step")
    async with at.open_reader(SAMPLE / "step") as reader:
        given = {name: array async for name, array in reader}
    async with at.open_archive(SAMPLE / "step" / ".metadata", format="torch") as archive:
        read = {name: await archive.read(name) for name in archive.specs}
    for each in found, given, read:
        await anyio.to_thread.run_sync(assert_is_the_sample, each)


def test_the_commands_read_the_sample(cli):  # noqa: F811
    about = json.loads(cli("info", "--json", SAMPLE / "step").succeeded().out)
    assert (about["format"], about["parameters"], about["unreadable"]) == ("torch", 116, [])
    assert "18 tensors, 408 B; every checksum" in cli("verify", SAMPLE / "step").succeeded().out
    cli("info", SAMPLE / "step" / "__0_0.distcp").failed("give a .distcp's folder")


def test_from_a_server(server):  # noqa: F811
    for path in (SAMPLE / "step").iterdir():
        server.put(f"step/{path.name}", path.read_bytes())
    assert_is_the_sample(at.sync.load_dict(server.url("step/")))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("cut", CUTS)
def test_regions_across_chunks(tmp_path, large_chunks, cut, order):
    step = saved(tmp_path, WHOLE.copy(order), CUTS[cut])
    regions = np.s_[...], np.s_[5:23, 14:22], np.s_[::-9, 29::-14], np.s_[19], np.s_[[39, 0, 7]]
    with at.sync.open_archive(step) as archive:
        for region in regions:
            np.testing.assert_array_equal(archive.read("m/w", region=region), WHOLE[region])
    found = at.sync.load(step, "m/w", dtype="f8", device="cpu:0")
    np.testing.assert_array_equal(np.from_dlpack(found), WHOLE.astype("f8"), strict=True)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("cut", CUTS)
def test_a_chunk_that_is_read_in_parts_is_verified(tmp_path, large_chunks, cli, cut, order):  # noqa: F811
    step = saved(tmp_path, WHOLE.copy(order), CUTS[cut])
    cli("verify", step).succeeded()
    flip(step, WHOLE[25, 22])
    with at.sync.open_archive(step) as archive:
        for _ in range(2):
            with pytest.raises(at.ChecksumError, match="m/w@"):
                archive.read("m/w")
        assert archive.read("b").tolist() == [0, 1, 2]
    cli("verify", step).failed("m/w@", "CRC-32", status=1)


def test_memory_and_reading_do_not_grow_with_a_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "_VERIFIED_BYTES", 1 << 20)
    monkeypatch.setattr(engine, "_SLAB_BYTES", 1 << 20)
    monkeypatch.setattr(tiles, "_BAND_BYTES", 1 << 20)
    monkeypatch.setattr(tiles, "BlobReader", None)  # no second pass for the checksums
    whole = np.arange(4 << 20, dtype="f4").reshape(4096, 1024)
    step, out = saved(tmp_path, whole, [[], [500]]), np.empty_like(whole)
    tracemalloc.start()
    try:
        at.sync.load(step, "m/w", out=out)
        sparse = at.sync.load(step, "m/w", region=np.s_[::1000])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < whole.nbytes / 3
    assert np.array_equal(out, whole)
    assert np.array_equal(sparse, whole[::1000])


def test_only_the_headers_of_chunks_that_are_wanted_are_parsed(tmp_path, monkeypatch):
    parsed, parse = [], distributed.SavedRange
    monkeypatch.setattr(distributed, "SavedRange", type("Spy", (parse,), {}))
    distributed.SavedRange.parse = lambda self, *a: parsed.append(1) or parse.parse(self, *a)
    with at.sync.open_archive(saved(tmp_path, edges=[range(1, 40)])) as archive:
        assert len(parsed) == 2
        archive.read("m/w", region=np.s_[10:13])
        assert len(parsed) == 5
        assert np.array_equal(archive.read("m/w"), WHOLE)
        assert len(parsed) == 41


def test_what_other_values_hold(tmp_path):
    built, ones = Folder(), np.ones(2, "f4")
    built.value(("rng",), torch_zip(inline(("MT", np.arange(3), 7)), {}))
    built.value(("pair", 0), torch_zip((tensor("0", ones), None), {"0": ones}))
    built.value(("call",), torch_zip(called("os", "mkdir", str(tmp_path / "made")), {}))
    built.value(("empty",), torch_zip([], {}))
    with at.sync.open_archive(step := built.write(tmp_path / "step")) as archive:
        assert {n: archive.read(n).tolist() for n in archive.specs} == {
            "rng/1": [0, 1, 2],
            "pair/0/0": [1, 1],
        }
        assert archive.metadata == {"rng/0": "MT", "rng/2": "7", "pair/0/1": "null", "empty": "[]"}
    assert at.sync.load(step, "pair/0/0").tolist() == [1, 1]
    assert not (tmp_path / "made").exists()


def test_names_that_would_collide_are_torchs_own(tmp_path):
    built = Folder()
    built.tensor(("a/b",), WHOLE[0])
    built.tensor(("a", "b"), WHOLE[1])
    found = at.sync.load_dict(built.write(tmp_path))
    assert {name: each[0] for name, each in found.items()} == {"a/b": 0, "a.b": 30}


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"boxes": [np.s_[0:20, 0:30]]}, "do not cover"),
        ({"boxes": [np.s_[0:20, 0:30], np.s_[19:39, 0:30]]}, "do not cover"),
        ({"transform_descriptors": ["stream.zstd/1"]}, "extension 'stream.zstd/1'"),
        ({"encode": lambda part: chunk_file(part.T)}, r"should be float32 \(7, 30\).*\(30, 7\)"),
        ({"encode": lambda part: torch_zip(1, {})}, "has no tensor there"),
        ({"encode": lambda part: bytes(len(chunk_file(part)))}, "overwritten.*torch.save"),
        ({"encode": lambda part: chunk_file(part) * 2}, "overwritten.*back to back"),
        ({"encode": expanded}, "fewer"),
    ],
)
def test_a_tensor_that_cannot_be_whole_is_unreadable_and_the_rest_load(tmp_path, options, why):
    step = saved(tmp_path, **options)
    with pytest.raises(at.FormatError, match=f"'m/w' .*{why}"):
        at.sync.load_dict(step)
    assert list(at.sync.load_dict(step, skip_unreadable=True)) == ["b"]


def test_a_later_chunk_that_was_overwritten(tmp_path):
    step = saved(tmp_path, encode=lambda part: chunk_file(part.T if len(part) == 20 else part))
    with pytest.raises(at.FormatError, match=r"'m/w@\[20, 0\]' should be.*__2_0.distcp"):
        at.sync.load_dict(step)


def test_a_damaged_value_is_not_passed_over(tmp_path):
    step = shutil.copytree(SAMPLE / "step", tmp_path / "step")
    flip(step, np.array(0.999, ">f8"))
    with pytest.raises(at.FormatError, match=r"betas' is damaged.*CRC-32"):
        at.sync.load_dict(step)
    assert_is_the_sample(at.sync.load_dict(step, skip_unreadable=True))


def test_files_that_are_cut_short_or_missing(tmp_path):
    path = (step := saved(tmp_path)) / "__1_0.distcp"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(at.TruncatedError, match=r"__1_0.distcp.*expected.*did not finish"):
        at.sync.load_dict(step)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"'__1_0.distcp', which is missing"):
        at.sync.load_dict(step)
    assert at.sync.load(step, "b").tolist() == [0, 1, 2]
    (step / ".metadata").write_bytes((step / ".metadata").read_bytes()[:-9])
    with pytest.raises(at.TruncatedError, match=r"torch.distributed.checkpoint.*cut short"):
        at.sync.load_dict(step)
    (step / ".metadata").unlink()
    with pytest.raises(at.FormatError, match=r"has no \.metadata: its save did not finish"):
        at.sync.load_dict(step)


def test_metadata_is_bounded_and_stays_in_its_folder(tmp_path):
    with pytest.raises(at.FormatError, match="outside"):
        at.sync.load_dict(saved(tmp_path, relative_path="../__0_0.distcp"))
    with pytest.raises(at.TruncatedError):  # ranges that share their bytes
        at.sync.load_dict(saved(tmp_path, relative_path="__0_0.distcp", offset=0))
    for limit in {"max_tensors": 1}, {"max_header_bytes": 1000}:
        with pytest.raises(at.LimitError, match=f"metadata.*{next(iter(limit))}"):
            at.sync.load_dict(saved(tmp_path), limits=at.Limits(**limit))
    (built := Folder()).tensor(("w",), WHOLE[:0], [[0] * 99])
    built.described["w"] = Opcodes(built.described["w"] + b"q\0")
    built.described |= {str(number): Opcodes(b"h\0") for number in range(99)}
    with pytest.raises(at.FormatError, match="same chunks too many times"):
        at.sync.load_dict(built.write(tmp_path / "repeats"))
