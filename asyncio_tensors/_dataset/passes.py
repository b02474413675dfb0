"""Which epoch a pass over a dataset is, where it begins, and the state that resumes it.

Ranks never talk to each other. They stay in step because each counts its own passes, and because
nothing that one rank may do alone moves that count: a pass with other arguments, a pass over
another part of the dataset, or a look at one batch.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._core import quote, whole_number
from .order import Schedule

_MOST_DERIVED = 256


@dataclass(slots=True)
class EpochCounter:
    """The epoch of the next pass. `peeked`: the last one has given its first batch and no more."""

    epoch: int = 0
    peeked: bool = False


class History:
    """A dataset's counters, and the histories of the datasets that were lately derived from it.

    A split or a window that is taken anew for each epoch so goes on counting.
    """

    def __init__(self) -> None:
        self.counters: dict[Hashable, EpochCounter] = {}
        self._derived: dict[Hashable, History] = {}

    def derived(self, how: Hashable) -> "History":
        history = self._derived[how] = self._derived.pop(how, History())
        for old in list(self._derived)[:-_MOST_DERIVED]:
            self._derived.pop(old, history)
        return history

    def __getstate__(self) -> dict[str, Any]:
        return {name: held.copy() for name, held in vars(self).items()}  # threads may add to them


class Start(NamedTuple):
    epoch: int
    row: int = 0
    batch: int = 0


class Pass(NamedTuple):
    """One pass, which goes through the batches with these `numbers`."""

    epoch: int
    schedule: Schedule
    numbers: range


class Passes:
    """The passes of one call of `batches` or `iter_batches`.

    Attributes:
        seed: None for the rows' own order.
    """

    def __init__(
        self, schedule: Schedule, seed: int | None, counter: EpochCounter, start: Start | None
    ) -> None:
        """With no `start`, the first pass too is the counter's epoch, from its beginning."""
        self.seed = seed
        self._schedule = schedule
        self._counter = counter
        self._start = start
        self._known_epoch = start.epoch if start else 0

    def upcoming(self) -> Pass:
        epoch, row, batch = self._start or Start(self._counter.epoch)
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
        rows for ever. A look at the first batch alone does not, unless it follows another.
        """
        counter, peeking = self._counter, given == 1 < len(one.numbers)
        if counter.peeked or not peeking:
            counter.epoch, self._start = max(counter.epoch, one.epoch + 1), None
        counter.peeked = peeking

    def position(self, one: Pass, step: int) -> int:
        if self.seed is not None and one.epoch != self._known_epoch:
            raise ValueError(
                f"this pass is epoch {one.epoch:,}, so a position alone would resume it in another "
                "order; save batches.state_dict() and pass that as resume=, or pass epoch="
            )
        return one.schedule.position(step)

    def state(self, one: Pass, step: int) -> dict[str, int]:
        ended = step == one.numbers.stop
        return {
            "shuffle": self.seed is not None,
            "seed": self.seed or 0,
            "epoch": one.epoch + ended,
            "position": 0 if ended else one.schedule.position(step),
            "length": one.schedule.rows,
        }


def _resumed(
    state: Mapping[str, int], rows: int, shuffle: bool, seed: int, epoch: int | None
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
        ("seed", seed if seed and own["shuffle"] else None, own["seed"]),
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
    seed: int,
    epoch: int | None,
    start_row: int,
    start_batch: int,
    resume: Mapping[str, int] | None,
) -> Passes:
    """Check these arguments of `Dataset.batches`."""
    shuffle, seed = bool(shuffle), whole_number("seed", seed, least=0)
    epoch = None if epoch is None else whole_number("epoch", epoch, least=0)
    if (row := whole_number("start_row", start_row, least=0)) > schedule.rows:
        raise ValueError(f"start_row is {row:,}, but the epoch has {schedule.rows:,} rows")
    batch, start = whole_number("start_batch", start_batch, least=0), None
    if resume is not None:
        if row or batch:
            raise ValueError("resume says where to begin, so leave out start_row and start_batch")
        shuffle, seed, start = _resumed(resume, schedule.rows, shuffle, seed, epoch)
    elif batch and shuffle and epoch is None:
        raise ValueError(
            "each epoch has its own order, so start_batch needs epoch=; or save "
            "batches.state_dict(), and pass that as resume="
        )
    elif row or batch or epoch is not None:  # with no epoch, only the first gives a `position`
        start = Start(epoch or 0, row, batch)
    order, counter = seed if shuffle else None, EpochCounter()
    if epoch is None:
        counter = history.counters.setdefault((order, schedule.rank, schedule.world_size), counter)
    return Passes(schedule, order, counter, start)
