"""Train a small classifier from two headerless files, with a validation split.

Run it with: python examples/train_from_raw_files.py
"""

import asyncio
import tempfile
from pathlib import Path

import numpy as np

import asyncio_tensors as at

SAMPLES, FEATURES, CLASSES = 20_000, 32, 4


def write_samples(folder: Path) -> None:
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASSES, size=SAMPLES, dtype=np.int32)
    centres = rng.normal(scale=0.6, size=(CLASSES, FEATURES))
    features = centres[labels] + rng.normal(size=(SAMPLES, FEATURES))
    features.astype(np.float32).tofile(folder / "input.bin")
    labels.tofile(folder / "expected.bin")


def gradient(weights: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """That of a softmax's cross-entropy."""
    logits = x @ weights
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(y)), y] -= 1
    return x.T @ error / len(y)


async def accuracy(weights: np.ndarray, data: at.Dataset) -> float:
    right = 0
    async with data.batches(1024) as batches:
        async for batch in batches:
            right += np.sum((batch["x"] @ weights).argmax(axis=1) == batch["y"])
    return right / len(data)


async def main(folder: Path) -> None:
    data = await at.Dataset.raw(
        {
            folder / "input.bin": [at.TensorSpec("x", "float32", (FEATURES,))],
            folder / "expected.bin": [at.TensorSpec("y", "int32", ())],
        }
    )
    train, validation = data.split(validation=0.2)
    weights = np.zeros((FEATURES, CLASSES), np.float32)
    print(f"{len(train):,} samples to train on, {len(validation):,} to validate with")
    print(f"untrained: accuracy {await accuracy(weights, validation):.3f}")
    for epoch in range(3):
        async with train.batches(128, shuffle=True, drop_last=True) as batches:
            async for batch in batches:  # the next ones are read during this step
                weights -= 0.05 * gradient(weights, batch["x"], batch["y"])
        print(f"epoch {epoch}: accuracy {await accuracy(weights, validation):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_samples(Path(name))
        asyncio.run(main(Path(name)))
