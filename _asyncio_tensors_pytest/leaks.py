"""Finds the handles that tests of `tensor_pool` leave open on the default pool.

That pool is shared, so a handle goes to the test in whose context it was made. It is a leak only
once all fixtures have ended: a service of module scope may open a writer in the middle of one test,
and rightly close it long after. So leaks are reported at the end of the run, each under its test.
"""

from __future__ import annotations

import gc
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import pytest

_FIXTURE = "tensor_pool"
_OUTPUT = "asyncio_tensors.leaks"


class DefaultPoolLeaks:
    """A plugin. The workers of xdist hand what they found to the controller, which reports."""

    def __init__(self) -> None:
        # A node is a test, or the module, class or session whose fixture is being set up.
        self._node: ContextVar[object] = ContextVar("node", default=None)
        self._running: list[Any] = []
        self._watched: set[pytest.Item] = set()
        self._ledgers: dict[tuple[pytest.Item, ...], dict[object, str]] = {}  # by likely owners
        self._not_passed: set[str] = set()
        self._errors: list[tuple[str, Any, str]] = []

    def _ledger(self) -> dict[object, str] | None:
        """Where a handle that is made now belongs.

        A new thread's context names no test, nor does that of a loop which tests share. Its handle
        is then one of those that are running.
        """
        node = self._node.get()
        nodes = [node] if isinstance(node, pytest.Item) else self._running.copy()
        if not nodes or not self._watched.issuperset(nodes):
            return None
        return self._ledgers.setdefault(tuple(dict.fromkeys(nodes)), {})

    def _watch(self, test: pytest.Item) -> None:
        from asyncio_tensors.testing._leaks import watch_default_pool

        if not self._watched:
            test.config.add_cleanup(watch_default_pool(self._ledger))
        self._watched.add(test)

    @contextmanager
    def _within(self, node: object) -> Iterator[None]:
        self._running.append(node)
        token = self._node.set(node)
        try:
            yield
        finally:
            self._node.reset(token)
            self._running.remove(node)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        node = request.node
        if isinstance(node, pytest.Item) and _FIXTURE in (
            request.fixturename,
            *request.fixturenames,
        ):
            self._watch(node)
        with self._within(node):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        with self._within(item):
            yield

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self._not_passed.add(report.nodeid)

    def _find_leaks(self) -> Iterator[tuple[str, Any, str]]:
        """A test that did not pass may not have got as far as closing."""
        if any(self._ledgers.copy().values()):
            gc.collect()  # a loop over batches that was dropped closes them
        for tests, ledger in self._ledgers.copy().items():
            handles = dict.fromkeys(ledger.copy().values())  # one line may have opened many
            left = ", ".join(f"not closed: {each}" for each in handles)
            if left and self._not_passed.isdisjoint(each.nodeid for each in tests):
                test, *beside = tests
                who = " or ".join(["the test", *(each.nodeid for each in beside)])
                yield test.nodeid, test.location, f"{who} left work in the default pool ({left})"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        self._errors += self._find_leaks()
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[_OUTPUT] = self._errors
            return result
        for nodeid, location, text in self._errors:
            report = pytest.TestReport(nodeid, location, {}, "failed", text, "teardown")
            session.config.hook.pytest_runtest_logreport(report=report)
        return result

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._errors += getattr(node, "workeroutput", {}).get(_OUTPUT, ())
