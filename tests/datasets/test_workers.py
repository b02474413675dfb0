"""Passes in the workers of torch's `DataLoader`, which are started anew for each epoch."""

import os
import tempfile

import pytest

import asyncio_tensors as at

from ..support.children import run_child
from .support import numbers, table, write
from .test_epochs import ROWS, order

loading = pytest.importorskip("torch.utils.data")
DataLoader, IterableDataset = loading.DataLoader, loading.IterableDataset
get_worker_info = loading.get_worker_info
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return write(tmp_path / "a.safetensors", table(ROWS))


class Rows(IterableDataset):
    def __init__(self, data, ranks=1, **options):
        self.data, self.ranks, self.options = data, ranks, options

    def __iter__(self):
        info = get_worker_info()
        data = self.data if isinstance(self.data, at.Dataset) else at.sync.scan(self.data)
        place = {"rank": info.id, "world_size": self.ranks * info.num_workers}
        for batch in data.iter_batches(4, shuffle=True, **place, **self.options):
            yield numbers([batch])


def loader(rows, workers=2, **options):
    return DataLoader(rows, batch_size=None, num_workers=workers, **options)


def rows_of(batches):
    return [row for batch in batches for row in batch]


@pytest.mark.parametrize("how", ["copied", "scanned there", "persistent"])
def test_each_loop_is_the_next_epoch(path, how):
    rows = Rows(path if how == "scanned there" else at.sync.scan(path))
    batches = loader(rows, persistent_workers=how == "persistent")
    assert [rows_of(batches) for _ in range(3)] == [order(0), order(1), order(2)]
    assert rows_of(loader(rows)) == order(3)
    assert rows_of(loader(Rows(at.sync.scan(path)))) == order(0)


def test_workers_agree_after_a_loop_that_was_left_early(path):
    next(iter(batches := loader(Rows(at.sync.scan(path)))))
    assert rows_of(batches) == order(1)


def test_ranks_must_give_the_epoch_after_the_first(path):
    first = rows_of(batches := loader(rows := Rows(at.sync.scan(path), ranks=2)))
    with pytest.raises(ValueError, match=r"epoch=.*persistent_workers=True"):
        rows_of(batches)
    rows.options["epoch"] = 0
    assert rows_of(batches) == first


def test_new_workers_do_not_resume_again(path):
    state = {"shuffle": True, "seed": 0, "epoch": 5, "position": 8, "length": ROWS}
    batches = loader(rows := Rows(at.sync.scan(path), resume=state))
    assert rows_of(batches) == order(5)[8:]
    rows.options["resume"] = None
    assert rows_of(batches) == order(6)
    rows.options["resume"] = state
    with pytest.raises(ValueError, match="persistent_workers=True"):
        rows_of(batches)


def test_spawned_workers_count_on_and_leave_no_file(path, tmp_path):
    code = f"""
        import os
        os.environ["TMPDIR"] = os.path.dirname(sys.argv[1])
        from {__name__} import Rows, loader, order, rows_of
        rows = Rows(at.sync.scan(sys.argv[1]))
        assert rows_of(loader(rows, 1, multiprocessing_context="fork")) == order(0)
        assert rows_of(loader(rows, 1, multiprocessing_context="spawn")) == order(1)
        print(sum("passes" in name for name in os.listdir(os.environ["TMPDIR"])))
    """
    assert run_child(code, path).split()[-1] == "1"
    assert not any("passes" in name for name in os.listdir(tmp_path))
