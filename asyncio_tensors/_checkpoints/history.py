"""A folder of steps, in the order of their commits.

Each manifest holds its own commit number, so the order survives any copy, and the loss of any step.
A new number is the time, unless the folder has seen that number or a higher one: so steps that were
saved in different folders fall in order too, and a clock that goes back does no harm. To spare a
save the reading of every step, a small file holds the highest number that was given out.

A manifest may also record the rule for the best step. The run's rule is the last one recorded.
"""

import errno
import logging
import math
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from .._core import EndOfTensors, FormatError, LimitError, SourceChangedError, listing, quote
from .._engine import Transfer
from .._formats import DCP_METADATA, LAST_COMMIT, MANIFEST, Manifest
from .._io import Folder
from .._runtime import map_bounded
from .metrics import Best
from .steps import DURABLE, STEP, Head, Step

_COUNTER = ".last-commit"
_AT_ONCE = 16
_UNREADABLE = FormatError, LimitError, EndOfTensors
_UNSEEN = FileNotFoundError, NotADirectoryError, PermissionError, SourceChangedError

_log = logging.getLogger("asyncio_tensors.checkpoints")

_Heads: TypeAlias = dict[str, Head | None]
"""By the name of each step's folder. None if its manifest cannot be read."""


def _number(name: str) -> int:
    return int(name.removeprefix("step-"))


def _recorded_rule(heads: Iterable[Head | None]) -> Best | None:
    rules = [(head.commit, head.best) for head in heads if head and head.best]
    return max(rules)[1] if rules else None


class History:
    """The steps of a folder. Making one touches nothing.

    Args:
        best: The caller's rule for the best step.
        change_best: That may replace another rule of the run's.
    """

    def __init__(self, folder: Folder, best: Best | None = None, change_best: bool = False) -> None:
        self.folder, self._best, self._change_best = folder, best, change_best
        self._highest = 0  # of the commits that this has seen
        self._known: _Heads = {}
        self._said_why_all_stay = False

    def _rule(self, heads: Collection[Head | None]) -> Best | None:
        """The run's, unless the caller's may replace it. One that fits no step binds nobody."""
        rule = _recorded_rule(heads)
        binds = rule and rule.occurs_in(head.metrics for head in heads if head)
        return rule if binds and not self._change_best else self._best or rule

    def agreed_rule(self, heads: Collection[Head | None]) -> Best | None:
        """The rule for the best of these steps. The caller's must not contradict it."""
        rule = self._rule(heads)
        if self._best not in (None, rule):
            raise ValueError(
                f"{self.folder.label} was saved with {rule}, and is opened with {self._best}; "
                "leave out `best` to go on with the run's rule, or pass change_best=True to "
                "replace it, after which `keep` may remove the step that is best now"
            )
        return rule

    async def check_rule(self, transfer: Transfer) -> None:
        with suppress(PermissionError):  # it can remove no step either
            self._known, _ = await self._survey(transfer, {})
            self.agreed_rule(self._known.values())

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
        except _UNREADABLE:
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
        if not steps:
            await self._refuse_foreign(transfer)
        return steps

    async def _refuse_foreign(self, transfer: Transfer) -> None:
        """A job that was told of no steps would start again from nothing."""
        found = await self.folder.children(transfer.proactor, STEP, DCP_METADATA)
        if names := sorted(filter(found.__getitem__, found), key=_number, reverse=True):
            raise FormatError(
                f"{self.folder.label} has no steps of its own, but torch.distributed.checkpoint's "
                f"writer has saved {listing(names)} there; give one of those folders to "
                "dcp.StorageReader, load_dict or a command. To start anew, use another folder"
            )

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

    async def _replaced(self, transfer: Transfer, step: Step) -> tuple[Step, Head] | None:
        """The version of this step that is there, if it can be read."""
        for old in filter(None, (step, step.alias)):
            with suppress(*_UNREADABLE, *_UNSEEN):
                return old, await old.head(transfer)
        return None

    async def _completed(
        self, transfer: Transfer, step: Step, manifest: Manifest, keep: int | None
    ) -> Manifest:
        """It, with its commit, the run's rule, and the metrics that its weights have already."""
        commit, metrics = await self._next_commit(transfer), manifest.metrics
        old, head = await self._replaced(transfer, step) or (None, None)
        if old and head and head.metrics.keys() - metrics.keys():
            with suppress(*_UNREADABLE, *_UNSEEN):
                metrics = {**await old.metrics_for(transfer, step, manifest), **metrics}
        if not self._known and (keep or self._best or (head and head.best)):
            with suppress(PermissionError):
                self._known, _ = await self._survey(transfer, {})
        rule = self._rule(self._known.values())
        return replace(manifest, commit=commit, metrics=metrics, best=rule and rule._asdict())

    async def commit(
        self, transfer: Transfer, step: Step, manifest: Manifest, keep: int | None
    ) -> None:
        """Commit it as the folder's last.

        Then remove the steps up to it, but for the last `keep` and the best.
        """
        try:
            manifest = await self._completed(transfer, step, manifest, keep)
        except BaseException:
            await step.discard(transfer.proactor, manifest.files)
            raise
        await step.commit(transfer, manifest)
        if step.alias is not None:
            await step.alias.remove(transfer)
        name = step.folder.split()[1]
        if keep or manifest.best:
            self._known[name] = Head.of(manifest.commit, manifest.metrics, manifest.best)
        if keep:
            await self._prune(transfer, name, manifest.commit, keep)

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

    def _may_be_best(self, steps: Mapping[str, Mapping[str, float]]) -> set[str | None]:
        """By the caller's rule and by the run's, which another writer may have changed."""
        names: set[str | None] = set()
        for rule in filter(None, {self._best, self._rule(self._known.values())}):
            if rule.occurs_in(steps.values()):
                names.add(rule.among(steps))
                continue
            names.update(scored := [name for name in steps if steps[name]])
            if len(scored) > 1 and not self._said_why_all_stay:
                self._said_why_all_stay = True
                _log.warning(
                    "%s: no step has the metric %s yet, so all with other metrics are kept: %s",
                    self.folder.label,
                    quote(rule.metric),
                    listing(steps[scored[-1]]),
                )
        return names

    async def _prune(self, transfer: Transfer, own: str, commit: int, keep: int) -> None:
        """A step that cannot be read may be of a later version, and is left alone."""
        self._known, remains = await self._survey(transfer, self._known)
        heads = {name: head for name, head in self._known.items() if head and head.commit <= commit}
        order = sorted(
            heads, key=lambda name: (heads[name].commit, name == own, _number(name), name)
        )
        newest = {_number(name): name for name in order}
        current = [name for name in order if newest[_number(name)] == name]
        kept = {*current[-keep:], *self._may_be_best({n: heads[n].metrics for n in current})}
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
