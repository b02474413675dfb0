"""The index of a sharded safetensors checkpoint, in Hugging Face's layout."""

import codecs
import json
from collections.abc import Mapping, Sequence
from functools import partial

from .._core import FormatError, JsonScanner, Limits, TensorSpec, check_tensor_count, quote

INDEX_LIMIT = 100_000_000

_DERIVED = "metadata", "total_size", "total_parameters"
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _encoding(head: bytes) -> str:
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8")


def looks_like_index(head: bytes) -> bool:
    return head.decode(_encoding(head), "ignore").lstrip(" \t\r\n")[:1] in ("{", "")


def checked_path(name: str, file: str) -> str:
    parts = [part for part in file.replace("\\", "/").split("/") if part != "."]
    if not parts or "" in parts or ".." in parts or "\0" in file or parts[0][1:2] == ":":
        raise FormatError(
            f"the shard {quote(file)} of tensor {quote(name)} is outside the index's folder"
        )
    try:
        file.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise FormatError(
            f"the shard {quote(file)} of tensor {quote(name)} is not valid Unicode"
        ) from None
    return "/".join(parts)


def parse_index(
    data: memoryview, limits: Limits, others: list[str] | None = None
) -> dict[str, str]:
    """Each tensor's shard, as a path that stays within the index's folder.

    `others` gets the first few keys whose values do not follow from the tensors.
    """
    scanner = JsonScanner(data, _encoding(bytes(data[:3])))
    shards: dict[str, str] | None = None
    paths: dict[str, str] = {}
    for key in scanner.keys():  # noqa: SIM118
        if key != "weight_map":
            for own in scanner.keys() if key == "metadata" and scanner.peek() == "{" else [key]:
                scanner.skip()
                if others is not None and own not in _DERIVED and len(others) < 8:
                    others.append(own)
            continue
        shards = {}
        counted = partial(check_tensor_count, limits)
        for name, file in scanner.strings("the shard of tensor", counted):
            if file not in paths:
                paths[file] = checked_path(name, file)
            if shards.setdefault(name, paths[file]) != paths[file]:
                raise FormatError(f"the index gives two shards for tensor {quote(name)}")
    scanner.end()
    if shards is None:
        raise FormatError("not a tensor file: this is JSON text, and no shard index")
    return shards


def shard_names(stem: str, count: int, tag: str = "") -> list[str]:
    return [f"{stem}{tag}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def encode_index(shards: Mapping[str, Sequence[TensorSpec]]) -> bytes:
    total = sum(spec.nbytes for specs in shards.values() for spec in specs)
    files = {spec.name: file for file, specs in shards.items() for spec in specs}
    index = {"metadata": {"total_size": total}, "weight_map": files}
    return json.dumps(index, indent=2).encode() + b"\n"
