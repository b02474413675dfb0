"""`python -m trials.fuzz.hdf5`: damage each byte of some small HDF5 files, and load them.

The HDF5 library may crash, spin or take all memory, so the loads are made in child processes.
"""

import argparse
import io
import multiprocessing
import resource
import signal
import sys

import h5py
import numpy as np

import asyncio_tensors as at

from . import common

CPU_SECONDS, GROWTH_KIB, ADDRESS_SPACE = 3, 200 << 10, 6 << 30


def plain(root):
    root["g/x"], root["s"], root["soft"] = np.arange(6.0), np.bytes_("ab"), h5py.SoftLink("g/x")


def attributes(root):
    root["x"], root.attrs["note"] = np.arange(2), "text"
    root["x"].attrs.update(scale=np.float32(0.5), names=["a", "bc"], on=True, unit=np.bytes_("m"))


def text(root):
    root["words"] = ["cat", "", "é"]
    root.create_dataset("filled", (2,), h5py.string_dtype(), fillvalue="none")


def ragged(root):
    rows = root.create_dataset("r", (3,), h5py.vlen_dtype("f4"), chunks=(2,), compression="gzip")
    rows[0], rows[2] = [1, 2], [3]


def chunked(root):
    values = np.arange(24, dtype="i2").reshape(4, 6)
    root.create_dataset("x", data=values, chunks=(2, 6), maxshape=(None, 6))


def filtered(root):
    values, options = np.arange(64.0) // 9, {"chunks": (32,), "shuffle": True, "fletcher32": True}
    root.create_dataset("gzip", data=values, compression="gzip", **options)
    root.create_dataset("lzf", data=values, compression="lzf", chunks=(64,))


def resizable(root):
    values = np.zeros((3, 1 << 14), "i4")
    root.create_dataset("x", data=values, chunks=(2, 1 << 13), maxshape=(None, None), compression=9)


def scaled(root):
    root.create_dataset("x", data=np.arange(64), scaleoffset=0)


def compound(root):
    root["t"] = np.ones(2, [("a", "i2"), ("b", "f4", (2,)), ("c", "?"), ("d", "c8")])


def virtual(root):
    root["x"], layout = np.arange(4), h5py.VirtualLayout((4,), "i8")
    layout[:2] = h5py.VirtualSource(".", "x", shape=(4,))[2:]
    root.create_virtual_dataset("v", layout)


KINDS = plain, attributes, text, ragged, chunked, filtered, resizable, scaled, compound, virtual


def seeds():
    files = {}
    for libver in "earliest", "latest":
        for fill in KINDS:
            with h5py.File(file := io.BytesIO(), "w", libver=libver) as root:
                fill(root)
            files[f"{fill.__name__}-{libver}"] = file.getvalue()
    return files


def damages(data, masks):
    """Each offset with a mask, but for those deep inside a run of zeros."""
    places = [at for at in range(len(data)) if any(data[max(0, at - 16) : at + 8])]
    return [(at, mask) for at in places for mask in masks]


def _child(data, cases, progress):
    """Ends by a signal on a crash or a spin, and with the status 3 if memory has grown."""
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    at.sync.load_dict(data, limits=common.LIMITS)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for place, mask in cases[progress.value :]:
        damaged = bytearray(data)
        damaged[place] ^= mask
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        common.loaded(damaged, "hdf5")
        if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > before + GROWTH_KIB:
            sys.exit(3)
        progress.value += 1


def finds(data, cases):
    """Each damage that ended a child, and how."""
    context = multiprocessing.get_context("fork")
    progress = context.Value("q", 0, lock=False)
    while progress.value < len(cases):
        (child := context.Process(target=_child, args=(data, cases, progress))).start()
        child.join()
        if child.exitcode:
            ends = {1: "an exception", 3: "memory", -signal.SIGPROF: "a spin"}
            how = ends.get(child.exitcode) or signal.Signals(-child.exitcode).name
            yield *cases[min(progress.value, len(cases) - 1)], how
            progress.value += 1


def main():
    options = argparse.ArgumentParser(prog="python -m trials.fuzz.hdf5", description=__doc__)
    options.add_argument("words", nargs="*", help="only the files whose names have one of these")
    options.add_argument("--masks", type=int, nargs="+", default=[1, 16, 255], help="to XOR with")
    args, found = options.parse_args(), 0
    for name, data in seeds().items():
        if not args.words or any(word in name for word in args.words):
            print(f"{name}: {len(cases := damages(data, args.masks)):,} files", flush=True)
            for place, mask, how in finds(data, cases):
                print(f"  byte {place} ^ {mask}: {how}", flush=True)
                found += 1
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
