"""A `Dataset` in torch's `DataLoader` and transformers' `Trainer`, and its batches as tensors."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, StackDataset, default_collate

import asyncio_tensors as at

from ..datasets.support import numbers, table, write

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes|pin_memory)")


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_a_data_loader_takes_a_mix(tmp_path, start):
    paths = write(tmp_path / "a.safetensors", table(10)), tmp_path / "b.deflated.npz"
    write(paths[1], table(20, 100))
    data = at.Dataset.mix([at.sync.scan(path) for path in paths], [1, 1], rows=40)
    assert data[0]["y"] == 0  # a forked worker inherits what this has set up
    workers = {None: 0, "fork": 2, "spawn": 1}[start]
    loader = DataLoader(data, 8, shuffle=True, num_workers=workers, multiprocessing_context=start)
    found = numbers([{name: each.numpy() for name, each in batch.items()} for batch in loader])
    assert sorted(found) == sorted([*range(10), *range(10), *range(100, 120)])


def test_rows_collate_with_text_and_bfloat16(tmp_path):
    x = np.arange(8).reshape(4, 2).astype(ml_dtypes.bfloat16)
    at.sync.save(tmp_path / "a.safetensors", {"x": x, "w": x[:, 0], "name": list("abcd")})
    data = at.sync.scan(tmp_path)
    [batch] = DataLoader(data, 4, collate_fn=lambda rows: default_collate(at.to_torch(rows)))
    assert batch["x"].dtype == batch["w"].dtype == torch.bfloat16
    assert (batch["x"].tolist(), batch["w"].tolist()) == (x.tolist(), [0, 2, 4, 6])
    assert batch["name"] == list("abcd")


def test_to_torch_of_a_ragged_batch(tmp_path):
    columns = {"ids": [np.arange(3), np.arange(1)], "label": np.arange(2), "text": ["a", "b"]}
    at.sync.save(tmp_path / "a.safetensors", columns)
    [batch] = at.sync.scan(tmp_path).iter_batches(2)
    tensors = at.to_torch(batch)
    assert tensors["ids"].values.data_ptr() == batch["ids"].values.ctypes.data
    assert torch.equal(tensors["ids"].padded(-1), torch.tensor([[0, 1, 2], [0, -1, -1]]))
    assert torch.equal(at.to_torch(batch["ids"])[0], torch.arange(3))
    assert tensors["text"] is batch["text"]


@pytest.mark.parametrize("ragged", [False, True])
def test_a_trainer_learns_the_same_as_from_memory(tmp_path, ragged):
    transformers = pytest.importorskip("transformers")
    rng = np.random.default_rng(0)
    ids = [rng.integers(5, 20, 3 + n % 4 if ragged else 6) for n in range(16)]
    columns = {
        "input_ids": ids if ragged else np.stack(ids),
        "label": rng.integers(0, 2, 16),
        "text": [f"row {n}" for n in range(16)],
    }
    at.sync.save(tmp_path / "a.safetensors", columns)
    tokenizer = transformers.BertTokenizer() if ragged else None

    def trained(rows, workers):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
        options = transformers.TrainingArguments(
            tmp_path / "run",
            per_device_train_batch_size=4,
            num_train_epochs=2,
            dataloader_num_workers=workers,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        model = transformers.BertForSequenceClassification(config)
        trainer = transformers.Trainer(
            model, options, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer
        )
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"]

    data = at.sync.scan(tmp_path / "a.safetensors")
    assert trained(data, 2 * ragged) == trained(StackDataset(**columns), 0)


def thinned_mix(folder):
    """It has room for 14 of the first source's 18 rows."""
    for name, rows in ("long", range(18)), ("short", range(18, 20)):
        at.sync.save(folder / f"{name}.safetensors", {"x": np.array(rows)})
    sources = [at.sync.scan(folder / f"{name}.safetensors") for name in ("long", "short")]
    return at.Dataset.mix(sources, [0.7, 0.3])


def test_a_shuffling_data_loader_comes_to_all_rows_of_a_mix(tmp_path):
    data = thinned_mix(tmp_path)

    def epochs(**options):
        generator = torch.Generator().manual_seed(0)
        sampler = torch.utils.data.RandomSampler(data, generator=generator)
        loader = DataLoader(data, 4, sampler=sampler, **options)
        return [torch.cat([batch["x"] for batch in loader]).tolist() for _ in range(12)]

    found = epochs()
    assert {row for rows in found for row in rows} == set(range(20))
    assert all(len({row for row in rows if row < 18}) == 14 for rows in found)
    assert epochs(num_workers=2, persistent_workers=True, multiprocessing_context="fork") == found


@pytest.mark.parametrize("size", [1, 4])
def test_set_epoch_chooses_the_sample_of_rows_in_order(tmp_path, size):
    data, seen = thinned_mix(tmp_path), set()
    [first] = data.iter_batches(20)
    for epoch in range(2):
        data.set_epoch(epoch)
        rows = torch.cat([batch["x"] for batch in DataLoader(data, size)]).tolist()
        [shuffled] = data.iter_batches(20, shuffle=True, epoch=epoch)
        assert sorted(rows) == sorted(shuffled["x"])
        assert [row["x"] for row in pickle.loads(pickle.dumps(data))] == rows
        assert np.array_equal(next(iter(data.iter_batches(20)))["x"], first["x"])
        seen.update(rows)
    assert seen == set(range(20))
    with pytest.raises(ValueError, match="epoch"):
        data.set_epoch(-1)


def test_a_trainer_comes_to_all_rows_of_a_mix_and_resumes_with_the_same(tmp_path):
    transformers = pytest.importorskip("transformers")

    def trained(size, epochs, resume=None):
        seen = []

        class Watching(torch.nn.Linear):
            def forward(self, x):
                seen.extend(x.tolist())
                return {"loss": self.weight.sum()}

        options = transformers.TrainingArguments(
            tmp_path / "run",
            per_device_train_batch_size=size,
            num_train_epochs=epochs,
            save_steps=32,
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(Watching(1, 1), options, train_dataset=thinned_mix(tmp_path))
        trainer.train(resume_from_checkpoint=resume)
        return seen

    assert set(trained(1, 2)) == set(whole := trained(4, 12)) == set(range(20))
    assert trained(4, 12, str(tmp_path / "run" / "checkpoint-32")) == whole[32 * 4 :]
