"""Compiles the core, with nothing but the standard library and a C compiler.

After changing the C, run it as a script. Its arguments go to the compiler.
"""

import hashlib
import importlib.util
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
LIBRARY = FOLDER / "libcore.so"
FLAGS = (
    "-std=c11 -O3 -fPIC -pthread -fvisibility=hidden -ffp-contract=off "
    "-D_GNU_SOURCE -D_DARWIN_C_SOURCE -D_FILE_OFFSET_BITS=64 -Wall -Wextra"
)
_PROBE = "#include <pthread.h>\n#include <stdatomic.h>\nint probe;\n"


def sources(suffix: str = "[ch]") -> list[Path]:
    return sorted(FOLDER.glob(f"[a-z]*.{suffix}"))


def digest() -> str:
    return hashlib.sha256(b"".join([FLAGS.encode(), *map(Path.read_bytes, sources())])).hexdigest()


def options() -> list[str]:
    return [*FLAGS.split(), f'-DAT_SOURCES="{digest()}"']


def system_compiler() -> list[str] | None:
    """The first that works. One may lack C11 or the C library's headers, or be only a stub."""
    if sys.platform == "win32":
        sys.exit("error: on Windows, install asyncio_tensors inside WSL (`wsl --install`)")
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.c")
        probe.write_text(_PROBE)
        for command in map(shlex.split, (os.environ.get("CC", ""), "cc", "gcc", "clang")):
            line = [*command, *FLAGS.split(), "-shared", str(probe), "-o", f"{probe}.so"]
            try:
                if command and not subprocess.run(line, capture_output=True).returncode:
                    return command
            except OSError:
                continue
    return None


def zig(target: str = "") -> list[str]:
    """The compiler of PyPI's ziglang. Without a target, it would assume this very CPU."""
    if importlib.util.find_spec("ziglang") is None:
        install = f"{shlex.quote(sys.executable)} -m pip install ziglang"
        sys.exit(f"error: no C compiler works here; install one, or run: {install}")
    if not target:
        libc = "gnu.2.28" if platform.libc_ver()[0] == "glibc" else "musl"
        system = "macos" if sys.platform == "darwin" else f"linux-{libc}"
        target = f"{platform.machine().replace('arm64', 'aarch64')}-{system}"
    return [sys.executable, "-m", "ziglang", "cc", "-target", target]


def build(target: Path = LIBRARY, flags: Sequence[str] = (), compiler: Sequence[str] = ()) -> None:
    command = [*(compiler or system_compiler() or zig()), *options(), *flags, "-shared"]
    # A process may have the old one mapped, or be building it too.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".", suffix=".so") as folder:
        fresh = Path(folder, target.name)
        if subprocess.call([*command, *sources("c"), "-o", fresh]):
            sys.exit("error: the core of asyncio_tensors does not compile, as is said above")
        fresh.replace(target)


def refresh() -> None:
    """Build it in place, unless it was built from these sources."""
    if not LIBRARY.exists() or digest().encode() not in LIBRARY.read_bytes():
        build()


if __name__ == "__main__":
    build(flags=sys.argv[1:])
