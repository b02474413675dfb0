"""`load_dict(regions=)` and `open_reader(names=)`."""

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import assert_all_same, noise, npy, safetensors
from ..support.endpoints import cut, source_of
from ..support.peers import on_host_and_device

pytestmark = pytest.mark.anyio

TENSORS = {f"arr_{n}": noise((64, width), "f4", n) for n, width in enumerate([9, 9, 9, 3000, 3000])}
REGIONS = {"arr_0": np.s_[8:16], "arr_1": 3, "arr_3": np.s_[:, 100:200], "arr_4": np.s_[::-2, None]}
FILES = {"safetensors": safetensors(TENSORS), "npy": npy(*TENSORS.values())}

each_file = pytest.mark.parametrize("format", FILES)
each_source = pytest.mark.parametrize("kind", ["path", "socket"])


@each_file
@each_source
@on_host_and_device
async def test_regions(format, kind, device, tmp_path):
    out = {"arr_3": np.empty((64, 100), "f4")}
    async with source_of(kind, cut(FILES[format], 50_000), tmp_path) as source:
        loaded = await at.load_dict(source, regions=REGIONS, out=out, device=device)
    assert_all_same(loaded, {name: a[REGIONS.get(name, ...)] for name, a in TENSORS.items()})


@each_file
async def test_a_wrong_region_is_named(format):
    with pytest.raises(KeyError, match="'typo'"):
        await at.load_dict(FILES[format], regions={"typo": 0})
    with pytest.raises(IndexError, match=r"regions\['arr_1'\]: index 64"):
        await at.load_dict(FILES[format], regions={"arr_1": 64})


async def test_eight_ranks_read_the_file_once():
    tensors = {f"w{number}": noise((512, 768), "f4", number) for number in range(12)}

    class Counted:
        size, nbytes = len(data := safetensors(tensors)), 0

        async def read_ranges(self, ranges):
            for offset, view in ranges:
                view[:] = self.data[offset : offset + len(view)]
                self.nbytes += len(view)

    source = Counted()
    for rank in range(8):
        rows = np.s_[64 * rank : 64 * (rank + 1)]
        loaded = await at.load_dict(source, regions=dict.fromkeys(tensors, rows))
        assert_all_same(loaded, {name: array[rows] for name, array in tensors.items()})
    assert source.size <= source.nbytes <= 1.1 * source.size


@each_file
@each_source
@pytest.mark.parametrize("names", [[], ["arr_2", "arr_0"], ["arr_1", "arr_4"], ["arr_3"]], ids=str)
async def test_a_reader_gives_the_named_in_the_files_order(format, kind, names, tmp_path):
    async with (
        source_of(kind, cut(FILES[format], 50_000), tmp_path) as source,
        at.open_reader(source, names=names) as reader,
    ):
        read = {name: array async for name, array in reader}
    assert_all_same(read, {name: TENSORS[name] for name in sorted(names)})


@each_file
async def test_a_reader_names_what_is_not_there(format):
    async with at.open_reader(FILES[format], names=["arr_1", "arr_5"]) as reader:
        with pytest.raises(KeyError, match="'arr_5'"):
            [name async for name, _ in reader]
