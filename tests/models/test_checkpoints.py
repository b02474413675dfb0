"""Checkpoints of torch's own objects, in one process and in process groups."""

import os
import pickle
import socket
import sys
import textwrap
import threading
from contextlib import contextmanager
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import asyncio_tensors as at
from asyncio_tensors._checkpoints import ranks
from asyncio_tensors._cli import main

from ..checkpoints.states import a_child_sees
from ..checkpoints.test_power_cuts import replay
from ..devices.conftest import double  # noqa: F401
from ..support.children import python, run_child
from ..support.disk import DONE, Disk, needs_model

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def job(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(4, 4))
    model[3].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])


def train(model, optimizer, scheduler):
    for _ in range(3):
        model(torch.randn(8, 4)).square().sum().backward()
        optimizer.step(), optimizer.zero_grad(), scheduler.step()


@pytest.mark.parametrize("in_place", [False, True])
def test_training_resumes_bit_for_bit(tmp_path, in_place):
    train(*(first := job(0)))
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(3, [*(each.state_dict() for each in first), torch.get_rng_state()])
        train(*first)
        second = job(1)
        *states, generator = checkpoints.load(out=[second[0].state_dict()] if in_place else None)
    assert states[0]["0.weight"].data_ptr() == states[0]["3.weight"].data_ptr()
    assert states[0]._metadata == first[0].state_dict()._metadata
    for each, state in zip(second, states, strict=True):
        each.load_state_dict(state)
    torch.set_rng_state(generator)
    train(*second)
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)


def test_every_dtype_and_layout_of_torch(tmp_path):
    kinds = torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.bool
    state = [torch.arange(6.0).reshape(2, 3).to(kind).T for kind in kinds]
    state += [torch.ones(()), torch.ones(0, 2), torch.ones(1).expand(3)]
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(0, state)
        torch.testing.assert_close(checkpoints.load(), state, rtol=0, atol=0)
        with pytest.raises(TypeError, match=r"state\[0\]"):
            checkpoints.save(1, [torch.ones(2).to_sparse()])
    keyed = {str(n): each for n, each in enumerate(state)}
    dcp.async_save(keyed, storage_writer=at.dcp.StorageWriter(tmp_path / "dcp")).result()
    for folder in ("dcp", "step-00000000"):
        out = {key: torch.zeros(each.shape, dtype=each.dtype) for key, each in keyed.items()}
        dcp.load(out, storage_reader=at.dcp.StorageReader(tmp_path / folder))
        torch.testing.assert_close(out, keyed, rtol=0, atol=0)


@pytest.mark.parametrize("planner", [None, dcp.DefaultSavePlanner()], ids=["new", "reused"])
def test_the_stager_reuses_its_buffers_only_when_they_are_free(tmp_path, planner):
    writer, state = at.dcp.StorageWriter(tmp_path), {"w": torch.ones(100_000), "n": [1]}
    dcp.save(first := writer.stage(state), storage_writer=writer)
    state["w"] += 1
    state["n"][0] = 2
    second = writer.stage(state)
    assert (first["w"][0], first["n"], second["w"][0]) == (1, [1], 2)
    del second
    block = writer._snapshot._block
    for step in range(3):
        folder = tmp_path / f"{step}"
        dcp.async_save(state, storage_writer=writer, planner=planner, checkpoint_id=folder).result()
        assert writer._snapshot._block is block
    assert len(pickle.dumps(writer)) < 2000
    assert at.sync.load(tmp_path / "1", "w")[0] == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can keep memory from a child")
def test_a_forked_child_inherits_only_staging_buffers_that_the_caller_holds(tmp_path):
    writer, state = at.dcp.StorageWriter(tmp_path), {"w": torch.ones(1 << 20)}
    dcp.async_save(state, storage_writer=writer).result()
    assert not a_child_sees(writer._snapshot._block)
    assert a_child_sees(writer.stage(state)["w"].numpy())


def test_tiles_open_as_whole_tensors_and_each_is_verified(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "_TILE_BYTES", 64)
    weight = torch.arange(6 * 40, dtype=torch.float32).reshape(6, 40)
    dcp.save({"m": {"w": weight}}, storage_writer=at.dcp.StorageWriter(step := tmp_path / "s"))
    region = np.s_[4:0:-2, 3:35:5]
    assert np.array_equal(at.sync.load(step, "m/w", region=region), weight.numpy()[region])
    assert np.array_equal(at.sync.load(step, device="cpu:0", dtype="f8"), weight.numpy())
    out = {"m": {"w": torch.zeros(40, 6, dtype=torch.bfloat16).T}}
    dcp.load(out, storage_reader=at.dcp.StorageReader(step))
    assert torch.equal(out["m"]["w"], weight.bfloat16())
    [path] = step.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(at.ChecksumError):
        at.sync.load(step, "m/w", region=np.s_[5, 32])
    with pytest.raises(dcp.CheckpointException, match="CRC-32"):
        dcp.load(out, storage_reader=at.dcp.StorageReader(step))
    assert main(["verify", str(step)]) == 1


def test_fsdp_on_two_ranks_survives_a_death_and_resumes_on_three_and_on_one(tmp_path, monkeypatch):
    def group(count, command):
        return python(Path(__file__).with_name("ranks.py"), tmp_path, count, command, text=True)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    assert (result := group(2, "save")).returncode == 0, result.stderr
    assert len(list(tmp_path.glob("step-1/*.safetensors"))) == 2
    assert group(2, "die").returncode != 0
    assert len(list(tmp_path.glob("step-1/*.safetensors"))) == 4
    for count in (3, 1):
        assert (result := group(count, "load")).returncode == 0, result.stderr
    code = """
    sys.modules["torch"] = None
    from asyncio_tensors._cli import main
    os.chdir(sys.argv[1])
    state = at.sync.Checkpoints(".").load()
    assert main(["convert", "step-1", "a.npz", "--only=model/*", "--allow-loss"]) == 0
    assert np.array_equal(state["model"]["0.weight"], np.load("a.npz")["model/0.weight"])
    """
    run_child("sys.stderr = io.TextIOWrapper(io.BytesIO())\n" + textwrap.dedent(code), tmp_path)
    expected = torch.load(tmp_path / "expected.pt")[0][0]
    assert np.array_equal(np.load(tmp_path / "a.npz")["model/0.weight"], expected.detach())


def test_saves_that_overlap_keep_their_own_folders(tmp_path):
    class Slow(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            began.set()
            go.wait(60)
            return super().create_local_plan()

    def save(step, **options):
        state, folder = {"w": torch.full((2,), step)}, tmp_path / f"step-{step}"
        return dcp.async_save(state, storage_writer=writer, checkpoint_id=folder, **options)

    writer, began, go = at.dcp.StorageWriter(tmp_path), threading.Event(), threading.Event()
    first = save(1, planner=Slow())
    began.wait(60)
    save(2).result()
    go.set()
    first.result()
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        assert checkpoints.steps() == [2, 1]
        assert [checkpoints.load(step)["w"].tolist() for step in (1, 2)] == [[1, 1], [2, 2]]


def test_values_past_the_limit_leave_the_old_checkpoint(tmp_path):
    writer = at.dcp.StorageWriter(tmp_path, limits=at.Limits(max_header_bytes=10_000))
    dcp.save({"w": torch.ones(2)}, storage_writer=writer)
    with pytest.raises(dcp.CheckpointException, match="max_header_bytes"):
        dcp.save({"w": torch.zeros(2), "replay": np.ones(10_000)}, storage_writer=writer)
    dcp.load(state := {"w": torch.empty(2)}, storage_reader=at.dcp.StorageReader(tmp_path))
    assert state["w"].tolist() == [1, 1]
    assert len(list(tmp_path.iterdir())) == 2


def saved(folder, state, **options):
    dcp.save(state, storage_writer=at.dcp.StorageWriter(folder), **options)


def loaded(folder, state, **options):
    dcp.load(state, storage_reader=at.dcp.StorageReader(folder, **options))
    return state


def test_steps_of_many_ranks_take_their_turn_among_the_others(tmp_path, monkeypatch):
    ticks = iter(range(10**18, 0, -(10**12)))
    monkeypatch.setattr("time.time_ns", lambda: next(ticks))
    with at.sync.Checkpoints(tmp_path, keep=3) as checkpoints:
        saved(tmp_path / "step-200", {"w": torch.ones(1)})
        checkpoints.save(150, None)
        checkpoints.wait()
        saved(tmp_path / "step-110", {"w": torch.zeros(1)})
        assert (checkpoints.steps(), checkpoints.load()["w"]) == ([200, 150, 110], 0)
        checkpoints.save(120, None)
        checkpoints.wait()
        assert checkpoints.steps() == [150, 110, 120]


@needs_model
def test_a_power_cut_leaves_the_old_save_or_the_new(tmp_path, monkeypatch):
    def write(folder, step, state):
        saved(folder / f"step-{step:08}", {key: torch.from_numpy(state[key]) for key in "wb"})

    replay(tmp_path, monkeypatch, write, [9, 5, 9])


@needs_model
def test_a_save_is_durable_in_a_folder_that_was_not(tmp_path):
    (root := tmp_path / "disk").mkdir()
    with Disk(root) as disk:
        (root / "latest").mkdir()
        saved(root / "latest", {"w": torch.ones(2)})
    for cut in disk.cuts(tmp_path):
        assert DONE not in cut.marks or at.sync.load(cut.folder / "latest").tolist() == [1, 1], cut


@pytest.mark.skipif(not hasattr(dcp.SavePlanner, "_cached_save_plan"), reason="torch caches none")
def test_a_cached_plan_does_not_overwrite_the_last_save(tmp_path):
    class Caching(dcp.DefaultSavePlanner):
        pass

    class Dies(at.dcp.StorageWriter):
        def finish(self, metadata, results):
            raise OSError("it dies here")

    saved(tmp_path, {"w": torch.ones(2)}, planner=Caching(enable_plan_caching=True))
    with pytest.raises(dcp.CheckpointException, match="it dies here"):
        dcp.save(
            {"w": torch.zeros(2)},
            storage_writer=Dies(tmp_path),
            planner=Caching(enable_plan_caching=True),
        )
    assert loaded(tmp_path, {"w": torch.empty(2)})["w"].tolist() == [1, 1]


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path,)


def test_a_pickle_runs_code_only_if_it_is_trusted(tmp_path):
    plain = {"epoch": 3, "betas": (0.9, None), "name": "a", "size": torch.Size([2])}
    saved(
        step := tmp_path / "step", {"w": torch.ones(2), **plain, "x": MakesFolder(tmp_path / "x")}
    )
    assert loaded(step, dict.fromkeys(plain, 0)) == plain
    state = {"w": torch.zeros(2), "epoch": 0, "x": 0}
    with pytest.raises(dcp.CheckpointException, match=r"'x' needs 'os.makedirs'.*trust=True"):
        loaded(step, state)
    assert (state["w"].tolist(), state["epoch"], (tmp_path / "x").exists()) == ([0, 0], 0, False)
    loaded(step, state, trust=True)
    assert (tmp_path / "x").is_dir()


def test_credentials_reach_a_saving_process_and_no_other_pickle():
    def options(dumps, given):
        writer = at.dcp.StorageWriter("s3://bucket/step-1", storage_options=given)
        return pickle.loads(dumps(writer))._folder.folder.access.storage_options

    public = {"region": "eu-west-1"}
    assert options(pickle.dumps, public) == public
    for private in ({"secret_access_key": "dummy"}, {"endpoint": "http://me:dummy@127.0.0.1"}):
        assert options(ForkingPickler.dumps, public | private) == public | private
        with pytest.raises(TypeError, match="credentials"):
            options(pickle.dumps, public | private)


class Scaled(torch.Tensor):
    """Like a quantized optimizer's state, it has no memory of its own."""

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes, self.scale = codes, scale
        return self

    def __repr__(self):
        return f"Scaled({self.codes.tolist()}, {self.scale.item()})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        first, *rest = args
        if function is not torch.ops.aten.copy_.default:
            scale = first.scale.clone() if "clone" in str(function) else first.scale
            result = function(first.codes, *rest, **kwargs or {})
            return cls(result, scale) if torch.is_tensor(result) else result
        if not isinstance(first, cls):
            return first.copy_(rest[0].codes * rest[0].scale)
        if isinstance(rest[0], cls):
            first.scale.copy_(rest[0].scale)
        first.codes.copy_(rest[0].codes if isinstance(rest[0], cls) else rest[0] / first.scale)
        return first


def scaled(codes, scale):
    return Scaled(torch.tensor(codes, dtype=torch.int8), torch.tensor(scale))


@pytest.mark.filterwarnings("ignore:TypedStorage")  # in an older torch's own writer
def test_a_wrapper_subclass_goes_as_through_torchs_own_storage(tmp_path):
    state = {"a": scaled([1, 2], 7e4), "b": scaled([1, 2], 3.0), "c": torch.tensor([4.0, 8.0])}
    found = {}
    for writer, reader in (
        (dcp.FileSystemWriter, dcp.FileSystemReader),
        (at.dcp.StorageWriter, at.dcp.StorageReader),
    ):
        dcp.async_save(state, storage_writer=writer(step := tmp_path / writer.__name__)).result()
        found[writer] = {
            "a": scaled([0, 0], 1.0),
            "b": torch.zeros(2).half(),
            "c": scaled([0, 0], 2.0),
        }
        with torch.serialization.safe_globals([Scaled]):
            dcp.load(found[writer], storage_reader=reader(step))
    theirs, ours = map(repr, found.values())
    assert ours == theirs
    assert "Scaled([1, 2], 70000.0)" in ours
    with pytest.raises(dcp.CheckpointException, match=r"Scaled.*add_safe_globals"):
        loaded(step, {"a": scaled([0, 0], 1.0)})


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", ["float4_e2m1fn_x2", "complex32"])
def test_dtypes_that_numpy_lacks(tmp_path, name):
    if (kind := getattr(torch, name, None)) is None:
        pytest.skip("this torch lacks it too")
    raw = torch.arange(24, dtype=torch.uint8).reshape(3, 8)
    dcp.async_save({"w": raw.view(kind)}, storage_writer=at.dcp.StorageWriter(tmp_path)).result()
    found = loaded(tmp_path, {"w": torch.zeros_like(raw).view(kind)})
    assert torch.equal(found["w"].view(torch.uint8), raw)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch lacks it")
def test_float4_is_a_packed_tensor_of_a_step(tmp_path):
    raw = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"w": raw.view(torch.float4_e2m1fn_x2)})
        found = checkpoints.load()["w"]
    assert found.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(found.view(torch.uint8), raw)
    with pytest.raises(dcp.CheckpointException, match="F4, which cannot be cast"):
        loaded(tmp_path / "step-00000001", {"w": torch.zeros(2, 3)})


@pytest.mark.parametrize(
    "stored", [torch.tensor([1.0, 7e4]), scaled([0, 1], 7e4)], ids=["plain", "wrapper"]
)
@pytest.mark.parametrize("lazy", [False, True])
def test_a_load_into_another_dtype_is_a_checked_cast(tmp_path, stored, lazy):
    def state():
        return {"w": torch._neg_view(zeros) if lazy else zeros}

    zeros = torch.zeros(2).half()
    saved(tmp_path, {"w": stored})
    with pytest.raises(dcp.CheckpointException, match=r"CastError.*'w.*70,?000.*overflow="):
        loaded(tmp_path, state(), trust=True)
    assert loaded(tmp_path, state(), trust=True, overflow="saturate")["w"][1] == 65504


def test_a_lazy_view_is_saved_by_its_values(tmp_path):
    saved(tmp_path, {"w": torch.tensor([1j]).conj()})
    assert loaded(tmp_path, {"w": torch.tensor([0j]).conj()})["w"].item() == -1j


def layers(count):
    return torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(count)))


@pytest.mark.parametrize("plain", ["neither", "saved", "out"])
def test_a_module_that_lacks_a_layer_is_not_filled(tmp_path, plain):
    def state(module, side):
        return {"models": [dict(module.state_dict()) if plain == side else module.state_dict()]}

    before = (smaller := layers(1))[0].weight.clone()
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, state(layers(2), "saved"))
        with pytest.raises(KeyError, match=r"models.*\[0\].* lacks .*1\.weight"):
            checkpoints.load(out=state(smaller, "out"))
    assert torch.equal(smaller[0].weight, before)


@pytest.mark.parametrize("extra", [torch.tensor(7.0), 7.0, {"scale": torch.ones(1)}, None])
def test_a_module_with_extra_state_is_not_filled(tmp_path, extra):
    class Extra(torch.nn.Linear):
        def get_extra_state(self):
            return extra

    state = {"model": torch.nn.Sequential(Extra(2, 2)).state_dict()}
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        with pytest.raises(TypeError, match=r"0\._extra_state.*load_state_dict"):
            checkpoints.load(out=state)


@pytest.mark.parametrize("change", [torch.Tensor.half, lambda weight: weight.clone().T])
def test_a_copy_that_a_hook_made_is_not_filled(tmp_path, change):
    module = torch.nn.Linear(2, 2)
    module.register_state_dict_post_hook(lambda _, d, *__: d.update(weight=change(d["weight"])))
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"model": module.state_dict()})
        with pytest.raises(TypeError, match=r"copies of 'weight',.*load_state_dict"):
            checkpoints.load(out={"model": module.state_dict()})
        checkpoints.load(out={"model": dict(module.state_dict())})
        checkpoints.load(out=checkpoints.load())


@pytest.mark.parametrize("keep_vars", [False, True])
def test_a_view_that_a_hook_made_is_filled(tmp_path, keep_vars):
    first, second = job(0)[0], job(1)[0]
    for each in first, second:
        each.register_state_dict_post_hook(lambda _, d, *__: d.update(w=d.pop("0.weight").T))
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, first.state_dict())
        checkpoints.load(out=second.state_dict(keep_vars=keep_vars))
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_an_optimizer_is_filled_only_if_that_restores_it(tmp_path):
    train(*(first := job(0)))
    second = job(1)
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, [first[1].state_dict()])
        with pytest.raises(ValueError, match=r"optimizer's.*\['state'\].*load_state_dict"):
            checkpoints.load(out=[second[1].state_dict()])
        train(*second)
        checkpoints.load(out=[second[1].state_dict()])
        torch.testing.assert_close(*(each[1].state_dict()["state"] for each in (first, second)))
        train(*second)
        with pytest.raises(ValueError, match=r"\['lr'\]"):
            checkpoints.load(out=[second[1].state_dict()])


class Stateful(torch.nn.Linear):
    _version, extra = 3, "unset"

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        self.version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *args)


def stateful(*extra):
    module = torch.nn.Sequential(Stateful(2, 2))
    vars(module[0]).update(zip(["extra"], extra, strict=False))
    return module


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("extra", [None, {}, torch.ones(2), {"a": (5.0, [torch.ones(2)]), 1: b"x"}])
def test_load_model_restores_a_steps_extra_state_and_versions(tmp_path, extra, nested):
    state = stateful(extra).state_dict()
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"model": state, "step": 1} if nested else state)
    rename = (lambda name: name.removeprefix("model/")) if nested else None
    at.sync.load_model(module := stateful(), tmp_path / "step-00000001", rename=rename)
    assert (repr(module[0].extra), module[0].version) == (repr(extra), 3)


def test_load_model_says_which_extra_state_it_cannot_restore(tmp_path):
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, stateful([np.ones(2)]).state_dict())
    with pytest.raises(at.FormatError, match=r"_extra_state.*Checkpoints\.load"):
        at.sync.load_model(stateful(), tmp_path / "step-00000001")
    for extra in 5.0, {"scale": 5.0}:
        saved(tmp_path / "dcp", stateful(extra).state_dict())
        with pytest.raises(at.FormatError, match=r"_extra_state.*dcp\.load"):
            at.sync.load_model(stateful(), tmp_path / "dcp")


def test_dcp_replaces_a_step_that_is_a_link_and_not_what_it_leads_to(tmp_path):
    saved(other := tmp_path / "other", {"w": torch.ones(2)})
    (step := tmp_path / "step-1").symlink_to(other)
    saved(step, {"w": torch.zeros(2)})
    assert not step.is_symlink()
    assert [loaded(each, {"w": torch.empty(2)})["w"][0] for each in (other, step)] == [1, 0]


@pytest.mark.parametrize("device", [None, "cpu:0", "pinned"])
def test_torch_allocates_the_tensors_that_are_loaded(tmp_path, device):
    tied, shared = torch.arange(6.0), torch.ones(2)
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, [tied, tied, torch.ones(0), shared, shared.numpy()])
        first, second, empty, tensor, array = checkpoints.load(device=device)
    assert first is second
    assert torch.equal(first, tied)
    assert all(each.untyped_storage().resizable() for each in (first, empty))
    assert tensor.data_ptr() == array.ctypes.data


def test_torch_allocates_on_the_gpu_and_on_the_callers_stream(tmp_path, monkeypatch, double):  # noqa: F811
    """torch's CUDA is a stand-in here, whose tensors lie on the host."""

    @contextmanager
    def enter(stream):
        assert thread.device == stream.device  # or the first GPU would be started
        thread.stream = stream
        yield
        del thread.stream

    def empty(shape, *, device, make=torch.empty, **options):
        made.append((device, thread.stream))
        return make(shape, **options)

    made, thread = [], threading.local()
    thread.stream = SimpleNamespace(device="cuda:1")
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, [torch.ones(2), np.ones(2)])
        monkeypatch.setattr(torch, "empty", empty)
        monkeypatch.setattr(torch.cuda, "init", lambda: None)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda gpu: {1: thread.stream}[gpu])
        monkeypatch.setattr(torch.cuda, "set_device", partial(setattr, thread, "device"))
        monkeypatch.setattr(torch.cuda, "stream", enter)
        tensor, array = checkpoints.load(device="cuda:1")
    assert made == [("cuda:1", thread.stream)]
    assert (tensor.tolist(), array.data.device_id) == ([1, 1], 1)


def test_objects_resume_bit_for_bit_and_a_modules_weights_are_read_in_place(tmp_path):
    def state(seed):
        model, optimizer, _ = job(seed)
        milestones = [0.4 * 10, np.int64(5)]
        return [model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)]

    def look(module, given, *_):
        seen.append((given["0.weight"].data_ptr(), threading.get_ident()))

    train(*(first := state(0)))
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(3, [*first, torch.get_rng_state()])
        train(*first)
        second, seen = state(1), []
        second[0].register_load_state_dict_pre_hook(look)
        for _ in ("a fresh optimizer", "one that has moments"):
            *same, generator = checkpoints.load(out=second)
            torch.set_rng_state(generator)
            train(*second)
            for ours, theirs in zip(second[:2], first[:2], strict=True):
                ours, theirs = (
                    each.state_dict().get("state", each.state_dict()) for each in (ours, theirs)
                )
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert same == second
    assert {address for address, _ in seen} == {second[0][0].weight.data_ptr()}
    assert threading.get_ident() not in {thread for _, thread in seen}


def restored(folder, state, out, **options):
    with at.sync.Checkpoints(folder) as checkpoints:
        checkpoints.save(1, state)
        return checkpoints.load(out=out, **options)


def test_a_module_gets_its_extra_state_and_what_its_hooks_make(tmp_path):
    first, second = stateful({"scale": torch.ones(1), "kind": torch.bfloat16}), stateful()
    for each in first, second:
        each.register_state_dict_post_hook(lambda _, d, *__: d.update({"0.bias": -d["0.bias"]}))
    second.register_load_state_dict_pre_hook(lambda _, d, *__: d.update({"0.bias": -d["0.bias"]}))
    restored(tmp_path, first, second)
    assert (repr(second[0].extra), second[0].version) == (repr(first[0].extra), 3)
    assert torch.equal(first[0].bias, second[0].bias)


def test_a_hook_that_adapts_an_older_version_finds_the_stored_values(tmp_path):
    def swap(module, state, *_):
        state["0.weight"], state["1.weight"] = state["1.weight"], state["0.weight"]

    old, new = layers(2), layers(2)
    new._version = 2
    new.register_load_state_dict_pre_hook(swap)
    restored(tmp_path, old, new)
    assert all(torch.equal(new[n].weight, old[1 - n].weight) for n in (0, 1))


def test_a_module_that_does_not_fit_fails_and_a_lazy_one_is_made(tmp_path):
    (hooked := layers(1)).register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=r"(?s)Unexpected.*1\.weight.*restoring out\['m'\]"):
        restored(tmp_path, {"m": layers(2)}, {"m": hooked})
    with pytest.raises(TypeError, match="meta"):
        restored(tmp_path, layers(1), layers(1).to("meta"))
    restored(tmp_path, first := torch.nn.Linear(3, 2), lazy := torch.nn.LazyLinear(2))
    assert torch.equal(lazy.weight, first.weight)


def test_a_misfit_is_found_before_anything_is_filled(tmp_path):
    def sgd(count):
        return torch.optim.SGD(layers(count).parameters())

    for saved_one, given, message in [
        (layers(2), layers(1), "only the step has '1.weight'"),
        (layers(1), layers(2), "only the module has '1.weight'"),
        (torch.nn.Linear(2, 1), torch.nn.Linear(3, 1), r"is \(1, 3\), and the step has \(1, 2\)"),
        (sgd(1), sgd(2), "its groups have"),
    ]:
        with pytest.raises((KeyError, ValueError), match=message):
            restored(tmp_path, [torch.ones(1), saved_one], [first := torch.zeros(1), given])
        assert not first.any()
    with pytest.raises(KeyError, match=r"out=\{'model'"):
        restored(tmp_path, {"optimizer": sgd(1), "model": layers(1)}, layers(1))


def test_folders_of_torchs_own_writer_are_not_taken_for_no_steps_nor_removed(tmp_path, capsys):
    for name in "step-5", "step-00000006":
        dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path / name)
    files = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    assert main(["info", str(tmp_path)]) == 2
    assert "writer has saved 'step-00000006', 'step-5'" in capsys.readouterr().err
    with at.sync.Checkpoints(tmp_path, keep=1) as checkpoints:
        for call in checkpoints.steps, checkpoints.load, partial(checkpoints.load, 5):
            with pytest.raises(at.FormatError, match="StorageReader"):
                call()
        for step in 5, 6, 7:
            checkpoints.save(step, np.ones(1))
        assert list(checkpoints.metrics()) == [7]
    assert files == {path: path.read_bytes() for path in files}


def test_a_module_of_another_dtype_gets_a_checked_cast(tmp_path):
    first, second = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1).half()
    torch.nn.init.constant_(first.weight, 7e4)
    with pytest.raises(at.CastError, match="weight"):
        restored(tmp_path, first, second)
    _, tied = restored(tmp_path, [first, first.weight], [second], overflow="saturate")
    assert (second.weight.item(), tied.item()) == (65504, 7e4)


def test_torchs_own_types_and_a_loss_as_a_metric(tmp_path):
    state = [torch.bfloat16, torch.Size([2]), torch.__version__]
    assert restored(tmp_path, state, None) == ["bfloat16", (2,), str(torch.__version__)]
    found = restored(tmp_path, state, [torch.int8, torch.Size(), torch.__version__])
    assert [(type(each), each) for each in found] == [(type(each), each) for each in state]
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, None, {"loss": torch.ones(2, requires_grad=True).bfloat16().sum()})
        assert checkpoints.metrics() == {1: {"loss": 2.0}}


def test_a_step_of_dcp_restores_a_module_but_no_object_with_pickled_values(tmp_path):
    train(*(first := job(0)))
    saved(tmp_path / "step-1", {"m": first[0].state_dict(), "s": first[2].state_dict()})
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.load(out={"m": (second := job(1))[0]})
        with pytest.raises(TypeError, match=r"\['s'\].*dcp\.load"):
            checkpoints.load(out={"s": second[2]})
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)


def test_the_writer_keeps_the_last_steps(tmp_path):
    writer, state = at.dcp.StorageWriter(tmp_path, keep=2), {"w": torch.ones(2)}
    with pytest.raises(dcp.CheckpointException, match="step-NUMBER"):
        dcp.save(state, storage_writer=writer)
    for step in (5, 9, 1, 2):
        dcp.async_save(
            state, storage_writer=writer, checkpoint_id=tmp_path / f"step-{step}"
        ).result()
    assert sorted(os.listdir(tmp_path)) == [".last-commit", "step-1", "step-2"]
