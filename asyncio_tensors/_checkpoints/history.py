"""A folder of steps, in the order of their commits.

Each manifest holds its own commit number, so the order survives any copy, and the loss of any step.
A new number is the time, unless the folder has seen that number or a higher one: so steps that were
saved in different folders fall in order too, and a clock that goes back does no harm. To spare a
save the reading of every step, a small file holds the highest number that was given out.
"""

import errno
import math
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from .._core import EndOfTensors, FormatError, LimitError, SourceChangedError
from .._engine import Transfer
from .._formats import LAST_COMMIT, MANIFEST, Manifest
from .._io import Folder
from .._runtime import map_bounded
from .metrics import Best
from .steps import DURABLE, STEP, Head, Step

_COUNTER = ".last-commit"
_AT_ONCE = 16

_Heads: TypeAlias = dict[str, Head | None]
"""By the name of each step's folder. None if its manifest cannot be read."""


def _number(name: str) -> int:
    return int(name.removeprefix("step-"))


class History:
    """The steps of a folder. Making one touches nothing."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._highest = 0  # of the commits that this has seen
        self._known: _Heads = {}

    def named(self, name: str) -> Step:
        return Step(self.folder.child(name))

    def step(self, number: int) -> Step:
        name, short = f"step-{number:08}", f"step-{number}"
        return Step(self.folder.child(name), None if name == short else self.named(short))

    async def _counter(self, transfer: Transfer) -> int | None:
        with suppress(FileNotFoundError, PermissionError, SourceChangedError, ValueError):
            text = bytes(await self.folder.read(transfer.proactor, _COUNTER, 32))
            if 0 < (counter := int(text)) < LAST_COMMIT:
                return counter
        return None

    async def _read(self, transfer: Transfer, known: _Heads, name: str) -> None:
        try:
            known[name] = await self.named(name).head(transfer)
        except (FormatError, LimitError, EndOfTensors):
            known[name] = None
        except (FileNotFoundError, SourceChangedError):
            pass

    async def _survey(self, transfer: Transfer, known: _Heads) -> tuple[_Heads, list[str]]:
        """The head of each step, read unless it is `known`; and the folders that have none."""
        known, read, found = dict(known), None, dict[str, bool]()
        while True:  # a step that goes meanwhile may have given way to a new one
            before, found = found, await self.folder.children(transfer.proactor, STEP, MANIFEST)
            if found != before and not any(found.values()):
                continue
            unread = [name for name, committed in found.items() if committed and name not in known]
            if unread == read:
                raise SourceChangedError(f"{self.folder.label}: {unread[0]} keeps changing")
            width = 1 if self.folder.local else _AT_ONCE
            await map_bounded(partial(self._read, transfer, known), read := unread, width)
            if all(name in known for name in unread):
                break
        heads = {name: known[name] for name, committed in found.items() if committed}
        self._highest = max([self._highest, *(each.commit for each in heads.values() if each)])
        return heads, [name for name in found if name not in heads]

    async def _in_order(self, transfer: Transfer) -> _Heads:
        """Those of version 1 come first, by number.

        A step whose manifest cannot be read is among them, unless it may be the last.
        """
        heads, _ = await self._survey(transfer, {})
        order: dict[str, tuple[float, int]] = {
            name: (head.commit if head else 0, _number(name)) for name, head in heads.items()
        }
        if unreadable := [name for name, head in heads.items() if head is None]:
            commit, number = max(order.values())
            counter = await self._counter(transfer)
            for name in unreadable:
                if counter > commit if counter else _number(name) > number:
                    order[name] = math.inf, _number(name)
        return {name: heads[name] for name in sorted(order, key=lambda name: (order[name], name))}

    async def listed(self, transfer: Transfer) -> dict[int, tuple[str, Head | None]]:
        """The name and the head of each step, by its number, in the order of their commits."""
        steps: dict[int, tuple[str, Head | None]] = {}
        for name, head in (await self._in_order(transfer)).items():
            steps.pop(_number(name), None)  # the same number may have two names
            steps[_number(name)] = name, head
        return steps

    async def steps(self, transfer: Transfer) -> dict[int, str]:
        """As `listed`, with the names alone."""
        return {number: name for number, (name, _) in (await self.listed(transfer)).items()}

    async def find(self, transfer: Transfer, number: int) -> str | None:
        """The name of that step's folder. As a rule, this reads no manifest."""
        found = await self.folder.children(transfer.proactor, STEP, MANIFEST)
        names = [name for name, committed in found.items() if committed and _number(name) == number]
        return names[0] if len(names) == 1 else (await self.steps(transfer)).get(number)

    async def _next_commit(self, transfer: Transfer) -> int:
        """The counter is durable before the commit that it counts."""
        if (counter := await self._counter(transfer)) is None:
            with suppress(PermissionError):
                self._known, _ = await self._survey(transfer, {})
        elif all(head.commit != counter for head in self._known.values() if head):
            self._known = {}  # another writer may have replaced any step
        commit = self._highest = max(_now(), self._highest + 1, (counter or 0) + 1)
        await self.folder.make(transfer.proactor)
        with suppress(PermissionError):  # it may write only in its step's own folder
            await self.folder.put(transfer.proactor, _COUNTER, b"%d\n" % commit, DURABLE)
        return commit

    async def commit(
        self,
        transfer: Transfer,
        step: Step,
        manifest: Manifest,
        keep: int | None = None,
        best: Best | None = None,
    ) -> None:
        """Commit it as the folder's last.

        Then remove the steps up to it, but for the last `keep` and the `best`.
        """
        try:
            commit = await self._next_commit(transfer)
        except BaseException:
            await step.discard(transfer.proactor, manifest.files)
            raise
        await step.commit(transfer, replace(manifest, commit=commit))
        if step.alias is not None:
            await step.alias.remove(transfer)
        if keep is not None:
            self._known[name := step.folder.split()[1]] = Head.of(commit, manifest.metrics)
            await self._prune(transfer, name, commit, keep, best)

    async def remove(self, transfer: Transfer, number: int) -> None:
        """Where it has two names the older goes first, so that a crash cannot bring that back."""
        heads = await self._in_order(transfer)
        if not (names := [name for name in heads if _number(name) == number]):
            # An earlier removal may have been cut short.
            await self.step(number).remove(transfer, committed=False)
            raise self.lacks(number, [_number(name) for name in heads])
        for name in names:
            await self.named(name).remove(transfer)
            await self.folder.sync(transfer.proactor)

    def lacks(self, number: int | None, steps: Collection[int]) -> FileNotFoundError:
        what = f"no step {number}; its last is {[*steps][-1]}" if steps else "no steps"
        return FileNotFoundError(errno.ENOENT, f"{self.folder.label} has {what}")

    async def _prune(
        self, transfer: Transfer, own: str, commit: int, keep: int, best: Best | None
    ) -> None:
        """A step that cannot be read may be of a later version, and is left alone."""
        self._known, remains = await self._survey(transfer, self._known)
        heads = {name: head for name, head in self._known.items() if head and head.commit <= commit}
        order = sorted(
            heads, key=lambda name: (heads[name].commit, name == own, _number(name), name)
        )
        newest = {_number(name): name for name in order}
        current = [name for name in order if newest[_number(name)] == name]
        kept = {*current[-keep:], best and best.among({n: heads[n].metrics for n in current})}
        for name in order:  # the oldest first, or a crash could bring back a step's older version
            if name not in kept and heads[name].commit < commit:
                await self.named(name).remove(transfer)
        for name in remains:
            if _number(name) < _number(own):  # a higher one may be another writer's, on its way
                await self.named(name).remove(transfer, committed=False)


def _now() -> int:
    return max(1, time.time_ns() // 1000)


async def commit_step(transfer: Transfer, step: Step, manifest: Manifest, keep: int | None) -> None:
    """Commit it; as the last of the folder above, if it has the name of a step."""
    above, name = step.folder.split()
    if STEP.fullmatch(name):
        await History(above).commit(transfer, step, manifest, keep)
    else:
        await step.commit(transfer, replace(manifest, commit=_now()))
