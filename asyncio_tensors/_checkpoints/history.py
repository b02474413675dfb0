"""A folder of steps, in the order of their commits.

Each manifest holds its own commit number, so the order survives any copy, and the loss of any step.
A new number is the time, unless the folder has seen that number or a higher one: so steps that were
saved in different folders fall in order too, and a clock that goes back does no harm. To spare a
save the reading of every step, a small file holds the highest number that was given out.
"""

import math
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from .._core import EndOfTensors, FormatError, LimitError, SourceChangedError
from .._engine import Transfer
from .._formats import LAST_COMMIT, MANIFEST, Manifest
from .._io import Folder
from .._runtime import map_bounded
from .steps import DURABLE, STEP, Step

_COUNTER = ".last-commit"
_AT_ONCE = 16


def _number(name: str) -> int:
    return int(name.removeprefix("step-"))


class History:
    """The steps of a folder. Making one touches nothing."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._highest = 0  # of the commits that this has seen
        self._known: dict[str, int | None] = {}  # each step's commit; None if it is unreadable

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

    async def _read(self, transfer: Transfer, known: dict[str, int | None], name: str) -> None:
        try:
            known[name] = await self.named(name).commit_number(transfer)
        except (FormatError, LimitError, EndOfTensors):
            known[name] = None
        except (FileNotFoundError, SourceChangedError):
            pass

    async def _survey(
        self, transfer: Transfer, known: dict[str, int | None]
    ) -> tuple[dict[str, int | None], list[str]]:
        """The commit of each step, read unless it is `known`; and the folders that have none."""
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
        commits = {name: known[name] for name, committed in found.items() if committed}
        self._highest = max([self._highest, *filter(None, commits.values())])
        return commits, [name for name in found if name not in commits]

    async def steps(self, transfer: Transfer) -> dict[int, str]:
        """The name of each step's folder, by its number, in the order of their commits.

        Those of version 1 come first, by number. A step whose manifest cannot be read is among
        them, unless it may be the last.
        """
        commits, _ = await self._survey(transfer, {})
        order: dict[str, tuple[float, int]] = {n: (c or 0, _number(n)) for n, c in commits.items()}
        if unreadable := [name for name, commit in commits.items() if commit is None]:
            commit, number = max(order.values())
            counter = await self._counter(transfer)
            for name in unreadable:
                if counter > commit if counter else _number(name) > number:
                    order[name] = math.inf, _number(name)
        steps: dict[int, str] = {}
        for name in sorted(order, key=lambda name: (order[name], name)):
            steps.pop(_number(name), None)  # the same number may have two names
            steps[_number(name)] = name
        return steps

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
        elif counter not in self._known.values():  # another writer may have replaced any step
            self._known = {}
        commit = self._highest = max(_now(), self._highest + 1, (counter or 0) + 1)
        await self.folder.make(transfer.proactor)
        with suppress(PermissionError):  # it may write only in its step's own folder
            await self.folder.put(transfer.proactor, _COUNTER, b"%d\n" % commit, DURABLE)
        return commit

    async def commit(
        self, transfer: Transfer, step: Step, manifest: Manifest, keep: int | None = None
    ) -> None:
        """Commit it as the folder's last. Then remove all but `keep` of the steps up to it."""
        try:
            commit = await self._next_commit(transfer)
        except BaseException:
            await step.discard(transfer.proactor, manifest.files)
            raise
        await step.commit(transfer, replace(manifest, commit=commit))
        if step.alias is not None:
            await step.alias.remove(transfer)
        if keep is not None:
            self._known[name := step.folder.split()[1]] = commit
            await self._prune(transfer, name, commit, keep)

    async def _prune(self, transfer: Transfer, own: str, commit: int, keep: int) -> None:
        """A step that cannot be read may be of a later version, and is left alone."""
        self._known, remains = await self._survey(transfer, self._known)
        earlier = [
            (c, _number(n), n) for n, c in self._known.items() if c is not None and c < commit
        ]
        kept = {_number(own)}
        for _, number, name in sorted(earlier, reverse=True):
            if number in kept or len(kept) >= keep:
                await self.named(name).remove(transfer)
            kept.add(number)
        for name in remains:
            if _number(name) < _number(own):  # a higher one may be another writer's, on its way
                await self.named(name).remove(transfer, committed=False)


def _now() -> int:
    return max(1, time.time_ns() // 1000)


async def commit_step(transfer: Transfer, step: Step, manifest: Manifest) -> None:
    """Commit it; as the last of the folder above, if it has the name of a step."""
    above, name = step.folder.split()
    if STEP.fullmatch(name):
        await History(above).commit(transfer, step, manifest)
    else:
        await step.commit(transfer, replace(manifest, commit=_now()))
