"""`Dataset.mix`."""

import pickle
import tracemalloc
from collections import Counter
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._dataset import checksums, decoded

from ..io.remote.conftest import other_server  # noqa: F401
from ..io.remote.support import SECRET
from ..support.cancelling import every_way
from . import test_logs as logs
from .support import WRITERS, epoch, held, numbers, table, write
from .test_batches import documented_order
from .test_checksums import flip, safetensors_file

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:shuffling remote data")]
mix = at.Dataset.mix


def sources(folder, *lengths, suffix=".safetensors"):
    """Source i numbers its rows from 1000 * i."""
    paths = (write(folder / f"s{i}{suffix}", table(n, 1000 * i)) for i, n in enumerate(lengths))
    return [at.sync.scan(path) for path in paths]


def rows_of(data, size=16, **options):
    return numbers(list(data.iter_batches(size, **options)))


def shares(rows):
    return dict(Counter(row // 1000 for row in rows))


def documented_row(lengths, counts, p, turn=0):
    """The source and its row, as the manual gives them, without NumPy."""
    group = [i for i, count in enumerate(counts) if count]
    while len(group) > 1:
        first, second = group[: len(group) // 2], group[len(group) // 2 :]
        m, n = sum(counts[i] for i in first), sum(counts[i] for i in group)
        before, after = ((q * m + n // 2) // n for q in (p, p + 1))
        group, p = (first, before) if after > before else (second, p - before)
    [i] = group
    start, stop = (q * lengths[i] // counts[i] for q in (p, p + 1))
    jitter = p * 0x9E3779B97F4A7C15 % 2**64 // 2**32
    return i, start + (jitter + turn) % max(1, stop - start)


def documented_rows(lengths, counts, turn=0):
    found = (documented_row(lengths, counts, p, turn) for p in range(sum(counts)))
    return [1000 * source + row for source, row in found]


def test_the_order_never_changes(tmp_path):
    data = mix(sources(tmp_path, 3, 20, 4), [0.5, 0.3, 0.2], rows=12)
    assert rows_of(data) == [0, 1000, 0, 2000, 1, 1009, 1, 1012, 2, 2003, 2, 1017]
    shuffled = [2, 1002, 1019, 1, 0, 2000, 1006, 2, 0, 2003, 1, 1014]
    assert rows_of(data, shuffle=True, seed=7, epoch=2) == shuffled


@pytest.mark.parametrize(
    ("lengths", "weights", "rows", "counts"),
    [
        ([60, 40], [0.7, 0.3], None, [70, 30]),
        ([60, 40], [0.7, 0.3], 5, [4, 1]),
        ([60, 40], np.array([0.3, 0.7], "f4"), 5, [2, 3]),
        ([7, 90, 1], [1, 1, 1], 100, [34, 33, 33]),
        ([5, 0, 9, 31, 2], None, None, [5, 0, 9, 31, 2]),
        ([5, 8, 9, 31, 200], [Fraction(1, 3), 0, 2, 1e-9, 1], 211, [21, 0, 127, 0, 63]),
        ([10], [3], 25, [25]),
    ],
)
def test_shares_are_exact_and_in_the_documented_order(tmp_path, lengths, weights, rows, counts):
    data = mix(sources(tmp_path, *lengths), weights, rows)
    found = rows_of(data)
    assert found == documented_rows(lengths, counts)
    assert shares(found) == {i: count for i, count in enumerate(counts) if count}
    for i, count in enumerate(counts):
        given = np.cumsum([row // 1000 == i for row in found])
        assert np.abs(given - np.arange(1, len(data) + 1) * count / len(data)).max() <= 1
        repeats = [found.count(1000 * i + row) for row in range(lengths[i])] or [0]
        assert max(repeats) - min(repeats) <= 1
    for number in range(2):
        rows = documented_rows(lengths, counts, number)
        expected = [rows[p] for p in documented_order(len(data), 3, number)]
        assert rows_of(data, 7, shuffle=True, seed=3) == expected


def test_shuffled_epochs_come_to_all_rows_of_a_long_source(tmp_path):
    a, b, c = sources(tmp_path, 10, 40, 5)
    inner = mix([a, b], rows=30, weights=[1, 2])
    outer = mix([inner, c], [3, 1], rows=20)
    assert len({row for _ in range(2) for row in rows_of(inner, shuffle=True)}) == 50
    assert len({row for _ in range(4) for row in rows_of(outer, shuffle=True)}) == 55
    assert rows_of(inner) == rows_of(inner) == [row["y"] for row in inner]
    assert set(rows_of(outer)) <= {*rows_of(inner), *rows_of(c)}


def test_sampling_does_not_fall_in_step_with_rows_that_alternate(tmp_path):
    assert 200 < sum(row % 2 for row in rows_of(mix(sources(tmp_path, 1000), rows=500))) < 300


def test_memory_does_not_grow_with_the_rows(tmp_path):
    parts, counts = sources(tmp_path, 7, 900, 11), [5 * 10**16, 3 * 10**16, 2 * 10**16]
    tracemalloc.start()
    try:
        data = mix(parts, [5, 3, 2], rows=10**17)
        _, tail = data.split(0.25)
        found = next(iter(tail.iter_batches(50, start_row=12345, read_ahead=0)))
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
    first = len(data) - len(tail) + 12345
    expected = [documented_row([7, 900, 11], counts, first + p) for p in range(50)]
    assert [divmod(row, 1000) for row in numbers([found])] == expected
    assert len(pickle.dumps(data)) < 10_000
    assert data[-1]["y"] in (6, 1899, 2010)


def test_it_resumes_on_other_ranks_in_another_process(tmp_path):
    def made():
        return pickle.loads(pickle.dumps(mix(sources(tmp_path, 20, 100), [2, 1])))

    whole = rows_of(made(), shuffle=True, seed=1, epoch=3)
    with made().iter_batches(8, shuffle=True, seed=1, epoch=3) as batches:
        before, state = numbers(list(islice(batches, 3))), batches.state_dict()
    data = made()
    ranks = [list(data.iter_batches(4, resume=state, rank=r, world_size=3)) for r in range(3)]
    assert before + numbers([batch for step in zip(*ranks, strict=True) for batch in step]) == whole


def test_a_mix_that_is_made_anew_goes_on_counting_epochs(tmp_path):
    parts = sources(tmp_path, 9, 30)
    passes = [rows_of(mix(parts, [1, 1]), shuffle=True) for _ in range(2)]
    assert passes == [rows_of(mix(parts, [1, 1]), shuffle=True, epoch=n) for n in range(2)]
    assert rows_of(parts[0], shuffle=True) == documented_order(9, 0, 0)


def test_parts_of_a_mix_and_mixes_of_parts(tmp_path):
    a, b = sources(tmp_path, 12, 200)
    data = mix([a, b], [1, 1], rows=120)
    rows = rows_of(data)
    train, validation = data.split(0.25)
    assert (rows_of(train), rows_of(validation)) == (rows[:90], rows[90:])
    seen = {row for _ in range(4) for row in rows_of(train, shuffle=True)}
    assert seen.isdisjoint(rows_of(validation))
    assert [row for r in range(7) for row in rows_of(train.shard(r, 7))] == rows[:90]
    assert rows_of(validation.select([3, -1, 3])) == [rows[93], rows[-1], rows[93]]
    assert rows_of(data.split(0)[1]) == []
    assert (data.specs, data.first_offset) == (a.specs, None)
    with data.iter_batches(50) as batches:
        out = {"y": np.empty(50, "i8")}
        assert numbers([batches.get(1, out)]) == out["y"].tolist() == rows[50:100]

    both = mix([b.select([9, 4]), b.select([1, 2]), a.split(0.5)[1]], [1, 1, 3])
    assert sorted(rows_of(both)) == [*range(6, 12), 1001, 1002, 1004, 1009]
    [batch] = mix([a.windows(4), b.windows(4)], [1, 1], rows=6).iter_batches(6)
    assert (np.diff(batch["y"]) == 1).all()
    assert shares(batch["y"][:, 0].tolist()) == {0: 3, 1: 3}
    with pytest.raises(ValueError, match="take windows first"):
        data.windows(2)


def test_columns_go_by_name(tmp_path):
    [a], path = sources(tmp_path, 4), write(tmp_path / "b.npz", table(4, 1000))
    data = mix([a, at.sync.scan(dict.fromkeys(reversed(list(a.specs)), path))])
    assert shares(rows_of(data)) == {0: 4, 1: 4}


@pytest.mark.parametrize("shuffle", [False, True])
async def test_every_kind_of_file_here_and_remote(tmp_path, server, shuffle):
    paths = [write(tmp_path / f"s{s}", table(9 + 5 * i, 1000 * i)) for i, s in enumerate(WRITERS)]
    places = [server.put(path.name, path) if i % 2 else path for i, path in enumerate(paths)]
    parts = [await at.Dataset.scan(place) for place in places]
    data = mix(parts, [1] * len(parts), rows=25 * len(parts))
    found = numbers(await epoch(data, 16, shuffle=shuffle))
    assert sorted(found) == sorted(documented_rows([*map(len, parts)], [25] * len(parts)))
    assert not held(tmp_path)


def test_compressed_sources_are_decoded_once_in_order(tmp_path, monkeypatch):
    real, blocks = decoded.Decoder._decode, []

    async def decode(self, transfer, segment, start, stop):
        blocks.append((segment, start))
        return await real(self, transfer, segment, start, stop)

    monkeypatch.setattr(decoded.Decoder, "_decode", decode)
    data = mix(sources(tmp_path, 200, 200, 200, suffix=".deflated.npz"))
    assert len(rows_of(data, 4, cache_bytes=8000, read_ahead=0)) == 600
    assert 6 < len(blocks) == len(set(blocks))


@logs.every_path
async def test_logs_ragged_rows_and_text(tmp_path, how):
    await at.save(tmp_path / "a.safetensors", logs.rows(100, 20))
    places = await logs.write(tmp_path / "log", 0, 10), tmp_path / "a.safetensors"
    data = mix([await at.Dataset.scan(place) for place in places], [1, 2], rows=60)
    assert sorted(await logs.ids_of(data, **how)) == sorted([*range(20), *[*range(100, 120)] * 2])


async def test_each_source_keeps_its_credentials_to_itself(tmp_path, server, other_server):  # noqa: F811
    parts = []
    for i, each in enumerate([server, other_server]):
        url = each.put("a.safetensors", write(tmp_path / f"{i}.safetensors", table(9, 1000 * i)))
        parts.append(await at.Dataset.scan(url, headers={"x-token": f"{SECRET}{i}"}))
    data = mix([mix(parts[::-1]), parts[1]])
    before = [len(server.requests), len(other_server.requests)]
    assert shares(numbers(await epoch(data, 5, headers={"x-run": "1"}))) == {0: 9, 1: 18}
    for i, each in enumerate([server, other_server]):
        sent = {(r.headers["x-token"], r.headers["x-run"]) for r in each.requests[before[i] :]}
        assert sent == {(f"{SECRET}{i}", "1")}
    assert SECRET.encode() not in pickle.dumps(data)


@pytest.mark.filterwarnings("error")
async def test_only_a_remote_source_with_no_cache_is_warned_of(tmp_path, server):
    path = write(tmp_path / "a.safetensors", table(9))
    url, cache = server.put(path.name, path), {"cache_dir": tmp_path / "cache"}
    parts = [await at.Dataset.scan(path), await at.Dataset.scan(url, storage_options=cache)]
    mix(parts).batches(4, shuffle=True)
    with pytest.warns(RuntimeWarning, match="cache_dir"):
        mix([*parts, await at.Dataset.scan(url)]).batches(4, shuffle=True)


@pytest.mark.parametrize("damaged", range(4))
def test_checksums_are_verified(tmp_path, monkeypatch, damaged):
    monkeypatch.setattr(checksums, "_SPARE_BYTES", 0)
    paths = [safetensors_file(tmp_path, table(30, 30 * i), f"s{i}")[0] for i in range(4)]
    flip(paths[damaged], table(1, 30 * damaged + 20)["x"])
    parts = [at.sync.scan(paths[:2]), at.sync.scan(paths[2:]).select(np.arange(60)[::-1])]
    data = mix([mix(parts[:1], rows=40), parts[1]], [1, 3], rows=160)
    for shuffle in (True, False):
        with pytest.raises(at.ChecksumError, match=f"s{damaged}"):
            [numbers([batch]) for batch in data.iter_batches(2, shuffle=shuffle)]  # all are whole
    with pytest.raises(at.ChecksumError, match=f"s{damaged}"):
        [list(data.shard(rank, 20).iter_batches(8)) for rank in range(20)]


@every_way
async def test_a_cancelled_step_loses_no_batch(tmp_path, canceller):
    paths = [write(tmp_path / f"{i}.safetensors", table(6, 1000 * i)) for i in range(2)]
    data = mix([await at.Dataset.scan(path) for path in paths], [1, 2])
    for step in canceller.steps():
        got = []
        async with data.batches(6) as batches:

            async def take(got=got, batches=batches):
                async for batch in batches:
                    got.append(batch)

            await canceller.cancels(step, take)
            await take()
        assert numbers(got) == documented_rows([6, 6], [4, 8])


def test_offsets_of_different_dtypes_are_refused(tmp_path):
    for kind in ("i4", "i8"):
        np.savez(tmp_path / kind, ids=np.arange(5), offsets=np.array([0, 2, 5], kind))
    parts = [at.sync.scan(path, ragged={"ids": "offsets"}) for path in tmp_path.iterdir()]
    with pytest.raises(ValueError, match=r"offsets of 'ids' .* not int32 and int64"):
        mix(parts)


def test_bad_arguments(tmp_path):
    a, b, empty = sources(tmp_path, 4, 4, 0)
    wide = at.sync.scan(write(tmp_path / "wide.npz", table(4, shape=(2,))))
    only_y = at.sync.scan({"y": tmp_path / "wide.npz"})
    for error, message, *arguments in [
        (TypeError, "must be a list, not a Dataset", a),
        (TypeError, "dataset 1 must be a Dataset, not str", [a, "b.npz"]),
        (ValueError, "at least one dataset", []),
        (ValueError, "at least one dataset", [empty], [1], 4),
        (TypeError, "list of numbers", [a, b], 0.5),
        (TypeError, "list of numbers", [a, b], ["1", "2"]),
        (ValueError, "2 datasets, but 1 weights", [a, b], [1]),
        *((ValueError, "finite, 0 or more", [a, b], [0, w]) for w in (0, -1, np.nan, np.inf)),
        (ValueError, "dataset 1 has the weight 1, but no rows", [a, empty], [1, 1]),
        (ValueError, "rows", [a, b], None, 0),
        (ValueError, "rows must be below", [a, b], None, 2**63),
        (TypeError, "rows", [a, b], None, 1e3),
        (ValueError, r"'x' are int32 \(2,\) in dataset 1, but int32 \(5, 3\)", [a, wide]),
        (ValueError, "dataset 1 has the columns 'y', but", [a, only_y]),
    ]:
        with pytest.raises(error, match=message):
            mix(*arguments)
