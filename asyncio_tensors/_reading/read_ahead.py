"""The producing side of a reader.

`ReadAhead.fill` decodes ahead of the consumer, up to a budget of bytes, and puts runs of tensors in
`ready`. It is a task of its own: a lane for a local source, and else on a loop. The consumer only
ever waits for a wakeup, so cancelling it loses nothing. At most one task works on the source at a
time, and the consumer touches `records` only while there is none.

For npy records that the core can reach, `fill` only starts a prefetch. The consumer then takes its
turns itself, so that the GIL need not pass between them, until it meets something unusual.

A peer that waits for a reply to each small record would pay for two hops between threads each time.
So while records come whole and one by one, the task is `follow`, on the consumer's loop.
"""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from .._core import (
    NOTHING,
    Array,
    Layout,
    StoredTensor,
    TensorIOError,
    gil_is_contended,
    listing,
    quote,
)
from .._devices import Operand
from .._engine import (
    ON_HOST,
    SMALL_BYTES,
    Destination,
    await_producers,
    read_tensors,
)
from .._formats import SAFETENSORS, SNIFF_BYTES, Format
from .._io import StreamSource
from .._runtime import (
    SHARED_BYTES,
    Future,
    LoopScheduler,
    Wakeup,
    current_scheduler,
    pace,
    release_frames,
)
from .batches import is_small, next_batch, place_runs, read_shared, take_buffered, take_shared
from .file_prefetch import FilePrefetch
from .flow import FlowControl
from .frames import Framer
from .messages import IncomingMessage, is_message
from .prefetch import Prefetch
from .receiving import StreamPrefetch
from .records import RecordStream
from .runs import Run
from .shared import SharedValues
from .variables import Pair, assembled, pairs_in

READ_AHEAD_BYTES = 16 << 20
_MANY_RECORDS = 16
_BATCH_BYTES = 32 << 20
_RECORD_NAME = re.compile(r"arr_(0|[1-9][0-9]{0,17})")


def record_number(name: str) -> float:
    """Which record of a stream without names is called this; infinity if none is."""
    match = _RECORD_NAME.fullmatch(name)
    return int(match[1]) if match else math.inf


def reading_into(tensor: StoredTensor) -> str:
    return f"reading tensor {quote(tensor.name)} into an array"


class ReadAhead:
    """A reader's prefetch queue, and the task that fills it.

    `consumer` is its loop, if it has one, and what to call there to have reading go on. Only a
    stream needs that, since its peer would be held up.

    Attributes:
        upcoming: The tensor after those in `ready`, once its header has been read.
        eager: Whether to go past a header whose values have not arrived, or are large. The
            consumer turns this off when it may want to say where they go.
        failure: What made the source unreadable from here on.
        mixed: Records that are safetensors files are messages, even the first.
        opening_end: Where a first safetensors file ends that is given as tensors, and yet may turn
            out to be a feed's first message.
        turned_at: What had been `consumed` at the prefetch's last turn.
        following: The next task is to be `follow`, rather than `fill`.
    """

    def __init__(
        self,
        records: RecordStream,
        destination: Destination,
        budget: int,
        wakeup: Wakeup,
        flow: FlowControl,
        names: Sequence[str] | None,
        consumer: tuple[LoopScheduler, Callable[[], None]] | None,
    ) -> None:
        casts = destination.casts
        records.singly = names is not None or bool(casts and casts.by_name)
        self._names = names
        self._asked = list(casts.by_name if casts else ()) if names is None else names
        self._last_number = -1.0
        self._pairs: dict[str, Pair] = {}  # by the name of either half
        self._halves: dict[str, Array] = {}
        self.records = records
        self.destination = destination
        self._framer = Framer(records, destination)
        self.prefetch: Prefetch
        if isinstance(source := records.source, StreamSource):
            self.prefetch = StreamPrefetch(
                source, flow, self._watch, lambda: self.produced, budget, lambda: self._large_budget
            )
        else:
            self.prefetch, consumer = FilePrefetch(budget, self._watch), None
        self._consumer = consumer
        self.flow = flow
        self.budget = self._budget = self._large_budget = budget
        self._was_full = False
        self.ready: deque[Run] = deque()
        self.wakeup = wakeup
        self.upcoming: StoredTensor | None = None
        self.eager, self.mixed = False, flow.mixed
        self.ended = False
        self.opening_end = -1
        self.failure: BaseException | None = None
        self.produced = self.consumed = self.turned_at = 0
        self.following = self._may_follow = flow.watchable and destination.takes_as_stored
        records.cursor.widest = flow.window

    def _room(self) -> int:
        return self.budget - (self.produced - self.consumed) if self.eager else 0

    def _watch(self, job: Future[Any]) -> None:
        transfer, here = self.records.transfer, current_scheduler()
        loop = here if isinstance(here, LoopScheduler) else None
        job.on_done(self.wakeup.fire)
        if self._consumer is not None and self._consumer[0] is loop:
            job.on_done(partial(self.resume_soon, here=bool(loop and loop.finishes(job))))
        transfer.pool.track(job, transfer.proactor, background=True, scheduler=loop)

    def resume_soon(self, *, here: bool = False) -> None:
        """Have a stream read on, even if its consumer is busy elsewhere. `here` is on its loop."""
        if self._consumer is not None:
            loop, resume = self._consumer
            (loop.soon if here else loop.post)(resume)

    def take_turn(self) -> None:
        """While the prefetch is active: publish what it has read, and have it read on."""
        try:
            self.records.transfer.pool.check_open()
            if runs := self._turn(onward=self.eager):
                self._publish(runs)
        except Exception as error:
            release_frames(error)  # a job there would keep the caller's buffer exported
            self.failure = error
        self.turned_at = self.consumed
        if self.prefetch.unfinished:
            self.resume_soon(here=True)

    def _turn(self, *, onward: bool) -> list[Run]:
        prefetch, self.budget = self.prefetch, self._large_budget
        runs = prefetch.turn(self._room(), onward=onward)
        self._was_full, prefetch.was_full = self._was_full or prefetch.was_full, False
        return runs

    def widen(self) -> None:
        """The consumer must wait: raise the budget, if that is what held decoding up."""
        if self._was_full:
            self._was_full = False
            most = max(self._budget, self.flow.large_read_ahead)
            self._large_budget = min(2 * self._large_budget, most)

    def _has_room(self) -> bool:
        return not self.ready or self.produced - self.consumed < self.budget

    def _at_rest(self) -> bool:
        cursor = self.records.cursor
        return not (self.records.pending or cursor.buffered or cursor.has_returned)

    async def follow(self) -> None:
        """Decode small records as they arrive. Anything else is left to `fill`."""
        self.following = False
        await self.flow.watch(self._take_arrived)

    def _take_arrived(self) -> bool:
        if not self._has_room():
            self.following = True
            return False
        records = self.records
        try:
            more = records.cursor.refill(self.flow.receive_now)
            if not records.cursor.buffered:
                self.ended = True
            elif self._take_at_hand():
                return not more and self._at_rest()
        except BlockingIOError:
            return True
        except Exception as error:
            self.failure = error
        return False

    def _take_at_hand(self) -> bool:
        """Publish the buffer's first records, as far as they need no wait. False if none."""
        records, inbox, before = self.records, self.flow.inbox, self.produced
        while not records.pending and records.cursor.buffered:
            if inbox is not None and (runs := take_shared(self._framer, inbox)):
                self._publish(runs)
                continue
            if records.take_cached_header(whole=True) and (runs := take_buffered(self._framer)):
                self._publish(runs)
                if inbox is not None and inbox.reference_bytes(records.cursor.buffered):
                    continue
            break
        return self.produced > before

    async def _next_tensor(self) -> StoredTensor | IncomingMessage | None:
        """The next one that is wanted."""
        records = self.records
        while self._names is None or self._last_number >= records.count or not records.repeats:
            if not records.pending:
                await records.finish_record()
                if not await self.flow.next_record(records.cursor):
                    self._check_names()
                    return None
                if self._names is None and await records.go_on_to_records():
                    self._asked = []
                    self._pairs.clear()
                    self._cast(floats_only=False)
                if (inbox := self.flow.inbox) is not None:
                    records.shared = await SharedValues.find(records.cursor, inbox)
                mixed = records.repeats or (self.mixed and records.format is None)
                if mixed and is_message(await records.cursor.need(SNIFF_BYTES)):
                    return IncomingMessage(records)
            first = records.format is None
            tensor = await records.peek()
            if first and records.format is not None:
                self._begin(records.format)
            if tensor is None:
                break
            if records.shared is not None and not records.shared.placed:
                records.place_shared(tensor.end)
            if records.wants(tensor) or tensor.name in self._pairs:
                return tensor
            records.take()
        if self._names is None and records.format is not None and not records.repeats:
            await records.check_end()
            if error := records.omission(listed=False):
                raise error
        self._check_names()
        return None

    def _check_names(self) -> None:
        """Raise for those that no record has had."""
        records = self.records
        absent = [name for name in self._asked if record_number(name) >= records.count]
        if absent and records.repeats:
            label = records.source.label
            raise KeyError(f"{label} has {records.count:,} records, and no {listing(absent)}")

    def _cast(self, *, floats_only: bool) -> None:
        if (casts := self.destination.casts) is not None:
            casts = replace(casts, floats_only=floats_only)
            self.destination = replace(self.destination, casts=casts)
            self._framer = Framer(self.records, self.destination)

    def _begin(self, format: Format) -> None:
        """Once the first header has been read."""
        records = self.records
        self._cast(floats_only=format.stores_names)
        if format is SAFETENSORS and records.source is records.opened:
            self.opening_end = records.index.end
        if self._names is not None and format.repeats:
            self._last_number = max(map(record_number, self._names), default=-1)
        for name, pair in pairs_in(records.index, self._names).items():
            self._pairs[name] = self._pairs[pair.offsets.name] = pair
            records.singly, records.apart = True, self._pairs
        if records.is_one_record:
            tensors = records.index.stored
            if records.singly:
                present = dict.fromkeys(each.name for each in tensors)
                if absent := [name for name in self._asked if name not in present]:
                    raise KeyError(records.no_tensor(absent, present))
                tensors = [t for t in tensors if records.wants(t) or t.name in self._pairs]
            records.transfer.meter.expect(sum(each.layout.nbytes for each in tensors))

    async def fill(self) -> None:
        """An error that leaves the source intact, such as a limit, does not set `failure`."""
        records, many, since = self.records, False, self.records.boundary
        while self._has_room():
            if (
                self.eager
                and not records.pending
                and self.prefetch.begin_between(self._framer, since)
            ):
                if self.destination.takes_as_stored and self._consumer is not None:
                    return
                await self._drive()
                since = records.boundary
                continue
            with self.guard():
                if isinstance(tensor := await self._next_tensor(), IncomingMessage):
                    await self._read_message(tensor)
                    continue
                if tensor is not None and tensor.name in self._pairs:
                    await self._read_half(tensor, self._pairs[tensor.name])
                    continue
                self.upcoming = tensor
            destination = self.destination
            if tensor is None:
                self.ended = True
                return
            self.wakeup.fire()
            records.check(tensor, destination)
            if records.shared is not None:
                if not self.eager or await self._read_shared(tensor):
                    return
                continue
            small = is_small(tensor)
            if small and self.budget != self._budget:
                self.budget = self._budget
                continue
            whole = tensor.layout.nbytes <= len(records.cursor.buffered)
            if self.eager and (many or not whole) and await self._begin_prefetch():
                return
            came_whole = whole and tensor.layout.dtype.names is None
            if small and self.eager:
                await self.buffer(tensor, tensor.layout.nbytes)
            if small and (runs := take_buffered(self._framer)):
                many = records.count - runs[0].index >= _MANY_RECORDS
                if not destination.takes_as_stored:
                    with self.guard():
                        await place_runs(records, destination, runs)
                self._publish(runs)
                if self._may_follow and came_whole and self._at_rest():
                    self.following = True
                    return
            elif not self.eager:
                return
            elif not small:
                await self._read_large(tensor)
        self._was_full = True

    async def _begin_prefetch(self) -> bool:
        if began := await self.prefetch.begin_pending(self._framer):
            self.upcoming = None
            self.take_turn()
        return began

    async def _drive(self) -> None:
        """Take its turns while there is room: for a cast, a device, or a consumer with no loop."""
        prefetch = self.prefetch
        try:
            with self.guard():
                while prefetch.active:
                    await prefetch.wait()
                    if runs := self._turn(onward=self.eager):
                        await place_runs(self.records, self.destination, runs)
                        self._publish(runs)
                        await pace()
                    elif prefetch.active and not prefetch.busy:
                        self._turn(onward=False)
        finally:
            await prefetch.aclose()  # this loop finishes its jobs, and may end before the reader

    @contextmanager
    def guard(self, what: str = "its read-ahead") -> Iterator[None]:
        """Around steps after whose failure the position in the source is unknown."""
        try:
            yield
        except Exception as error:
            self.failure = error
            raise
        except BaseException:
            self.interrupted(what)
            raise

    def interrupted(self, what: str) -> None:
        label = self.records.source.label
        self.failure = TensorIOError(
            f"{label}: the reader is broken, because {what} was cancelled part-way"
        )

    async def buffer(self, tensor: StoredTensor, nbytes: int) -> None:
        with self.guard():
            await self.records.buffer(tensor, nbytes)

    async def _read_message(self, incoming: IncomingMessage) -> None:
        flow = self.flow
        if self.records.format is None:  # for any npy records that follow
            self._cast(floats_only=False)
        await incoming.read_header()
        nbytes, mark = incoming.nbytes, None
        if large := nbytes > SMALL_BYTES:
            await incoming.await_bytes(flow.min_bytes_before_alloc)
            await flow.borrow(nbytes)
        try:
            message = await incoming.read(self.destination)
            size = Layout(NOTHING.dtype, (nbytes,), nbytes)
            run = Run("", 0, 1, size, message, incoming.start, incoming.end - incoming.start)
            run.borrowed, mark = True, self.produced + run.cost  # which no fast path takes
        finally:
            if large:
                flow.repay(mark)
        if self._asked:
            self._asked = [name for name in self._asked if name not in message]
        flow.count(incoming.count - 1, 0)
        self._publish([run])

    async def _read_half(self, tensor: StoredTensor, pair: Pair) -> None:
        """Read the values or the offsets of rows of varying length. The later gives them whole."""
        records, name, start = self.records, pair.values.name, self.records.boundary
        destination = pair.destination(self.destination) if tensor.name == name else ON_HOST
        records.check(tensor, destination)
        read = await read_tensors(records.transfer, records.cursor, [records.take()], destination)
        self._halves[tensor.name] = read[0]
        if name in self._halves and pair.offsets.name in self._halves:
            halves = {each: self._halves.pop(each) for each in (name, pair.offsets.name)}
            whole = (await assembled(records, halves, {name: pair.how}, records.index))[name]
            dtype = whole.dtype if pair.how.text else whole.values.dtype
            layout = Layout(dtype, pair.spec.shape, halves[name].nbytes)
            self._publish([Run(name, 0, 1, layout, whole, start, records.boundary - start)])

    async def _read_shared(self, tensor: StoredTensor) -> bool:
        """And those at hand after it. True if the next task is to `follow`."""
        self.budget, mark = self._large_budget, None
        await self.flow.borrow(tensor.layout.nbytes)
        try:
            run = await read_shared(self.records, self.destination)
            mark = self.produced + run.cost
        finally:
            self.flow.repay(mark)
        self._publish([run])
        if self._may_follow:
            with self.guard():
                self._take_at_hand()
            self.following = self._at_rest()
        return self.following

    async def _read_large(self, tensor: StoredTensor) -> None:
        if self.flow.min_bytes_before_alloc:
            await self.buffer(tensor, min(tensor.layout.nbytes, self.flow.min_bytes_before_alloc))
        self.budget = self._large_budget
        room = self._room()
        # Half is read while the other half is used, unless each step must wait long for the GIL.
        most = room if gil_is_contended() else min(room, max(self.budget // 2, SHARED_BYTES))
        destination = (
            replace(self.destination, lazy=True) if self.flow.crowded else self.destination
        )
        batch = await next_batch(self._framer, destination, min(most, _BATCH_BYTES))
        await self.flow.borrow(batch.nbytes)
        mark = None
        try:
            await batch.allocate()
            with self.guard():
                runs = await batch.read()
            mark = self.produced + sum([run.cost for run in runs])
        finally:
            self.flow.repay(mark)
        self._publish(runs)

    def _publish(self, runs: list[Run]) -> None:
        staged = self.destination.backend.staged
        ready = self.records.transfer.copies_done() if staged else None
        tensors = nbytes = produced = 0
        for run in runs:
            run.ready = ready
            tensors += run.count
            nbytes += run.count * run.layout.nbytes
            produced += run.cost
        self.flow.count(tensors, nbytes)
        self.upcoming = None
        self.produced += produced
        self.ready.extend(runs)
        self.wakeup.fire()

    async def read_into(self, tensor: StoredTensor, out: Operand) -> None:
        """Read the upcoming tensor into the caller's array."""
        records = self.records
        async with records.transfer as transfer:
            await await_producers(transfer, [out])
            self.upcoming = None
            with self.guard(reading_into(tensor)):
                outs = {records.take().name: out}
                await records.read_values([tensor], self.destination, outs)
                await transfer.drain()
            self.flow.count(1, tensor.layout.nbytes)
