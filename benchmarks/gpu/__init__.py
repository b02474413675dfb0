"""Everything that needs a GPU, in one command: `python -m benchmarks.gpu`."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]

# It runs from a bare checkout, whose package cannot be imported until the core is built.
runpy.run_path(str(ROOT / "asyncio_tensors/_native/build.py"))["refresh"]()
