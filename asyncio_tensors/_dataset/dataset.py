"""`Dataset`: an index of rows, which holds nothing open."""

import numbers
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

from .._api import DeviceChoice, DeviceLike, Operation, ProactorPool, Progress
from .._core import Casts, DTypes, Limits, TensorSpec, is_variable_spec, quote, whole_number
from .._files import expected_format
from .._io import Access, public_options
from .._runtime import Place, pace
from .batches import Batches, BlockingBatches, EpochSettings
from .listing import checked_place, is_url
from .scan import scan, scan_raw
from .table import Column, without_secrets

_READ_AHEAD_BYTES = 64 << 20
_CACHE_BYTES = 1 << 30


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(each) for key, each in value.items()}
    return without_secrets(value) if isinstance(value, str) and is_url(value) else value


async def _places(source: object) -> Sequence[str]:
    places = []
    for each in list(source) if isinstance(source, (list, tuple)) else [source]:
        places.append(checked_place(each))
        await pace()
    if not places:
        raise ValueError("a dataset needs at least one file")
    return places


def _sample_specs(specs: object, seen: set[str]) -> list[TensorSpec]:
    if not isinstance(specs, (list, tuple)) or not all(isinstance(s, TensorSpec) for s in specs):
        raise TypeError("each file needs a list of TensorSpecs, which describe one sample")
    for spec in specs:
        if is_variable_spec(spec):
            raise TypeError(f"tensor {quote(spec.name)} varies in length, which raw files cannot")
        if spec.dtype.hasobject:
            raise TypeError(f"tensor {quote(spec.name)} cannot hold Python objects")
        if spec.name in seen:
            raise ValueError(f"two tensors are called {quote(spec.name)}")
        seen.add(spec.name)
    if not sum(spec.nbytes for spec in specs):
        raise ValueError("a file's sample has no bytes, so its samples cannot be counted")
    return list(specs)


class Dataset:
    """Rows with named columns, in files. Get one from `scan` or `raw`.

    It is immutable, and holds no open file. Its pickle holds no headers, no credentials, and no
    URL's password or query.
    """

    __slots__ = ("_access", "_columns", "_limits")

    def __init__(self, _columns: Sequence[Column], _access: Access, _limits: Limits) -> None:
        self._columns = _columns
        self._access = _access
        self._limits = _limits

    @classmethod
    async def scan(
        cls,
        source: object,
        *,
        headers: Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        format: str | None = None,
        limits: Limits | None = None,
        pool: ProactorPool | None = None,
        progress: Progress = None,
    ) -> Self:
        """Read the headers of some files. Each tensor is a column, with rows along its first axis.

        Args:
            source: A file; a folder or glob of shards, which are taken in natural order; a list
                of those, in its own order; or a mapping from column names to any of them. Each
                name takes the tensor of that name, or else the only one.
            progress: Counts the bytes of the files that have been scanned; it is given no total.

        Raises:
            FormatError: Columns differ in length, or shards in their columns' dtypes or shapes.
        """
        sources: Sequence[str] | dict[str, Sequence[str]]
        if isinstance(source, Mapping):
            if not all(isinstance(name, str) for name in source):
                raise TypeError("a column's name must be a str")
            if not source:
                raise ValueError("a dataset needs at least one column")
            sources = {name: await _places(each) for name, each in dict(source).items()}
        else:
            sources = await _places(source)
        access, expected = Access(headers, storage_options).copy(), expected_format(format)
        async with Operation("bytes_scanned", pool, limits, progress) as operation:
            return cls(
                await operation.run(Place.POOL_LOOP, scan, sources, access, expected),
                access,
                operation.limits,
            )

    @classmethod
    async def raw(
        cls,
        files: Mapping[Any, Sequence[TensorSpec]],
        *,
        headers: Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
        pool: ProactorPool | None = None,
        progress: Progress = None,
    ) -> Self:
        """Headerless files, as Samsung ONE trains from: all samples of one tensor, then the next.

        Args:
            files: For each path or URL, its tensors, with the shapes of one sample.
            progress: As for `scan`.

        Raises:
            FormatError: A file is no whole number of samples, or two differ in that number.
        """
        if not isinstance(files, Mapping):
            raise TypeError(
                f"files must map paths to lists of specs, not be a {type(files).__name__}"
            )
        if not files:
            raise ValueError("a dataset needs at least one file")
        seen: set[str] = set()
        listed = [(checked_place(at), _sample_specs(specs, seen)) for at, specs in files.items()]
        access = Access(headers, storage_options).copy()
        async with Operation("bytes_scanned", pool, limits, progress) as operation:
            return cls(
                await operation.run(Place.POOL_LOOP, scan_raw, listed, access),
                access,
                operation.limits,
            )

    def __len__(self) -> int:
        return len(self._columns[0])

    @property
    def specs(self) -> Mapping[str, TensorSpec]:
        """The dtype and shape of one row of each column."""
        return MappingProxyType({column.spec.name: column.spec for column in self._columns})

    def __repr__(self) -> str:
        columns = ", ".join(f"{quote(n)}: {s.dtype} {s.shape}" for n, s in self.specs.items())
        return f"<Dataset of {len(self):,} rows, {columns}>"

    def __getstate__(self) -> tuple[Sequence[Column], dict[str, Any], Limits]:
        options = _without_secrets(public_options(self._access.storage_options or {}))
        return self._columns, options, self._limits

    def __setstate__(self, state: tuple[Sequence[Column], dict[str, Any], Limits]) -> None:
        self._columns, options, self._limits = state
        self._access = Access(None, options)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _cut(self, start: int, stop: int) -> Self:
        columns = [column.cut(start, stop) for column in self._columns]
        return type(self)(columns, self._access, self._limits)

    def split(self, validation: float) -> tuple[Self, Self]:
        """The first rows, and the last `round(validation * len(self))`."""
        if not isinstance(validation, numbers.Real):
            raise TypeError(f"validation must be a number, not {type(validation).__name__}")
        if not 0 <= float(validation) <= 1:
            raise ValueError(f"validation is a share of the rows, from 0 to 1, not {validation}")
        edge = len(self) - round(float(validation) * len(self))
        return self._cut(0, edge), self._cut(edge, len(self))

    def shard(self, rank: int, world_size: int, *, equal: bool = False) -> Self:
        """One of `world_size` runs of rows, which differ in length by one at most.

        Args:
            equal: Leave out the last `len(self) % world_size` rows, so that all ranks take the
                same number of steps.
        """
        world_size = whole_number("world_size", world_size, least=1)
        rank = whole_number("rank", rank, least=0)
        if rank >= world_size:
            raise ValueError(f"rank must be below the world_size of {world_size}, not {rank}")
        each, spare = divmod(len(self), world_size)
        spare = 0 if equal else spare
        start = rank * each + min(rank, spare)
        return self._cut(start, start + each + (rank < spare))

    def batches(
        self,
        size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        epoch: int = 0,
        start_batch: int = 0,
        drop_last: bool = False,
        device: DeviceLike = None,
        dtype: DTypes = None,
        read_ahead: int = _READ_AHEAD_BYTES,
        cache_bytes: int = _CACHE_BYTES,
        mmap: bool = True,
        headers: Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        pool: ProactorPool | None = None,
        progress: Progress = None,
    ) -> Batches:
        """One epoch, to use with `async with`. Each batch maps column names to arrays.

        Args:
            shuffle: The order then depends on `seed`, `epoch` and `len(self)` alone.
            start_batch: Iteration begins with this batch. Those before it are not read.
            dtype: One dtype for the floating-point columns, or a dtype for some columns by name.
            read_ahead: The most bytes of batches that are read before they are asked for; but one
                batch at least, unless this is 0.
            cache_bytes: The most that is kept of tensors that must be decoded to reach a row.
            mmap: Map local files for shuffling, which is several times faster. A file that is cut
                short just while rows are copied from it then kills the process.
            headers, storage_options: Added to those that the dataset was scanned with.

        Raises:
            SourceChangedError: On reaching a file that has changed since the scan.
            LimitError: On entering, if shuffling would need more than `cache_bytes`.
        """
        size = whole_number("size", size, least=1)
        key = whole_number("seed", seed, least=0), whole_number("epoch", epoch, least=0)
        count = len(self) // size if drop_last else -(-len(self) // size)
        start = whole_number("start_batch", start_batch, least=0)
        if start > count:
            raise ValueError(f"start_batch is {start:,}, but the epoch has {count:,} batches")
        if (casts := Casts.of(dtype, floats_only=True)) is not None:
            casts.check_names(self.specs, "the dataset")
        settings = EpochSettings(
            size,
            key if shuffle else None,
            range(start, count),
            whole_number("read_ahead", read_ahead, least=0),
            whole_number("cache_bytes", cache_bytes, least=0),
            bool(mmap),
            casts,
        )
        old, new = self._access, Access(headers, storage_options).copy()
        access = Access(
            {**(old.headers or {}), **(new.headers or {})},
            {**(old.storage_options or {}), **(new.storage_options or {})},
        )
        operation = Operation("bytes_read", pool, self._limits, progress)
        return Batches(self._columns, settings, access, DeviceChoice(device), operation)

    def iter_batches(
        self,
        size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        epoch: int = 0,
        start_batch: int = 0,
        drop_last: bool = False,
        device: DeviceLike = None,
        dtype: DTypes = None,
        read_ahead: int = _READ_AHEAD_BYTES,
        cache_bytes: int = _CACHE_BYTES,
        mmap: bool = True,
        headers: Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        pool: ProactorPool | None = None,
        progress: Progress = None,
    ) -> BlockingBatches:
        """The blocking form of `batches`. Use it with `with`, or in a `for`."""
        batches = self.batches(
            size,
            shuffle=shuffle,
            seed=seed,
            epoch=epoch,
            start_batch=start_batch,
            drop_last=drop_last,
            device=device,
            dtype=dtype,
            read_ahead=read_ahead,
            cache_bytes=cache_bytes,
            mmap=mmap,
            headers=headers,
            storage_options=storage_options,
            pool=pool,
            progress=progress,
        )
        return BlockingBatches(batches)
