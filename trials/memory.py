"""This process's memory, as Linux counts it."""

import re
from pathlib import Path

MIB = 1 << 20


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def resident():
    return _status("VmRSS")


def peak():
    """The most that was resident since `reset_peak`."""
    return _status("VmHWM")


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
