"""A mix's rows: each source is stretched or thinned to its share, and they are interleaved evenly.

Users resume runs by this order, so it must never change; the manual gives it in full. Any row is
worked out from its number alone, and each source is gone through from front to back. The mix's
columns are those of its sources end to end, so that one gather reads from all of them.
"""

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from .._core import listing, quote, yield_gil
from .checksums import Coverage, Use
from .table import Column, Indices, Unit

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _scaled(values: Indices, times: int, plus: int, over: int) -> Indices:
    """`(values * times + plus) // over`, exactly, for values of at most `over`."""
    wide = values if over * times + plus < 2**63 else values.astype(object)
    result: Indices = ((wide * times + plus) // over).astype(np.int64, copy=False)
    return result


@dataclass(frozen=True, slots=True)
class _Share:
    """`count` rows of a source, whose columns begin at the row `first` of the mix's."""

    source: Coverage
    first: int
    count: int

    def rows(self, numbers: Indices, turns: Indices) -> Indices:
        length = len(self.source)
        own = _scaled(numbers, length, 0, self.count)
        if self.count < length:  # a fixed stride could pick one class of rows that alternate
            run = _scaled(numbers + 1, length, 0, self.count) - own
            jitter = (numbers.astype(np.uint64) * _GOLDEN >> np.uint64(32)).astype(np.int64)
            own, turns = own + (jitter + turns % run) % run, turns // run
        return self.first + self.source.column_rows(own, turns)

    def uses(self) -> Iterator[Use]:
        length, count, scattered = len(self.source), self.count, self.source.scattered
        for unit, start, stop, share in self.source.uses():
            if scattered:
                start, stop = 0, length
            start, stop = start * count // length, -(-stop * count // length)
            yield Use(unit, start, stop, share * count / length)


@dataclass(frozen=True, slots=True)
class _Pair:
    """The rows of two parts, interleaved: the first p have the nearest whole share of each."""

    left: "_Part"
    right: "_Part"
    count: int

    def rows(self, numbers: Indices, turns: Indices) -> Indices:
        share = self.left.count, self.count // 2, self.count
        before = _scaled(numbers, *share)
        is_left, result = _scaled(numbers + 1, *share) > before, np.empty_like(numbers)
        sides = (self.left, is_left, before), (self.right, ~is_left, numbers - before)
        for part, chosen, own in sides:
            if chosen.any():
                result[chosen] = part.rows(own[chosen], turns[chosen])
        yield_gil()
        return result

    def uses(self) -> Iterator[Use]:
        half = self.count // 2
        for part, plus in (self.left, half), (self.right, self.count - 1 - half):
            for use in part.uses():
                # How long the shortest beginning is that has so many of the part's rows.
                first, last = (
                    -((plus - rows * self.count) // part.count)
                    for rows in (use.start + 1, use.stop)
                )
                yield use._replace(start=first - 1, stop=last)


_Part: TypeAlias = _Share | _Pair


def _interleaved(shares: Sequence[_Share]) -> _Part:
    if len(shares) == 1:
        return shares[0]
    left, right = _interleaved(shares[: len(shares) // 2]), _interleaved(shares[len(shares) // 2 :])
    return _Pair(left, right, left.count + right.count)


class Mix(Coverage):
    """The rows `kept` of a mix."""

    def __init__(
        self,
        columns: Sequence[Column],
        shares: Sequence[_Share],
        kept: range,
        owed: Sequence[Unit] = (),
    ) -> None:
        super().__init__(columns, None, owed)
        self._shares, self._whole, self._kept = shares, _interleaved(shares), kept
        self.fronts = sum(each.source.fronts for each in shares)

    def __len__(self) -> int:
        return len(self._kept)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (self.columns, self._shares, self._kept, self.owed)

    @property
    def consecutive(self) -> bool:
        return False

    @property
    def scattered(self) -> bool:
        return any(each.source.scattered for each in self._shares)

    def column_rows(self, numbers: Indices, turns: Indices | int = 0) -> Indices:
        return self._whole.rows(numbers + self._kept.start, np.broadcast_to(turns, len(numbers)))

    def cut(self, start: int, stop: int, owed: Sequence[Unit]) -> "Mix":
        return Mix(self.columns, self._shares, self._kept[start:stop], owed)

    def _own_uses(self) -> Iterator[Use]:
        first, end = self._kept.start, self._kept.stop
        for use in self._whole.uses():
            if (start := max(use.start, first)) < (stop := min(use.stop, end)):
                share = use.share * (stop - start) / (use.stop - use.start)
                yield Use(use.unit, start - first, stop - first, share)
            yield_gil()


def shares_of(weights: Any, lengths: Sequence[int], rows: int) -> list[int]:
    """How many of the `rows` each source gives, by the largest remainder method."""
    listed: list[Any] = list(weights) if isinstance(weights, (Sequence, np.ndarray)) else [None]
    if not all(isinstance(w, numbers.Real) and not isinstance(w, bool) for w in listed):
        raise TypeError(f"weights must be a list of numbers, not {quote(weights)}")
    if len(listed) != len(lengths):
        raise ValueError(f"there are {len(lengths):,} datasets, but {len(listed):,} weights")
    if not all(0 <= weight < math.inf for weight in listed) or not any(listed):
        raise ValueError(f"weights must be finite, 0 or more, and not all 0, not {quote(weights)}")
    for place, (weight, length) in enumerate(zip(listed, lengths, strict=True)):
        if weight and not length:
            raise ValueError(f"dataset {place} has the weight {weight}, but no rows")
    exact = [Fraction(str(weight)) for weight in listed]  # so that 0.7 to 0.3 is 7 to 3
    total = sum(exact)
    counts, rests = map(list, zip(*(divmod(rows * each, total) for each in exact), strict=True))
    for place in sorted(range(len(rests)), key=lambda at: -rests[at])[: rows - sum(counts)]:
        counts[place] += 1
    return counts


def _check_alike(sources: Sequence[Coverage]) -> None:
    first = {column.spec.name: column.spec for column in sources[0].columns}
    for place, source in enumerate(sources):
        specs = {column.spec.name: column.spec for column in source.columns}
        if specs.keys() != first.keys():
            raise ValueError(
                f"dataset {place} has the columns {listing(specs)}, but dataset 0 has "
                f"{listing(first)}; to choose or rename columns, scan {{name: source, ...}}"
            )
        for name, spec in specs.items():
            if spec != first[name]:
                raise ValueError(
                    f"the rows of {quote(name)} are {spec.dtype} {spec.shape} in dataset {place}, "
                    f"but {first[name].dtype} {first[name].shape} in dataset 0"
                )


def _joined(name: str, tables: Sequence[Sequence[Column]]) -> Column:
    parts = [column for table in tables for column in table if column.spec.name == name]
    if len(edges := {str(part.stored.dtype) for part in parts}) > 1:
        raise ValueError(
            f"the offsets of {quote(name)} must have one dtype in all datasets, not "
            + " and ".join(sorted(edges))
        )
    return Column(parts[0].spec, [segment for part in parts for segment in part.segments])


def mixed(sources: Sequence[Coverage], counts: Sequence[int]) -> Mix:
    """With `counts[i]` rows of `sources[i]`, and one at least in all."""
    _check_alike(sources)
    firsts: dict[tuple[Column, ...], int] = {}  # selections of one dataset share its columns
    shares, end = [], 0
    for source, count in zip(sources, counts, strict=True):
        if count:
            if (table := tuple(source.columns)) not in firsts:
                firsts[table], end = end, end + len(table[0])
            shares.append(_Share(source, firsts[table], count))
    columns = [_joined(column.spec.name, list(firsts)) for column in sources[0].columns]
    return Mix(columns, shares, range(sum(counts)))
