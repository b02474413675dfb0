"""The child process of a real runtime, and the messages to and from it.

A message is a line of JSON, then the bytes of the arrays that it lists. The child starts for
every check, so this module and those that it imports need NumPy only.
"""

import importlib
import json
import os
import resource
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from ._runtimes import RUNTIMES, Runtime


def send(pipe: IO[bytes], message: dict[str, Any], arrays: Sequence[npt.NDArray[Any]] = ()) -> None:
    arrays = [array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays]
    layouts = [(str(array.dtype), array.shape) for array in arrays]
    pipe.write(json.dumps([message, layouts]).encode() + b"\n")
    for array in arrays:
        pipe.write(array.tobytes())
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[dict[str, Any], list[npt.NDArray[Any]]]:
    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    message, layouts = json.loads(line)
    arrays = []
    for dtype, shape in layouts:
        if dtype not in np.sctypeDict and dtype.isidentifier():
            importlib.import_module("ml_dtypes")
        array = np.empty(shape, dtype)
        if len(data := pipe.read(array.nbytes)) < array.nbytes:
            raise EOFError
        array.reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8)
        arrays.append(array)
    return message, arrays


def _plain(output: object) -> npt.NDArray[Any]:
    if not isinstance(output, np.ndarray):
        raise TypeError(f"the model gave {type(output).__name__}, which is not a tensor")
    return np.array(output.tolist()) if output.dtype.hasobject else output  # strings


def serve() -> None:
    """The child: answers until its parent goes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a runtime prints belongs in the log
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    runtime: Runtime
    with suppress(EOFError):
        while True:
            request, arrays = receive(sys.stdin.buffer)
            reply: dict[str, Any] = {}
            outputs = []
            try:
                match request["do"]:
                    case "start":
                        runtime = RUNTIMES[request["name"]](Path(request["folder"]))
                    case "load":
                        runtime.load(Path(request["path"]))
                    case "prepare":
                        runtime.prepare()
                        reply = {"inputs": runtime.specs(), "outputs": runtime.output_names}
                    case "run":
                        outputs = [_plain(output) for output in runtime.run(arrays)]
            except ModuleNotFoundError as error:
                reply = {"missing": str(error)}
            except Exception as error:
                reply = {"error": str(error).strip() or repr(error)}
            send(replies, reply, outputs)
