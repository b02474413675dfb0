"""Writes docs/api.md from the public signatures and docstrings: python -m tests.docs.api"""

import inspect
import re
import textwrap
from pathlib import Path

import asyncio_tensors as at
from asyncio_tensors import ingest, testing

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
MODULES = {
    "at": at,
    "at.sync": at.sync,
    "at.dcp": at.dcp,
    "at.ray": at.ray,
    "ingest": ingest,
    "testing": testing,
}
COMMON = ("format", "limits", "pool", "progress")
HEAD = """\
# API reference

<!-- Written by `python -m tests.docs.api`. Edit the docstrings, not this page. -->

```python
import asyncio_tensors as at
from asyncio_tensors import ingest, testing
```

`...` stands for [`format=`, `limits=`, `pool=` and `progress=`](loading-and-saving.md).
[Remote sources](remote.md#options) explains `headers=` and `storage_options=`. The package has
type annotations, which are left out here."""


def wrapped(text, first="", rest=""):
    return textwrap.fill(
        " ".join(text.split()),
        100,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
        break_long_words=False,
    )


def shown(default):
    if type(default) is int and default >= 1 << 20 and default % (1 << 20) == 0:
        return f"{default >> 30}<<30" if default % (1 << 30) == 0 else f"{default >> 20}<<20"
    return repr(default).replace("'", '"')


def call(name, function):
    """How `function` is called, without annotations."""
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    common = all(key in parameters for key in COMMON)
    words, starred = [], False
    for key, parameter in parameters.items():
        if common and key in COMMON:
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            words.append("*")
        starred = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={shown(parameter.default)}"
        words.append(stars + key + default)
    prefix = "await " if inspect.iscoroutinefunction(function) else ""
    return f"`{prefix}{name}({', '.join(words + ['...'] * common)})`"


def prose(thing, indent=""):
    """A docstring as Markdown blocks. Sections such as "Args:" become lists."""
    for paragraph in filter(None, (inspect.getdoc(thing) or "").split("\n\n")):
        title, _, body = paragraph.partition("\n")
        if title == "Returns:":
            yield wrapped(f"Returns: {body}", indent, indent)
        elif title in ("Args:", "Attributes:", "Raises:"):
            items = []
            for item in re.split(r"\n(?=\S)", textwrap.dedent(body)):
                names, _, text = item.partition(": ")
                lead = "Raises " if title == "Raises:" else ""
                names = ", ".join(f"`{name}`" for name in names.split(", "))
                items.append(wrapped(f"{lead}{names}: {text}", f"{indent}- ", f"{indent}  "))
            yield "\n".join(items)
        else:
            yield wrapped(paragraph, indent, indent)


def members(cls, known):
    """A list of the methods and properties. Those that `known` has are only named."""
    items, shared = [], {}
    for name in dir(cls):
        if name.startswith("_") and name != "__call__":
            continue
        member = getattr(cls, name)
        if not (isinstance(member, property) or inspect.isroutine(member)):
            continue
        if hasattr(dict, name) and issubclass(cls, dict):
            continue
        key = getattr(member, "__func__", member)
        if key in known and name != "aclose":
            shared.setdefault(known[key], []).append(f"`{name}`")
            continue
        known[key] = cls.__name__
        path = f"{cls.__name__}.{name}" if inspect.ismethod(member) else name
        usage = f"`{name}`" if isinstance(member, property) else call(path, member)
        first, *rest = [*prose(member, "  ")] or [""]
        items.append("\n".join([wrapped(f"{usage}: {first}".rstrip(": "), "- ", "  "), *rest]))
    items += [wrapped(f"As `{k}`: {', '.join(v)}.", "- ", "  ") for k, v in shared.items()]
    return "\n".join(items)


def entry(prefix, name, thing, known):
    yield f"### {prefix}.{name}"
    is_class = isinstance(thing, type)
    made_by_users = not is_class or not (
        getattr(thing, "_is_protocol", False)
        or any(key.startswith("_") for key in inspect.signature(thing).parameters)
    )
    if made_by_users:
        yield wrapped(call(name, thing))
    text = "\n\n".join([*prose(thing), members(thing, known) if is_class else ""])
    yield re.sub(r"(?m)^((?:- |  ).*)\n\n(?=- )", r"\1\n", text).strip()  # lists run together


def errors(classes):
    yield "### Errors"
    rows = ["| Error | Bases | When |", "|---|---|---|"]
    for cls in sorted(classes, key=lambda cls: cls.__mro__[::-1].index(cls)):
        bases = ", ".join(f"`{base.__name__}`" for base in cls.__bases__)
        rows.append(f"| `{cls.__name__}` | {bases} | {' '.join(cls.__doc__.split())} |")
    yield "\n".join(rows)


def blocks():
    yield HEAD
    known = {}
    for prefix, module in MODULES.items():
        yield f"## {module.__name__}"
        yield from prose(module)
        things = {name: getattr(module, name) for name in module.__all__}
        if module is at.sync:
            yield wrapped(", ".join(f"`{name}`" for name in things) + ".")
            continue
        classes = {name: thing for name, thing in things.items() if isinstance(thing, type)}
        raised = [cls for cls in classes.values() if issubclass(cls, Exception)]
        functions = {name: thing for name, thing in things.items() if inspect.isfunction(thing)}
        for name, thing in (functions | classes).items():
            if thing not in raised:
                yield from entry(prefix, name, thing, known)
        if raised:
            yield from errors(raised)


def render():
    return "\n\n".join(filter(None, blocks())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
