"""What `torch.save` writes, against `torch.load`."""

import argparse
import collections
import io
import json
import random
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch

import asyncio_tensors as at
from trials import model_files

from ..formats.indexes import index_of

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
NEWER_DTYPES = "uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu"
Pair = collections.namedtuple("Pair", "left right")


def saved(value, *, legacy=False, protocol=2):
    file = io.BytesIO()
    torch.save(value, file, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    return file.getvalue()


def random_tensor(choice, bases, dtypes):
    if not bases or choice.random() < 0.5:
        dtype = getattr(torch, choice.choice(dtypes))
        shape = [choice.choice([0, 1, 2, 3, 5, 8, 8, 40]) for _ in range(choice.randrange(5))]
        base = torch.empty(shape, dtype=dtype)
        raw = np.frombuffer(choice.randbytes(base.nbytes), "u1") & (
            1 if dtype is torch.bool else 255
        )
        base.reshape(-1).view(torch.uint8).copy_(torch.from_numpy(raw))
        bases.append(base)
    tensor = choice.choice(bases)
    for _ in range(choice.randrange(4) * bool(tensor.ndim)):
        axis = choice.randrange(tensor.ndim)
        match choice.randrange(4):
            case 0:
                tensor = tensor.transpose(axis, -1)
            case 1:
                cut = slice(choice.randrange(2), None, choice.randrange(1, 4))
                tensor = tensor[(*[slice(None)] * axis, cut)]
            case 2:
                tensor = tensor.unsqueeze(axis).expand(
                    *tensor.shape[:axis], 3, *tensor.shape[axis:]
                )
            case 3 if tensor.shape[axis] > 2:
                tensor = tensor.unfold(axis, 2, 1)
    return torch.nn.Parameter(tensor, False) if choice.random() < 0.2 else tensor


def random_value(choice, make, depth=0):
    kind = choice.randrange(4 if not depth else 9) if depth < 4 else 8
    if kind > 4:
        return make()
    if kind == 4:
        return choice.choice(
            [None, 3, 10**30, 0.5, "é", b"\xff", {1, 2}, np.float32(2), torch.int8]
        )
    items = [random_value(choice, make, depth + 1) for _ in range(choice.randrange(1, 5))]
    keys = [choice.choice([number, f"layer.{number}", f"é {number}"]) for number in range(4)]
    pairs = zip(keys, items, strict=False)
    return [items, tuple(items), dict(pairs), collections.OrderedDict(enumerate(items))][kind]


def leaves(value, path=()):
    if isinstance(value, torch.Tensor):
        yield "/".join(path), value
    elif isinstance(value, (dict, list, tuple)):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, str(key)))


def described(tensors):
    def values(tensor):
        dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        return dense.reshape(-1).view(torch.uint8).numpy().tobytes()

    return [(name, each.dtype, each.shape, values(each)) for name, each in tensors.items()]


def assert_reads(data, expected):
    assert described(at.to_torch(at.sync.load_dict(data))) == described(expected)


@pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])
@pytest.mark.parametrize("protocol", range(1, 6))
def test_random_saves(legacy, protocol):
    dtypes = (DTYPES if legacy else f"{DTYPES} {NEWER_DTYPES}").split()  # torch cannot load those
    for seed in range(25):
        choice, bases = random.Random(100 * protocol + seed), []
        value = random_value(choice, lambda: random_tensor(choice, bases, dtypes))  # noqa: B023
        data = saved(value, legacy=legacy, protocol=protocol)
        assert_reads(data, dict(leaves(torch.load(io.BytesIO(data), weights_only=False))))


@pytest.mark.parametrize("legacy", [False, True])
def test_a_training_checkpoint(legacy):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(5, 3)).sum().backward()
    optimizer.step()
    state = {
        "model": model.state_dict(),
        "adam": optimizer.state_dict(),
        "rng": torch.get_rng_state(),
    }
    others = {"args": argparse.Namespace(scale=torch.ones(2)), "pair": Pair(3, torch.zeros(1))}
    expected = {**dict(leaves(state)), "args/scale": torch.ones(2), "pair/1": torch.zeros(1)}
    assert_reads(saved(state | others, legacy=legacy), expected)


def test_a_trainers_files_lose_nothing():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    rng = {"python": random.getstate(), "numpy": np.random.get_state()}
    state = {"rng": rng, "adam": optimizer.state_dict(), "schedule": schedule.state_dict()}
    index = index_of(data := saved({**state, "model": model.state_dict(), "dtype": torch.half}))
    assert (index.unreadable, index.skipped) == ({}, [])
    assert at.sync.load(data, "rng/numpy/1").tolist() == rng["numpy"][1].tolist()
    assert index.metadata["adam/param_groups"] == json.dumps(state["adam"]["param_groups"])
    assert index.metadata["dtype"] == "torch.float16"


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rnn = torch.nn.Linear(3, 3), torch.nn.LSTM(3, 3)
        self.last = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
        self.last[1].weight = self.first.weight

    def forward(self, x):
        return self.last(self.rnn(self.first(x))[0]) * 2


def scripted(module):
    torch.jit.save(module, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "save",
    [
        saved,
        lambda model: saved(model, legacy=True),
        lambda model: saved(torch.fx.symbolic_trace(model)),
        lambda model: scripted(torch.jit.script(model)),
        lambda model: scripted(torch.jit.trace(model, torch.ones(2, 3))),
    ],
    ids=["zip", "legacy", "fx", "script", "trace"],
)
def test_a_whole_module_has_the_names_of_its_state_dict(save):
    assert_reads(save(model := Net().eval()), model.state_dict())


def test_what_a_module_holds_besides_its_state_dict():
    model = torch.nn.Linear(2, 2)
    model.register_buffer("cache", torch.ones(3), persistent=False)
    model.mean = torch.zeros(2)
    assert_reads(data := saved(model), {**model.state_dict(), "mean": model.mean})
    assert "'cache', a buffer that is not persistent" in index_of(data).skipped


@pytest.mark.filterwarnings("ignore")
def test_a_frozen_module_has_its_weights_as_constants():
    model = torch.nn.Linear(2, 3).eval()
    data = scripted(torch.jit.freeze(torch.jit.script(model)))
    assert_reads(data, {"CONSTANTS.c0": model.weight, "CONSTANTS.c1": model.bias})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_of_a_tpu(dtype):
    class OnTpu:
        def __reduce__(self):
            values = np.linspace(0, 1, 12, dtype="f4").reshape(3, 4)
            return torch._utils._rebuild_device_tensor_from_numpy, (values, dtype, "xla:0", False)

    data = saved({"w": OnTpu()})
    assert_reads(data, torch.load(io.BytesIO(data), map_location="cpu", weights_only=False))


@pytest.mark.filterwarnings("ignore")
def test_the_first_format_with_parameters_as_they_were_then(tmp_path):
    state = model_files.opcodes((model_files.numbered(6), None, None, True, False))
    parameter = model_files.called("torch.nn.parameter", "Parameter") + state + b"b"
    value = {"mean": model_files.numbered(5), "weight": model_files.Opcodes(parameter)}
    tensors = {5: (1, (2, 3), (1, 2), 1), 6: (2, (2,), (1,), 1)}
    data = model_files.torch_tar(value, {1: np.arange(24, dtype="f4")}, tensors, [(2, 1, 10, 5)])
    (tmp_path / "a.pth").write_bytes(data)
    theirs = torch.load(tmp_path / "a.pth", weights_only=False)
    assert_reads(data, {"mean": theirs["mean"], "weight": torch.tensor([11.0, 12.0])})


def test_the_attributes_of_a_tensor():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.bits, weight.scale, weight.itself = 4, torch.zeros(1), [weight.data]
    assert_reads(data := saved({"w": weight}), {"w": weight, "w/scale": weight.scale})
    assert index_of(data).metadata == {"w/bits": "4"}


def test_a_legacy_header_of_megabytes():
    tensors = {f"{number}": torch.tensor([number]) for number in range(12_000)}
    assert_reads(saved(tensors, legacy=True), tensors)


def test_a_tensor_with_attributes_and_a_file_without_crcs():
    tensor = torch.arange(3)
    tensor.note = "kept by torch"
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        assert_reads(saved(tensor), {"arr_0": tensor})


def test_kinds_that_are_skipped_are_named():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data = saved(
            {
                "sparse": torch.eye(2).to_sparse(),
                "quantized": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
                "lazy": torch.ones(2, dtype=torch.complex64).conj(),
                "meta": torch.ones(2, device="meta"),
                "plain": torch.ones(2),
            }
        )
    with at.sync.open_archive(data) as archive:
        assert list(archive.specs) == ["plain"]
        assert [name in why for name, why in archive.unreadable.items()] == [True] * 4


def test_float4_comes_packed():
    data = saved({"q": torch.arange(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)})
    with at.sync.open_archive(data) as archive:
        assert (archive.packed, archive.read("q").tolist()) == ({"q": "F4"}, [0, 1, 2, 3])


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch lacks it")
def test_float4_keeps_its_type_on_the_way_to_safetensors(tmp_path):
    stored = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    torch.save({"w": stored.view(torch.float4_e2m1fn_x2)}, tmp_path / "w.pt")
    at.sync.save(tmp_path / "w.safetensors", at.sync.load_dict(tmp_path / "w.pt"))
    found = safetensors.torch.load_file(tmp_path / "w.safetensors")["w"]
    assert found.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(found.view(torch.uint8), stored)
