"""Outside text in messages: always escaped, never unbounded."""

from collections.abc import Collection
from itertools import islice


def quote(value: object, width: int = 120) -> str:
    """`repr(value)`, cut to about `width` characters."""
    text = repr(value[: width + 1] if isinstance(value, (str, bytes)) else value)
    return text if len(text) <= width else text[:width] + "..."


def listing(names: Collection[str], most: int = 8) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(quote(name) for name in islice(names, most)) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
