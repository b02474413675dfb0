"""`ray.read`. Ray is imported on first use."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from .._core import Array, DType, Ragged, Shape, is_extension, is_text, native, quote, require
from .dataset import Dataset
from .transforms import Transform

_BLOCK_BYTES = 64 << 20
_SECONDS = {"h": "s", "m": "s", "s": "s", "ms": "ms", "us": "us", "ns": "ns"}
_TIME_UNITS = {
    "M": {"Y": "D", "M": "D", "W": "D", "D": "D", **_SECONDS},
    "m": {"W": "s", "D": "s", **_SECONDS},
}


def _row_bytes(data: Dataset) -> int:
    return sum(column.row_bytes for column in data._rows.columns)


def _arrow_dtype(dtype: DType, shape: Shape) -> DType | None:
    """One that Arrow has, and that holds the same values."""
    if is_text(dtype):
        return dtype
    if dtype.kind in "biuf":
        return native(dtype) if dtype.itemsize <= 8 and not is_extension(dtype) else None
    if shape or dtype.kind not in "MmSU":
        return None
    if dtype.kind in "SU":
        return native(dtype)
    unit = _TIME_UNITS[dtype.kind].get(np.datetime_data(dtype)[0])
    return None if unit is None else np.dtype(f"{dtype.kind}8[{unit}]")


def _unfit(name: str, dtype: DType, shape: Shape) -> str:
    return f"Ray cannot hold column {quote(name)}, whose rows are {dtype} {shape}"


def _arrow(name: str, values: Array) -> Any:
    """Rows that are arrays become a tensor column, scalars a plain one, and a `Ragged` lists."""
    if isinstance(values, Ragged):
        arrow, inner = require("pyarrow", "ray", "Ray"), _arrow(name, values.values.reshape(-1))
        for size in values.values.shape[:0:-1]:
            inner = arrow.FixedSizeListArray.from_arrays(inner, size)
        return arrow.LargeListArray.from_arrays(values.offsets, inner)
    if isinstance(values, list) or (values := np.asarray(values)).dtype == object:
        return require("pyarrow", "ray", "Ray").array(list(values))  # from a transform
    if (dtype := _arrow_dtype(values.dtype, values.shape[1:])) is None:
        raise TypeError(f"{_unfit(name, values.dtype, values.shape[1:])}; cast it in the transform")
    values = values.astype(dtype, copy=False)
    if values.dtype.kind in "SUT":  # from NumPy, Arrow would end each at its first NUL
        return require("pyarrow", "ray", "Ray").array(values.tolist())
    if values.ndim == 1:
        return require("pyarrow", "ray", "Ray").array(values)
    return require("ray.data.extensions", "ray", "Ray").ArrowTensorArray.from_numpy(values)


def _blocks(data: Dataset, block_bytes: int, transform: Transform | None = None) -> Iterator[Any]:
    table = require("pyarrow", "ray", "Ray").table
    size = max(1, block_bytes // max(1, _row_bytes(data)))
    with data.iter_batches(size, read_ahead=block_bytes, transform=transform) as batches:
        for batch in batches:
            yield table({name: _arrow(name, values) for name, values in batch.items()})


@cache
def _datasource_class() -> type:
    ray_data = require("ray.data", "ray", "Ray")

    class Tensors(ray_data.Datasource):  # type: ignore[name-defined,misc]
        def __init__(self, data: Dataset, transform: Transform | None) -> None:
            super().__init__()
            self._data, self._transform = data, transform

        def estimate_inmemory_data_size(self) -> int:
            return len(self._data) * _row_bytes(self._data)

        def get_read_tasks(
            self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
        ) -> list[Any]:
            """Each task has an equal run of the rows."""
            context = data_context or ray_data.DataContext.get_current()
            block_bytes = min(context.target_max_block_size or _BLOCK_BYTES, _BLOCK_BYTES)
            count, tasks = max(1, min(parallelism, len(self._data))), []
            for rank in range(count):
                part = self._data.shard(rank, count)  # it lists only the files that it needs
                metadata = ray_data.block.BlockMetadata(
                    num_rows=None if self._transform else len(part),
                    size_bytes=len(part) * _row_bytes(part),
                    exec_stats=None,
                    input_files=None,
                )
                read = partial(_blocks, part, block_bytes, self._transform)
                tasks.append(
                    ray_data.ReadTask(read, metadata, per_task_row_limit=per_task_row_limit)
                )
            return tasks

    return Tensors


def read(data: Dataset, *, transform: Transform | None = None, **options: Any) -> Any:
    """A `ray.data.Dataset` of the same rows and columns. This blocks, as Ray's own calls do.

    Every node must see the files under the same paths, or have credentials for the URLs in its
    environment: those given to `Dataset.scan` are not sent to the cluster.

    Args:
        data: A `Dataset`. Tasks get equal shares of its rows. Rows that are arrays become tensor
            columns, and ragged rows become lists.
        transform: As for `Dataset.batches`. It is called on each block, in the task that reads it.
        options: Those of `ray.data.read_datasource`, such as `override_num_blocks`.

    Raises:
        TypeError: A column has a dtype that Arrow lacks, such as bfloat16, float8 or a complex one.
            Nothing is cast, but times in hours, say, are given in a finer unit.
    """
    if not isinstance(data, Dataset):
        raise TypeError(f"data must be a Dataset, not {type(data).__name__}")
    for name, spec in () if transform else data.specs.items():
        if _arrow_dtype(spec.dtype, spec.shape) is None:
            raise TypeError(
                f"{_unfit(name, spec.dtype, spec.shape)}; "
                "leave it out with Dataset.scan({name: source, ...})"
            )
    return require("ray.data", "ray", "Ray").read_datasource(
        _datasource_class()(data, transform), **options
    )
