"""Pins all that users can rely on, as the text in public_api.txt.

A line may be added, and an optional argument to a line; nothing may be taken back. To rewrite the
file after such a change: python -m tests.test_public_api
"""

import argparse
import dataclasses
import difflib
import inspect
import pkgutil
import re
import tomllib
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np
import pytest

import _asyncio_tensors_pytest as plugin
import asyncio_tensors as at
from asyncio_tensors import ingest, testing
from asyncio_tensors._cli.arguments import parser
from asyncio_tensors.testing._server import TensorServer
from asyncio_tensors.testing._snapshots import Snapshots

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = [at, at.sync, at.dcp, at.ray, ingest, testing]
GIVEN_BY_FIXTURES = {"tensor_server": TensorServer, "tensor_golden": Snapshots}
PROTOCOLS = {
    "__aenter__": "async with",
    "__enter__": "with",
    "__aiter__": "async for",
    "__iter__": "for",
    "__await__": "await",
    "__len__": "len",
}


def public(names):
    """pytest adds names such as "@pytest_ar" to each module of an installed plugin's package."""
    return sorted(name for name in names if name.isidentifier() and not name.startswith("_"))


def exported(module):
    return {name: getattr(module, name) for name in sorted(module.__all__)}


def signature(name, function, *, method=False):
    """Without annotations, whose text depends on the versions of Python and NumPy."""
    parameters = list(inspect.signature(function).parameters.values())[method:]
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return f"{'async ' * inspect.iscoroutinefunction(function)}def {name}{plain}"


def members(cls):
    """What the library's own classes give it, as they hold it."""
    ours = [each for each in cls.__mro__ if each.__module__.startswith("asyncio_tensors")]
    return {name: value for each in reversed(ours) for name, value in vars(each).items()}


def is_made_by_users(cls):
    if issubclass(cls, Exception) or getattr(cls, "_is_protocol", False):
        return False
    return not any(name.startswith("_") for name in inspect.signature(cls).parameters)


def class_body(cls):
    held = members(cls)
    fields = (
        [field.name for field in dataclasses.fields(cls)] if "__dataclass_fields__" in held else []
    )
    if supported := [word for name, word in PROTOCOLS.items() if name in held]:
        yield f"supports {', '.join(supported)}"
    yield from (f"field {name}" for name in fields)
    for name in ["__call__"] * ("__call__" in held) + public(held.keys() - fields):
        value = held[name]
        if isinstance(value, property):
            yield f"property {name}{', settable' * bool(value.fset)}"
        elif isinstance(value, (classmethod, staticmethod)):
            yield f"{type(value).__name__} {signature(name, getattr(cls, name))}"
        elif callable(value):
            yield signature(name, value, method=True)
        else:
            yield f"attribute {name}"


def class_lines(name, cls):
    hidden = ("object", "ABC", "Generic", "BaseException")
    bases = [b.__name__ for b in cls.__mro__[1:] if "._" not in b.__module__]
    bases = ", ".join(base for base in bases if base not in hidden)
    yield f"class {name}({bases})" if bases else f"class {name}"
    if is_made_by_users(cls):
        yield "    " + signature("__init__", cls)
    yield from ("    " + line for line in class_body(cls))


def module_lines(module):
    for name, value in exported(module).items():
        if isinstance(value, type):
            yield from class_lines(name, value)
        else:
            yield f"module {name}" if inspect.ismodule(value) else signature(name, value)


def plugin_lines():
    class Options:
        def getgroup(self, name):
            return self

        def addoption(self, *flags, action, help):
            lines.append(f"option {' '.join(flags)} ({action})")

    lines = []
    plugin.pytest_addoption(Options())
    for name in public(vars(plugin)):
        if type(getattr(plugin, name)) is type(plugin.tensor_pool):
            lines.append(f"fixture {name}")
        if name in GIVEN_BY_FIXTURES:
            lines += ("    " + line for line in class_body(GIVEN_BY_FIXTURES[name]))
    return lines


def command_lines(command):
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield name
                yield from ("    " + line for line in command_lines(inner))
        elif not isinstance(action, argparse._HelpAction):
            words = [*action.option_strings]
            words += [action.metavar or action.dest.upper()] * (action.nargs != 0)
            words += ["(repeatable)"] * isinstance(action, argparse._AppendAction)
            words += [f"= {action.default}"] * (
                action.default not in (None, False, [], "==SUPPRESS==")
            )
            yield " ".join(words)


def package_lines():
    project = tomllib.loads((SNAPSHOT.parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    source = "".join(path.read_text("utf-8") for path in Path(at.__file__).parent.rglob("*.py"))
    for kind, names in {
        "script": project["scripts"],
        "extra": project["optional-dependencies"],
        "environment variable": re.findall(r"\bASYNCIO_TENSORS_\w+", source),
        "logger": re.findall(r'getLogger\("(asyncio_tensors[^"]*)"', source),
    }.items():
        yield from (f"{kind} {name}" for name in sorted(set(names)))


def render():
    sections = {module.__name__: module_lines(module) for module in MODULES}
    sections["pytest"] = plugin_lines()
    sections["command line"] = command_lines(parser())
    sections["package"] = package_lines()
    return "\n".join("\n".join([f"[{title}]", *lines, ""]) for title, lines in sections.items())


def test_the_api_is_the_pinned_one():
    pinned, found = SNAPSHOT.read_text("utf-8").splitlines(), render().splitlines()
    if changes := list(difflib.unified_diff(pinned, found, "pinned", "found", lineterm="", n=1)):
        advice = "If all of this is meant, run: python -m tests.test_public_api"
        pytest.fail("\n".join([*changes, advice]), pytrace=False)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_a_module_shows_only_what_it_exports(module):
    on_request = ["ingest", "testing"] if module is at else []
    assert public(vars(module)) == sorted([*module.__all__, *on_request])
    inner = public(each.name for each in pkgutil.iter_modules(getattr(module, "__path__", [])))
    assert inner == (["dcp", "ingest", "ray", "sync", "testing"] if module is at else [])


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_all_that_is_public_has_its_public_name_and_a_docstring(module):
    for name, value in exported(module).items():
        assert value.__doc__, name
        if callable(value):
            assert (value.__module__, value.__qualname__) == (module.__name__, name)
        if isinstance(value, type) and not dataclasses.is_dataclass(value):
            bare = [
                each for each in public(members(value)) if not inspect.getdoc(getattr(value, each))
            ]
            assert not bare, name


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_objects_in_use_have_no_attribute_beyond_their_public_class(tmp_path):
    async def echo(reader, writer):
        objects.extend([reader, writer])
        await writer.write((await reader.read())[1])

    path, array = tmp_path / "a.npy", np.arange(4)
    await at.save(path, array)
    data, spec = await at.Dataset.scan(path), at.TensorSpec("x", array.dtype, ())
    objects = [data, spec, at.Limits(), at.get_device(), at.MemoryStream(b""), at.VectoredStream()]
    objects += [testing.Case([], []), testing.FaultyStream(b""), testing.SimulatedDevice()]
    objects += [at.sync.open_reader(path), at.sync.open_archive(path), at.sync.open_writer(path)]
    objects += [data.iter_batches(1), ingest.asgi_app(echo), at.IncompatibleKeys([], [])]
    objects += [at.Checkpoints(tmp_path), at.sync.Checkpoints(tmp_path)]
    objects += [at.dcp.StorageWriter(tmp_path), at.dcp.StorageReader(tmp_path)]
    objects += [at.Message(), at.Ragged(array, [0, 4]), ingest.Metrics({})]
    objects += [ingest.BlockingProducer(port=1, name="p")]
    objects += [ingest.Request(model=None, version=None, path="/", headers={}, parameters={})]
    async with AsyncExitStack() as stack:
        for manager in (
            pool := at.ProactorPool(),
            await at.FileStream.open(path),
            at.open_reader(path),
            at.open_archive(path),
            at.open_writer(tmp_path / "b.npy"),
            data.batches(1),
            queue := at.get_device().queue(),
            sink := ingest.ShardWriter(tmp_path / "rows"),
            ingest.Batcher(sink, [spec], max_rows=1, max_delay=0),
            ingest.follow(tmp_path / "rows"),
            server := ingest.serve(echo),
            proxy := testing.TcpProxy(),
        ):
            objects.append(await stack.enter_async_context(manager))
        reader, writer = await stack.enter_async_context(ingest.connect("127.0.0.1", server.port))
        await writer.write(array)
        await reader.read()
        objects.append(await proxy.to("127.0.0.1", server.port))
        storing = await stack.enter_async_context(ingest.serve(store := ingest.store(sink)))
        producer = ingest.Producer("127.0.0.1", storing.port, name="p")
        objects += [store, await stack.enter_async_context(producer)]
        objects += [reader, writer, queue.record(), pool.stats(), server.stats()]

    classes = [v for module in MODULES for v in exported(module).values() if isinstance(v, type)]
    unseen = {
        c for c in classes if not issubclass(c, Exception) and not getattr(c, "_is_protocol", 0)
    }
    for each in objects:
        cls = next(kind for kind in type(each).__mro__ if kind in classes)
        assert public(dir(each)) == public({*dir(cls), *getattr(cls, "__dataclass_fields__", ())})
        assert "asyncio_tensors._" not in repr(each)
        unseen.discard(cls)
    assert not unseen


if __name__ == "__main__":
    SNAPSHOT.write_text(render(), "utf-8")
