"""Which epoch a pass over a dataset is, where it begins, and the state that resumes it.

Ranks never talk to each other. They stay in step because each counts its own passes, and because
nothing that one rank may do alone moves that count: a pass with other arguments, a pass over
another part of the dataset, or a look at one batch.
"""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._core import quote, whole_number
from .order import Schedule
from .workers import claim_epoch, worker

_MOST_DERIVED = 256


class Start(NamedTuple):
    epoch: int
    row: int = 0
    batch: int = 0


@dataclass(slots=True)
class EpochCounter:
    """Counts the passes with one order and rank.

    Attributes:
        name: The same in all its copies, and for all ranks.
        epoch: That of the next pass.
        peeked: The last pass has given its first batch and no more.
        running: How many open passes have given more.
        resumed: Where it last resumed, and the very state that it was given.
    """

    name: str
    epoch: int = 0
    peeked: bool = False
    running: int = 0
    resumed: tuple[Start, object] | None = None


class History:
    """A dataset's counters, and the histories of the datasets that were lately derived from it.

    A split or a window that is taken anew for each epoch so goes on counting.
    """

    def __init__(self, name: str | None = None) -> None:
        # Each worker that scans for itself stands for those before it.
        self.name = name or ("worker" if worker() else os.urandom(8).hex())
        self.counters: dict[Hashable, EpochCounter] = {}
        self._derived: dict[Hashable, History] = {}

    def derived(self, how: Hashable) -> "History":
        history = self._derived[how] = self._derived.pop(how, History(f"{self.name} {how}"))
        for old in list(self._derived)[:-_MOST_DERIVED]:
            self._derived.pop(old, history)
        return history

    def __getstate__(self) -> dict[str, Any]:
        # Threads may add to them.
        return vars(self) | {"counters": self.counters.copy(), "_derived": self._derived.copy()}


class Pass(NamedTuple):
    """One pass, which goes through the batches with these `numbers`."""

    epoch: int
    schedule: Schedule
    numbers: range


class Passes:
    """The passes of one call of `batches` or `iter_batches`.

    Attributes:
        seed: None unless there is a shuffle or a random transform.
    """

    def __init__(
        self,
        schedule: Schedule,
        shuffle: bool,
        seed: int | None,
        counter: EpochCounter | None,
        start: Start | None,
        resume: object,
    ) -> None:
        """With no `counter`, all passes are the epoch of `start`, at which the first one begins."""
        self.shuffle, self.seed = shuffle, seed
        self._schedule = schedule
        self._counter = counter or EpochCounter("")
        self._fixed = counter is None
        self._start = start
        self._resume = resume
        self._known_epoch = start.epoch if start else 0

    @property
    def in_a_worker(self) -> bool:
        """Whether `follow_workers` must come before each pass."""
        if self._fixed or worker() is None:
            return False
        return self._resume is not None if self._start else self.seed is not None

    def follow_workers(self) -> None:
        """Go on after the passes of a `DataLoader`'s earlier workers. This blocks."""
        counter, start, info = self._counter, self._first(), worker()
        place = self._schedule.rank, self._schedule.world_size
        epoch = claim_epoch(counter.name, start.epoch if start else counter.epoch)
        if start is not None:
            if claim_epoch(f"{counter.name} {start}", 0):
                raise ValueError(
                    "the DataLoader's earlier workers have resumed from this state, and these "
                    "would repeat their rows; pass persistent_workers=True to the DataLoader, or "
                    "give each later pass epoch= in place of resume="
                )
        elif epoch != counter.epoch and place not in ((0, 1), (info.id, info.num_workers)):
            raise ValueError(  # one rank may have looked at a batch, which no other would know
                "the DataLoader's new workers would repeat the order of its earlier ones, since "
                "they cannot tell which epoch the other ranks are in; pass epoch=, or pass "
                "persistent_workers=True to the DataLoader"
            )
        else:
            counter.epoch = epoch

    def _first(self) -> Start | None:
        """Where the next pass begins, unless it is a whole epoch. A state resumes only once."""
        start, state = self._counter.resumed or (None, None)
        if self._resume is None or start is None or start != self._start:
            return self._start
        if state is not self._resume:
            raise ValueError(
                "this dataset has already resumed from an equal state; to go back to it, scan the "
                "dataset again, and to go on with the next epoch, leave out resume="
            )
        return None

    def upcoming(self) -> Pass:
        whole = Start(self._known_epoch if self._fixed else self._counter.epoch)
        epoch, row, batch = self._first() or whole
        schedule = replace(self._schedule, start=row)
        schedule.check()
        if batch > (steps := schedule.steps):
            raise ValueError(f"start_batch is {batch:,}, but the epoch has {steps:,} batches")
        return Pass(epoch, schedule, range(batch, steps))

    def begin(self, one: Pass) -> None:
        self._counter.epoch = one.epoch
        if not one.numbers:
            self.count(one, 0)

    def count(self, one: Pass, given: int) -> None:
        """Note how many batches a pass has given.

        It uses up its epoch even if it is left early, or a loop of short passes would see the same
        rows for ever. A look at the first batch alone does not, unless it follows another with no
        pass running.
        """
        counter, peeking = self._counter, given == 1 < len(one.numbers)
        if counter.peeked or not peeking:
            if self._resume is not None and self._start is not None:
                counter.resumed = self._start, self._resume
            counter.epoch, self._start = max(counter.epoch, one.epoch + 1), None
        counter.peeked = peeking and not counter.running
        counter.running += given == 2

    def end(self, given: int) -> None:
        self._counter.running -= given >= 2

    def position(self, one: Pass, step: int) -> int:
        if self.seed is not None and one.epoch != self._known_epoch:
            raise ValueError(
                f"this pass is epoch {one.epoch:,}, so a position alone would resume it "
                f"{'in another order' if self.shuffle else 'with other random numbers'}; save "
                "batches.state_dict() and pass that as resume=, or pass epoch="
            )
        return one.schedule.position(step)

    def state(self, one: Pass, step: int) -> dict[str, int]:
        ended = step == one.numbers.stop
        return {
            "shuffle": self.shuffle,
            "seed": self.seed or 0,
            "epoch": one.epoch + ended,
            "position": 0 if ended else one.schedule.position(step),
            "length": one.schedule.rows,
        }


def _resumed(
    state: Mapping[str, int], rows: int, shuffle: bool, random: bool, seed: int, epoch: int | None
) -> tuple[bool, int, Start]:
    """The state's order and start. The arguments must agree with it, unless they are defaults."""
    if not isinstance(state, Mapping):
        raise TypeError(f"resume must be from batches.state_dict(), not a {type(state).__name__}")
    own = {}
    for key in ("shuffle", "seed", "epoch", "position", "length"):
        if key not in state:
            raise ValueError(f"resume must be from batches.state_dict(), but lacks {quote(key)}")
        own[key] = whole_number(f"resume[{quote(key)}]", state[key], least=0)
    if own["length"] != rows:
        raise ValueError(
            f"resume is the state of a dataset of {own['length']:,} rows, but this one has "
            f"{rows:,}, so rows would be repeated and lost; scan the same files to finish that "
            f"epoch, or pass epoch={own['epoch'] + bool(own['position'])} in place of resume= to "
            "begin a new one"
        )
    if own["position"] > rows:
        raise ValueError(f"resume is at row {own['position']:,}, but the epoch has {rows:,} rows")
    start = Start(own["epoch"], own["position"])
    if epoch is not None and start == Start(epoch + 1):  # it was taken at that epoch's last batch
        start = Start(epoch, rows)
    for name, given, saved in (
        ("shuffle", shuffle or None, bool(own["shuffle"])),
        ("seed", seed if seed and (own["shuffle"] or random) else None, own["seed"]),
        ("epoch", epoch, start.epoch),
    ):
        if given not in (None, saved):
            raise ValueError(f"{name} is {given}, but resume has {saved}; leave out one of them")
    return bool(own["shuffle"]), own["seed"], start


def plan_passes(
    history: History,
    schedule: Schedule,
    *,
    shuffle: bool,
    random: bool,
    seed: int,
    epoch: int | None,
    start_row: int,
    start_batch: int,
    resume: Mapping[str, int] | None,
) -> Passes:
    """Check these arguments of `Dataset.batches`. With `random`, it has a random transform."""
    shuffle, seed = bool(shuffle), whole_number("seed", seed, least=0)
    epoch = None if epoch is None else whole_number("epoch", epoch, least=0)
    if (row := whole_number("start_row", start_row, least=0)) > schedule.rows:
        raise ValueError(f"start_row is {row:,}, but the epoch has {schedule.rows:,} rows")
    batch, start = whole_number("start_batch", start_batch, least=0), None
    if resume is not None:
        if row or batch:
            raise ValueError("resume says where to begin, so leave out start_row and start_batch")
        shuffle, seed, start = _resumed(resume, schedule.rows, shuffle, random, seed, epoch)
    elif batch and (shuffle or random) and epoch is None:
        raise ValueError(
            f"each epoch has its own {'order' if shuffle else 'random numbers'}, so start_batch "
            "needs epoch=; or save batches.state_dict(), and pass that as resume="
        )
    elif row or batch or epoch is not None:  # with no epoch, only the first gives a `position`
        start = Start(epoch or 0, row, batch)
    order, counter = (shuffle, seed if shuffle or random else None), None
    if epoch is None:
        new = EpochCounter(f"{history.name} {schedule.rows} {order} {schedule.world_size}")
        counter = history.counters.setdefault((order, schedule.rank, schedule.world_size), new)
    return Passes(schedule, *order, counter, start, resume)
