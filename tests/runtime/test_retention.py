import gc
import time
import weakref

import numpy as np

import asyncio_tensors as at


def test_a_pool_does_not_keep_the_result_of_the_call_that_started_it(tmp_path):
    at.sync.save(path := tmp_path / "a.safetensors", {"x": np.ones(1 << 20)})
    with at.ProactorPool() as pool:
        result = weakref.ref(at.sync.load_dict(path, pool=pool)["x"])
        deadline = time.monotonic() + 10  # the pool's threads let go just after they wake us
        while result() is not None and time.monotonic() < deadline:
            gc.collect()
        assert result() is None
