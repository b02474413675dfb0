"""The headers and storage options with which each of a dataset's files is opened."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._io import Access, public_options
from .listing import is_url
from .table import Column, File, files_of, without_secrets


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(each) for key, each in value.items()}
    return without_secrets(value) if isinstance(value, str) and is_url(value) else value


def _remote_files(columns: Sequence[Column]) -> Iterator[File]:
    return (file for file in files_of([c for c in columns if c.remote]) if not file.local)


@dataclass(frozen=True, slots=True, repr=False)
class FileAccess:
    """Its pickle has no credentials.

    Attributes:
        groups, group_of: In a mix, each file keeps the access of its own source, so that no
            server is sent another's token. Any other file has the first.
    """

    groups: Sequence[Access]
    group_of: Mapping[File, int] = field(default_factory=dict)

    @classmethod
    def joined(cls, sources: Iterable[tuple["FileAccess", Sequence[Column]]]) -> "FileAccess":
        groups, group_of = [Access()], {}
        for own, columns in sources:
            for file in _remote_files(columns):
                group_of[file] = len(groups) + own.group_of.get(file, 0)
            groups += own.groups
        return cls(groups, group_of)

    def __call__(self, file: File) -> Access:
        return self.groups[self.group_of.get(file, 0)]

    def _each(self, change: Callable[[Access], Access]) -> "FileAccess":
        return FileAccess([change(each) for each in self.groups], self.group_of)

    def adding(self, new: Access) -> "FileAccess":
        return self._each(
            lambda old: Access(
                {**(old.headers or {}), **(new.headers or {})},
                {**(old.storage_options or {}), **(new.storage_options or {})},
            )
        )

    def lacks_cache(self, columns: Sequence[Column]) -> bool:
        """Whether any of their files is remote, and has no cache."""
        used = set(self.group_of.values()) or {0}
        options = (self.groups[number].storage_options or {} for number in used)
        return any(c.remote for c in columns) and any(o.get("cache_dir") is None for o in options)

    def __reduce__(self) -> tuple[Any, ...]:
        public = (public_options(each.storage_options or {}) for each in self.groups)
        return _unpickled, ([_without_secrets(each) for each in public], self.group_of)


def _unpickled(options: Sequence[Mapping[str, Any]], group_of: Mapping[File, int]) -> FileAccess:
    return FileAccess([Access(None, each) for each in options], group_of)
