#!/usr/bin/env python3
"""Run the project from a fresh checkout, with nothing installed but Python 3.11 or later.

python run.py quickstart [FILE]    stream tensors to a GPU, or to a simulated one
python run.py test [TOX ARGS]      lint, type checks and the test suite, in parallel
python run.py bench [NAMES]        the benchmarks, beside the peers
"""

import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def environment(*requirements: str) -> str:
    """The Python of a virtual environment in the checkout, which has `requirements`."""
    folder = ROOT / ".venv"
    python = folder / "bin/python"
    if not python.exists():
        venv.create(folder, symlinks=True)
    print("Installing", *requirements, "into", folder, flush=True)
    lacks_pip = subprocess.call([python, "-c", "import pip"], stderr=subprocess.DEVNULL)
    if lacks_pip and subprocess.call([python, "-m", "ensurepip"], stdout=subprocess.DEVNULL):
        sys.exit("error: this Python cannot set up pip; on Debian, install python3-venv")
    if subprocess.call([python, "-m", "pip", "install", "-qq", *requirements], cwd=ROOT):
        sys.exit("error: the installation failed, as pip says above")
    return str(python)


def cuda_extra() -> str:
    """The extra that suits this machine's NVIDIA driver, if it has one."""
    if shutil.which("nvidia-smi") is None:
        return ""
    report = subprocess.run(["nvidia-smi"], capture_output=True, text=True).stdout
    version = re.search(r"CUDA Version: (\d+)", report)
    return f"[cuda{min(int(version[1]), 13)}]" if version and int(version[1]) >= 12 else ""


def main(command: str = "", *arguments: str) -> "int | str":
    if sys.version_info < (3, 11):  # noqa: UP036
        return "asyncio_tensors needs Python 3.11 or later"
    if sys.platform == "win32":
        return "on Windows, run this inside WSL (`wsl --install`)"
    if command == "quickstart":
        python = environment("-e", "." + cuda_extra())
        return subprocess.call([python, ROOT / "examples/quickstart.py", *arguments])
    if command == "test":
        tox = [environment("tox>=4.22"), "-m", "tox"]
        at_once = ["run-parallel", "--parallel", "all", "--parallel-live"]
        return subprocess.call([*tox, *(arguments or at_once)], cwd=ROOT)
    if command == "bench":
        tox = [environment("tox>=4.22"), "-m", "tox"]
        return subprocess.call([*tox, "-e", "bench", "--", *arguments], cwd=ROOT)
    print(__doc__)
    return 0 if command in ("-h", "--help") else 2


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
