"""Find the mean of each colour channel over a folder of shards, on a local Ray cluster.

Run it with: python examples/ray_statistics.py (it needs the extra `ray`)
"""

import asyncio
import os
import tempfile
from pathlib import Path

import numpy as np

import asyncio_tensors as at


async def write_and_scan(folder: Path) -> at.Dataset:
    rng = np.random.default_rng(0)
    for index, count in enumerate((900, 100, 500, 2500)):  # tasks are even, though shards are not
        images = rng.integers(0, (64, 128, 256), (count, 16, 16, 3), np.uint8)
        labels = rng.integers(10, size=count)
        await at.save(folder / f"part-{index}.safetensors", {"image": images, "label": labels})
    return await at.Dataset.scan(folder)


def channel_means(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    means = batch["image"].mean(axis=(1, 2))
    return {"red": means[:, 0], "green": means[:, 1], "blue": means[:, 2]}


def main() -> None:
    # A cluster on this machine alone. To use a real one, call ray.init(address=...) instead.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this means loopback
    import ray

    with tempfile.TemporaryDirectory() as folder:
        data = asyncio.run(write_and_scan(Path(folder)))
        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20)
        try:
            means = at.ray.read(data).map_batches(channel_means).to_pandas()
        finally:
            ray.shutdown()
    print(f"{len(means):,} images:", ", ".join(f"{c} {m:.0f}" for c, m in means.mean().items()))


if __name__ == "__main__":
    main()
