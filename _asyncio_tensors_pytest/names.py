"""A test's name, which seeds `tensor_rng` and names its golden files."""

import pytest

DEVICE = "_tensor_device_name"
# Parameters that say where a test runs, not what it tests.
_PLACES = {"anyio_backend", "event_loop_policy", "_asyncio_loop_factory", "tensor_device", DEVICE}


def marked_parameters(node: pytest.Item) -> list[list[str]]:
    """The names in each `parametrize` mark."""
    groups = []
    for mark in node.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        groups.append(names.replace(",", " ").split() if isinstance(names, str) else list(names))
    return groups


def name_of(node: pytest.Item) -> str:
    """Its classes, name and parameter ids, less the ids of loops and devices."""
    classes = [each.name for each in node.listchain() if isinstance(each, pytest.Class)]
    name = ".".join([*classes, getattr(node, "originalname", node.name)])
    callspec = getattr(node, "callspec", None)
    if callspec is None:
        return name
    # There is one id for each parametrization, which may have several names.
    followers = {each for group in marked_parameters(node) for each in group[1:]}
    leaders = [each for each in callspec.params if each not in followers]
    ids = getattr(callspec, "_idlist", ())
    if len(ids) < len(leaders):  # pytest-asyncio gives a lone loop factory no id
        leaders = [each for each in leaders if each != "_asyncio_loop_factory"]
    if len(ids) == len(leaders):
        ids = [text for each, text in zip(leaders, ids, strict=True) if each not in _PLACES]
    else:
        ids = [callspec.id]
    return f"{name}[{'-'.join(ids)}]" if ids else name
