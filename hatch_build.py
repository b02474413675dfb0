"""Compiles the core for a wheel or an editable install."""

import os
import runpy
import tempfile
from pathlib import Path
from types import SimpleNamespace

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

ROOT = Path(__file__).resolve().parent
# Importing it would import the package, which needs the core.
core = SimpleNamespace(**runpy.run_path(str(ROOT / "asyncio_tensors/_native/build.py")))


class CoreHook(BuildHookInterface):
    def dependencies(self):
        return [] if core.system_compiler() else ["ziglang>=0.17,<0.18"]

    def initialize(self, version, build_data):
        # In place, since Python in a clone imports from there, whatever is installed.
        library = core.LIBRARY
        if version != "editable" and not os.access(core.FOLDER, os.W_OK):
            self.elsewhere = tempfile.TemporaryDirectory()
            library = Path(self.elsewhere.name, library.name)
        core.build(library)
        if version != "editable":
            build_data["force_include"][str(library)] = str(core.LIBRARY.relative_to(ROOT))
        # It suits any Python, but nothing has checked that it suits other machines' C libraries.
        tags = (tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))
        build_data.update(tag=f"py3-none-{next(tags)}", pure_python=False)
