"""What a command is asked for: `--only`, `--exclude` and `--allow-loss`."""

import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from fnmatch import translate

from .._core import listing, quote
from .._reading import pairs_in
from .contents import Contents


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
    """The tensors that the patterns choose. One that matches nothing is an error.

    The offsets of text or of rows of varying length go with their values.
    """

    def __init__(self, options: Namespace, *sources: Contents) -> None:
        indexes = [source.index for source in sources if source.index is not None]
        self._owners = {p.offsets.name: n for i in indexes for n, p in pairs_in(i).items()}
        names = (n for i in indexes for n in (*(each.name for each in i.tensors), *i.left_out))
        known = dict.fromkeys(self._owners.get(name, name) for name in names)
        self._only = _matches("--only", options.only, known) if options.only else set(known)
        self._excluded = _matches("--exclude", options.exclude, known)
        if known and self._only <= self._excluded:
            raise ValueError("--exclude leaves no tensor")

    def narrow(self, holds: Callable[[str], bool]) -> None:
        """To the tensors that a subtree `holds`."""
        self._only = set(filter(holds, self._only))
        if self._only <= self._excluded:
            raise ValueError("--only and --exclude leave no tensor of the subtree")

    def takes(self, *names: str) -> bool:
        """Whether a tensor is chosen. It may go by several names."""
        own = [self._owners.get(name, name) for name in names]
        return not self._only.isdisjoint(own) and self._excluded.isdisjoint(own)


def check_losses(options: Namespace, losses: Sequence[str], way_round: str) -> None:
    """Raise for what a command would leave out, unless it is allowed to."""
    if losses and not options.allow_loss:
        raise ValueError(f"{'; '.join(losses)}; to {way_round}, pass --allow-loss")
