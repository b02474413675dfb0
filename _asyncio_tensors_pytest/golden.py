"""Where golden files lie, and which of them no test uses.

A file is called unused only on proof: its module is gone, or was collected whole and every test
of that name ran and passed without it. One that is deselected, skips or fails proves nothing.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from .names import name_of

_UNSAFE = re.compile(r"[^A-Za-z0-9_.,=+\[\]-]")
_MOST_CHARACTERS = 100
_SUFFIX = ".safetensors"
_OUTPUT = "asyncio_tensors.golden"


def _file_part(text: str) -> str:
    """Text that is changed to suit a path ends in a hash, which keeps it distinct."""
    safe = _UNSAFE.sub("_", text)[:_MOST_CHARACTERS]
    if safe == text:
        return text
    return f"{safe}~{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}"


def _folder_of(module: Path) -> Path:
    return module.parent / "golden" / module.stem


class GoldenFiles:
    """A plugin. The workers of xdist hand what they found to the controller, which reports."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._stored: dict[Path, list[Path]] = {}  # by module
        self._incomplete: set[Path] = set()
        self._tests: defaultdict[tuple[Path, str], list[pytest.Item]] = defaultdict(list)
        self._claims: dict[str, list[str]] = {}  # for each file, the tests that might use it
        self._used: set[str] = set()
        self._passed: set[str] = set()
        self._not_passed: set[str] = set()

    def use(self, test: pytest.Item, name: str | None) -> Path:
        """The file of one call of `tensor_golden`."""
        stem = _file_part(name_of(test)) + ("" if name is None else f"@{_file_part(name)}")
        path = _folder_of(test.path) / f"{stem}{_SUFFIX}"
        self._used.add(self._key(path))
        return path

    def _key(self, path: Path) -> str:
        """The same on every worker, even of another host."""
        return os.path.relpath(path, self._config.rootpath)

    def _note_files(self, module: Path) -> None:
        with suppress(OSError):
            if files := [*_folder_of(module).glob(f"*{_SUFFIX}")]:
                self._stored[module] = files

    def _note_lost_modules(self, folder: Path) -> None:
        patterns = self._config.getini("python_files")
        with suppress(OSError):
            for each in (folder / "golden").iterdir():
                module = folder / f"{each.name}.py"
                if any(map(module.match, patterns)) and not module.exists():
                    self._note_files(module)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            self._incomplete.add(collector.path)
        elif isinstance(collector, pytest.Module):
            self._note_files(collector.path)
        elif not isinstance(collector, (pytest.Class, pytest.File)):
            self._note_lost_modules(collector.path)
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if item.path in self._stored:
            self._tests[item.path, _file_part(name_of(item))].append(item)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "node"):  # a worker's, which counts only with the files that it used
            return
        if not report.passed:
            self._not_passed.add(report.nodeid)
        elif report.when == "call":
            self._passed.add(report.nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        result = yield
        config = self._config
        # These leave tests out before they are collected.
        if config.getoption("lf", False) or any("::" in each for each in config.args):
            return result
        for module in self._stored.keys() - self._incomplete:
            for file in self._stored[module]:
                tests = self._tests[module, file.stem.partition("@")[0]]
                self._claims[self._key(file)] = [test.nodeid for test in tests]
        if hasattr(config, "workeroutput"):
            passed = self._passed - self._not_passed
            config.workeroutput[_OUTPUT] = self._claims, [*self._used], [*passed]
        return result

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        claims, used, passed = getattr(node, "workeroutput", {}).get(_OUTPUT, ({}, (), ()))
        self._claims.update(claims)
        self._used.update(used)
        self._passed.update(passed)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        passed = self._passed - self._not_passed
        files = [file for file, tests in self._claims.items() if passed.issuperset(tests)]
        if unused := sorted(set(files) - self._used):
            terminalreporter.section("golden files that no test uses", yellow=True)
            for file in unused:
                path = self._config.rootpath / file
                terminalreporter.line(os.path.relpath(path, self._config.invocation_params.dir))
