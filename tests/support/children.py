"""Fresh interpreters, for what can be seen only from outside a process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRELUDE = (
    "import asyncio, io, os, sys, threading\nimport numpy as np\nimport asyncio_tensors as at\n"
)


def python(*arguments, **options):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        env={**os.environ, "PYTHONPATH": path},
        timeout=100,
        **options,
    )


def run_child(code, *arguments):
    """What `code` prints. It must end by itself, successfully, and with nothing on stderr."""
    script = PRELUDE + textwrap.dedent(code)
    ignore_forking = "ignore:This process:DeprecationWarning"
    result = python("-W", "error", "-W", ignore_forking, "-c", script, *arguments, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.strip()
