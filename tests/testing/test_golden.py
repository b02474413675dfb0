"""Golden files, as h5py sees them. test_runtimes.py makes them from real models."""

import os

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors.testing import assert_close, check_model, read_golden, write_golden

from ..support.children import run_child

h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.anyio

DTYPES = ["f4", "f4", "?", "u1", "i2", "i4", "i8", "f4", "f4", "f4", "?", "u1"]


class Reverser:
    """Gives its twelve inputs back, last first."""

    def __init__(self):
        self.input_specs = [at.TensorSpec(f"x{i}", dtype, (8, 8)) for i, dtype in enumerate(DTYPES)]

    def load(self, model):
        if model != b"sound":
            raise ValueError("not a model")

    def prepare(self):
        pass

    def run(self, inputs):
        return inputs[::-1]

    def close(self):
        pass


def write(prefix, model=b"sound", backend=Reverser, **options):
    return write_golden(model, prefix, backend=backend, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


async def test_the_layout(tmp_path):
    case = await write(tmp_path / "m", shapes={"x3": (), "x4": (0, 2)})
    assert sorted(os.listdir(tmp_path)) == ["m.expected.h5", "m.input.h5"]
    assert [array.shape for array in case.inputs[2:5]] == [(8, 8), (), (0, 2)]
    for suffix, stem, arrays, bools in [
        ("input", "x", case.inputs, "2,10"),
        ("expected", "output_", case.inputs[::-1], "1,9"),
    ]:
        with h5py.File(tmp_path / f"m.{suffix}.h5") as file:
            assert (list(file), len(file["value"]), dict(file.attrs)) == (
                ["name", "value"],
                12,
                {"bool": bools},
            )
            for index, array in enumerate(arrays):
                stored = array.astype("u1") if array.dtype == bool else array
                assert_close(file[f"value/{index}"][()], stored, rtol=0, atol=0)
                name = f"{stem}{index}:0".encode()
                kind = file["name"].attrs.get_id(str(index)).get_type()
                assert file["name"].attrs[str(index)] == name
                assert (kind.get_size(), kind.get_strpad()) == (len(name), h5py.h5t.STR_NULLTERM)
    back = await read_golden(tmp_path / "m")
    assert_close([back.inputs, back.outputs], [case.inputs, case.outputs], rtol=0, atol=0)
    await check_model(b"sound", [back], backends=[Reverser])


async def test_seeds(tmp_path):
    async def files(seed):
        case = await write(tmp_path / "m", seed=seed)
        assert (case.inputs[0] != case.inputs[1]).all()
        return contents(tmp_path)

    assert await files(1) == await files(1) != await files(2)
    assert await files(None) != await files(None)


async def test_files_of_other_tools_are_read_in_numeric_order(tmp_path):
    arrays = [np.full(2, index, ">f4") for index in range(12)]
    for suffix in ("input", "expected"):
        with h5py.File(tmp_path / f"m.{suffix}.h5", "w") as file:
            for index, array in enumerate(arrays):
                file[f"value/{index}"] = array
    case = await read_golden(tmp_path / "m")
    assert_close([case.inputs, case.outputs], [arrays, arrays])
    assert all(array.dtype.isnative for array in case.inputs)
    with h5py.File(tmp_path / "m.input.h5", "a") as file:
        file.attrs["bool"] = "12"
    with pytest.raises(at.FormatError, match="lists as bool"):
        await read_golden(tmp_path / "m")


class FailsToRun(Reverser):
    def run(self, inputs):
        raise OSError("on fire")


class Unstorable(Reverser):
    def run(self, inputs):
        return inputs[0].astype("bfloat16")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": b"junk"}, RuntimeError, "Reverser could not load the model: ValueError: not a"),
        ({"backend": FailsToRun}, RuntimeError, "could not run the model: OSError: on fire"),
        ({"backend": Unstorable}, (TypeError, ValueError), "bfloat16"),
        ({"backend": np.add}, TypeError, "input_specs"),
        ({"shapes": {"y": (1,)}}, ValueError, "shapes names 'y', but the inputs are 'x0'"),
    ],
)
async def test_a_failure_leaves_no_new_file_and_keeps_the_old(options, error, message, tmp_path):
    await write(tmp_path / "old")
    before = contents(tmp_path)
    for prefix in ("old", "new"):
        with pytest.raises(error, match=message):
            await write(tmp_path / prefix, **options)
    assert contents(tmp_path) == before


async def test_the_prefix(tmp_path):
    with pytest.raises(TypeError, match="needs a prefix"):
        await write(None)
    with pytest.raises(FileNotFoundError, match=r"m\.input\.h5"):
        await read_golden(tmp_path / "m")


@pytest.mark.slow
def test_with_no_runtime_the_error_says_how_to_install_each(tmp_path):
    for module in ("ai_edge_litert", "onert"):
        (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")
    code = """
        sys.path.insert(0, sys.argv[1])
        from asyncio_tensors.testing import write_golden
        try:
            asyncio.run(write_golden(b"....TFL3", sys.argv[1] + "/m"))
        except ModuleNotFoundError as error:
            print(error)
    """
    lines = run_child(code, tmp_path).splitlines()
    for line, extra in zip(lines, ("litert", "onert"), strict=True):
        assert f'pip install ".[{extra}]"' in line
