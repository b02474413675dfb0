"""`Dataset`: an index of rows, which holds nothing open."""

import inspect
import numbers
import operator
import warnings
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import compress
from types import MappingProxyType
from typing import Any, ParamSpec, Self, SupportsIndex, TypeVar

import numpy as np
import numpy.typing as npt

from .._api import DeviceChoice, DeviceLike, Operation, ProactorPool, Progress, blocking_twin
from .._core import (
    Casts,
    DTypes,
    Limits,
    Overflow,
    TensorSpec,
    is_variable_spec,
    quote,
    row_numbers,
    whole_number,
)
from .._formats import expected_format
from .._io import Access
from .._runtime import Place, block_on, pace
from .access import FileAccess
from .batches import Batches, BlockingBatches, EpochSettings
from .checksums import Coverage
from .gather import CACHE_BYTES
from .indexing import Indexer
from .listing import checked_place
from .mix import mixed, shares_of
from .order import Schedule
from .passes import History, plan_passes
from .raw import scan_raw
from .scan import scan
from .table import Unit, windows
from .transforms import RandomTransform, Transform, Transforms

P = ParamSpec("P")
T = TypeVar("T")

_READ_AHEAD_BYTES = 64 << 20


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


def _checked_rank(rank: int, world_size: int) -> tuple[int, int]:
    world_size = whole_number("world_size", world_size, least=1)
    if (rank := whole_number("rank", rank, least=0)) >= world_size:
        raise ValueError(f"rank must be below the world_size of {world_size}, not {rank}")
    return rank, world_size


def _with_arguments_of(method: Callable[P, Any]) -> Callable[[Callable[..., T]], Callable[P, T]]:
    def decorate(twin: Callable[..., T]) -> Callable[P, T]:
        result = inspect.signature(twin).return_annotation
        vars(twin)["__signature__"] = inspect.signature(method).replace(return_annotation=result)
        return twin

    return decorate


class Dataset:
    """Rows with named columns, in files. Get one from `scan`, `raw` or `mix`.

    `data[i]` reads a row as a dict, and `data.__getitems__(ids)` a list of them. Both block, so
    torch's `DataLoader` and transformers' `Trainer` take a dataset as it is. Each process caches up
    to 1 GiB of compressed rows for them, and each call opens its remote files anew.

    Its rows never change, and it holds no open file. It knows a local file by its path, size and
    time of modification, and an object by its size and ETag. Its pickle is for workers with the
    same version of this library. That holds no headers, no credentials, and no URL's password or
    query, but keeps the `storage_options` that say where to connect.
    """

    __slots__ = (
        "_access",
        "_epoch",
        "_first",
        "_history",
        "_indexer",
        "_limits",
        "_rows",
        "_warned",
    )

    def __init__(
        self, _rows: Coverage, _access: FileAccess, _limits: Limits, _first: int | None = None
    ) -> None:
        self._rows, self._access, self._limits, self._first = _rows, _access, _limits, _first
        self._history, self._indexer = History(), Indexer(_rows, _access, _limits)
        self._warned: set[str] = set()
        self._epoch = 0

    def _derived(self, how: Hashable, rows: Coverage, first: int | None = None) -> Self:
        result = type(self)(rows, self._access, self._limits, first)
        result._history, result._warned = self._history.derived(how), self._warned
        return result

    @classmethod
    async def scan(
        cls,
        source: object,
        *,
        ragged: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        format: str | None = None,
        skip_unreadable: bool = False,
        limits: Limits | None = None,
        pool: ProactorPool | None = None,
        progress: Progress = None,
    ) -> Self:
        """Read the headers of some files. Each tensor is a column, with rows along its first axis.

        An npy file is the column `arr_0`. If it has several records of one dtype and shape, each is
        a row; records that differ are the columns `arr_0`, `arr_1` and so on.

        A folder's shards are its files with a format's suffix or, if there are none, those known by
        their content. A checkpoint's index counts as one shard. Hidden files and subfolders are
        left out, but a folder of nothing but logs gives each log in turn. In a glob, `**` goes into
        subfolders; a path that exists is never a glob.

        Args:
            source: A file, a checkpoint, a log or one of its shards; a folder or glob of those,
                which are taken in natural order; a list, in its own order; or a mapping from column
                names to any of these. Each name takes the tensor of that name, or else the only
                one.
            ragged: Columns of varying length: each maps the name of a tensor of values to that of
                its n + 1 offsets. Those that this library saved are found without it.
            skip_unreadable: Leave out what cannot be read, such as sparse tensors, or a log's
                missing shards.
            progress: Counts the bytes of the files that have been scanned; it is given no total.

        Raises:
            FormatError: Columns differ in length, or shards in their columns' dtypes or shapes; or
                some of what the files hold would be left out, as when a folder also has
                `part-0.npz.bak`; or a log's shards lack their marker, or come with their backup.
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
        pairs = dict(ragged or {})
        if not all(isinstance(name, str) for pair in pairs.items() for name in pair):
            raise TypeError("ragged must map the names of values to the names of their offsets")
        access, expected = Access(headers, storage_options).copy(), expected_format(format)
        async with Operation("bytes_scanned", pool, limits, progress) as operation:
            columns, first = await operation.run(
                Place.POOL_LOOP, scan, sources, access, expected, pairs, skip_unreadable
            )
        return cls(Coverage(columns), FileAccess([access]), operation.limits, first)

    @classmethod
    async def raw(
        cls,
        files: Mapping[Any, Sequence[TensorSpec]],
        *,
        header_bytes: int = 0,
        headers: Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
        pool: ProactorPool | None = None,
        progress: Progress = None,
    ) -> Self:
        """A dataset of files that hold bare values, such as token shards.

        A file with several tensors has all samples of one, and then the next, as in Samsung ONE.

        Args:
            files: For each path, URL, glob or tuple of shards, its tensors, with the shapes of one
                sample.
            header_bytes: How much to skip at the start of each file.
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
        listed = [(await _places(at), _sample_specs(own, seen)) for at, own in list(files.items())]
        header = whole_number("header_bytes", header_bytes, least=0)
        access = Access(headers, storage_options).copy()
        async with Operation("bytes_scanned", pool, limits, progress) as operation:
            columns = await operation.run(Place.POOL_LOOP, scan_raw, listed, access, header)
        return cls(Coverage(columns), FileAccess([access]), operation.limits)

    @classmethod
    def mix(
        cls,
        datasets: Sequence["Dataset"],
        weights: Sequence[float] | None = None,
        rows: int | None = None,
    ) -> Self:
        """A dataset that interleaves others by weight, such as corpora for training. No I/O.

        Each gives its exact share of the rows, to the nearest row. One that is too short repeats
        its rows. One that is too long is sampled evenly, and differently in each shuffled epoch, of
        `batches` or of a `DataLoader`; see `set_epoch`. `select` and unshuffled passes have the
        first sample. Unshuffled, the sources advance together, so the two parts of a `split` share
        at most one row of each.

        Args:
            datasets: They need the same columns, dtypes and row shapes. Each keeps its own
                credentials.
            weights: A number for each, of any scale; by default, its length.
            rows: The length of the mix; by default, that of the datasets together.
        """
        if not isinstance(datasets, (list, tuple)):
            raise TypeError(f"datasets must be a list, not a {type(datasets).__name__}")
        for place, each in enumerate(datasets):
            if not isinstance(each, Dataset):
                raise TypeError(f"dataset {place} must be a Dataset, not {type(each).__name__}")
        if not any(lengths := [len(each) for each in datasets]):
            raise ValueError("a mix needs at least one dataset that has rows")
        if (rows := whole_number("rows", sum(lengths) if rows is None else rows, least=1)) >> 62:
            raise ValueError(f"rows must be below 2**62, not {rows:,}")
        counts = shares_of(lengths if weights is None else weights, lengths, rows)
        coverage = mixed([each._rows for each in datasets], counts)
        used = compress(datasets, counts)
        access = FileAccess.joined((each._access, each._rows.columns) for each in used)
        result = cls(coverage, access, datasets[0]._limits)
        how = "mix", *counts, *(each._history.name for each in datasets[1:])
        result._history = datasets[0]._history.derived(how)
        return result

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        """One row: an array, a NumPy scalar or a `str` for each column. This blocks."""
        try:
            number = operator.index(index)
        except TypeError:
            raise TypeError(
                f"a dataset's index is a row's number, not a {type(index).__name__}; for several "
                "rows use select, and for a column use batches"
            ) from None
        if not -len(self) <= number < len(self):
            raise IndexError(f"there is no row {number:,} among {len(self):,}")
        return self.__getitems__([number])[0]

    def __getitems__(self, ids: npt.ArrayLike) -> list[dict[str, Any]]:
        """The rows with these numbers, in one read. This blocks.

        Unless the numbers are consecutive, they choose the sample of a mix's long source.
        """
        if not len(rows := row_numbers(ids, len(self))):
            return []
        if len(rows) > 1:
            self._warn_if_remote(self._access)
        batches = block_on(self._indexer.read, rows, self._epoch)
        return [{name: values[0] for name, values in batch.items()} for batch in batches]

    def set_epoch(self, epoch: int) -> None:
        """Choose the sample of a mix's long source that `data[i]` and consecutive rows come from.

        A `DataLoader` needs this, before each epoch, only if it does not shuffle or its batches
        have one row; its workers must then not be persistent. Any other batch takes a sample that
        depends on its row numbers alone, so each row can come, and a resumed run gets the same.
        `Trainer` calls this if it has one process, but not for an epoch that it resumes midway.
        It has no effect on `batches`.

        Args:
            epoch: Gives the sample of that shuffled epoch of `batches`. It is 0 at first.
        """
        self._epoch = whole_number("epoch", epoch, least=0)

    @property
    def specs(self) -> Mapping[str, TensorSpec]:
        """The dtype and shape of one row of each column."""
        return MappingProxyType({column.spec.name: column.spec for column in self._rows.columns})

    @property
    def first_offset(self) -> int | None:
        """If its rows are a run of one log's, the offset of the first; else None."""
        return self._first

    def __repr__(self) -> str:
        columns = ", ".join(f"{quote(n)}: {s.dtype} {s.shape}" for n, s in self.specs.items())
        return f"<Dataset of {len(self):,} rows, {columns}>"

    def __getstate__(self) -> tuple[Any, ...]:
        return self._rows, self._access, self._limits, self._first, self._history, self._epoch

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Dataset.__init__(self, *state[:-2])
        self._history, self._epoch = state[-2:]

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _cut(self, start: int, stop: int, owed: Sequence[Unit]) -> Self:
        first = None if self._first is None else self._first + start
        return self._derived(("cut", start, stop), self._rows.cut(start, stop, owed), first)

    def select(self, ids: npt.ArrayLike) -> Self:
        """A dataset of the rows numbered `ids`, in this order, for a sampler or a filter.

        Numbers may repeat. A boolean mask with an entry for each row also works.
        """
        given = np.asarray(ids)
        if given.dtype == np.bool_ and given.shape == (len(self),):
            given = np.flatnonzero(given)
        rows = row_numbers(given, len(self))
        how = "select", zlib.crc32(np.ascontiguousarray(rows).data)
        return self._derived(how, Coverage(self._rows.columns, self._rows.column_rows(rows)))

    def windows(self, length: int, *, stride: int | None = None) -> Self:
        """A dataset whose rows are `length` consecutive rows of this one, such as token windows.

        A window never spans two files, so the rows after a file's last whole window are left out.
        The rows must be stored contiguously and uncompressed. Take windows before `select` or
        `mix`.

        Args:
            stride: How many rows lie between the starts of two windows; by default, `length`.
        """
        length = whole_number("length", length, least=1)
        step = length if stride is None else whole_number("stride", stride, least=1)
        if not self._rows.consecutive:
            raise ValueError(
                "selected or mixed rows are not consecutive; take windows first, then select or mix"
            )
        columns = windows(self._rows.columns, length, step)
        if len(self) and not len(columns[0]):
            raise ValueError(f"no file has {length:,} of the rows, and a window cannot span two")
        return self._derived(("windows", length, step), Coverage(columns, None, self._rows.owed))

    def split(self, validation: float) -> tuple[Self, Self]:
        """Two datasets: the first rows, and the last `round(validation * len(self))`.

        Args:
            validation: The second one's share of the rows, from 0 to 1.
        """
        if not isinstance(validation, numbers.Real):
            raise TypeError(f"validation must be a number, not {type(validation).__name__}")
        if not 0 <= float(validation) <= 1:
            raise ValueError(f"validation is a share of the rows, from 0 to 1, not {validation}")
        edge = len(self) - round(float(validation) * len(self))
        return self._cut(0, edge, self._rows.owed), self._cut(edge, len(self), ())

    def shard(self, rank: int, world_size: int, *, equal: bool = False) -> Self:
        """Number `rank` of `world_size` runs of rows, which differ in length by one at most.

        Args:
            equal: Leave out the last `len(self) % world_size` rows, so that all ranks take the
                same number of steps.
        """
        rank, world_size = _checked_rank(rank, world_size)
        each, spare = divmod(len(self), world_size)
        spare = 0 if equal else spare
        start = rank * each + min(rank, spare)
        stop = start + each + (rank < spare)
        owed = self._rows.owed_by(start, len(self) if rank == world_size - 1 else stop)
        return self._cut(start, stop, owed)

    def batches(
        self,
        size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        epoch: int | None = None,
        resume: Mapping[str, int] | None = None,
        rank: int = 0,
        world_size: int = 1,
        start_row: int = 0,
        start_batch: int = 0,
        drop_last: bool = False,
        transform: Transform | None = None,
        random_transform: RandomTransform | None = None,
        device: DeviceLike = None,
        dtype: DTypes = None,
        overflow: Overflow = "error",
        read_ahead: int = _READ_AHEAD_BYTES,
        cache_bytes: int = CACHE_BYTES,
        mmap: bool = True,
        headers: Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        pool: ProactorPool | None = None,
        progress: Progress = None,
    ) -> Batches:
        """One epoch, to use with `async with`. Each batch maps column names to arrays.

        Args:
            size: The rows in each batch of this rank.
            shuffle: Shuffle all rows, across shards. The order depends on `seed`, `epoch` and
                `len(self)` alone.
            seed: For the shuffle and for `random_transform`.
            epoch: By default, the one after this dataset's last pass with the same `shuffle`,
                `seed`, `rank` and `world_size`. A pass that is left early counts, but one look at
                the first batch does not. Each split, shard, selection and mix has its own count,
                and a copy in another process counts on by itself. If `epoch` is given, every pass
                is that epoch, and none is counted.
            resume: A `state_dict()` to go on from, with any size and any number of ranks. It gives
                `shuffle`, `seed` and `epoch`, and later passes follow its epoch, even those that
                are given this state again. An equal state in another object is refused; to roll
                back, scan again.
            rank, world_size: Each step's global batch is the next `size * world_size` rows of the
                order, of which this rank gets `size`. All ranks take the same number of steps. A
                short last step is divided evenly, with the one before it if a rank would get none.
            start_row: Begin at this `position` of `epoch`, or else of epoch 0.
            start_batch: Skip this many batches, without reading them. `len(batches)` still counts
                them. A shuffle then needs `epoch`.
            drop_last: Leave out a short last step.
            transform: Takes a batch on the host, and returns a mapping to use in its place. It runs
                on worker threads, for several batches at once, before the upload and any cast. With
                `device` or `dtype` it must return NumPy arrays or `Ragged`s. Its error is raised in
                place of that batch.
            random_transform: As `transform`, and after it, for augmentation. It also takes a NumPy
                `Generator`, which depends on `seed`, `epoch` and the batch's position alone.
            dtype: One dtype for the floating-point columns, or a dtype for some columns by name.
            overflow: What a cast does with a value that is out of range, as for `load`.
            read_ahead: How many bytes of batches to prefetch; but one batch at least, unless this
                is 0.
            cache_bytes: The most that is kept of tensors that must be decoded to reach a row:
                deflated npz members, chunked HDF5 and Fortran order. A shuffle needs room for all
                of them, except for HDF5 whose chunks span one row, or rows of at most 1 MiB.
            mmap: Map local files for shuffling, which is several times faster for small rows. Up to
                16,384 are mapped at a time, and the others are read.
            headers, storage_options: Added to those that the dataset was scanned with.

        Raises:
            ValueError: `resume` is of a dataset of another length, or a batch would have no rows.
                Or a `DataLoader`'s new workers would repeat rows: they resume from a state again,
                or shuffle with other ranks and no `epoch`.
            SourceChangedError: On reaching a file that has changed since the scan, or rows that a
                log's retention has removed.
            ChecksumError: Before the epoch ends, if rows that have a checksum are damaged.
            LimitError: On entering, if shuffling would need more than `cache_bytes`.
        """
        size = whole_number("size", size, least=1)
        transforms = Transforms(transform, random_transform)
        passes = plan_passes(
            self._history,
            Schedule(len(self), size, *_checked_rank(rank, world_size), drop_last),
            shuffle=shuffle,
            random=random_transform is not None,
            seed=seed,
            epoch=epoch,
            start_row=start_row,
            start_batch=start_batch,
            resume=resume,
        )
        if (casts := Casts.of(dtype, floats_only=True)) is not None and not transforms:
            casts.check_names(self.specs, "the dataset")
        access = self._access.adding(Access(headers, storage_options).copy())
        settings = EpochSettings(
            self._rows,
            passes,
            access,
            DeviceChoice(device),
            partial(Operation, "bytes_read", pool, self._limits, progress, overflow),
            mmap,
            whole_number("cache_bytes", cache_bytes, least=0),
            whole_number("read_ahead", read_ahead, least=0),
            casts,
            transforms,
        )
        batches = Batches(settings)
        if passes.shuffle:
            self._warn_if_remote(access)
        return batches

    def _warn_if_remote(self, access: FileAccess) -> None:
        if "cache" not in self._warned and access.lacks_cache(self._rows.columns):
            self._warned.add("cache")
            warnings.warn(
                "shuffling remote data with no cache may fetch it many times over; pass "
                'storage_options={"cache_dir": FOLDER} to fetch each byte once',
                RuntimeWarning,
                stacklevel=3,
            )

    @_with_arguments_of(batches)
    def iter_batches(self, *args: Any, **kwargs: Any) -> BlockingBatches:
        """The blocking form of `batches`. Use it with `with`, or in a `for` loop for each epoch."""
        return BlockingBatches(self.batches(*args, **kwargs))


blocking_scan, blocking_raw = blocking_twin(Dataset.scan), blocking_twin(Dataset.raw)
