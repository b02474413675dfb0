"""Runs a real runtime in a child process.

A broken model can crash a runtime, a load can hold the GIL for seconds, and only a process can be
stopped half way.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from .._core import HostArray, TensorSpec
from ._serving import receive, send

# The packages are entered without running their `__init__`, which would take most of the start.
_MAIN = """
import sys
_, testing, *sys.path[:] = sys.argv
import os, types
folders = {"asyncio_tensors": os.path.dirname(testing), "asyncio_tensors.testing": testing}
for name, path in folders.items():
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [path]
from asyncio_tensors.testing._serving import serve
serve()
"""
_LOG_BYTES = 2000


def _distinct(names: list[str], stem: str) -> list[str]:
    usable = all(names) and len(set(names)) == len(names)
    return names if usable else [f"{stem}_{index}" for index in range(len(names))]


class ChildBackend:
    """A `Backend` that needs `start` before `load`. Another thread may `kill` it at any time."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._stack = ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._killed = False

    def start(self) -> None:
        """Import the runtime. If this fails, the model is not to blame."""
        self._folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tensors-"))
        self._log = Path(self._folder, "log")
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, os.path.dirname(__file__), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={"ORT_DISABLE_TELEMETRY": "1", **os.environ},
            )
        if self._killed:
            self.kill()
        self._ask({"do": "start", "name": self.name, "folder": self._folder})

    def _ask(
        self, request: dict[str, Any], arrays: Sequence[HostArray] = ()
    ) -> tuple[dict[str, Any], list[HostArray]]:
        process = self._process
        assert process and process.stdin and process.stdout  # noqa: PT018
        logged = self._log.stat().st_size
        try:
            send(process.stdin, request, arrays)
            reply, outputs = receive(process.stdout)
        except (EOFError, BrokenPipeError):
            code = process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            reply, outputs = {"error": f"the runtime crashed ({cause})"}, []
        if "missing" in reply:
            raise ModuleNotFoundError(reply["missing"])
        if "error" in reply:
            log = self._log.read_bytes()[logged:][-_LOG_BYTES:].decode(errors="replace")
            lines = [reply["error"], *filter(str.strip, log.splitlines())]
            raise RuntimeError("\n    ".join(lines))
        return reply, outputs

    def load(self, model: str | os.PathLike[str] | bytes) -> None:
        self._model = model
        if isinstance(model, bytes):
            path = Path(self._folder, "model")
            path.write_bytes(model)
        else:
            path = Path(model).absolute()
        self._ask({"do": "load", "path": str(path)})

    def prepare(self) -> None:
        reply, _ = self._ask({"do": "prepare"})
        self._inputs = reply["inputs"]
        self._output_names = _distinct(reply["outputs"], "output")

    @property
    def input_specs(self) -> list[TensorSpec]:
        names = _distinct([name for name, _, _ in self._inputs], "input")
        return [TensorSpec(name, *each[1:]) for name, each in zip(names, self._inputs, strict=True)]

    def revive(self) -> None:
        """Start again, if the last run crashed it."""
        if self._process is not None and self._process.poll() is not None:
            self.close()
            self.start()
            self.load(self._model)
            self.prepare()

    def run(self, inputs: Sequence[HostArray]) -> dict[str, HostArray]:
        _, outputs = self._ask({"do": "run"}, inputs)
        return dict(zip(self._output_names, outputs, strict=True))

    def kill(self) -> None:
        self._killed = True
        if (process := self._process) is not None:
            process.kill()

    def close(self) -> None:
        with self._stack:
            if (process := self._process) is not None:
                with suppress(BrokenPipeError), process:  # closes the pipes, and waits
                    process.kill()
                process.wait()
