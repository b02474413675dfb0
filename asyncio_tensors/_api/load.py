"""`load` and `load_dict`."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from .._core.dtypes import Array
from .._core.limits import Limits
from .._core.spec import check_name
from .._core.text import listing, quote
from .._devices.host import HOST
from .._devices.operands import Operand, operand
from .._formats import NPY, by_name
from .._formats.base import Format
from .._runtime.pacing import Pacer
from .._runtime.tasks import join
from .._streams.base import Source
from .._streams.opener import Opener
from .._streams.remote import Access
from .._streams.resolve import local_path, resolve_source
from .._transfer.context import Transfer
from .._transfer.copy import place
from .._transfer.loading import load_named, load_one
from .._transfer.records import Records
from .._transfer.small_files import read_small_file
from .call import Call
from .devices import DeviceChoice, DeviceLike
from .pool import ProactorPool
from .progress import Progress

T = TypeVar("T")
SourceLike: TypeAlias = object
"""A path, a URL, a buffer, a binary file, a socket, a byte stream, or an async iterable."""


def expected_format(name: str | None) -> Format | None:
    return None if name is None else by_name(name)


async def from_source(
    transfer: Transfer,
    opener: Opener[Source],
    format: Format | None,
    frugal: bool,
    read: Callable[..., Awaitable[T]],
    *args: object,
) -> T:
    """Open a source, `read(records, *args)` from it, and close it."""
    source = await opener.open(transfer.proactor)
    records = Records(transfer, source, format, frugal=frugal)
    try:
        result = await read(records, *args)
        await transfer.drain()
        source.position = records.boundary
        return result
    finally:
        await records.aclose()


def suits_one_job(format: Format | None, out: Operand | None) -> bool:
    return format in (None, NPY) and not (out and out.backend and out.backend.staged)


async def load(
    source: SourceLike,
    name: str | None = None,
    *,
    region: object = None,
    out: Array | None = None,
    device: DeviceLike = None,
    headers: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> Array:
    """Read one tensor.

    Without a `name`, a stream gives its next record and loses no byte after it; a path or buffer
    must hold exactly one tensor. Once a cancelled call has returned, nothing touches `out`.

    Args:
        source: A path, a URL, a bytes-like object, a binary file object, a socket, an
            `asyncio.StreamReader`, an anyio or trio byte stream, an async iterable of bytes, a
            `Readable` or a `RangeReadable`. What the caller opened stays open.
        name: Which tensor. Records without names are called `arr_0`, `arr_1` and so on.
        region: NumPy's basic indexing, such as `np.s_[:, 256:512]`. Only the bytes that it needs
            are read, where the source can seek.
        out: An array to fill and return. It must match in shape, dtype and device.
        device: Where the result goes; by default, where `out` is, or else into NumPy. See
            `get_device` for the names.
        headers: HTTP headers, for an http(s) or hf URL. They go to that URL's host alone.
        storage_options: For a URL: `timeout`, `retries`, and the settings of its store.
        format: Refuse any other than this: "npy", "npz", "safetensors", "hdf5" or "megengine".
            The format is told by content, never by suffix.
        limits: Bounds on what the source's headers may ask for.
        pool: By default, one that all calls share.
        progress: True for a bar, or a function that is called on the caller's loop with the bytes
            done and the bytes in all, which is None while unknown.

    Raises:
        EndOfTensors: The source has no more bytes.
        KeyError: It has no tensor of that name.
        FormatError: It is not a tensor file, or is damaged.
    """
    if name is not None:
        check_name(name)
    expected, choice = expected_format(format), DeviceChoice(device)
    target = None if out is None else operand(out, "out", writable=True)
    async with Call("bytes_read", pool, limits, progress) as call:
        destination = await choice.open(call)
        if target is not None:
            await call.locate([target], destination if choice.given else None)
        path = local_path(source)
        if path is not None and name is None and region is None and suits_one_job(expected, target):
            array = await join(read_small_file(call.proactor, (path, target, call.limits)))
            if array is not None:
                call.meter.total = array.nbytes
                call.meter.add(array.nbytes)
                if target is not None or destination.backend is HOST:
                    return array
                return (await call.run(call.bound(place, destination, [array])))[0]
        opener = resolve_source(source, Access(headers, storage_options))
        work = call.bound(
            from_source, opener, expected, True, load_one, name, target, destination, region
        )
        return await call.run(work, tied=opener.tied, small=opener.small)


async def named_operands(
    arrays: Mapping[str, Array], role: str, *, writable: bool
) -> dict[str, Operand]:
    operands = {}
    pacer = Pacer()
    for name in list(arrays):
        check_name(name)
        operands[name] = operand(arrays[name], f"{role}[{quote(name)}]", writable=writable)
        if operands[name].span.gpu is None:  # another task may change the current CUDA stream
            await pacer.step()
    return operands


async def load_dict(
    source: SourceLike,
    names: Iterable[str] | None = None,
    *,
    out: Mapping[str, Array] | None = None,
    device: DeviceLike = None,
    headers: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> dict[str, Array]:
    """Read the tensors called `names`, in that order; or all of them, in the file's.

    The source may also be a sharded checkpoint's folder or index. The arguments that are not
    listed here are those of `load`.

    Args:
        out: Arrays to fill, by name; other tensors get new arrays on `device`. Whatever is
            missing or mismatched is named before anything is written, unless the source is a
            stream of npy records that cannot seek. A name that is missing is allowed if its array
            is the very memory of one that is there, as tied weights are. With `names`, arrays
            for other tensors are left alone.

    Raises:
        EndOfTensors: The source has no bytes.
        KeyError: A name in `names` or `out` is not there.
    """
    wanted = None if names is None else _name_list(names)
    if out is not None and not isinstance(out, Mapping):
        raise TypeError(f"out must map names to arrays, not be a {type(out).__name__}")
    expected, choice, opener = (
        expected_format(format),
        DeviceChoice(device),
        resolve_source(source, Access(headers, storage_options)),
    )
    if out is not None and wanted is not None:
        out = {name: out[name] for name in wanted if name in out}
    outs = await named_operands(out or {}, "out", writable=True)
    async with Call("bytes_read", pool, limits, progress) as call:
        destination = await choice.open(call)
        await call.locate(outs.values(), destination if choice.given else None)
        frugal = wanted is not None
        work = call.bound(
            from_source, opener, expected, frugal, load_named, wanted, outs, destination
        )
        arrays: dict[str, Array] = await call.run(work, tied=opener.tied, small=opener.small)
        return arrays


def _name_list(names: Iterable[str]) -> list[str]:
    if isinstance(names, (str, bytes)):
        raise TypeError(f"names must be a list of names; for one, pass [{quote(names)}]")
    wanted = list(names)
    if not all(isinstance(name, str) for name in wanted):
        raise TypeError(f"names must all be str, not {listing(wanted)}")
    return wanted
