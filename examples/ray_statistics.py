"""Find the mean of each colour channel over a folder of shards, on a local Ray cluster.

Run it with: python examples/ray_statistics.py (it needs the extra `ray`)
"""

import asyncio
import os
import site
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


def start_local_cluster(folder: Path) -> None:
    """One that talks to no other machine. For a real cluster, call ray.init(address=...)."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this means loopback
    # Without this file in its home, Ray asks the clouds' metadata servers where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(folder), USERPROFILE=str(folder))
    import ray

    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = asyncio.run(write_and_scan(Path(folder)))
        start_local_cluster(Path(folder))
        import ray

        try:
            means = at.ray.read(data).map_batches(channel_means).to_pandas()
        finally:
            ray.shutdown()
    print(f"{len(means):,} images:", ", ".join(f"{c} {m:.1f}" for c, m in means.mean().items()))


if __name__ == "__main__":
    main()
