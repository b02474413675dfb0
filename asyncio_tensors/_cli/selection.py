"""`--only` and `--exclude`."""

import re
from argparse import Namespace
from collections.abc import Iterable
from fnmatch import translate

from .._core import listing, quote


def _matches(flag: str, patterns: list[str], names: dict[str, None]) -> set[str]:
    found = set()
    for pattern in patterns:
        # A name such as "x[0]" means itself before it is a pattern.
        own = (
            [pattern]
            if pattern in names
            else [*filter(re.compile(translate(pattern)).match, names)]
        )
        if not own:
            raise ValueError(
                f"{flag} {quote(pattern)} matches none of the tensors {listing(names)}"
            )
        found.update(own)
    return found


class Selection:
    """The tensors that the patterns choose. One that matches nothing is an error."""

    def __init__(self, options: Namespace, names: Iterable[str]) -> None:
        known = dict.fromkeys(names)
        self._only = _matches("--only", options.only, known) if options.only else set(known)
        self._excluded = _matches("--exclude", options.exclude, known)
        if known and self._only <= self._excluded:
            raise ValueError("--exclude leaves no tensor")

    def takes(self, *names: str) -> bool:
        """Whether a tensor is chosen. It may go by several names."""
        return not self._only.isdisjoint(names) and self._excluded.isdisjoint(names)
