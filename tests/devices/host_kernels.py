"""The kernels' own source, built for the host."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from asyncio_tensors._devices import cast_kernel, strided

_ON_THE_HOST = """
#define __global__
#define __device__
#define __align__(n) alignas(n)
static thread_local struct {{ unsigned x; }} gridDim, blockDim, blockIdx, threadIdx;
{source}
extern "C" int argument_bytes() {{ return sizeof({argument}); }}
extern "C" void launch(unsigned blocks, unsigned threads, const {argument}* argument) {{
    gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {name}(*argument);
}}
"""


@cache
def built(module):
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    argument = "Layout" if module is strided else "Cast"
    source = _ON_THE_HOST.format(
        source=module.KERNEL_SOURCE, name=module.KERNEL_NAME, argument=argument
    )
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = [compiler, "-O1", "-shared", "-fPIC", "-xc++", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(library)


def launch(module, blocks, argument):
    kernel = built(module)
    assert argument.nbytes == kernel.argument_bytes() <= 4096  # the most that a launch may take
    kernel.launch(blocks, strided.KERNEL_THREADS, argument.ctypes.data_as(ctypes.c_void_p))


def cast_on_the_host(blocks, argument):
    launch(cast_kernel, blocks, argument)
