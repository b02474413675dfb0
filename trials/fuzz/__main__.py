"""`python -m trials.fuzz PARSER`: run one harness under atheris. A find makes it fail."""

import argparse
import importlib
import random
import sys
import tempfile
import warnings
from pathlib import Path

from . import PARSERS

GUIDING = (
    "asyncio_tensors._core",
    "asyncio_tensors._formats",
    "asyncio_tensors._engine",
    "asyncio_tensors._log",
    "asyncio_tensors._reading",
    "asyncio_tensors.ingest",
)
"""Only these are instrumented: what the runtime covers depends on timing, not on the input."""


def instrumented(parser):
    import atheris
    import ml_dtypes  # noqa: F401
    import numpy  # noqa: F401

    class Guiding(atheris.import_hook.AtherisMetaPathFinder):
        def find_spec(self, name, path=None, target=None):
            return super().find_spec(name, path, target) if name.startswith(GUIDING) else None

    sys.meta_path.insert(0, Guiding({"asyncio_tensors"}, set(), False, True))
    return importlib.import_module(f"trials.fuzz.{parser}")


def main():
    options = argparse.ArgumentParser(prog="python -m trials.fuzz", description=__doc__)
    options.add_argument("parser", choices=PARSERS)
    options.add_argument("--seconds", type=int, default=600)
    options.add_argument("--hang", type=int, default=10, help="seconds that make an input a find")
    options.add_argument(
        "--folder",
        type=Path,
        default=Path(tempfile.gettempdir(), "asyncio_tensors-fuzz"),
        help="keeps the corpus between runs, and the finds (default: %(default)s)",
    )
    options.add_argument("--replay", type=Path, help="check this one input, without atheris")
    args = options.parse_args()
    if args.replay:
        warnings.simplefilter("error")
        accepted = importlib.import_module(f"trials.fuzz.{args.parser}").check(
            args.replay.read_bytes()
        )
        print("accepted" if accepted else "refused")
        return

    import atheris

    harness = instrumented(args.parser)
    corpus, tokens = args.folder / args.parser, args.folder / f"{args.parser}.dict"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(harness.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in token) for token in harness.TOKENS)
    tokens.write_text("".join(f'"{token}"\n' for token in escaped))

    def mutate(data, most, seed):
        choice = random.Random(seed)

        def bytewise(part):
            return atheris.Mutate(part, most)

        # Lengths and checksums are mostly kept right, or few inputs would get past them.
        return (harness.mutate(data, bytewise, choice) if seed % 3 else bytewise(data))[:most]

    flags = {
        "max_total_time": args.seconds,
        "max_len": max(4096, *map(len, harness.seeds())),
        "timeout": args.hang,
        "rss_limit_mb": 1024,
        "dict": tokens,
        "artifact_prefix": args.folder / f"{args.parser}-",
        "print_final_stats": 1,
    }
    warnings.simplefilter("error")
    command = [sys.argv[0], *(f"-{name}={value}" for name, value in flags.items()), str(corpus)]
    atheris.Setup(command, harness.check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
