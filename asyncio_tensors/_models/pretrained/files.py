"""A model's folder, laid out as `save_pretrained` leaves it."""

import errno
import re
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from urllib.parse import quote as escape

from ..._api import Archive, Operation
from ..._core import FormatError, LimitError, listing, quote
from ..._io import Access, Opener, Source, first_bytes, folder_at, url_label
from ..._reading import MissingShardError, source_opener
from ..._runtime import together

CONFIG, GENERATION, ADAPTER = "config.json", "generation_config.json", "adapter_config.json"

_JSON_BYTES = 16 << 20
_SAFETENSORS = ("model{}.safetensors", "model.safetensors.index{}.json")
_TORCH = ("pytorch_model{}.bin", "pytorch_model.bin.index{}.json")
_REPOSITORY = re.compile(r"(hf://(?:models/)?([^/@]+/[^/@]+))(/.*)?", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def _at_revision(source: object, revision: str) -> str:
    if not (isinstance(source, str) and (parts := _REPOSITORY.fullmatch(source))):
        raise ValueError("revision needs a source such as hf://owner/repo, with no @revision")
    return f"{parts[1]}@{escape(revision, safe='')}{parts[3] or ''}"


def checkpoint_names(variant: str | None, use_safetensors: bool | None) -> list[str]:
    """The files that may hold or list the weights, in the order in which transformers tries."""
    safe = () if use_safetensors is False else _SAFETENSORS
    others = () if use_safetensors else _TORCH
    return [name.format(f".{variant}" if variant else "") for name in (*safe, *others)]


class ModelFiles:
    """They share one `Access`, so those on the Hub all come from one commit.

    Attributes:
        name: What transformers would call the model. It holds no credential.
        texts: After `read`, the JSON files that are there.
    """

    def __init__(
        self, source: object, access: Access, revision: str | None, subfolder: str
    ) -> None:
        folder = folder_at(source if revision is None else _at_revision(source, revision), access)
        on_hub = _REPOSITORY.fullmatch(re.sub("@.*", "", folder.where))
        if folder.local:
            self.name = folder.where
        else:
            self.name = on_hub[2] if on_hub else url_label(folder.where)[1:-1]
        self._folder = folder.child(subfolder.strip("/")) if subfolder else folder
        self.label = self._folder.label
        self.texts: dict[str, bytes] = {}
        self._source = source
        self._absent: tuple[type[OSError], ...] = (FileNotFoundError,)

    def _opener(self, name: str) -> Opener[Source]:
        return source_opener(self._folder.at(name), self._folder.access)

    async def _read_one(self, operation: Operation, name: str) -> None:
        try:
            source = await self._opener(name).open(operation.proactor)
        except self._absent:
            return
        async with aclosing(source):
            text = await first_bytes(source, _JSON_BYTES + 1)
        if len(text) > _JSON_BYTES:
            raise LimitError(f"{source.label} has more than {_JSON_BYTES:,} bytes")
        self.texts[name] = bytes(text)
        if name == CONFIG and source.local and not self._folder.local:
            # It is from Hugging Face's cache, which is all there is if the Hub is out of reach.
            self._absent = (OSError,)

    async def _read_all(self, operation: Operation, *, needs_config: bool) -> None:
        if needs_config:
            await self._read_one(operation, CONFIG)
        if not self._folder.local:  # a bucket that may not be listed refuses what it lacks
            self._absent += (PermissionError,)
        if not needs_config:
            await self._read_one(operation, CONFIG)
        elif CONFIG not in self.texts:
            source, advice = self._source, "if it is elsewhere, pass config="
            if isinstance(source, str) and _HUB_NAME.fullmatch(source):
                advice = f"for a model on the Hub, give {quote('hf://' + source)}"
            raise FileNotFoundError(errno.ENOENT, f"{self.label} has no {CONFIG}; {advice}")
        await together([partial(self._read_one, operation, each) for each in (GENERATION, ADAPTER)])

    async def read(self, operation: Operation, *, needs_config: bool) -> None:
        work = partial(self._read_all, operation, needs_config=needs_config)
        await operation.execute(self._folder.place, work)

    def inside(self, name: object) -> str:
        """The name of a file, as the configuration gives it."""
        if not isinstance(name, str) or {"", ".", ".."} & set(name.split("/")):
            raise FormatError(f"{self.label}: {CONFIG} names {quote(name)}, which is not inside it")
        return name

    async def open_checkpoint(
        self, names: list[str], archive: Callable[[Opener[Source]], Archive], stack: AsyncExitStack
    ) -> Archive:
        """The first of these files that is there. The stack closes it."""
        refusal = None
        for name in names:
            try:
                return await stack.enter_async_context(archive(self._opener(name)))
            except MissingShardError:
                raise
            except FileNotFoundError:
                continue
            except self._absent as error:
                refusal = refusal or error
        raise refusal or FileNotFoundError(
            errno.ENOENT, f"{self.label} has no weights: expected one of {listing(names)}"
        )
