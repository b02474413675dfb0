"""What torch.distributed.checkpoint's own writer really writes."""

import io
import socket
from functools import partial
from inspect import signature
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

import asyncio_tensors as at
from asyncio_tensors._reading import tiles

from ..formats.test_distributed import SAMPLE, WHOLE, flip, saved
from ..formats.test_distributed_buckets import isolated, s3, upload  # noqa: F401
from ..support.children import python, run_child
from .test_checkpoints import Scaled, loaded, scaled

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)"),
    pytest.mark.filterwarnings("ignore:(TypedStorage|ComplexHalf|Detected an existing)"),
]
same = partial(torch.testing.assert_close, rtol=0, atol=0)


def needs(function, parameter):
    return pytest.mark.skipif(parameter not in signature(function).parameters, reason="too old")


def every_kind():
    kinds = torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool, torch.uint16
    state = {str(kind): torch.arange(6.0).reshape(2, 3).to(kind) for kind in kinds}
    return state | {"scalar": torch.tensor(7), "empty": torch.ones(0, 2)}


def assert_opens(step, state):
    found = at.sync.load_dict(step)
    assert found.keys() == state.keys()
    for name, array in found.items():
        assert (f"torch.{array.dtype}", array.shape) == (str(state[name].dtype), state[name].shape)
        assert array.tolist() == state[name].tolist()
    same(loaded(step, {name: torch.zeros_like(each) for name, each in state.items()}), state)


def test_fsdp2_on_two_ranks_resumes_on_three_and_converts_with_no_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    for job in (2, "save"), (3, "load"):
        result = python(Path(__file__).with_name("stock_ranks.py"), tmp_path, *job, text=True)
        assert result.returncode == 0, result.stderr
    code = """
    sys.modules["torch"] = None
    from asyncio_tensors._cli import main
    os.chdir(sys.argv[1])
    sys.exit(main(["convert", "step", "a.safetensors"]))
    """
    run_child(code, tmp_path)
    found = pytest.importorskip("safetensors.torch").load_file(tmp_path / "a.safetensors")
    with np.load(tmp_path / "expected.npz") as expected:
        whole = {name: torch.from_numpy(each) for name, each in expected.items()}
    same(found, whole | {"columns": whole["columns"].bfloat16()})


@pytest.mark.parametrize("options", [{}, {"thread_count": 3}, {"single_file_per_rank": False}])
def test_every_dtype_and_layout(tmp_path, options):
    image = torch.randn(2, 3, 4, 5)
    views = {"last": image.to(memory_format=torch.channels_last), "turned": image[0, 0].T}
    state = every_kind() | views | {"gaps": image[:, 1:, ::2], "same": torch.ones(1).expand(900)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, **options))
    assert_opens(tmp_path, state)


@needs(dcp.FileSystemWriter, "serialization_format")
def test_the_safetensors_serialization(tmp_path):
    kind = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(tmp_path, thread_count=2, serialization_format=kind)
    dcp.save(every_kind() | {"epoch": 3}, storage_writer=writer)
    assert_opens(tmp_path, every_kind())
    assert loaded(tmp_path, {"epoch": 0}) == {"epoch": 3}


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="too old")
def test_with_no_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        dcp.save(every_kind() | {"epoch": 3}, checkpoint_id=tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_opens(tmp_path, every_kind())
    assert loaded(tmp_path, {"epoch": 0}) == {"epoch": 3}


def test_other_values_and_their_nesting_come_back_as_from_torchs_own_reader(tmp_path):
    state = {"a": [{"w": torch.ones(2)}, {"n": None}], "pair": (torch.ones(1), "x"), 7: {"s": {1}}}
    dcp.save(state, checkpoint_id=tmp_path)
    found = [{}, {}]
    for into, reader in zip(found, (dcp.FileSystemReader, at.dcp.StorageReader), strict=True):
        planner = _EmptyStateDictLoadPlanner()
        _load_state_dict(into, reader(tmp_path), planner=planner, no_dist=True)
    assert repr(found[0]) == repr(found[1])
    assert found[1]["7"] == {"s": {1}}
    assert list(at.sync.load_dict(tmp_path)) == ["a/0/w", "pair/0"]


def test_from_a_bucket(s3):  # noqa: F811
    url, state = upload(s3, (SAMPLE / "step").iterdir()), {"columns": torch.ones(4, 7), "epoch": 0}
    dcp.load(state, storage_reader=at.dcp.StorageReader(url, storage_options=s3.options))
    with np.load(SAMPLE / "expected.npz") as expected:
        same(state, {"columns": torch.from_numpy(expected["columns"]), "epoch": 3})


def test_a_value_is_unpickled_only_if_it_is_whole_and_safe(tmp_path):
    dcp.save({"rng": np.arange(3), "lr": 0.999}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"'rng' needs.*trust=True"):
        loaded(tmp_path, {"rng": None})
    dcp.load(state := {"rng": None}, storage_reader=at.dcp.StorageReader(tmp_path, trust=True))
    assert state["rng"].tolist() == [0, 1, 2]
    flip(tmp_path, np.array(0.999, ">f8"))
    with pytest.raises(dcp.CheckpointException, match=r"'lr' is damaged.*CRC"):
        loaded(tmp_path, {"lr": 0})


def test_what_only_torch_can_take_apart(tmp_path):
    halves = torch.arange(8, dtype=torch.uint8)
    state = {"a": scaled([1, 2], 3.0), "c": halves.view(torch.complex32), "w": torch.ones(2)}
    dcp.save(state, checkpoint_id=tmp_path)
    with at.sync.open_archive(tmp_path) as archive:
        assert (list(archive.specs), list(archive.unreadable)) == (["w"], ["a", "c"])
    into = {"a": scaled([0, 0], 1.0), "c": (0 * halves).view(torch.complex32), "w": torch.zeros(2)}
    with torch.serialization.safe_globals([Scaled]):
        loaded(tmp_path, into)
    assert (repr(into["a"]), into["w"].tolist()) == (repr(state["a"]), [1, 1])
    same(into["c"].view(torch.uint8), halves)


@pytest.mark.parametrize("order", "CF")
def test_a_part_of_a_chunk_is_cut_from_slabs_that_verify_it(tmp_path, monkeypatch, order):
    class Corner(dcp.DefaultLoadPlanner):
        def create_local_plan(self):
            box = dcp.ChunkStorageMetadata(torch.Size([5, 2]), torch.Size([20, 9]))
            read = dcp.planner_helpers.create_read_items_for_chunk_list
            return dcp.LoadPlan(read("m.w", self.metadata.state_dict_metadata["m.w"], [box]))

        def lookup_tensor(self, index):
            return self.state_dict[index.fqn]

    monkeypatch.setattr(tiles, "_SLAB_BYTES", 256)
    step, state = saved(tmp_path, WHOLE.copy(order)), {"m": {"w": torch.zeros(20, 9).double()}}
    load = partial(dcp.load, state, storage_reader=at.dcp.StorageReader(step), planner=Corner())
    load()
    assert state["m"]["w"].tolist() == WHOLE[5:25, 2:11].tolist()
    flip(step, WHOLE[39, 28])
    with pytest.raises(dcp.CheckpointException, match="CRC-32"):
        load()


def test_a_tensor_that_lacks_a_chunk_is_not_left_unfilled(tmp_path):
    step = saved(tmp_path, boxes=[np.s_[0:0, 0:30]])
    with pytest.raises(dcp.CheckpointException, match=r"'m.w' .*do not cover"):
        loaded(step, {"m": {"w": torch.zeros(40, 30)}})


def test_a_save_during_the_load_is_noticed(tmp_path):
    class Late(at.dcp.StorageReader):
        def prepare_local_plan(self, plan):
            dcp.save({"w": torch.zeros(2)}, checkpoint_id=tmp_path)
            return super().prepare_local_plan(plan)

    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="replaced during the load"):
        dcp.load({"w": torch.ones(2)}, storage_reader=Late(tmp_path))


def assert_refused(step, why):
    with pytest.raises(at.FormatError, match=why):
        at.sync.load_dict(step)
    with pytest.raises(dcp.CheckpointException, match=why):
        loaded(step, {"w": torch.zeros(2)})


@needs(dcp.FileSystemWriter, "_extensions")
def test_an_extension_is_refused_by_name(tmp_path):
    class Held(io.BytesIO):
        def close(self):
            self.output.write(self.getvalue()[::-1])
            super().close()

    class Reversing:
        def get_descriptor(self):
            return "stream.reversing/1"

        def transform_to(self, output):
            (held := Held()).output = output
            return held

    writer = dcp.FileSystemWriter(tmp_path, _extensions=[Reversing()])
    dcp.save({"w": torch.ones(2), "epoch": 1}, storage_writer=writer)
    assert_refused(tmp_path, "extension 'stream.reversing/1'")


@needs(dcp.save, "use_collectives")
def test_metadata_for_each_rank_is_refused_by_name(tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path, use_collectives=False)
    assert_refused(tmp_path, "use_collectives=False")


@needs(getattr(dcp, "HuggingFaceStorageWriter", dcp.save), "save_distributed")
def test_parts_for_hugging_face_are_refused_by_name(tmp_path):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
    dcp.save({"w": torch.ones(2)}, storage_writer=writer)
    assert_refused(tmp_path, "enable_consolidation=True")
