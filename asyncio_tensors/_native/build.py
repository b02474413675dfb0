"""Compiles the core. Run it as a script after changing the C; it needs only the standard library."""

import hashlib
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
LIBRARY = FOLDER / "libcore.so"
_FLAGS = (
    "-std=c11 -O3 -fPIC -shared -pthread -fvisibility=hidden -ffp-contract=off "
    "-D_GNU_SOURCE -D_DARWIN_C_SOURCE -D_FILE_OFFSET_BITS=64 -Wall -Wextra"
)


def digest() -> str:
    sources = sorted(FOLDER.glob("*.[ch]"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]


def build(target: Path = LIBRARY, flags: Sequence[str] = ()) -> None:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    fresh = target.with_suffix(f".{os.getpid()}.so")  # a process may have the old one mapped
    sources = sorted(FOLDER.glob("*.c"))
    options = [*_FLAGS.split(), f'-DAT_SOURCES="{digest()}"', *flags]
    subprocess.run([*compiler, *options, *sources, "-o", fresh], check=True)
    fresh.replace(target)


if __name__ == "__main__":
    build(flags=sys.argv[1:])
