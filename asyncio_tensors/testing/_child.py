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
from contextlib import ExitStack
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from .._core import HostArray, TensorSpec

# The packages are entered without running their `__init__`, which would take most of the start.
_MAIN = """
import sys
_, testing, runtime, folder, descriptor, *sys.path[:] = sys.argv
import os, types
folders = {"asyncio_tensors": os.path.dirname(testing), "asyncio_tensors.testing": testing}
for name, path in folders.items():
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [path]
from asyncio_tensors.testing._serving import serve
serve(runtime, folder, int(descriptor))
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
        self._child, theirs = Pipe()
        self._stack.enter_context(self._child)
        arguments = os.path.dirname(__file__), self.name, self._folder, theirs.fileno(), *sys.path
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env={"ORT_DISABLE_TELEMETRY": "1", **os.environ},
            )
        if self._killed:
            self.kill()
        self._ask("start")

    def _ask(self, method: str, *args: object) -> Any:
        assert self._process is not None
        logged = self._log.stat().st_size
        try:
            self._child.send((method, args))
            reply = self._child.recv()
        except (EOFError, OSError):  # perhaps in the middle of a message
            code = self._process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            reply = RuntimeError(f"the runtime crashed ({cause})")
        if isinstance(reply, ModuleNotFoundError):
            raise reply
        if isinstance(reply, RuntimeError):
            log = self._log.read_bytes()[logged:][-_LOG_BYTES:].decode(errors="replace")
            raise RuntimeError("\n    ".join([str(reply), *filter(str.strip, log.splitlines())]))
        return reply

    def load(self, model: str | os.PathLike[str] | bytes) -> None:
        self._model = model
        if isinstance(model, bytes):
            path = Path(self._folder, "model")
            path.write_bytes(model)
        else:
            path = Path(model).absolute()
        self._ask("load", path)

    def prepare(self) -> None:
        self._output_names = _distinct(self._ask("prepare"), "output")
        self._inputs = self._ask("specs")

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
        return dict(zip(self._output_names, self._ask("run", inputs), strict=True))

    def kill(self) -> None:
        self._killed = True
        if (process := self._process) is not None:
            process.kill()

    def close(self) -> None:
        with self._stack:
            if (process := self._process) is not None:
                process.kill()
                process.wait()
