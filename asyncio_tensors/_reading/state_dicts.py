"""Reads what the state dicts of a torch file or a step hold beside their tensors."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .._core import FormatError, quote, yield_gil
from .._engine import Cursor, Transfer
from .._formats import EXTRA_STATE, Manifest, SavedDict, StateDicts
from .._io import JoinedSource
from .headers import parse_header
from .records import RecordStream
from .step_states import Leaf, decode_state


def _items(node: Any) -> Any:
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if type(node) in (list, tuple) else ()


def _extra_state(manifest: Manifest, node: Any, tensor: Callable[[str], Any]) -> Any:
    if manifest.dcp is not None:
        raise FormatError("torch pickled it or took it apart, which only dcp.load undoes")
    if isinstance(node, Leaf):
        if node.kind != "torch":
            raise FormatError(f"{quote(node.tensor)} is no torch tensor; Checkpoints.load gives it")
        return tensor(node.tensor)
    parts = {key: _extra_state(manifest, each, tensor) for key, each in _items(node)}
    return type(node)(parts if isinstance(node, dict) else parts.values()) if parts else node


def _step_dicts(manifest: Manifest, node: Any, prefix: str = "") -> Iterator[SavedDict]:
    saved = SavedDict(prefix, [], {}, {})
    for key, each in _items(node):
        yield_gil()
        if isinstance(each, Leaf):
            saved.names.append(each.tensor)
        elif EXTRA_STATE.search(name := f"{prefix}{key}"):
            saved.names.append(name)
            saved.values[name] = partial(_extra_state, manifest, each)
        elif isinstance(each, (dict, list, tuple)):
            yield from _step_dicts(manifest, each, f"{name}/")
    for path, own in _items(getattr(node, "_metadata", None)):
        # `load_state_dict(assign=True)` leaves its own mark in there
        saved.versions[path] = {k: v for k, v in _items(own) if k != "assign_to_params_buffers"}
    yield saved


async def read_saved_dicts(transfer: Transfer, records: RecordStream) -> list[SavedDict]:
    """There are none in another format, or in shards. The index has been read."""
    index, source = records.index, records.source
    if (manifest := records.manifest) is not None:
        state = await transfer.proactor.offload(decode_state, manifest.state)
        return await transfer.proactor.offload(list[SavedDict], _step_dicts(manifest, state))
    if index.format != StateDicts.name or isinstance(source, JoinedSource):
        return []
    format = StateDicts([*(each.name for each in index.tensors), *index.left_out])
    await parse_header(transfer, Cursor(source, transfer.pool, horizon=math.inf), format)
    return format.found
