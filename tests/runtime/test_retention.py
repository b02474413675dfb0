import gc
import time
import weakref

import numpy as np

import asyncio_tensors as at

from ..support.children import run_child


def test_a_pool_does_not_keep_the_result_of_the_call_that_started_it(tmp_path):
    at.sync.save(path := tmp_path / "a.safetensors", {"x": np.ones(1 << 20)})
    with at.ProactorPool() as pool:
        result = weakref.ref(at.sync.load_dict(path, pool=pool)["x"])
        deadline = time.monotonic() + 10  # the pool's threads let go just after they wake us
        while result() is not None and time.monotonic() < deadline:
            gc.collect()
        assert result() is None


def test_a_cancelled_load_frees_its_arrays_without_the_collector(tmp_path):
    at.sync.save(path := tmp_path / "a.safetensors", {"x": np.ones(6 << 20)})
    code = """
        import gc, time
        from asyncio_tensors._runtime.memory import _mappings
        from asyncio_tensors._engine.read import _Read
        from asyncio_tensors._runtime.futures import Future
        from asyncio_tensors._runtime.tasks import wait_detached

        async def main():
            loop, stalled = asyncio.get_running_loop(), asyncio.Event()

            async def stalling(read, outcome, job):
                await outcome
                loop.call_soon_threadsafe(stalled.set)
                await wait_detached(Future())

            _Read._account = stalling
            load = asyncio.create_task(at.load_dict(sys.argv[1]))
            await stalled.wait()
            print(len(_mappings))
            load.cancel()
            await asyncio.wait([load])

        gc.disable()
        asyncio.run(main())
        deadline = time.monotonic() + 20
        while _mappings and time.monotonic() < deadline:
            time.sleep(0.01)
        print(len(_mappings))
    """
    assert run_child(code, path).split() == ["1", "0"]
