"""Objects in S3, Google Cloud Storage and Azure, through obstore: reading them, and uploading.

obstore leaves the parts of a cancelled upload behind, but aborts one whose iterator raises. So the
upload is never cancelled while there is hope: it is fed an error.
"""

import asyncio
import errno
import os
import re
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import anyio

from ..._core import Buffer, SourceChangedError, quote, require
from ..._runtime import Proactor, wait_shielded
from ..sinks import PieceSink
from .clients import shared_client, stop_sharing
from .download import Origin, Reply, TransientError, Version, changed, not_found, refused
from .session import Session
from .settings import store_arguments
from .urls import RemoteOptions, split_url, url_label, url_scheme

_PIECE_BYTES = 256 << 10
"""obstore copies what it receives to join it into pieces of at least this size."""
_STATUS = re.compile(r"status code: (\d{3})\b")
_CODE = re.compile(r"<Code>([A-Za-z.]{1,64})</Code>")
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_PROVIDER = re.compile(r"credential provider\W+(?:error\W+)?(\w+)", re.IGNORECASE)
_BAD_KEY = re.compile(r'Path "(.*?)" contained')

_first_process: dict[None, int] = {}


def _check_process(label: str) -> None:
    """obstore's threads do not survive `fork`, and a request in the child would wait for ever."""
    if _first_process.setdefault(None, os.getpid()) != os.getpid():
        raise RuntimeError(
            f"{label}: a bucket cannot be reached from a process that was forked after its parent "
            "had used one; start workers with the 'spawn' or 'forkserver' method"
        )


def _texts(options: object) -> Iterator[str]:
    if isinstance(options, Mapping):
        for value in options.values():
            yield from _texts(value)
    elif isinstance(options, str) and options:
        yield options


class Bucket(Origin):
    """A store, and a key in it. The constructor blocks.

    obstore repeats a request that fails, so only a failure within a body is transient here.
    """

    def __init__(
        self, url: str, options: RemoteOptions, proactor: Proactor, *, writing: bool = False
    ) -> None:
        super().__init__(url_label(url), options)
        root, path, _ = split_url(url)
        name = root.partition("://")[2]
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(
                f"{self.label}: expected a bucket's name after the scheme; "
                "credentials and endpoints go in storage_options"
            )
        if options.headers:
            raise ValueError(f"{self.label}: headers are for http(s) and hf; use storage_options")
        self._root = f"{url_scheme(url)}://{name}"
        self.key = path[1:]
        if self.key and {"", ".", ".."} & set(self.key.removesuffix("/").split("/")):
            raise ValueError(f"{self.label}: a key cannot have an empty part, '.' or '..'")
        self.obstore = require("obstore", "cloud", f"reaching {self.label}")
        _check_process(self.label)
        settings = self._root, writing, options.timeout, options.retries, options.rest
        self.store = shared_client(proactor, settings, partial(self._store, writing=writing))
        if writing:
            self.check_is_file()

    async def aclose(self) -> None:
        """obstore closes its connections when the store is dropped, and has no other way to."""
        self.store = None

    def check_is_file(self) -> None:
        if not self.key or self.key.endswith("/"):
            raise IsADirectoryError(errno.EISDIR, f"{self.label} is a folder")

    def _store(self, *, writing: bool) -> Any:
        try:
            scheme, _, name = self._root.partition("://")
            arguments = store_arguments(scheme, self.options, writing=writing)
            if scheme == "s3":  # `from_url` refuses the option aws_endpoint_url_s3
                return self.obstore.store.S3Store(name, **arguments)
            return self.obstore.store.from_url(self._root, **arguments)
        except Exception as error:
            why = str(error).partition("\n")[0]
            for text in sorted(_texts(self.options.rest), key=len, reverse=True):
                why = why.replace(text, "...")
            raise ValueError(f"{self.label}: obstore refuses the storage_options: {why}") from None

    @contextmanager
    def translated(self) -> Iterator[None]:
        """Around each use of the store."""
        try:
            yield
        except Exception as error:
            if isinstance(self._reworded(error), PermissionError):
                stop_sharing(self.store)
            raise self._reworded(error) from None

    def _reworded(self, error: Exception) -> Exception:
        """Word obstore's errors afresh: theirs quote signed URLs and the server's whole reply."""
        kinds = self.obstore.exceptions
        text = str(error)
        status, code = _STATUS.search(text), _CODE.search(text)
        why = "the store answered" + "".join(f" {m[1]}" for m in (status, code) if m)
        if failed := _PROVIDER.search(text):
            return refused(self.label, f"the credential_provider failed with {failed[1]}")
        if key := _BAD_KEY.search(text):
            return OSError(
                f"{self.label}: obstore cannot list the key {quote(key[1])}, which has an "
                "empty part, '.', '..' or a control character; give the URL of each file"
            )
        if code and code[1] in _BAD_CREDENTIALS:
            return refused(self.label, why)
        if isinstance(error, FileNotFoundError) or (status and status[1] == "404"):
            return not_found(self.label, why if status else "no such object")
        if isinstance(error, kinds.PreconditionError):
            return changed(self.label, "its ETag is no longer the same")
        if isinstance(error, (kinds.PermissionDeniedError, kinds.UnauthenticatedError)) or (
            status and status[1] in ("401", "403")
        ):
            return refused(self.label, why if status or code else "access is denied")
        if status:
            return OSError(f"{self.label}: {why}")
        if "TimedOut" in text or "timed out" in text:
            return TimeoutError(f"{self.label}: the store did not answer in time")
        return ConnectionError(f"{self.label}: {_explained(text, error)}")

    async def get(self, span: tuple[int, int] | None, pinned: Version | None) -> Reply:
        self.check_is_file()
        wanted: dict[str, object] = {} if span is None else {"range": span}
        if pinned is not None and pinned.tag:
            wanted["if_match"] = pinned.tag
        try:
            with self.translated():
                result = await self.obstore.get_async(self.store, self.key, options=wanted)
        except OSError as error:
            if span is None or " answered 416" not in str(error):
                raise
            if pinned is not None:
                raise changed(self.label, "it has become shorter") from None
            return await self.get(None, None)  # it is empty
        version = Version(result.meta["size"], result.meta["e_tag"])
        start, stop = result.range
        modified = result.meta["last_modified"].timestamp()
        return Reply(
            version, start, stop, span is not None, self._pieces(result), modified=modified
        )

    async def _pieces(self, result: Any) -> AsyncGenerator[Buffer, None]:
        try:
            with self.translated():
                async for piece in result.stream(min_chunk_size=_PIECE_BYTES):
                    yield piece
        except TimeoutError:
            raise TransientError("the store did not answer in time", TimeoutError) from None
        except (OSError, SourceChangedError):  # the next request will tell which
            raise TransientError("the reply was cut short") from None

    async def remove(self) -> None:
        with self.translated():
            await self.obstore.delete_async(self.store, self.key)

    async def urls(self, *, deep: bool) -> list[str]:
        found: list[str] = []
        with self.translated():
            if deep:
                async for batch in self.obstore.list(self.store, self.key or None, chunk_size=500):
                    found += (f"{self._root}/{entry['path']}" for entry in batch)
            else:
                level = await self.obstore.list_with_delimiter_async(self.store, self.key or None)
                found += (f"{self._root}/{entry['path']}" for entry in level["objects"])
        # Consoles mark a folder with an empty object, which obstore lists without its slash.
        folders = {url.rpartition("/")[0] for url in found} | {
            f"{self._root}/{self.key}".rstrip("/")
        }
        return sorted(url for url in found if url not in folders)


def _explained(text: str, error: Exception) -> str:
    if re.search(r"169\.254\.169\.254|metadata\.google|TokenRequest|[Cc]redential", text):
        return "cannot get credentials; give them in storage_options or the environment"
    if "redirect" in text.lower():
        return "the store redirects the request; is the region in storage_options right?"
    if "BadScheme" in text:
        return (
            "the endpoint is plain http, which needs allow_http in client_options, "
            "or for S3, AWS_ALLOW_HTTP=true"
        )
    for sign, meaning in (
        ("ConnectionRefused", "the connection was refused"),
        ("dns error", "its name is unknown"),
        ("InvalidCertificate", "its certificate is not trusted"),
    ):
        if sign in text:
            return f"cannot reach the store: {meaning}"
    return f"the request failed, or its reply was cut short ({type(error).__name__})"


PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 8
_MAX_PARTS = 10_000


class _AbortedError(Exception):
    pass


class UploadSink(PieceSink):
    """Uploads an object. What fits one part is sent in one request, by `commit`."""

    private = True

    def __init__(self, session: Session, bucket: Bucket) -> None:
        super().__init__(self._offer, session.label, session.proactor)
        self._session = session
        self._bucket = bucket
        self._part_bytes = PART_BYTES
        self._pieces: deque[bytes] = deque()
        self._offered = asyncio.Event()
        self._taken = asyncio.Event()
        self._upload: asyncio.Future[object] | None = None
        self._ended = self._aborted = False

    async def reserve(self, nbytes: int) -> None:
        if self._upload is None:
            most = (self.written + nbytes) * 9 // 8  # headers may not have been counted
            self._part_bytes = max(self._part_bytes, most // _MAX_PARTS)
        elif self.written + nbytes > self._part_bytes * _MAX_PARTS:
            raise OSError(
                f"{self.label}: an upload whose size was not known at its start can hold "
                f"{self._part_bytes * _MAX_PARTS:,} bytes, not {self.written + nbytes:,}"
            )

    async def write(self, views: list[memoryview]) -> None:
        await self._session.run(super().write, views)

    async def _offer(self, piece: bytes) -> None:
        self._pieces.append(piece)
        if self._upload is None:
            if self.written <= PART_BYTES:
                return
            self._begin(self._feed(), chunk_size=self._part_bytes, max_concurrency=_PARTS_AT_ONCE)
        assert self._upload is not None
        self._offered.set()
        while self._pieces and not self._upload.done():
            self._taken.clear()
            await self._taken.wait()
        if self._upload.done():
            await self._outcome()

    def _begin(self, data: object, **settings: object) -> None:
        bucket = self._bucket
        with bucket.translated():
            put = bucket.obstore.put_async(bucket.store, bucket.key, data, **settings)
        self._upload = asyncio.ensure_future(put)
        self._upload.add_done_callback(self._on_done)

    def _on_done(self, upload: asyncio.Future[object]) -> None:
        if not upload.cancelled():
            upload.exception()  # or asyncio would log it, with all that it quotes
        self._taken.set()

    async def _feed(self) -> AsyncIterator[bytes]:
        while not self._aborted:
            if self._pieces:
                self._taken.set()
                yield self._pieces.popleft()
            elif self._ended:
                return
            else:
                self._offered.clear()
                await self._offered.wait()
        raise _AbortedError

    async def _outcome(self) -> None:
        assert self._upload is not None
        await asyncio.wait([self._upload])
        with self._bucket.translated():
            self._upload.result()

    async def commit(self) -> None:
        await wait_shielded(self._session.start(self._commit))

    async def _commit(self) -> None:
        if self._upload is None:
            whole = self.proactor.workers.submit(b"".join, self._pieces)
            self._begin(await wait_shielded(whole), use_multipart=False)
        self._ended = True
        self._offered.set()
        await self._outcome()

    async def abort(self) -> None:
        """On the session's loop: have the store drop the parts, if it answers in time."""
        self._aborted = True
        self._pieces.clear()
        self._offered.set()
        if self._upload is not None:
            with anyio.move_on_after(self._bucket.options.timeout):
                await asyncio.wait([self._upload])
            self._upload.cancel()

    async def aclose(self) -> None:
        await self._session.aclose()
