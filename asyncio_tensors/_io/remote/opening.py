"""Opens, creates, lists and removes what a URL names, through the origin for its scheme.

Every reply must have the size, the `ETag` and the `Last-Modified` of the first. Those cannot tell
apart two versions written in the same second. So an object that young is not cached, and is read in
one download, or if it is large, after a wait.
"""

import io
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import TypeVar

import anyio

from ..._core import view_of
from ..._runtime import Proactor, wait_detached, wait_or_cancel
from ..base import RangeSource, Sink
from .buckets import Bucket, UploadSink
from .cache import BlockFolder, CachedSource
from .download import Download, Origin, RemoteSource
from .http import HttpOrigin
from .hub import HubOrigin
from .session import Session, unchained
from .settings import endpoints
from .sources import HEAD_BYTES, RangedSource, SpooledSource, StreamedSource
from .urls import (
    BUCKETS,
    HUB,
    WEB,
    Access,
    RemoteOptions,
    sibling_url,
    unsigned,
    url_file_name,
    url_label,
    url_scheme,
)

T = TypeVar("T")

_WORTH_WAITING_BYTES = 32 << 20
_SETTLE_SECONDS = 2.0
"""An object that has just changed is read in one request. A large one is first left to age."""


def _checked_scheme(url: str) -> str:
    found = url_scheme(url)
    if found not in (*WEB, HUB, *BUCKETS):
        raise ValueError(
            f"{url_label(url)}: {found}:// URLs are not supported; "
            "use http, https, hf, s3, gs, az, or file:/// with no host"
        )
    return found


async def open_url(url: str, access: Access, proactor: Proactor) -> RemoteSource:
    kind = _checked_scheme(url)
    options = RemoteOptions.of(access)
    web = HubOrigin if kind == HUB else HttpOrigin
    make = partial(Bucket, proactor=proactor) if kind in BUCKETS else web
    head_bytes = HEAD_BYTES if options.cache_dir is None else 1  # which tells the version

    async def build(session: Session, cleanup: AsyncExitStack) -> RemoteSource:
        # An origin holds nothing until its first request, so cancellation may abandon this.
        origin: Origin = await wait_detached(proactor.waiters.submit(make, url, options))
        cleanup.push_async_callback(origin.aclose)
        download = Download(origin, 0, head_bytes)
        cleanup.push_async_callback(download.aclose)
        reply = await download.begin()
        if reply.ranged and reply.recent and (reply.version.size or 0) > _WORTH_WAITING_BYTES:
            await download.aclose()
            await anyio.sleep(_SETTLE_SECONDS)
            download = Download(origin, 0, head_bytes)
            cleanup.push_async_callback(download.aclose)
            reply = await download.begin()
        source = await _source_of(
            session, origin, download, head_bytes if reply.combinable else 0, cleanup
        )
        if options.cache_dir is not None and reply.identifiable and isinstance(source, RangeSource):
            folder = await proactor.offload(BlockFolder, options.cache_dir, options.cache_max_bytes)
            key = f"{unsigned(url)}\0{endpoints(options)}\0{reply.identity}"
            source = CachedSource(session, source, folder, key, options.job)
        source.modified = reply.modified
        if reply.identifiable and not options.job.commits:  # a commit never changes
            source.reopen = partial(open_url, url, access, proactor)
        return source

    source = await Session(proactor, url_label(url)).open(build)
    source.name = url_file_name(url).rpartition("/")[2]
    source.beside = lambda name: open_url(sibling_url(url, name), access, proactor)
    return source


async def _source_of(
    session: Session, origin: Origin, download: Download, head_bytes: int, cleanup: AsyncExitStack
) -> RemoteSource:
    """`head_bytes` have been asked for; none, if ranges cannot be combined."""
    if not (by_ranges := head_bytes > 0):
        await download.take_whole()
    size = download.version.size
    if size is None:
        return StreamedSource(session, download)
    if by_ranges or size <= HEAD_BYTES:
        head = view_of(bytearray(min(size, head_bytes or HEAD_BYTES)))
        await download.fill([(0, head)])
        return RangedSource(session, origin, download.version, head)
    source = SpooledSource(session, download)
    cleanup.push_async_callback(source.discard)
    return source


async def create_url(url: str, access: Access, proactor: Proactor) -> Sink:
    if (kind := _checked_scheme(url)) not in BUCKETS:
        raise io.UnsupportedOperation(
            f"{url_label(url)}: cannot write to {kind}:// URLs, only to s3://, gs:// and az://"
        )
    make = partial(Bucket, url, RemoteOptions.of(access), proactor, writing=True)

    async def build(session: Session, cleanup: AsyncExitStack) -> Sink:
        bucket = await wait_detached(proactor.waiters.submit(make))
        cleanup.push_async_callback(bucket.aclose)
        sink = UploadSink(session, bucket)
        cleanup.push_async_callback(sink.abort)
        return sink

    return await Session(proactor, url_label(url)).open(build)


async def _with_bucket(
    url: str, access: Access, proactor: Proactor, work: Callable[[Bucket], Awaitable[T]]
) -> T:
    async def run() -> T:
        making = proactor.waiters.submit(Bucket, url, RemoteOptions.of(access), proactor)
        async with aclosing(await wait_detached(making)) as bucket:
            return await work(bucket)

    return await wait_or_cancel(proactor.spawn(partial(unchained, run)))


async def list_url(url: str, access: Access, proactor: Proactor, *, deep: bool = True) -> list[str]:
    """The URLs of the objects in a bucket's folder, sorted. If `deep`, also those further down."""
    if (kind := _checked_scheme(url)) not in BUCKETS:
        raise io.UnsupportedOperation(
            f"{url_label(url)}: cannot list {kind}:// URLs; give the URL of each file"
        )
    return await _with_bucket(url, access, proactor, partial(Bucket.urls, deep=deep))


async def remove_url(url: str, access: Access, proactor: Proactor) -> None:
    await _with_bucket(url, access, proactor, Bucket.remove)
