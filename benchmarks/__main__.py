"""Run the benchmarks and print each one's ratio: a contender's median time over ours."""

import argparse
import asyncio
import importlib
import sys
import tempfile
from pathlib import Path

from . import report
from .harness import Bench, describe_machine

SUITES = (
    "sizes",
    "sockets",
    "one_host",
    "saturated",
    "busy_thread",
    "service",
    "loops",
    "large_file",
    "checkpoint",
    "model_files",
    "pretrained",
    "training",
    "small_files",
    "small_records",
    "overlap",
    "saving",
    "npz",
    "datasets",
    "sampling",
    "remote",
    "ingest",
    "small_requests",
    "log",
)
PACKAGES = (
    "numpy", "anyio", "uvloop", "safetensors", "torch", "tensorstore", "tensorizer",
    "fastsafetensors", "runai-model-streamer", "isal", "httpx",
    "pyzmq", "pyarrow", "uvicorn", "trio", "ml_dtypes", "gguf", "redis", "transformers",
)  # fmt: skip


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default, all")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="where to put the data; it should be on a real disk")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--dry-run", action="store_true", help="tiny data; figures mean nothing")
    mode.add_argument("--record", action="store_true", help="put the figures in the docs")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    print(machine := describe_machine(PACKAGES), flush=True)
    rounds, scale = (1, 0.005) if arguments.dry_run else (arguments.rounds, 1)
    figures = {}
    for suite in arguments.suites or SUITES:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            bench = Bench(Path(folder), rounds, scale)
            await importlib.import_module(f"{__package__}.{suite}").run(bench)
        name = suite if getattr(sys, "_is_gil_enabled", lambda: True)() else f"{suite}, no GIL"
        figures[name] = {"machine": machine, **bench.figures()}
    print(
        "",
        report.sweep(figures),
        "",
        report.comparisons(figures),
        "",
        report.notes(figures),
        sep="\n",
    )
    if arguments.record:
        report.record(figures)


if __name__ == "__main__":
    asyncio.run(main())
