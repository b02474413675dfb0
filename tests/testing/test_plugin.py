"""The plugin as users run it: in a pytest of its own."""

import os
from hashlib import sha256
from importlib.metadata import entry_points
from itertools import dropwhile, takewhile

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors.testing import assert_close

from ..support.children import ROOT

INSTALLED = bool(entry_points(group="pytest11", name="asyncio_tensors"))
PRELUDE = """
import asyncio, os, sys
import anyio, numpy as np, pytest
import asyncio_tensors as at
from asyncio_tensors import testing
"""
PLUGINS = {
    "anyio": "pytestmark, async_fixture = pytest.mark.anyio, pytest.fixture",
    "asyncio": "from pytest_asyncio import fixture as async_fixture",
}
LOOPS = """
import pytest

uvloop = pytest.param(("asyncio", {"use_uvloop": True}), id="a-uv")

@pytest.fixture(params=["asyncio", uvloop, "trio"])
def anyio_backend(request):
    return request.param
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Where the package is installed, only its entry point brings the plugin."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    if not INSTALLED:
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    plugin = [] if INSTALLED else ["-p", "_asyncio_tensors_pytest"]
    plugin += ["-p", "no:hypothesispytest", "-p", "no:cacheprovider"]  # they only take time
    pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
    return lambda *args: pytester.runpytest_subprocess(*plugin, "-rfE", *args, timeout=110)


@pytest.fixture(params=PLUGINS)
def plugin(request, pytester):
    """Writes a module of async tests. Gives the options to run it with, and the number of loops."""
    for module in ("xdist", "pytest_asyncio", "trio", "uvloop"):
        pytest.importorskip(module)

    def write(source):
        pytester.makepyfile(test_suite=PRELUDE + PLUGINS[request.param] + "\n" + source)
        if request.param == "asyncio":
            return ["-p", "no:anyio", "--asyncio-mode=auto"], 1
        pytester.makeconftest(LOOPS)
        return ["-p", "no:asyncio"], 3

    return write


def test_tox_has_installed_the_entry_point():
    if "TOX_ENV_NAME" not in os.environ:
        pytest.skip("only tox is sure to install the package")
    assert INSTALLED


def test_it_costs_nothing_until_a_fixture_is_used(pytester, run):
    pytester.makepyfile("""
        import sys

        def test_before(request):
            assert request.config.getoption("--update-tensors") is False
            assert not {"asyncio_tensors", "numpy", "cupy", "ml_dtypes"} & set(sys.modules)

        def test_after(tensor_pool):
            assert "asyncio_tensors" in sys.modules
            assert not {"cupy", "httpx", "h5py", "onnxruntime"} & set(sys.modules)
    """)
    run().assert_outcomes(passed=2)


@pytest.mark.slow
def test_all_fixtures_on_two_workers(pytester, run, plugin):
    pytest.importorskip("httpx")
    options, loops = plugin("""
@pytest.mark.parametrize(("rows", "dtype"), [(3, "f4"), (4, "i8")])
@pytest.mark.parametrize("trial", [0, 1])
async def test_all(
    tensor_pool, tensor_device, tensor_rng, tensor_server, tensor_golden, trial, rows, dtype
):
    array = testing.random_tensor(at.TensorSpec("", dtype, (rows, 8)), seed=tensor_rng)
    url = tensor_server.put("a.npy", array)
    tensor_golden(await at.load(url, device=tensor_device, pool=tensor_pool))
    with open(f"seen-{os.environ.get('PYTEST_XDIST_WORKER')}", "a") as file:
        print(tensor_device.name, file=file)
""")
    # Written by one process, the files match on other workers, and on each loop and device.
    run(*options, "--update-tensors", "-k", "cpu:0 and not trio and not uv")
    folder = pytester.path / "golden" / "test_suite"
    names = [f"test_all[{i}-{case}].safetensors" for i in (0, 1) for case in ("3-f4", "4-i8")]
    assert sorted(os.listdir(folder)) == names
    assert len({(folder / name).read_bytes() for name in names}) == 4
    result = run(*options, "-n", "2")
    seen = [name for n in (0, 1) for name in (pytester.path / f"seen-gw{n}").read_text().split()]
    assert {"cpu", "cpu:0"} <= set(seen)
    result.assert_outcomes(passed=4 * loops * len(set(seen)))


@pytest.mark.slow
def test_a_leak_fails_its_test_and_no_other(run, plugin):
    options, loops = plugin("""
from asyncio_tensors._api.pool import inner_pool
from asyncio_tensors.testing import _leaks

_leaks._CLOSE_SECONDS = 0.2  # a pool that has leaked a slot never closes

def stalled(pool):
    return at.open_reader(testing.FaultyStream(b"", stall_at=0), pool=pool)

async def begin(reader, pool):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(reader.read)
        while not pool.stats().in_flight:
            await anyio.sleep(0)
        tasks.cancel_scope.cancel()

@async_fixture
async def reader(tensor_pool):
    async with stalled(tensor_pool) as reader:
        yield reader
        await anyio.sleep(0.01)

async def test_clean_since_a_fixture_closes_it(reader, tensor_pool):
    await begin(reader, tensor_pool)
    assert tensor_pool.stats().in_flight

async def test_leaks_a_reader(tensor_pool):
    await begin(await stalled(tensor_pool).__aenter__(), tensor_pool)

class TestInAClass:
    async def test_leaks_beside_a_fixture(self, reader, tensor_pool):
        await begin(await stalled(tensor_pool).__aenter__(), tensor_pool)

async def test_leaks_a_task(tensor_pool):
    work = lambda: tensor_pool.run(anyio.sleep_forever)
    try:
        sys.kept = asyncio.get_running_loop().create_task(work())
    except RuntimeError:
        sys.modules["trio"].lowlevel.spawn_system_task(work)
    await anyio.wait_all_tasks_blocked()

async def test_leaks_a_slot(tensor_pool):
    await inner_pool(tensor_pool).ring(None).acquire(None)

@pytest.mark.parametrize("tensor_pool", [{"loops": 3}], indirect=True)
async def test_clean_afterwards(tensor_pool):
    assert tensor_pool.stats().loops == 3
    await tensor_pool.run(anyio.sleep, 0)
""")
    result = run(*options)
    result.assert_outcomes(passed=6 * loops, errors=4 * loops)
    assert all("leaks" in line for line in result.outlines if line.startswith("ERROR"))
    for leak, count in {"calls or readers running": 3, "slots in use": 1}.items():
        message = f"the test left work in tensor_pool ({leak}: 1"
        assert sum(line.startswith(message) for line in result.outlines) == count * loops


def test_a_leak_on_a_loop_that_outlives_the_test(pytester, run):
    pytest.importorskip("pytest_asyncio")
    pytester.makepyfile(f"""{PRELUDE}
from asyncio_tensors.testing import _leaks

_leaks._CLOSE_SECONDS = 0.2  # the leaked call cannot end while its loop is not running
pytestmark = pytest.mark.asyncio(loop_scope="module")

async def test_leaks(tensor_pool):
    sys.kept = asyncio.create_task(at.load(testing.FaultyStream(b"", stall_at=0), pool=tensor_pool))
    await asyncio.sleep(0)

async def test_next(tensor_pool):
    with pytest.raises(RuntimeError, match="stopped"):
        await sys.kept
""")
    result = run()
    result.assert_outcomes(passed=2, errors=1)
    result.stdout.fnmatch_lines(["ERROR *::test_leaks*"])


@pytest.mark.slow
def test_golden_files(pytester, run):
    source = f"""{PRELUDE}
A = np.arange(6, dtype="f4").reshape(2, 3)
CHANGED = bool(os.path.exists("changed"))

@pytest.mark.parametrize("change", ["value", "dtype", "shape", "count", "nothing"])
def test_it(tensor_golden, change):
    changes = dict(value=[A + (A == 4)], dtype=[A.astype("f8")], shape=[A.T], count=[A, A])
    tensor_golden(changes.get(change, [A + 1e-6]) if CHANGED else A)

class TestNames:
    @pytest.mark.parametrize("text", ["../../up", "../..?up"])
    def test_names(self, tensor_golden, text):
        tensor_golden({{text: A.astype("bfloat16")}}, "one")
        tensor_golden(A * np.nan, "two", equal_nan=True)
        with pytest.raises(ValueError, match="its own name"):
            tensor_golden(A, "two")

def test_nan(tensor_golden):
    with pytest.raises(AssertionError, match="--update-tensors|was not written"):
        tensor_golden(A * np.nan)
"""
    pytester.makepyfile(test_suite=source)
    result = run()
    result.assert_outcomes(failed=7, passed=1)
    result.stdout.fnmatch_lines(["*does not exist; to write it, run pytest --update-tensors"])
    assert not (pytester.path / "golden").exists()
    run("--update-tensors").assert_outcomes(passed=8)
    folder = pytester.path / "golden" / "test_suite"
    stored = {path: path.read_bytes() for path in pytester.path.rglob("*.safetensors")}
    assert sorted(stored) == sorted(folder.iterdir())
    assert len(stored) == 9
    assert_close(
        at.sync.load_dict(folder / "test_it[value].safetensors", format="safetensors"),
        {"arr_0": np.arange(6, dtype="f4").reshape(2, 3)},
    )
    (pytester.path / "changed").touch()
    result = run()
    result.assert_outcomes(failed=4, passed=4)
    for text in (
        "is 5.0, expected 4.0",
        "dtype is float64",
        "shape is (3, 2)",
        "unexpected 'arr_1'",
    ):
        assert text in result.stdout.str()
    assert {path: path.read_bytes() for path in folder.iterdir()} == stored


def test_a_suite_may_choose_its_devices(pytester, run):
    pytester.makepyfile(f"""{PRELUDE}
@pytest.mark.parametrize("tensor_device", ["cpu:7"], indirect=True)
def test_named(tensor_device):
    assert tensor_device.name == "cpu:7"

class TestOverridden:
    @pytest.fixture
    def tensor_device(self):
        return "mine"

    def test_it(self, tensor_device):
        assert tensor_device == "mine"

def test_too_late(request):
    with pytest.raises(pytest.fail.Exception, match="must be an argument"):
        request.getfixturevalue("tensor_device")
""")
    run().assert_outcomes(passed=3)


@pytest.mark.slow
def test_a_handle_that_is_left_open_is_reported_with_its_line(pytester, run, plugin):
    options, _ = plugin("""
from asyncio_tensors import ingest

@pytest.mark.parametrize("make", [
    lambda path, pool: ingest.serve(print, pool=pool),
    lambda path, pool: ingest.ShardWriter(path, pool=pool),
    lambda path, pool: at.open_writer(path / "a.npy", pool=pool),
])
async def test_leaks(tensor_pool, tmp_path, make):
    await make(tmp_path, tensor_pool).__aenter__()

def test_blocking(tensor_pool, tmp_path):
    at.sync.open_writer(tmp_path / "a.npy", pool=tensor_pool).__enter__()
""")
    result = run(*options, "-k", "not trio and not uv")
    assert result.parseoutcomes()["errors"] == 4
    lines = pytester.path.joinpath("test_suite.py").read_text().splitlines()
    for kind, call in [("server", ".serve("), ("shard writer", "Shard"), ("writer", ".sync.open")]:
        number = next(n for n, line in enumerate(lines, 1) if call in line)
        result.stdout.fnmatch_lines(
            [f"*not closed: a {kind} that was opened at *suite.py:{number})"]
        )


def test_a_connection_that_is_left_open_is_reported(run, plugin):
    options, _ = plugin("""
import socket
from asyncio_tensors import ingest

@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]

@pytest.mark.parametrize("own", [False, True])
async def test_leaks(port, tensor_pool, own):
    connection = ingest.connect("127.0.0.1", port, pool=tensor_pool if own else None)
    await connection.__aenter__()

async def test_clean(port, tensor_pool):
    async with ingest.connect("127.0.0.1", port, pool=tensor_pool):
        pass

def test_leaks_an_archive(tensor_pool, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones(1))
    at.sync.open_archive(tmp_path / "a.npz", pool=tensor_pool).__enter__()
""")
    result = run(*options, "-k", "not trio and not uv")
    assert result.parseoutcomes()["errors"] == 3
    for pool in "tensor_pool", "the default pool":
        result.stdout.fnmatch_lines([f"*in {pool} (*a connection that was opened at *suite.py:*"])
    result.stdout.fnmatch_lines(["*not closed: an archive that was opened at *"])


@pytest.mark.slow
def test_a_golden_holds_all_that_assert_close_takes(pytester, run):
    pytester.makepyfile(
        test_suite=PRELUDE
        + """
def test_tree(tensor_golden):
    last = os.environ.get("LAST", "c")
    record = np.ones(2, [("a", ">i2", (2,)), ("b", "c16")])
    tensor_golden([[np.ones(2), [np.ones(1, "c16")]], {1: None, "t": "text", "r": record}])
    tensor_golden({"s": np.array(["a", last]), "n": np.ones(3, "int4"), "x": 0.5}, "second")
"""
    )
    run("--update-tensors").assert_outcomes(passed=1)
    run().assert_outcomes(passed=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAST", "d")
        run().stdout.fnmatch_lines(["*actual[[]'s'[]]: 1 of 2 *is 'd', expected 'c'*"])


@pytest.mark.parametrize("workers", [[], ["-n2"]])
@pytest.mark.slow
def test_an_update_keeps_what_matches_and_fails_where_devices_disagree(pytester, run, workers):
    pytest.importorskip("xdist")
    pytester.makepyfile(
        test_suite=PRELUDE
        + """
@pytest.mark.parametrize("tensor_device", ["cpu", "cpu:0"], indirect=True)
class TestDevices:
    def test_same(self, tensor_device, tensor_golden):
        tensor_golden(np.ones(2))

    def test_differ(self, tensor_device, tensor_golden):
        tensor_golden(np.array(len(tensor_device.name)))
"""
    )
    run("--update-tensors", *workers).assert_outcomes(passed=3, failed=1)
    [same] = pytester.path.glob("golden/*/*same*")
    before = same.stat()
    result = run("--update-tensors", *workers)
    result.stdout.fnmatch_lines(["*shared with another device or loop*"])
    assert (same.stat().st_ino, same.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def section(result, title):
    """The lines of a part of the summary."""
    lines = dropwhile(lambda line: title not in line, result.outlines)
    return [*takewhile(lambda line: not line.startswith("="), [*lines][1:])]


@pytest.mark.parametrize(
    ("options", "unused"),
    [
        ([], "gone/test_a it/test_gone it/test_passes@old it/test_sizes[3]"),
        (["-n2"], "gone/test_a it/test_gone it/test_passes@old it/test_sizes[3]"),
        (["-k", "not second"], "gone/test_a it/test_gone it/test_sizes[3]"),
        (
            ["--collect-only", "--ignore=test_broken.py"],
            "gone/test_a it/test_gone it/test_sizes[3]",
        ),
        (["test_it.py::test_passes"], ""),
    ],
    ids=["all", "xdist", "deselected", "not run", "one test"],
)
@pytest.mark.slow
def test_unused_golden_files_are_reported(pytester, run, options, unused):
    pytest.importorskip("xdist")
    pytester.makepyfile(
        test_it="""
        import pytest

        @pytest.mark.parametrize("anyio_backend", ["first", "second"])
        def test_passes(tensor_golden, anyio_backend):
            tensor_golden(1.0, anyio_backend)

        @pytest.mark.parametrize("size", [1, "a b"])
        def test_sizes(tensor_golden, size):
            tensor_golden(1.0)

        @pytest.mark.parametrize("how", ["skip", "xfail", "fail"])
        def test_stops(tensor_golden, how):
            getattr(pytest, how)("before the comparison")
        """,
        test_skipped="import pytest; pytest.skip(allow_module_level=True)",
        test_broken="raise ImportError",
    )
    names = "test_it/test_passes@first test_it/test_passes@second test_it/test_passes@old "
    names += "test_it/test_sizes[1] test_it/test_sizes[a_b]~HASH test_it/test_sizes[3] "
    names += "test_it/test_stops[skip] test_it/test_stops[xfail] test_it/test_stops[fail]@x "
    names += "test_it/test_gone test_skipped/test_a test_broken/test_a test_gone/test_a llama/ours"
    for name in names.replace("HASH", sha256(b"test_sizes[a b]").hexdigest()[:8]).split():
        path = pytester.path / "golden" / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        at.sync.save(path, {"arr_0": np.array(1.0)})
    result = run("--continue-on-collection-errors", *options)
    assert "does not exist" not in result.stdout.str()
    expected = [f"golden/test_{name}.safetensors" for name in unused.split()]
    assert section(result, "golden files that no test uses") == expected


def errors_of(result):
    """The names of the tests that have errors."""
    return sorted(
        line.split()[1].partition("::")[2] for line in result.outlines if line[:6] == "ERROR "
    )


SERVICE = """
import contextlib, threading

def opened(folder):
    return at.sync.open_writer(folder / f"{os.urandom(4).hex()}.npy").__enter__()

def on_a_thread(function, *args):
    (thread := threading.Thread(target=function, args=args)).start()
    thread.join()
"""


@pytest.mark.parametrize("workers", [[], ["-n2"]], ids=["alone", "xdist"])
@pytest.mark.slow
def test_leaks_on_the_default_pool(pytester, run, workers):
    pytest.importorskip("xdist")
    pytester.makepyfile(
        test_suite=PRELUDE
        + SERVICE
        + """
@pytest.fixture(scope="module")
def for_good(tmp_path_factory):
    return opened(tmp_path_factory.mktemp("a"))

@pytest.fixture(scope="session")
def service():
    with contextlib.ExitStack() as stack:
        yield stack

@pytest.fixture
def careless(tmp_path):
    opened(tmp_path)

def test_a_wider_fixture_owns_it(tensor_pool, request):
    request.getfixturevalue("for_good")

def test_a_wider_fixture_closes_it(service, tensor_pool, tmp_path):
    service.push(opened(tmp_path))

def test_checkpoints_need_no_with(tensor_pool, tmp_path):
    assert at.sync.Checkpoints(tmp_path).steps() == []

def test_not_watched(tmp_path):
    opened(tmp_path)

@pytest.mark.xfail
def test_stops_early(tensor_pool, tmp_path):
    assert not opened(tmp_path)

def test_leaks(service, tensor_pool, tmp_path):
    opened(tmp_path)

def test_leaks_in_a_fixture(careless, tensor_pool):
    pass

def test_leaks_on_a_thread(tensor_pool, tmp_path):
    on_a_thread(opened, tmp_path)

def test_last(tensor_pool):
    pass
"""
    )
    result = run(*workers)
    result.assert_outcomes(passed=8, xfailed=1, errors=3)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert errors_of(result) == ["test_leaks", "test_leaks_in_a_fixture", "test_leaks_on_a_thread"]
    line = (PRELUDE + SERVICE).strip().splitlines().index("def opened(folder):") + 2
    result.stdout.fnmatch_lines(
        [f"the test left work in the default pool (not closed: a writer *test_suite.py:{line})"]
    )


def test_leaks_on_the_default_pool_beside_a_fixtures_server(run, plugin):
    options, loops = plugin("""
from asyncio_tensors import ingest

if "pytestmark" in globals():
    @pytest.fixture(scope="module", params=["asyncio", "trio"])
    def anyio_backend(request):
        return request.param

    module_fixture = pytest.fixture(scope="module")
else:
    pytestmark = pytest.mark.asyncio(loop_scope="module")
    module_fixture = async_fixture(scope="module", loop_scope="module")

@module_fixture
async def server():
    async with ingest.serve(print) as server:
        yield server

async def test_clean(server, tensor_pool):
    pass

async def test_leaks(server, tensor_pool, tmp_path):
    await at.open_writer(tmp_path / "a.npy").__aenter__()

async def test_clean_afterwards(server, tensor_pool):
    pass
""")
    result = run(*options)
    assert [name.partition("[")[0] for name in errors_of(result)] == ["test_leaks"] * min(loops, 2)


# Calls all tests at once, each within our hook, as the plugins for concurrent tests do.
CONCURRENT = """
import asyncio, contextlib, pytest
from concurrent.futures import ThreadPoolExecutor

@contextlib.contextmanager
def calling(item):
    with contextlib.ExitStack() as stack:
        for hook in item.ihook.pytest_runtest_call.get_hookimpls():
            if hook.function.__module__.startswith("_asyncio_tensors_pytest"):
                stack.enter_context(contextlib.contextmanager(hook.function)(item))
        yield

async def call(item):
    with calling(item):
        await item.obj(**{name: item.funcargs[name] for name in item._fixtureinfo.argnames})

async def on_one_loop(items):
    await asyncio.gather(*map(call, items))

def pytest_runtestloop(session):
    for item in session.items:
        item.ihook.pytest_runtest_setup(item=item)
        item.ihook.pytest_runtest_teardown(item=item, nextitem=None)
    if ON_THREADS:
        with ThreadPoolExecutor(len(session.items)) as threads:
            list(threads.map(lambda item: asyncio.run(call(item)), session.items))
    else:
        asyncio.run(on_one_loop(session.items))
    return True
"""


@pytest.mark.parametrize("how", ["threads", "tasks"])
def test_concurrent_tests_get_their_own_leaks(pytester, run, how):
    pytester.makeconftest(CONCURRENT + f"ON_THREADS = {how == 'threads'}")
    pytester.makepyfile(
        test_suite=PRELUDE
        + SERVICE
        + """
from pathlib import Path

meet = lambda barrier=threading.Barrier(4): asyncio.to_thread(barrier.wait, 30)

@pytest.mark.parametrize("closes", [True, False, True], ids=["before", "leaks", "after"])
async def test_watched(tensor_pool, closes):
    await meet()
    writer = opened(Path())
    await meet()
    if closes:
        writer.close()

async def test_not_watched():
    await meet()
    opened(Path())
    on_a_thread(opened, Path())
    await meet()
"""
    )
    assert errors_of(run("-p", "no:anyio", "-p", "no:asyncio")) == ["test_watched[leaks]"]
