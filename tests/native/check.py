"""Checks of the core's C, which tox runs.

python -m tests.native.check lint                             warnings, clang-format, clang-tidy
python -m tests.native.check cross                            compile it for other platforms
python -m tests.native.check address,undefined [PYTEST ARGS]  its tests under these sanitizers
python -m tests.native.check thread [PYTEST ARGS]
"""

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).resolve().parents[2]
FAULTS = ROOT / "tests/native/faults.c"
core = SimpleNamespace(**runpy.run_path(str(ROOT / "asyncio_tensors/_native/build.py")))

TARGETS = ("aarch64-linux-gnu.2.28", "aarch64-macos", "x86_64-macos", "x86_64-linux-musl")
REPORTS = {
    "address": "heap-buffer-overflow",
    "undefined": "signed integer overflow",
    "thread": "data race",
}
# The casts have no threads. The thread sanitizer delays a signal that a handler sends on.
NOT_FOR_THREAD = ["-k", "not test_casts and not any_other_sigbus"]
COMMIT_FAULT = """
import ctypes, sys
from asyncio_tensors._native.library import declare
declare("fault_" + sys.argv[1], None, ctypes.c_void_p)(ctypes.create_string_buffer(64))
"""


def lint(folder):
    core.build(folder / "core.so", ["-Werror"])
    return subprocess.call(
        ["clang-format", "--dry-run", "-Werror", *core.sources(), FAULTS]
    ) | subprocess.call(["clang-tidy", "--quiet", *core.sources("c"), "--", *core.options()])


def cross(folder):
    def build(target):
        core.build(folder / target, ["-Werror", "-Wl,-z,defs"], core.zig(target))
        print("built for", target, flush=True)

    with ThreadPoolExecutor() as threads:
        list(threads.map(build, TARGETS))


def runtime(name):
    """Python is not built with the sanitizer, so that must be loaded before it."""
    path = subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
    return path if os.path.isabs(path) else sys.exit(f"error: gcc lacks {name}")


def sanitize(folder, sanitizers, arguments):
    """It works in a copy, so that nothing else meets a library that needs a sanitizer."""
    junk = shutil.ignore_patterns("*.so")
    for name in ("_asyncio_tensors_pytest", "asyncio_tensors", "benchmarks", "tests", "trials"):
        shutil.copytree(ROOT / name, folder / name, ignore=junk)
    shutil.copy(ROOT / "pyproject.toml", folder)
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-O1", "-g", str(FAULTS)]
    core.build(folder / core.LIBRARY.relative_to(ROOT), flags, ["gcc"])

    # Reports go to files, so that one from a child counts too. The core handles SIGBUS itself.
    options = f"log_path={folder}/report handle_sigbus=0 allocator_may_return_null=1"
    first = runtime("libtsan.so" if sanitizers == "thread" else "libasan.so")
    env = {  # Python frees too little at exit for a search for leaks
        **os.environ,
        "LD_PRELOAD": f"{first} {runtime('libstdc++.so.6')}",
        "ASAN_OPTIONS": f"{options} detect_leaks=0 malloc_context_size=4",
        "UBSAN_OPTIONS": f"{options} print_stacktrace=1",
        "TSAN_OPTIONS": f"{options} halt_on_error=1 die_after_fork=0 atexit_sleep_ms=0",
        "PYTHONMALLOC": "pymalloc" if sanitizers == "thread" else "malloc",
        "PYTHONDONTWRITEBYTECODE": "",  # each child would compile the package again
        "PYTHONPATH": str(folder),
        "OPENBLAS_NUM_THREADS": "1",
    }

    def python(*line, **how):
        result = subprocess.run([sys.executable, *line], cwd=folder, env=env, text=True, **how)
        reports = ""
        for path in folder.glob("report.*"):
            reports += path.read_text(errors="replace")
            path.unlink()
        return result.returncode, reports + (result.stderr or "")

    for name in sanitizers.split(","):
        status, reports = python("-c", COMMIT_FAULT, name, stderr=subprocess.PIPE)
        if not status or REPORTS[name] not in reports:
            return f"{reports}\nerror: the {name} sanitizer missed a deliberate fault"
    chosen = arguments or ["tests/native", "-m", "not slow", "-n", "logical", "--dist=worksteal"]
    left_out = NOT_FOR_THREAD if sanitizers == "thread" else []
    status, reports = python("-m", "pytest", "-q", "--capture=sys", *left_out, *chosen)
    return reports if "Sanitizer:" in reports or "runtime error" in reports else status


def main(check="", *arguments):
    with tempfile.TemporaryDirectory() as folder:
        if check in ("lint", "cross"):
            return (lint if check == "lint" else cross)(Path(folder))
        if set(check.split(",")) <= set(REPORTS):
            return sanitize(Path(folder), check, arguments)
    return __doc__


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
