"""Writes docs/api.md from the public signatures and docstrings: python -m tests.docs.api

An argument is described in the docstring of its function or class: under "Args:", or in backticks
in its prose. Otherwise it is listed as that of `load`, or of the function that the docstring names.
"""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import asyncio_tensors as at
from asyncio_tensors import ingest, testing
from asyncio_tensors.testing._server import TensorServer
from asyncio_tensors.testing._snapshots import Snapshots

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
MODULES = {"at": at, "at.dcp": at.dcp, "at.ray": at.ray, "ingest": ingest, "testing": testing}
PUBLIC = {
    f"{prefix}.{name}": thing
    for prefix, module in MODULES.items()
    for name in module.__all__
    if callable(thing := getattr(module, name))
} | {"tensor_server": TensorServer, "tensor_golden": Snapshots.__call__}
ERRORS = [t for t in PUBLIC.values() if isinstance(t, type) and issubclass(t, Exception)]
AREAS = {
    "Loading and saving": """at.load at.load_dict at.load_many at.save at.open_archive at.Archive
        at.open_reader at.Reader at.open_writer at.Writer""",
    "Values and limits": "at.TensorSpec at.Ragged at.Message at.Limits",
    "Models": "at.load_model at.IncompatibleKeys at.load_pretrained",
    "Checkpoints": "at.Checkpoints at.dcp.StorageWriter at.dcp.StorageReader",
    "Datasets": "at.Dataset at.Batches at.ray.read",
    "Devices": """at.to_device at.copy at.to_torch at.pinned_empty at.get_device at.open_device
        at.Device at.Queue at.Event""",
    "Streams": """at.MemoryStream at.VectoredStream at.FileStream at.Readable at.RangeReadable
        at.Writable""",
    "Thread pools": "at.ProactorPool at.PoolStats",
    "Services": """ingest.serve ingest.Server ingest.connect ingest.asgi_app ingest.App
        ingest.Request ingest.Batcher ingest.Stats ingest.Metrics""",
    "The log": """ingest.ShardWriter ingest.follow ingest.Follower ingest.backup ingest.store
        ingest.Store ingest.Producer ingest.BlockingProducer""",
    "Testing": """testing.assert_close testing.random_tensor tensor_golden tensor_server
        testing.TcpProxy testing.Link testing.check_model testing.Case testing.Backend
        testing.write_golden testing.read_golden testing.FaultyStream testing.SimulatedDevice
        testing.check_readable testing.check_range_readable testing.check_writable""",
}
RESULTS = at.IncompatibleKeys, at.PoolStats, ingest.Stats, TensorServer  # which users do not make
FOR_TORCH = at.dcp.StorageReader, at.dcp.StorageWriter  # whose methods torch calls, but for `close`
COMMON = {"device", "format", "headers", "limits", "pool", "progress", "storage_options"}
SECTIONS = "Args:", "Attributes:", "Returns:", "Raises:"
REFERRAL = re.compile(
    r"(?:; t| ?T)he (?:other arguments|arguments that are not listed here) are those of `(\w+)`\."
)
HEAD = """\
# API reference

<!-- Written by `python -m tests.docs.api`. Edit the docstrings, not this page. -->

```python
import asyncio_tensors as at
from asyncio_tensors import ingest, testing
```

The package has type annotations, which are left out here. An object that is used with `async with`
also has `await aclose()`. Unless its entry says otherwise, any task of its loop may call that, and
a second call only waits for the first."""


def wrapped(text, first="", rest=""):
    return textwrap.fill(
        " ".join(text.split()),
        100,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
        break_long_words=False,
    )


def item(text):
    return wrapped(text, "- ", "  ")


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def anchor(name):
    """Of two headings that differ only in case, as `store` and `Store` do, the class is second."""
    second = name != name.lower() and name.lower() in PUBLIC
    return name.lower().replace(".", "") + "-1" * second


def link(name):
    return f"[`{name}`](#{anchor(name)})"


class Docstring:
    """Paragraphs and sections, on one line each. `source` has the arguments that it leaves out."""

    def __init__(self, thing):
        self.paragraphs, self.sections, self.source = [], {}, None
        for block in filter(None, (inspect.getdoc(thing) or "").split("\n\n")):
            title, _, body = block.partition("\n")
            if title in SECTIONS:
                items = re.split(r"\n(?=\S)", textwrap.dedent(body))
                self.sections[title] = [" ".join(each.split()) for each in items]
                continue
            text = " ".join(block.split())
            if referral := REFERRAL.search(text):
                self.source = referral[1]
                text = text.replace(referral[0], "." * referral[0].startswith(";"))
            self.paragraphs.append(text)
        self.is_twin = "".join(self.paragraphs).startswith("The blocking form of")

    def items(self, title):
        """The names and the text of each item of a section."""
        pairs = (each.partition(": ") for each in self.sections.get(title, ()))
        return [(names.split(", "), text) for names, _, text in pairs]

    def mentions(self, name):
        return any(re.search(rf"`(\w+\([^`]*)?\b{name}\b", text) for text in self.paragraphs)

    def listed(self):
        items = self.items("Args:") + self.items("Attributes:")
        return [name for names, _ in items for name in names]


def parameters(thing):
    """Those that users pass, or None for a class that they do not call."""
    if thing in RESULTS or getattr(thing, "_is_protocol", False):
        return None
    found = {key: p for key, p in inspect.signature(thing).parameters.items() if key != "self"}
    return None if any(key.startswith("_") for key in found) else found


def borrowed(thing):
    """The arguments of `thing` that another function describes, by that function's name."""
    doc, result = Docstring(thing), {}
    own = doc.listed()
    for names, text in doc.items("Args:"):
        if text == "As for `load`.":
            result.setdefault("load", []).extend(names)
    for key in parameters(thing) or ():
        if key in own or doc.mentions(key):
            continue
        if doc.source and key in Docstring(getattr(at, doc.source)).listed():
            result.setdefault(doc.source, []).append(key)
        elif key in COMMON:
            result.setdefault("load", []).append(key)
    return result


def shown(default):
    if type(default) is int and default >= 1 << 20:
        for shift in (30, 20):
            if default % (1 << shift) == 0:
                return f"{default >> shift} << {shift}"
        return f"{default:_}"
    if type(default) is float and default >= 1e6:
        return f"{default:g}".replace("+", "")
    return repr(default).replace("'", '"')


def signature(name, thing):
    """How `thing` is called, without annotations, as a block of code."""
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    words, starred = [], False
    for key, parameter in parameters(thing).items():
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            words.append("*")
        starred = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = made.get(key, parameter.default)
        words.append(stars + key + ("" if default is parameter.empty else f"={shown(default)}"))
    arguments = ", ".join(word.replace(" ", "\0") for word in words)  # no break inside a default
    prefix = "await " if inspect.iscoroutinefunction(thing) else ""
    lines = wrapped(f"{prefix}{name}({arguments})", rest="    ").replace("\0", " ")
    return f"```py\n{lines}\n```"


def described(thing, attributes=()):
    """The docstring of `thing` as Markdown blocks."""
    doc = Docstring(thing)
    yield from map(wrapped, doc.paragraphs)
    rows = [(names, text) for names, text in doc.items("Args:") if text != "As for `load`."]
    if not doc.is_twin:
        rows += [(names, f"As for `{source}`.") for source, names in borrowed(thing).items()]
    for title, items in (("", rows), ("Attributes:", [*doc.items("Attributes:"), *attributes])):
        yield title if items else ""
        yield "\n".join(item(f"{quoted(names)}: {linked(text)}") for names, text in items)
    if returned := doc.sections.get("Returns:"):
        yield wrapped(" ".join(["Returns:", *returned]))
    if raised := doc.items("Raises:"):
        yield "Raises:"
        yield "\n".join(item(f"{quoted(names)}: {text}") for names, text in raised)


def linked(text):
    """Classes have methods called `load` and `save` too, so say which is meant."""
    return re.sub(r"(?<=[Aa]s for )`(load|save)`", lambda found: link(f"at.{found[1]}"), text)


def members(cls):
    """The public methods and properties that the library has written, in the source's order."""
    result = {}
    for base in cls.__mro__:
        if not base.__module__.startswith("asyncio_tensors"):
            continue
        for name in vars(base):
            if (name.startswith("_") and name != "__call__") or name in result:
                continue
            member = getattr(cls, name)
            if not (isinstance(member, property) or inspect.isroutine(member)):
                continue
            if name == "aclose" and base.__name__ == "Handle":  # the page's head describes it
                continue
            if member.__doc__ and (cls not in FOR_TORCH or name == "close"):
                result[name] = member
    return result


def entry(name, thing, known):
    """`known` has the members that earlier entries describe, each with that entry's name."""
    yield f"### {name}"
    if "." not in name:
        yield "A pytest fixture."
    if parameters(thing) is not None and not Docstring(thing).is_twin:
        yield signature(name, thing)
    if not isinstance(thing, type):
        yield from described(thing)
        return
    if Docstring(thing).is_twin:
        yield from described(thing)
        yield wrapped(f"Its members are {quoted(sorted(members(thing)))}.")
        return
    attributes, methods, shared = [], {}, {}
    for key, member in members(thing).items():
        if (owner := known.setdefault(getattr(member, "__func__", member), name)) != name:
            shared.setdefault(owner, []).append(key)
        elif isinstance(member, property):
            doc = Docstring(member)
            raised = [f"Raises {quoted(names)}: {text}" for names, text in doc.items("Raises:")]
            attributes.append(([key], " ".join(doc.paragraphs + raised)))
        else:
            methods[key] = member
    yield from described(thing, attributes)
    for owner, keys in shared.items():
        yield wrapped(f"It also has {quoted(keys)}, as {link(owner)} does.")
    title = name.rpartition(".")[2]
    instance = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", title).lower()
    for key, method in methods.items():
        yield f"#### Calling a {title}" if key == "__call__" else f"#### {title}.{key}"
        called = f"{name if inspect.ismethod(method) else instance}.{key}"
        if not Docstring(method).is_twin:
            yield signature(called.removesuffix(".__call__"), method)
        yield from described(method)


def blocking_calls():
    yield "## Blocking calls"
    yield "### at.sync"
    yield from map(wrapped, Docstring(at.sync).paragraphs)
    homes = {"raw": "Dataset.raw", "scan": "Dataset.scan"}
    twins = (f"[`{name}`](#{anchor(homes.get(name, f'at.{name}'))})" for name in at.sync.__all__)
    yield wrapped(f"These take the same arguments as their async forms: {', '.join(twins)}.")
    yield wrapped(
        "Their objects are used with `with` and `for`, and have `close()` in place of `aclose()`."
    )


def errors():
    yield "## Errors"
    rows = ["| Error | Bases | When |", "|---|---|---|"]
    for name, cls in sorted(PUBLIC.items(), key=lambda pair: len(getattr(pair[1], "__mro__", ()))):
        if cls in ERRORS:
            doc = Docstring(cls)
            has = [f"{quoted(names)}: {text}" for names, text in doc.items("Attributes:")]
            bases = quoted(base.__name__ for base in cls.__bases__)
            rows.append(f"| `{name}` | {bases} | {' '.join(doc.paragraphs + has)} |")
    yield "\n".join(rows)


def blocks():
    yield HEAD
    rows = [f"| {area} | {', '.join(map(link, names.split()))} |" for area, names in AREAS.items()]
    rows += [f"| Blocking calls | {link('at.sync')} |", "| Errors | [The table](#errors) |"]
    yield "\n".join(["| Area | Names |", "|---|---|", *rows])
    known = {}
    for area, names in AREAS.items():
        yield f"## {area}"
        for name in names.split():
            yield from entry(name, PUBLIC[name], known)
    yield from blocking_calls()
    yield from errors()


def render():
    return "\n\n".join(filter(None, blocks())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
