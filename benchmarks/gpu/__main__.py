"""Run the GPU's tests and benchmarks, on data that they make, and print one table.

It needs nothing to be installed but the library's requirements, CuPy, the tests' own and a C
compiler. A part that fails is reported, and the rest still run.
"""

import argparse
import asyncio
import faulthandler
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import asyncio_tensors as at

from ..harness import Bench, describe_machine
from . import ROOT, sections
from .simulated import simulated_save
from .targets import Cpu, Gpu

PACKAGES = ("numpy", "anyio", "uvloop", "torch", "safetensors", "fastsafetensors", "instanttensor")
TESTS = ("tests/devices", "tests/datasets/test_batches.py", "tests/datasets/test_training.py")
TEST_SECONDS, LAST_START_SECONDS, MOST_SECONDS = 180, 390, 470


async def tests(bench: Bench, target: Cpu) -> sections.Rows:
    # A dry run has no GPU test to run, so it takes a few of the same tests on `cpu:0`.
    chosen = ["-m", "gpu"] if isinstance(target, Gpu) else ["-k", "cpu and test_queue"]
    plugins = ["-p", "anyio", "-p", "timeout", "-p", "no:cacheprovider"]
    options = ["-q", "--tb=short", "--maxfail=10", "--timeout=60"]
    subprocess.run(  # its output is ours, so a run that is cut off still shows how far it got
        [sys.executable, "-u", "-m", "pytest", *TESTS, *chosen, *plugins, *options],
        cwd=ROOT,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        timeout=TEST_SECONDS,
        check=True,
    )
    yield "Tests", "passed", ""


PARTS = {
    part.__name__: part
    for part in (
        tests,
        sections.pinned_copies,
        sections.large_file,
        sections.checkpoint,
        sections.small_tensors,
        sections.busy_loop,
        sections.save,
        sections.checkpoint_stall,
        sections.concurrent_kernel,
        simulated_save,
    )
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--folder", help="where to put up to 7 GB of data")
    parser.add_argument("--dry-run", action="store_true", help="tiny data, on cpu:0")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    return arguments


async def main() -> int | str:
    arguments, began = parse(), time.monotonic()
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    on_gpu = not arguments.dry_run and arguments.parts != ["simulated_save"]
    try:
        await at.open_device(Gpu.name if on_gpu else Cpu.name)
    except at.DeviceError as error:
        return f"{error}\nWithout a GPU, try --dry-run."
    target = Gpu() if on_gpu else Cpu()
    print(describe_machine(PACKAGES), flush=True)
    bench = Bench(Path(), 1, 0.005) if arguments.dry_run else Bench(Path())
    rows, failed = [], False
    for name in arguments.parts or PARTS:
        try:
            if time.monotonic() - began > LAST_START_SECONDS:
                raise TimeoutError("no time is left for this part")
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                bench.folder = Path(folder)
                async for row in PARTS[name](bench, target):
                    rows.append(row)
        except Exception as error:
            traceback.print_exc()
            rows.append((name, f"FAILED: {type(error).__name__}", ""))
            failed = True
    print(f"\n{target.description}; {time.monotonic() - began:.0f} s in all")
    if arguments.dry_run:
        print("This is a dry run: its figures mean nothing.")
    for row in [("", "Measured", "Target"), *rows]:
        print("{:<56}{:<32}{}".format(*row).rstrip())
    return int(failed)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
