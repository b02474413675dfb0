"""GPT-2 with a cast, as a torch file and in slices, and the opening of a GGUF file."""

import importlib.util
from functools import partial
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import safetensors.numpy

import asyncio_tensors as at
from trials import memory

from .checkpoint import fetch
from .harness import MIB, OURS, Bench, settle

RANKS = 8


def _same(expected: dict):
    def bits(array) -> np.ndarray:
        if not isinstance(array, np.ndarray):
            import torch

            array = array.view(torch.uint8).numpy()
        return array.view(np.uint8)

    return lambda got: (
        got.keys() == expected.keys()
        and all(np.array_equal(bits(got[name]), bits(array)) for name, array in expected.items())
    )


def _bytes_read() -> int:
    """By all the threads of this process, as the kernel counts them."""
    return int(Path("/proc/self/io").read_text().split()[1])


async def _slices(bench: Bench, path: Path, tensors: dict) -> None:
    before = _bytes_read()
    for rank in range(RANKS):
        regions = {
            name: slice(len(array) * rank // RANKS, len(array) * (rank + 1) // RANKS)
            for name, array in tensors.items()
        }
        got = await at.load_dict(path, regions=regions)
        assert _same({name: array[regions[name]] for name, array in tensors.items()})(got)
    ratio = (_bytes_read() - before) / path.stat().st_size
    bench.note("GPT-2: bytes read for eight ranks' row slices", ratio, " times the file", most=1.1)


async def _peak(bench: Bench, path: Path) -> None:
    settle(0)
    memory.reset_peak()
    before = memory.peak()
    async with at.ProactorPool() as pool:  # whose staging ring counts too
        got = await at.load_dict(path, dtype="bfloat16", pool=pool)
    beyond = memory.peak() - before - 1.05 * sum(array.nbytes for array in got.values())
    bench.note(
        "GPT-2 to bfloat16: peak memory beyond 1.05 times the results",
        beyond / MIB,
        " MiB",
        most=64,
    )


async def _gguf(bench: Bench) -> None:
    path, words = bench.folder / "model.gguf", bench.scaled(150_000)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"word{number}" for number in range(words)])
    writer.add_token_types([1] * words)
    for number in range(300):
        writer.add_tensor(f"blk.{number}.weight", np.ones((8, 32), "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    async def names() -> list[str]:
        async with at.open_archive(path) as archive:
            return list(archive.specs)

    await bench.compare(
        "Open a GGUF file with a vocabulary of 150,000",
        {OURS: names, "GGUFReader": lambda: [each.name for each in gguf.GGUFReader(path).tensors]},
        check=lambda got: got == [f"blk.{number}.weight" for number in range(300)],
        target=20,
        rounds=3,
    )


async def _beside_torch(bench: Bench, path: Path, tensors: dict) -> None:
    import safetensors.torch
    import torch

    def theirs(dtype: torch.dtype) -> dict:
        return {name: t.to(dtype) for name, t in safetensors.torch.load_file(path).items()}

    for dtype in "bfloat16", "float16":
        await bench.compare(
            f"GPT-2 from float32 to {dtype}, beside torch",
            {
                OURS: partial(at.load_dict, path, dtype=dtype),
                "safetensors.torch + to": partial(theirs, getattr(torch, dtype)),
            },
            check=_same({name: array.astype(dtype) for name, array in tensors.items()}),
            nbytes=path.stat().st_size,
            target=0.9,
        )
    torch.save(at.to_torch(tensors), saved := bench.folder / "pytorch_model.bin")
    await bench.compare(
        "GPT-2 as a torch file; only we check its CRCs",
        {OURS: lambda: at.load_dict(saved), "torch.load": lambda: torch.load(saved)},
        check=_same(tensors),
        nbytes=saved.stat().st_size,
        target=1.4,
    )


async def run(bench: Bench) -> None:
    path = fetch(bench)
    tensors = safetensors.numpy.load_file(path)

    def in_numpy() -> dict:
        loaded = safetensors.numpy.load_file(path)
        return {name: array.astype(ml_dtypes.bfloat16) for name, array in loaded.items()}

    await bench.compare(
        "GPT-2 from float32 to bfloat16, beside NumPy",
        {
            OURS: lambda: at.load_dict(path, dtype="bfloat16"),
            "safetensors.numpy + astype": in_numpy,
        },
        check=_same(in_numpy()),
        nbytes=path.stat().st_size,
        target=3,
    )
    if Path("/proc/self/io").exists():
        await _peak(bench, path)
        await _slices(bench, path, tensors)
    await _gguf(bench)
    if importlib.util.find_spec("torch") is None:
        print("torch is not installed")
    else:
        await _beside_torch(bench, path, tensors)
