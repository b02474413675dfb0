"""What a load allocates, what it reads where, and when the module changes. All of it blocks."""

import math
from collections import OrderedDict, defaultdict
from itertools import zip_longest
from typing import Any, NamedTuple

from .._core import CastError, Overflow, StoredTensor, quote
from .._devices import Operand, operand
from .._runtime import job_checkpoint
from .copies import checked_cast
from .entries import Entries
from .finish import Finish, IncompatibleKeys, check_keys, check_meta
from .shards import Box, local, pieces
from .threads import TorchThread
from .weights import Weight, Weights, is_plain


class Read(NamedTuple):
    """A tensor of the source, or a box of it, and what that fills."""

    name: str
    box: Box | None
    out: Operand


class Plan:
    """One load. The module keeps its own tensors until `finish`.

    Attributes:
        in_place: The reads into weights.
        staged: Those into tensors of the state dict.
    """

    def __init__(
        self, torch: Any, thread: TorchThread, module: Any, entries: Entries, overflow: Overflow
    ) -> None:
        self.in_place: list[Read] = []
        self.staged: list[Read] = []
        self._torch, self._thread, self._entries, self._overflow = torch, thread, entries, overflow
        self._label = entries.label
        self._weights = Weights(torch, module)
        self._state: Any = OrderedDict()
        vars(self._state)["_metadata"] = entries.versions
        self._tensors: dict[StoredTensor, Any] = {}
        self._read: dict[str, Weight] = {}
        self._blank: dict[Weight, Exception | None] = {}
        self._originals: list[tuple[Weight, Any]] = []

    def check(self, *, strict: bool) -> None:
        """Raise now for what is sure to fail once the weights have been overwritten."""
        weights, sources = self._weights, self._entries.sources
        for weight in weights.all:
            weight.filled = not weight.hooked and any(name in sources for name in weight.names)
        if not weights.custom:
            # Whether BatchNorm misses its count depends on the version that was saved.
            absent = [
                w for w in weights.all if not (w.filled or w.label.endswith("num_batches_tracked"))
            ]
            if strict:
                missing = [name for each in absent for name in each.names]
                unexpected = [name for own, name in sources.items() if own not in weights.named]
                check_keys(self._label, missing, unexpected)
            check_meta(self._label, [each for each in absent if each.tensor.is_meta])
        for own, name in sources.items():
            if own in weights.named and weights.named[own].filled and self._entries.is_tensor(name):
                found, shape = self._stored(name).layout.shape, weights.named[own].tensor.shape
                if found != shape and (found, shape) != ((1,), ()):  # as before torch 0.4
                    raise ValueError(
                        f"{self._label}: tensor {quote(name)} is {found}, expected {tuple(shape)}"
                    )
            job_checkpoint()

    def _stored(self, name: str) -> StoredTensor:
        """With no name, so that it is equal for the names of one tensor."""
        stored = self._entries.tensors[name]
        if stored.packed is not None:
            raise ValueError(
                f"{self._label}: tensor {quote(name)} is packed as {stored.packed.name}"
            )
        return stored._replace(name="")

    def allocate(self, device: Any, dtype: Any) -> None:
        """Make the state dict, and what is to replace weights."""
        for each in self._weights.all:
            each.new = self._replacement(each, device, dtype)
            job_checkpoint()
        seen: set[tuple[Weight, StoredTensor]] = set()
        for own, name in self._entries.sources.items():
            self._state[own], weight = None, self._weights.named.get(own)
            if weight is not None and (reads := self._in_place(weight, name)) is not None:
                self._read[own] = weight
                if (key := (weight, self._stored(name))) not in seen:
                    seen.add(key)
                    self.in_place += reads
            elif self._weights.takes(own):
                self._state[own] = self._entries.value(name, self._staged)
            job_checkpoint()

    def _replacement(self, weight: Weight, device: Any, dtype: Any) -> Any:
        torch, old = self._torch, weight.tensor
        loaded = weight.is_parameter or weight.filled or (weight.hooked and weight.names)
        kind = dtype if dtype and loaded and old.is_floating_point() else old.dtype
        if device is None and old.is_meta:
            home = old.device_mesh.device_type if hasattr(old, "device_mesh") else "cpu"
            device = f"cuda:{self._thread.gpu or 0}" if home == "cuda" else home
        device = old.device if device is None else torch.device(device)
        if (device, kind) == (old.device, old.dtype):
            return None
        if torch.nn.parameter.is_lazy(old):
            return type(old)(old.requires_grad, device=device, dtype=kind)
        if weight.filled:
            return torch.empty_like(old, device=device, dtype=kind)
        if old.is_meta:
            self._blank[weight] = None
        elif kind == old.dtype:
            return old.detach().to(device)
        else:
            try:
                new = checked_cast(torch, old, kind, self._overflow, "the module", weight.label)
                return new.to(device)
            except CastError as error:  # which does not matter if a hook then fills it
                self._blank[weight] = error
        return torch.zeros_like(old, device=device, dtype=kind)

    def _in_place(self, weight: Weight, name: str) -> list[Read] | None:
        """None if torch must copy it."""
        tensor = weight.tensor if weight.new is None else weight.new
        if not (weight.filled and self._entries.is_tensor(name) and is_plain(self._torch, tensor)):
            return None
        if self._stored(name).layout.shape != tensor.shape:
            return None
        parts, role = pieces(self._torch, tensor, name), f"the weight for {quote(name)}"
        try:
            return [Read(name, box, operand(v, role, writable=True, cast=True)) for box, v in parts]
        except (TypeError, ValueError):  # its device, dtype or layout is known only to torch
            return None

    def _staged(self, name: str) -> Any:
        """A tensor that will hold the source's, as it is stored."""
        if (stored := self._stored(name)) not in self._tensors:
            self._entries.records.check(stored._replace(name=name))
            dtype, shape = stored.layout.dtype, stored.layout.shape
            if not isinstance(kind := getattr(self._torch, dtype.name, None), self._torch.dtype):
                raise TypeError(f"{self._label}: tensor {quote(name)} is {dtype}, unknown to torch")
            tensor = self._tensors[stored] = self._torch.empty(shape, dtype=kind, device="cpu")
            self.staged.append(Read(name, None, operand(tensor, quote(name), writable=True)))
        return self._tensors[stored]

    @property
    def nbytes(self) -> int:
        """What is read, as it is stored."""
        return sum(
            math.prod(each.out.shape) * self._entries.tensors[each.name].layout.dtype.itemsize
            for each in (*self.in_place, *self.staged)
        )

    def rounds(self) -> list[list[Read]]:
        """The reads, with no name twice in a round. As a rule there is only one."""
        by_name = defaultdict(list)
        for read in (*self.in_place, *self.staged):
            by_name[read.name].append(read)
        return [list(filter(None, each)) for each in zip_longest(*by_name.values())]

    def finish(self, *, strict: bool) -> IncompatibleKeys:
        torch, weights, entries = self._torch, self._weights, self._entries
        self.in_place, self.staged = [], []  # they hold views, which keep torch from swapping
        changed = [each for each in weights.all if each.new is not None]
        self._originals = [
            (w, w.tensor if torch.nn.parameter.is_lazy(w.tensor) else w.tensor.detach())
            for w in changed
        ]
        weights.replace((each, each.new) for each in changed)
        for own, weight in self._read.items():
            self._state[own] = weight.places[own].tensor
        finish = Finish(torch, weights, self._label, entries.sources, self._blank, self._overflow)
        with self._thread.autograd():
            keys = finish.run(self._state, strict=strict)
        tensors = [local(each.current) for each in weights.all if each.current is not None]
        for device in {each.device for each in tensors if each.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return keys._replace(unexpected_keys=[*keys.unexpected_keys, *entries.unreadable])

    def undo(self) -> None:
        """Give the module back those of its tensors that were replaced."""
        self._weights.replace(self._originals)
