"""Import, exit and fork, each in a process of its own."""

import sys

import pytest

from ..support.children import python, run_child


def test_importing_starts_no_thread_and_imports_no_extra():
    code = """
        extras = {"cupy", "torch", "h5py", "httpx", "obstore", "ray", "tqdm", "trio"}
        print(threading.active_count(), extras & set(sys.modules))
    """
    assert run_child(code) == "1 set()"


def test_neither_open_pools_nor_stuck_work_hold_up_exit():
    code = """
        entered = threading.Semaphore(0)

        class Stuck:
            def read(self, size):
                entered.release()
                threading.Event().wait()

        for pool in None, at.ProactorPool():
            options = {"source": Stuck(), "pool": pool, "device": "cpu:0"}
            threading.Thread(target=at.sync.load, kwargs=options, daemon=True).start()
            entered.acquire()
        print("exiting")
    """
    assert run_child(code) == "exiting"


def test_a_plain_with_on_a_loop_does_not_wait_for_that_loop():
    code = """
        import faulthandler
        faulthandler.dump_traceback_later(10, exit=True)

        async def pieces():
            file = io.BytesIO()
            np.save(file, np.arange(3))
            yield file.getvalue()
            await asyncio.Event().wait()

        async def main():
            with at.ProactorPool() as pool:
                reader = await at.open_reader(pieces(), pool=pool).__aenter__()
                print((await reader.read())[1])
            await reader.aclose()

        asyncio.run(main())
    """
    assert run_child(code) == "[0 1 2]"


LATE = {
    "after others": "at.sync.save(io.BytesIO(), data); atexit.register(save)",
    "first": "atexit.register(save)",
    "thread": "threading.Thread(target=lambda: threading.main_thread().join() or save()).start()",
    "with no more threads": "atexit.register(save); atexit.register(forbid_threads)",
}


@pytest.mark.parametrize("when", LATE.values(), ids=LATE)
@pytest.mark.slow
def test_calls_work_while_python_exits(tmp_path, when):
    code = f"""
        import _thread, atexit, socket, warnings

        def forbid_threads():  # as Python 3.12 does
            def refuse(*_):
                raise RuntimeError("can't create new thread at interpreter shutdown")

            _thread.start_new_thread = threading.Thread.start = refuse

        def save():
            warnings.simplefilter("ignore", ResourceWarning)
            os.chdir(sys.argv[1])
            at.sync.save("a.npz", data, compress=True)
            at.sync.save("b", data, max_shard_bytes=1, durable=True)
            asyncio.run(at.save("c.safetensors", data))
            with at.ProactorPool() as pool, at.sync.open_writer("d.npz", pool=pool) as writer:
                writer.write(data["x"], "x")
            names = "a.npz", "b", "c.safetensors", "d.npz"
            print([int(at.sync.load(name, "x", device="cpu:0")[-1]) for name in names])
            one, other = socket.socketpair()
            at.sync.save(one, np.arange(3))
            print(at.sync.load(other))

        data = {{"x": np.arange(1_000_000), "y": np.ones(3)}}
        {when}
    """
    assert run_child(code, tmp_path).splitlines() == [str([999_999] * 4), "[0 1 2]"]


KEEPERS = {
    "a global": "kept = begin()",
    "an exit handler": "atexit.register(id, begin())",
}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_what_is_finalized_as_python_shuts_down_does_not_hang(tmp_path, keep):
    code = f"""
        import atexit, faulthandler, warnings
        from asyncio_tensors.testing import TcpProxy

        faulthandler.dump_traceback_later(30, exit=True)
        warnings.simplefilter("ignore", ResourceWarning)
        os.chdir(sys.argv[1])
        np.savez("a.npz", x=np.ones(3))

        def inside(context):
            with context:
                yield

        class Closer:
            def __init__(self, handle):
                self.handle, self.write = handle.__enter__(), os.write

            def __del__(self):
                try:
                    self.handle.close()
                except RuntimeError as error:
                    self.write(1, str(error).encode())

        def begin():
            proxy = TcpProxy()
            link = proxy.to_blocking("127.0.0.1", 1)  # it starts the loop, and is not connected to
            contexts = at.sync.open_reader("a.npz"), at.sync.open_writer("b.npz"), at.ProactorPool()
            generators = [*map(inside, [*contexts, proxy])]
            generators.append(iter(at.sync.scan("a.npz").iter_batches(1)))
            for each in generators:
                next(each)
            handles = at.sync.open_archive("a.npz"), at.sync.open_writer("c.npz")
            return link, generators, [*map(Closer, handles)]

        {keep}
    """
    said = run_child(code, tmp_path)  # only the writer that was to be finished has lost anything
    assert said.startswith("Python is shutting down")
    assert said.count("Python") == 1
    assert not {"b.npz", "c.npz"} & {each.name for each in tmp_path.iterdir()}


def test_forked_workers_load_while_the_parent_is_busy(tmp_path):
    code = """
        import multiprocessing, signal

        path, array = sys.argv[1], np.arange(1 << 20)
        np.save(path, array)
        own = at.ProactorPool(staging_bytes=1 << 20)

        def load():
            for pool in None, own:
                assert (at.sync.load(path, pool=pool) == array).all()
                assert (asyncio.run(at.load(path, device="cpu:0", pool=pool)) == array).all()

        def keep_busy():
            while not done:
                at.sync.load(path, device="cpu:0", pool=own)
                at.sync.load(path)

        def work(index):
            signal.alarm(60)
            kept[:] = -1
            load()
            at.sync.save(f"{path}.{index}", array[:index])
            own.close()

        load()
        kept, done = at.sync.load(path), False
        (busy := threading.Thread(target=keep_busy)).start()
        context = multiprocessing.get_context("fork")
        workers = [context.Process(target=work, args=[index]) for index in range(4)]
        for step in context.Process.start, context.Process.join:
            for worker in workers:
                step(worker)
        done = True
        busy.join()
        load()
        assert (kept == array).all()
        print([(w.exitcode, len(np.load(f"{path}.{i}"))) for i, w in enumerate(workers)])
    """
    assert run_child(code, tmp_path / "a.npy") == "[(0, 0), (0, 1), (0, 2), (0, 3)]"


def test_a_child_forked_from_a_running_loop_loads_but_cannot_use_its_parents_reader(tmp_path):
    code = """
        import multiprocessing, signal

        def work(reader):
            signal.alarm(60)
            print(asyncio.run(at.load(sys.argv[1], "arr_0")))
            try:
                reader.read()
            except RuntimeError as error:
                print("process" in str(error))

        async def main():
            with open(sys.argv[1], "wb") as file:
                for size in 2, 3:
                    np.save(file, np.arange(size))
            await at.load_dict(sys.argv[1])
            with at.sync.open_reader(sys.argv[1]) as reader:
                reader.read()
                child = multiprocessing.get_context("fork").Process(target=work, args=[reader])
                child.start()
                child.join()
                print(reader.read()[1])

        asyncio.run(main())
    """
    assert run_child(code, tmp_path / "a.npy").splitlines() == ["[0 1]", "True", "[0 1 2]"]


def test_calls_fail_cleanly_until_enough_descriptors_are_free(tmp_path):
    code = """
        import errno, resource, socket

        def stream():
            return at.sync.load(ours)

        def file():
            at.sync.save(path, np.ones(9))
            return at.sync.load(path)

        path, (ours, theirs) = sys.argv[1], socket.socketpair()
        np.save(data := io.BytesIO(), np.ones(9))
        theirs.sendall(data.getvalue())
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        for call in file, stream:
            held = []
            try:
                while True:
                    held.append(os.open(os.devnull, os.O_RDONLY))
            except OSError:
                pass
            while True:
                try:
                    print(call().sum())
                    break
                except OSError as error:
                    assert error.errno == errno.EMFILE, error
                    os.close(held.pop())
            for fd in held:
                os.close(fd)
        ours.close(), theirs.close()
    """
    assert run_child(code, tmp_path / "a.npy").split() == ["9.0", "9.0"]


@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize("threads_too", [False, True])
def test_gevent_is_refused_only_if_it_has_replaced_threads(tmp_path, imported_first, threads_too):
    pytest.importorskip("gevent")
    steps = [
        f"import gevent.monkey; gevent.monkey.patch_all(ssl=False, thread={threads_too})",
        "import asyncio, sys, numpy as np, asyncio_tensors as at",
    ]
    code = """
for call in (
    lambda: at.sync.save(sys.argv[1], np.ones(99)),
    lambda: len(list(at.sync.scan(sys.argv[1]).iter_batches(9))),
    lambda: len(asyncio.run(at.load(sys.argv[1]))),
):
    try:
        print(call())
    except RuntimeError as error:
        print(str(error).split()[-1])
"""
    script = "\n".join(steps[:: -1 if imported_first else 1]) + code
    result = python("-c", script, tmp_path / "a.npy", text=True)
    expected = ["patch_all(thread=False)"] * 3 if threads_too else ["None", "11", "99"]
    assert (result.returncode, result.stdout.split()) == (0, expected), result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it registers an exit handler with glibc")
def test_the_pools_loop_does_not_wake_once_python_is_gone():
    run_child("""
        import ctypes, time

        async def watch():
            asyncio.get_running_loop().add_reader(readable, int)

        libc, (readable, writable) = ctypes.CDLL(None), os.pipe()
        libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(300_000), None)  # slow, as torch's are
        libc.__cxa_atexit(libc.close, ctypes.c_void_p(writable), None)
        asyncio.run((pool := at.ProactorPool()).run(watch))
        time.sleep(0.2)  # a loop that is not yet asleep is stopped by Python itself
    """)
