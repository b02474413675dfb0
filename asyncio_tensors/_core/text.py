"""Outside text in messages: always escaped, never unbounded."""

from collections.abc import Collection, Sequence
from itertools import islice

_SEARCHED_NAMES = 5000


def quote(value: object, width: int = 120) -> str:
    """`repr(value)`, cut to about `width` characters."""
    text = repr(value[: width + 1] if isinstance(value, (str, bytes)) else value)
    return text if len(text) <= width else text[:width] + "..."


def quote_path(path: str | bytes) -> str:
    """A path or URL is of little use unless it is whole."""
    return quote(path, 4096)


def listing(names: Collection[str], most: int = 8) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(quote(name) for name in islice(names, most)) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def no_tensor(label: str, names: Sequence[str], present: Collection[str]) -> str:
    """The usual mistake is a prefix too many or too few, so such a name is pointed out."""
    name = names[0]
    for other in islice(present, _SEARCHED_NAMES):
        shorter, longer = sorted((name, other), key=len)
        if longer.endswith((f".{shorter}", f"/{shorter}")):
            hint = f" (did you mean {quote(other)}?)"
            break
    else:
        hint = ""
    return f"{label} has no tensor {listing(names)}{hint}; it has {listing(present)}"
