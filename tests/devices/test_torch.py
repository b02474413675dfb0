"""torch tensors as inputs and outs, and results handed to torch."""

import gc
import io
import sys
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at

from .rigs import Foreign, npy, same, values

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.anyio

ROOT = Path(__file__).parents[2]
DTYPES = (
    "bool", "uint8", "int8", "uint16", "int16", "int32", "int64", "float16", "bfloat16", "float32",
    "float64", "complex64", "float8_e4m3fn", "float8_e5m2",
)  # fmt: skip
with warnings.catch_warnings(action="ignore"):  # of a driver that this torch cannot use
    SEES_A_GPU = torch.cuda.is_available()
GPU = pytest.param(
    "cuda:0",
    marks=[
        pytest.mark.gpu,
        pytest.mark.skipif(not SEES_A_GPU, reason="needs a GPU that torch sees"),
    ],
)
anywhere = pytest.mark.parametrize("device", ["cpu", GPU])
on_a_gpu = pytest.mark.parametrize("device", [GPU])


def tensor_of(host, device="cpu"):
    raw = torch.frombuffer(bytearray(host.tobytes()), dtype=torch.uint8)
    return raw.to(device).view(getattr(torch, host.dtype.name)).reshape(host.shape)


def bytes_of(tensor):
    integers = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return integers.cpu().numpy().tobytes()


@anywhere
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Foreign], ids=["tensor", "dlpack"])
async def test_every_dtype_as_an_input_and_as_an_out(pool, device, wrap):
    hosts = {name: values((90, 300), name) for name in DTYPES}
    tensors = {name: wrap(tensor_of(host, device)[::2].T) for name, host in hosts.items()}
    file = io.BytesIO()
    await at.save(file, tensors, pool=pool)
    for name, tensor in safetensors.load(file.getvalue()).items():
        assert tensor.dtype == getattr(torch, name)
        assert bytes_of(tensor) == hosts[name][::2].T.tobytes()
    outs = {name: tensor_of(np.zeros_like(host), device) for name, host in hosts.items()}
    views = {name: wrap(out[::2].T) for name, out in outs.items()}
    await at.load_dict(file.getvalue(), out=views, pool=pool)
    for name, host in hosts.items():
        host[1::2] = np.zeros((), host.dtype)
        assert bytes_of(outs[name]) == host.tobytes()


@anywhere
async def test_big_endian_and_fortran_files_into_a_tensor(pool, device):
    host = np.asfortranarray(values((300, 200), ">i4"))
    out = torch.empty(host.shape, dtype=torch.int32, device=device)
    assert await at.load(npy(host), out=out, pool=pool) is out
    assert same(out.cpu().numpy(), host)


async def test_copies_to_and_from_a_device(rig, pool):
    row = torch.arange(500.0, requires_grad=True)
    array = await at.to_device(row.expand(70, 500), rig.name, pool=pool)
    back = torch.zeros(500, 70)
    await at.copy(back.T, array, pool=pool)
    assert torch.equal(back.T, row.expand(70, 500))
    for odd in (torch.tensor(2.5), torch.empty(0, 3)):
        assert rig.holds(await at.to_device(odd, rig.name, pool=pool), odd.numpy())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.zeros(3, device="meta"), TypeError, "on meta"),
        (lambda: torch.zeros(3).to_sparse(), TypeError, "sparse"),
        (lambda: torch.zeros(3, dtype=torch.complex64).conj(), ValueError, "resolve_conj"),
        (lambda: torch.empty(3, dtype=torch.bits8), TypeError, "NumPy does not know"),
        (lambda: torch.zeros(1).expand(3), ValueError, "broadcast"),
    ],
)
async def test_a_tensor_that_cannot_be_filled(pool, make, error, message):
    with pytest.raises(error, match=message):
        await at.load(npy(values(3)), out=make(), pool=pool)


async def test_autograd_notices_that_an_out_has_changed(pool):
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    await at.load(npy(values(3)), out=weight, pool=pool)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        frozen = torch.ones(3)
    assert same(await at.load(npy(values(3)), out=frozen, pool=pool), values(3))


def network(device, width=40):
    embedding, head = torch.nn.Embedding(500, 40), torch.nn.Linear(40, 500)
    head.weight = embedding.weight
    layers = [embedding, torch.nn.BatchNorm1d(40), torch.nn.Linear(40, width), head]
    return torch.nn.Sequential(*layers).to(device).eval()


@anywhere
async def test_a_model_with_tied_weights_is_filled_in_place(pool, tmp_path, device):
    saved, model, path = network(device), network(device), tmp_path / "model.safetensors"
    saved[1].num_batches_tracked += 5
    safetensors.save_model(saved, str(path))  # it stores one of the two tied names
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    await at.load_dict(path, out=model.state_dict(), pool=pool)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    tokens = torch.arange(8, device=device)
    torch.testing.assert_close(model(tokens), saved(tokens))


@anywhere
async def test_what_is_missing_or_mismatched_is_named_before_any_write(pool, tmp_path, device):
    path, model = tmp_path / "model.safetensors", network(device, width=41)
    await at.save(path, network(device).state_dict(), pool=pool)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"'2\.bias'.*'2\.weight'|'2\.weight'.*'2\.bias'"):
        await at.load_dict(path, out=model.state_dict(), pool=pool)
    extra = {**model.state_dict(), "extra": torch.zeros(1, device=device)}
    with pytest.raises(KeyError, match=r"no tensor 'extra'.*'2\.weight' is float32"):
        await at.load_dict(path, out=extra, pool=pool)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@anywhere
@pytest.mark.parametrize("built_on", ["meta", "cpu", None], ids=["meta", "cpu", "in place"])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
async def test_load_model_puts_the_weights_on_the_device(pool, tmp_path, device, built_on, dtype):
    saved, model, path = network("cpu"), network(built_on or device), tmp_path / "a.safetensors"
    model[3].weight = model[0].weight  # moving to `meta` unties them
    safetensors.save_model(saved, str(path))
    wanted = dtype and ml_dtypes.bfloat16
    await at.load_model(model, path, device=built_on and device, dtype=wanted, pool=pool)
    assert model[3].weight is model[0].weight
    expected = saved.to(device, torch.bfloat16 if dtype else torch.float32).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@anywhere
@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_dcp_saves_from_the_device_and_fills_its_tensors(tmp_path, device):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    state = {"a": torch.randn(700, 300, device=device), "b": torch.arange(5, device=device)}
    state["turned"] = state["a"].bfloat16().T
    dcp.save(state, storage_writer=at.dcp.StorageWriter(tmp_path / "step"))
    out = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    addresses = [tensor.data_ptr() for tensor in out.values()]
    dcp.load(out, storage_reader=at.dcp.StorageReader(tmp_path / "step"))
    assert [tensor.data_ptr() for tensor in out.values()] == addresses
    torch.testing.assert_close(out, state, rtol=0, atol=0)


@on_a_gpu
async def test_torchs_current_stream_is_waited_for(pool, device):
    tensor = torch.zeros(200_000, dtype=torch.uint8, device=device)
    await at.to_device(tensor.fill_(1), None, pool=pool)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(400_000_000)
        assert (await at.to_device(tensor.fill_(7), None, pool=pool) == 7).all()


@pytest.mark.parametrize("device", ["cpu", "pinned", "cpu:0", GPU])
async def test_to_torch_shares_the_memory(pool, device):
    for name in DTYPES:
        host = values((6, 10), name)
        view = (await at.to_device(host, device, pool=pool))[1:, ::2].T
        tensor = at.to_torch({"x": view})["x"]
        assert tensor.data_ptr() == (view.data.ptr if device == "cuda:0" else view.ctypes.data)
        assert (tensor.dtype, tensor.stride()) == (getattr(torch, name), (2, 10))
        assert at.to_torch(tensor) is tensor
        assert [each.data_ptr() for each in at.to_torch([view])] == [tensor.data_ptr()]
        del view
        assert bytes_of(tensor) == host[1:, ::2].T.tobytes()


def test_a_tensor_keeps_pinned_memory_pinned(fake):
    array = at.get_device("pinned").empty((3000, 250), "f4", row_align=512)
    tensor = torch.from_numpy(array)
    assert type(array) is np.ndarray
    assert (tensor.data_ptr(), tensor.stride()) == (array.ctypes.data, (256, 1))
    del array
    gc.collect()
    assert fake.double.pinned[tensor.data_ptr()] >= 3000 * 1024
    assert not at.get_device("pinned")._backend._dropped


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        (np.zeros(3)[::-1], ValueError, "strides"),
        (np.zeros(3, ">f4"), ValueError, "byte order"),
        (np.zeros(3, "U2"), TypeError, "torch does not have"),
        (np.zeros(3, ml_dtypes.float8_e3m4), TypeError, "torch does not have"),
        ([1.0], TypeError, "not list"),
    ],
)
def test_what_torch_cannot_share(array, error, message):
    with pytest.raises(error, match=f"'w'.*{message}"):
        at.to_torch({"w": array})


def test_a_torch_device_with_no_index_is_the_current_gpu(fake):
    with fake.on(1):
        assert at.get_device(torch.device("cuda")).name == "cuda:1"
        assert at.get_device(torch.device("cuda:0")).name == "cuda:0"


@on_a_gpu
async def test_a_load_does_not_spoil_a_graph_that_torch_is_capturing(pool, device):
    host, total, graph = values(1 << 20), torch.zeros(4, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += 1
        array = await at.load(npy(host), device=device, pool=pool)
        total += 1
    graph.replay()
    assert total.tolist() == [2] * 4
    assert same(array.get(), host)


def test_an_array_on_another_gpu_is_exported_without_the_current_one(double, monkeypatch):
    class Spied(sys.modules["cupy"].ndarray):
        def __dlpack__(self, *, stream):
            return f"exported for stream {stream}"

    monkeypatch.setattr(torch, "from_dlpack", lambda given: given)
    array = Spied(3, "f4", at.get_device("cuda:1").empty(3, "f4").data)
    assert at.to_torch(array) == "exported for stream -1"
    assert double.touched == {1}
