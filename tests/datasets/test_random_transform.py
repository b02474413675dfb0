"""`random_transform`, and the errors of casts."""

import hashlib
from itertools import islice

import numpy as np
import pytest

import asyncio_tensors as at

from .support import table, write, write_shards
from .test_batches import documented_order


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.safetensors", table(40))


def draw(batch, rng):
    return {"y": batch["y"], "drawn": rng.bit_generator.random_raw()}


def documented_draw(seed, epoch, position):
    key = f"asyncio_tensors transform {seed} {epoch} {position}".encode()
    return np.random.PCG64(int.from_bytes(hashlib.shake_256(key).digest(16), "little")).random_raw()


def drawn(data, size=8, **options):
    return [batch["drawn"] for batch in data.iter_batches(size, random_transform=draw, **options)]


def test_the_seeding_never_changes(path):
    expected = [2121659354880079405, 4074850589047268239]
    assert drawn(at.sync.scan(path), 20, seed=7, epoch=2) == expected


@pytest.mark.parametrize("shuffle", [False, True])
def test_it_depends_on_seed_epoch_and_position_alone(path, shuffle):
    data = at.sync.scan(path)
    for epoch in range(2):
        expected = [documented_draw(5, epoch, position) for position in range(0, 40, 8)]
        assert drawn(data, shuffle=shuffle, seed=5) == expected
        drawn(data, shuffle=shuffle, seed=6)
        list(data.iter_batches(8, seed=5))  # neither pass moves that count
    ranks = [drawn(data, 4, shuffle=shuffle, rank=r, world_size=2) for r in range(2)]
    assert ranks == [[documented_draw(0, 0, p) for p in range(4 * r, 40, 8)] for r in range(2)]
    with data.iter_batches(8, shuffle=shuffle, epoch=9, random_transform=draw) as batches:
        batch = batches.get(3)
    assert batch["drawn"] == documented_draw(0, 9, 24)
    assert batch["y"].tolist() == [*(documented_order(40, 0, 9) if shuffle else range(40))][24:32]


@pytest.mark.parametrize("shuffle", [False, True])
def test_it_resumes(path, shuffle):
    data, how = at.sync.scan(path), {"shuffle": shuffle, "seed": 5}
    drawn(data, **how)
    with data.iter_batches(8, random_transform=draw, **how) as batches:
        list(islice(batches, 2))
        state = batches.state_dict()
        with pytest.raises(ValueError, match="state_dict"):
            _ = batches.position
        rest = [batch["drawn"] for batch in batches]
    again = at.sync.scan(path)
    assert drawn(again, resume=state) == rest
    assert drawn(again, resume=state) == drawn(data, **how)
    with pytest.raises(ValueError, match="seed is 6, but resume has 5"):
        drawn(again, resume=state, seed=6)
    with pytest.raises(ValueError, match="start_batch needs epoch="):
        drawn(again, start_batch=1, **how)


def test_it_comes_after_the_transform_and_before_the_cast(path):
    [batch] = at.sync.scan(path).iter_batches(
        40,
        transform=lambda batch: {"z": batch["y"] + 0.5},
        random_transform=lambda batch, rng: {"z": rng.permutation(batch["z"])},
        dtype={"z": "f2"},
    )
    assert batch["z"].dtype == "f2"
    assert batch["z"].tolist() != sorted(batch["z"].tolist()) == [n + 0.5 for n in range(40)]


def test_its_errors_name_it(path):
    async def awaited(batch, rng):
        return batch

    data = at.sync.scan(path)
    for wrong in (awaited, 0):
        with pytest.raises(TypeError, match="random_transform must be a plain function"):
            data.batches(8, random_transform=wrong)
    with pytest.raises(TypeError, match="random_transform must return a mapping"):
        list(data.iter_batches(8, random_transform=lambda batch, rng: None))


def test_a_cast_that_overflows_names_the_source(tmp_path):
    paths, narrow = write_shards(tmp_path, [5, 5, 5]), {"x": "i1"}
    with pytest.raises(at.CastError, match=r"^'.*part-1.safetensors': tensor 'x' has the value"):
        list(at.sync.scan(paths[1]).iter_batches(4, dtype=narrow))
    data, files = at.sync.scan(paths), "one of the 3 files from '.*part-0.*' to '.*part-2.*': "
    with pytest.raises(at.CastError, match=f"^{files}"):
        list(data.iter_batches(4, dtype=narrow))
    with pytest.raises(at.CastError, match=f"^the transform's result for {files}"):
        list(data.iter_batches(4, dtype=narrow, transform=dict))
    with data.iter_batches(4) as batches, pytest.raises(at.CastError, match=f"^{files}"):
        batches.get(0, {"x": np.empty((4, 5, 3), "i1")}, cast=True)
