"""Sources and sinks behind URLs. Importing this imports no extra.

    urls, access       text and options, without I/O
    http, hub, buckets origins: each turns one request into one reply
    connections        what http and hub send their requests over
    download           the one loop that retries, resumes and holds to a version
    ranged, plain      sources, for origins that offer ranges and for those that do not
    upload             the sink
    session            keeps all of it on one proactor's loop, whoever calls

Every coroutine here may be awaited from any home.
"""

import io
from contextlib import AsyncExitStack
from functools import partial

from ..._runtime.proactor import Proactor
from ..._runtime.tasks import wait
from ..base import Sink
from .access import Access, Options
from .buckets import Bucket, BucketOrigin
from .download import Download, Origin, RemoteSource, Version
from .http import HttpOrigin
from .hub import hub_origin
from .plain import SpooledSource, StreamedSource
from .ranged import HEAD_BYTES, RangedSource
from .session import Session
from .upload import UploadSink
from .urls import BUCKETS, HUB, WEB, child, file_name, label, scheme, sibling

__all__ = [
    "Access", "RemoteSource", "Version", "child", "create_url", "file_name", "label", "list_url",
    "open_url", "sibling",
]  # fmt: skip


def _checked_scheme(url: str) -> str:
    found = scheme(url)
    if found not in (*WEB, HUB, *BUCKETS):
        raise ValueError(
            f"{label(url)}: {found}:// URLs are not supported; use http, https, hf, s3, gs or az"
        )
    return found


async def open_url(url: str, access: Access, proactor: Proactor) -> RemoteSource:
    kind = _checked_scheme(url)
    options = Options.of(access)
    make = BucketOrigin if kind in BUCKETS else hub_origin if kind == HUB else HttpOrigin

    async def build(session: Session, cleanup: AsyncExitStack) -> RemoteSource:
        # An origin holds nothing until its first request, so cancellation may abandon this.
        origin: Origin = await wait(proactor.waiters.submit(make, url, options))
        cleanup.push_async_callback(origin.aclose)
        download = Download(origin, 0, HEAD_BYTES)
        cleanup.push_async_callback(download.aclose)
        reply = await download.begin()
        # Without a tag, nothing would show that two ranges are of one version.
        by_ranges = reply.ranged and reply.version.tag
        if not by_ranges:
            await download.take_whole()
        size = download.version.size
        if size is None:
            return StreamedSource(session, download)
        if by_ranges or size <= HEAD_BYTES:
            head = memoryview(bytearray(min(size, HEAD_BYTES)))
            await download.fill([(0, head)])
            return RangedSource(session, origin, download.version, head)
        source = SpooledSource(session, download)
        cleanup.push_async_callback(source.discard)
        return source

    return await Session(proactor, label(url)).open(build)


async def create_url(url: str, access: Access, proactor: Proactor) -> Sink:
    if (kind := _checked_scheme(url)) not in BUCKETS:
        raise io.UnsupportedOperation(
            f"{label(url)}: cannot write to {kind}:// URLs, only to s3://, gs:// and az://"
        )
    make = partial(Bucket, url, Options.of(access), writing=True)

    async def build(session: Session, cleanup: AsyncExitStack) -> Sink:
        bucket = await wait(proactor.waiters.submit(make))
        cleanup.callback(bucket.close)
        sink = UploadSink(session, bucket)
        cleanup.push_async_callback(sink.abort)
        return sink

    return await Session(proactor, label(url)).open(build)


async def list_url(url: str, access: Access, proactor: Proactor) -> list[str]:
    """The URLs of all objects under a bucket's folder, at any depth, sorted."""
    if (kind := _checked_scheme(url)) not in BUCKETS:
        raise io.UnsupportedOperation(
            f"{label(url)}: cannot list {kind}:// URLs; give the URL of each file"
        )
    options = Options.of(access)

    async def build(session: Session, cleanup: AsyncExitStack) -> list[str]:
        bucket = await wait(proactor.waiters.submit(Bucket, url, options))
        cleanup.callback(bucket.close)
        return await bucket.urls()

    session = Session(proactor, label(url))
    found = await session.open(build)
    await session.aclose()
    return found
