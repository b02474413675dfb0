"""GPT-2's checkpoint, beside every loader that is installed. Each result is in owned memory."""

import importlib.util
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

import asyncio_tensors as at

from .harness import LIMIT, OURS, Bench, Contender, evict
from .limits import parallel_read


def _safetensors_torch(path: Path, tensors: dict) -> Contender:
    import safetensors.torch

    # Its tensors are views of a mapping until they are cloned.
    return lambda: {name: t.clone() for name, t in safetensors.torch.load_file(path).items()}


def _tensorstore(path: Path, tensors: dict) -> Contender:
    import tensorstore as ts

    def spec(name: str) -> dict:
        return {"driver": "zarr", "kvstore": {"driver": "file", "path": f"{path}.zarr/{name}"}}

    for name, array in tensors.items():
        metadata = {"compressor": None, "chunks": array.shape, "shape": array.shape}
        new = ts.open({**spec(name), "metadata": metadata}, dtype=array.dtype, create=True)
        new.result().write(array).result()

    def load() -> dict:
        context = ts.Context()
        opening = {name: ts.open(spec(name), read=True, context=context) for name in tensors}
        reading = {name: store.result().read() for name, store in opening.items()}
        return {name: future.result() for name, future in reading.items()}

    return load


def _tensorizer(path: Path, tensors: dict) -> Contender:
    import torch
    from tensorizer import TensorDeserializer, TensorSerializer

    serializer = TensorSerializer(f"{path}.tensors")
    serializer.write_state_dict({name: torch.from_numpy(array) for name, array in tensors.items()})
    serializer.close()

    def load() -> dict:
        with TensorDeserializer(f"{path}.tensors", device="cpu", num_readers=2) as reader:
            return {name: tensor.detach() for name, tensor in reader.items()}

    return load


def _fastsafetensors(path: Path, tensors: dict) -> Contender:
    from fastsafetensors import fastsafe_open

    def load() -> dict:
        with fastsafe_open([str(path)], nogds=True, device="cpu") as file:
            return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118

    return load


def _runai(path: Path, tensors: dict) -> Contender:
    from runai_model_streamer import SafetensorsStreamer

    def load() -> dict:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(str(path))
            return {name: tensor.clone() for name, tensor in streamer.get_tensors()}

    return load


PEERS = {
    "safetensors.torch + clone": ("torch", _safetensors_torch),
    "TensorStore": ("tensorstore", _tensorstore),
    "tensorizer": ("tensorizer", _tensorizer),
    "fastsafetensors": ("fastsafetensors", _fastsafetensors),
    "Run:ai Model Streamer": ("runai_model_streamer", _runai),
}


def fetch(bench: Bench) -> Path:
    """GPT-2's file in the run's folder; for a dry run, a small stand-in."""
    path = bench.folder / "model.safetensors"
    if bench.scale < 1:
        rng = np.random.default_rng(0)
        tensors = {f"w{i}": rng.random((256, 512), np.float32) for i in range(8)}
        safetensors.numpy.save_file(tensors, path)
    else:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download("openai-community/gpt2", "model.safetensors"), path)
    return path


async def run(bench: Bench) -> None:
    path = fetch(bench)
    tensors = safetensors.numpy.load_file(path)
    contenders = {
        OURS: lambda: at.load_dict(path),
        "safetensors.numpy": lambda: safetensors.numpy.load_file(path),
    }
    for name, (module, prepare) in PEERS.items():
        if importlib.util.find_spec(module) is None:
            print(f"{name} is not installed")
        else:
            contenders[name] = prepare(path, tensors)
    contenders[LIMIT + "parallel read"] = lambda: parallel_read(path)
    files = [file for file in bench.folder.rglob("*") if file.is_file()]
    evict(files)

    def check(got: dict) -> bool:
        return got.keys() == tensors.keys() and all(
            np.array_equal(np.asarray(got[name]), array) for name, array in tensors.items()
        )

    for state, target, before in (("warm", 2.5, None), ("cold", 1.1, lambda: evict(files))):
        await bench.compare(
            f"GPT-2 checkpoint, 548 MB, {state}",
            contenders,
            check=check,
            nbytes=path.stat().st_size,
            target=target,
            before=before,
        )
    await bench.compare(
        "GPT-2 checkpoint, 548 MB, warm, with no trimming of the heap",
        {name: contenders[name] for name in (OURS, "safetensors.numpy")},
        check=check,
        nbytes=path.stat().st_size,
        target=4,
        trim=False,
    )
