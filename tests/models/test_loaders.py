"""A `Dataset` in torch's `DataLoader` and transformers' `Trainer`, and its batches as tensors."""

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
