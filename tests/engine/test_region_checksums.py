"""A region is verified if its tensor is small, or if it is all of the tensor."""

import io

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._engine import rows, tensors

from ..support.arrays import assert_same
from ..support.endpoints import cut, iterate
from ..support.peers import on_host_and_device

pytestmark = pytest.mark.anyio

X = np.arange(1000, 1000 + 60 * 50).reshape(60, 50)
PARTS = [np.s_[:2], np.s_[:9, ::-7], np.s_[3, 4], [5, 0, 5], ([2, 1], slice(3)), [0] * 60]
SHUFFLED = np.random.default_rng(0).permutation(60)
WHOLES = [np.s_[::-1, None], SHUFFLED, np.tile(SHUFFLED, 2)]
KINDS = ["safetensors", "npz", "fortran", "deflated", "torch", "torch view"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def saved(kind):
    file = io.BytesIO()
    if kind == "safetensors":
        at.sync.save(file, {"x": X, "y": X[0]}, checksum=True)
    elif kind.startswith("torch"):
        torch = pytest.importorskip("torch")
        x = torch.tensor(np.vstack([X, -X]))[:60] if kind == "torch view" else torch.tensor(X)
        torch.save({"x": x, "y": torch.tensor(X[0])}, file)
    elif kind == "deflated":
        np.savez_compressed(file, x=X, y=X[0])
    else:
        np.savez(file, x=np.asfortranarray(X) if kind == "fortran" else X, y=X[0])
    return file.getvalue()


def damaged(data, kind):
    """Where no region but a whole one looks."""
    if kind == "deflated":
        crc = data[14:18]
        return data.replace(crc, bytes([crc[0] ^ 1]) + crc[1:])
    return data.replace(X[-1, -2].tobytes(), bytes(8))


@pytest.fixture(scope="module", params=KINDS)
def files(request):
    data = saved(request.param)
    return data, damaged(data, request.param)


async def check(files, regions, **options):
    (data, bad), sources = files, [bytes]
    if not data.startswith(b"PK"):  # a zip file needs seeking
        sources.append(lambda data: iterate(cut(data, 5000)))
    for source in sources:
        for region in regions:
            got = await at.load_dict(source(data), regions={"x": region, "y": [1]}, **options)
            assert_same(got["x"], np.asarray(X[region]))
            assert_same(got["y"], X[0, [1]])
            with pytest.raises(at.ChecksumError, match="'x'"):
                await at.load(source(bad), "x", region=region, **options)


@on_host_and_device
async def test_a_region_of_a_small_tensor(files, device):
    await check(files, PARTS + WHOLES, device=device)


@pytest.mark.parametrize("run_bytes", [1, 4000, 1 << 20])
async def test_a_large_tensor_is_verified_by_a_region_that_covers_it(files, run_bytes, monkeypatch):
    monkeypatch.setattr(tensors, "_VERIFIED_BYTES", X.nbytes - 1)
    monkeypatch.setattr(rows, "_RUN_BYTES", run_bytes)
    await check(files, WHOLES)
    for region in PARTS:
        assert_same(await at.load(files[1], "x", region=region), np.asarray(X[region]))


async def test_a_region_is_cast_into_its_out_and_counted_alone():
    out, seen = np.zeros((50, 2), "f4").T, []
    options = {"out": out, "cast": True, "progress": lambda *now: seen.append(now)}
    await at.load(saved("npz"), "x", region=np.s_[4:2:-1], **options)
    assert_same(out, X[4:2:-1].astype("f4"))
    assert seen[-1] == (X[:2].nbytes, X[:2].nbytes)


async def test_an_archive_verifies_a_tensor_once(files, monkeypatch):
    async with at.open_archive(files[0]) as archive:
        assert_same(await archive.read("x", region=1), X[1])
        monkeypatch.setattr(tensors, "_cut_from_whole", None)
        assert_same(await archive.read("x", region=2), X[2])
    monkeypatch.undo()
    async with at.open_archive(files[1]) as archive:
        for _ in range(2):
            with pytest.raises(at.ChecksumError):
                await archive.read("x", region=1)


async def test_a_region_of_a_step(tmp_path):
    async with at.Checkpoints(tmp_path) as checkpoints:
        await checkpoints.save(1, {"x": X})
    [tiles] = tmp_path.rglob("*.safetensors")
    assert_same(await at.load(tiles.parent, "x", region=np.s_[:2]), X[:2])
    tiles.write_bytes(damaged(tiles.read_bytes(), "step"))
    with pytest.raises(at.ChecksumError):
        await at.load(tiles.parent, "x", region=np.s_[:2])
