"""Casts on a GPU: the kernel, and its argument. The values are those of NumPy's `astype`.

The kernel includes no header, and rounds with integers, so it knows no dtype. A source of one byte
goes through a table that NumPy fills. Any other is widened to a double, and rounded to a format
whose constants NumPy gives.

It covers casts to a floating-point type, and those from a type of one byte. The rest, big-endian
values, and a slot with NaN, infinity or a value out of range are cast on the host.
"""

import math
from functools import cache

import ml_dtypes
import numpy as np

from .._core import DType, HostArray, Span, is_float, merge_axes
from .._native import astype
from .strided import grid_blocks

KERNEL_NAME = "strided_cast"
_MAX_AXES = 64
_SOURCES = (
    "float16", "bfloat16", "float32", "float64", "int16", "uint16", "int32", "uint32", "int64",
    "uint64",
)  # fmt: skip
_TABLE = len(_SOURCES)

KERNEL_SOURCE = f"""
typedef unsigned long long Bits;

struct Cast {{
    long long target, source, count, rank, kind, width, via_float, fraction, bias;
    Bits most, overflow, nan, negative_zero;
    long long shape[{_MAX_AXES}], target_strides[{_MAX_AXES}], source_strides[{_MAX_AXES}];
    Bits table[256];
}};

union Double {{ double value; Bits bits; }};
union Float {{ float value; unsigned bits; }};

// CuPy builds with -ftz=true, under which a plain conversion flushes subnormal floats to zero.
__device__ inline double to_double(float value) {{
#ifdef __CUDA_ARCH__
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
#else
    return value;
#endif
}}

template <class T> __device__ inline float to_float(T value) {{ return (float)value; }}

#ifdef __CUDA_ARCH__
template <> __device__ inline float to_float(double value) {{
    float narrow;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(value));
    return narrow;
}}
#endif

__device__ inline double from_bits(unsigned bits) {{
    Float number;
    number.bits = bits;
    return to_double(number.value);
}}

__device__ inline double from_half(unsigned bits) {{
    const unsigned size = bits & 0x7fff;
    const double value = size < 0x400 ? size * 5.9604644775390625e-8
        : from_bits((size << 13) + (size < 0x7c00 ? 0x38000000u : 0x70000000u));
    return bits & 0x8000 ? -value : value;
}}

template <class T> __device__ inline double widened(long long address, bool via_float) {{
    const T value = *(const T*)address;
    return via_float ? to_double(to_float(value)) : (double)value;
}}

// The bits that a double would lose become one, so that a later rounding is the only one.
template <class T> __device__ inline double sticky(long long address) {{
    const T value = *(const T*)address;
    const Bits size = value > 0 ? (Bits)value : 0 - (Bits)value;
    const double kept = size >> 53 && size & 0x7ff ? size & ~0x7ffull | 0x800 : size;
    return value > 0 || !value ? kept : -kept;
}}

__device__ inline double fetched(long long address, int kind, bool via_float, bool narrow) {{
    if (kind >= 8 && narrow && !via_float)
        return kind == 8 ? sticky<long long>(address) : sticky<Bits>(address);
    switch (kind) {{
        case 0: return from_half(*(const unsigned short*)address);
        case 1: return from_bits((unsigned)*(const unsigned short*)address << 16);
        case 2: return to_double(*(const float*)address);
        case 3: return widened<double>(address, via_float);
        case 4: return *(const short*)address;
        case 5: return *(const unsigned short*)address;
        case 6: return widened<int>(address, via_float);
        case 7: return widened<unsigned>(address, via_float);
        case 8: return widened<long long>(address, via_float);
        default: return widened<Bits>(address, via_float);
    }}
}}

// The nearest magnitude with this many bits of fraction; of two, the even one.
__device__ inline Bits rounded(Bits size, int fraction, int bias) {{
    const int exponent = (int)(size >> 52) - 1023 + bias;
    const int shift = 52 - fraction + (exponent < 1 ? 1 - exponent : 0);
    if (shift > 53) return 0;
    const Bits digits = (size & 0xfffffffffffffull) | 1ull << 52;
    const Bits kept = (digits + (1ull << (shift - 1)) - 1 + (digits >> shift & 1)) >> shift;
    return kept + (exponent < 1 ? 0 : (Bits)(exponent - 1) << fraction);
}}

extern "C" __global__ void {KERNEL_NAME}(const Cast cast) {{
    const long long step = (long long)gridDim.x * blockDim.x;
    const long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    for (long long i = first; i < cast.count; i += step) {{
        long long rest = i, target = cast.target, source = cast.source;
        for (int axis = (int)cast.rank - 1; axis > 0; --axis) {{
            const long long index = rest % cast.shape[axis];
            rest /= cast.shape[axis];
            target += index * cast.target_strides[axis];
            source += index * cast.source_strides[axis];
        }}
        target += rest * cast.target_strides[0];
        source += rest * cast.source_strides[0];
        Bits bits;
        if (cast.kind == {_TABLE}) {{
            bits = cast.table[*(const unsigned char*)source];
        }} else {{
            Double number;
            number.value = fetched(source, (int)cast.kind, cast.via_float, cast.width < 8);
            bits = number.bits;
            if (cast.width < 8) {{
                const Bits size = bits << 1 >> 1, sign = bits >> 63 << (8 * cast.width - 1);
                bits = rounded(size, (int)cast.fraction, (int)cast.bias);
                if (size > 0x7ff0000000000000ull) bits = cast.nan | sign;
                else if (bits > cast.most) bits = cast.overflow | sign;
                else bits |= bits ? sign : sign & cast.negative_zero;
            }}
        }}
        switch (cast.width) {{
            case 8: *(Bits*)target = bits; break;
            case 4: *(unsigned*)target = (unsigned)bits; break;
            case 2: *(unsigned short*)target = (unsigned short)bits; break;
            default: *(unsigned char*)target = (unsigned char)bits;
        }}
    }}
}}
"""

_NUMBERS = "target source count rank kind width via_float fraction bias"
_ARGUMENT = np.dtype(
    [(name, np.int64) for name in _NUMBERS.split()]
    + [(name, np.uint64) for name in ("most", "overflow", "nan", "negative_zero")]
    + [(name, np.int64, _MAX_AXES) for name in ("shape", "target_strides", "source_strides")]
    + [("table", np.uint64, 256)]
)


def _bits(values: HostArray, dtype: DType) -> HostArray:
    return astype(values, dtype).view(f"u{dtype.itemsize}")


def _rounds_twice(into: DType, out_of: DType, fraction: int) -> bool:
    """Whether NumPy goes by way of float32, which loses what lifts this value above a tie."""
    if into.itemsize == 8 or out_of.itemsize < 4 or out_of == np.float32:
        return False
    above_tie = np.array([2**30 + 2 ** (29 - fraction) + 1], out_of)
    if out_of.kind == "f":
        above_tie /= 2**30
    return bool(_bits(above_tie, into) == _bits(above_tie.astype(np.float32), into))


@cache
def _constants(into: DType, out_of: DType) -> HostArray | None:
    if not (into.isnative and out_of.isnative) or into.itemsize > 8:
        return None
    argument = np.zeros(1, _ARGUMENT)
    argument["width"] = into.itemsize
    if out_of.itemsize == 1:
        argument["kind"] = _TABLE
        argument["table"] = _bits(np.arange(256, dtype=np.uint8).view(out_of), into)
        return argument
    if out_of.name not in _SOURCES or not is_float(into):
        return None
    info = ml_dtypes.finfo(into)  # type: ignore[no-untyped-call,unused-ignore]
    if 1 + info.nexp + info.nmant != 8 * into.itemsize:  # it has no sign, or unused bits
        return None
    argument["kind"] = _SOURCES.index(out_of.name)
    argument["fraction"], argument["bias"] = info.nmant, 1 - info.minexp
    argument["via_float"] = _rounds_twice(into, out_of, info.nmant)
    special = _bits(np.array([float(info.max), math.inf, math.nan, -0.0]), into)
    for name, bits in zip(("most", "overflow", "nan", "negative_zero"), special, strict=True):
        argument[name] = bits
    return argument


def has_kernel(into: DType, out_of: DType) -> bool:
    """Whether the kernel can make this cast: from any real number to a float, or from a byte."""
    return _constants(into, out_of) is not None


def launch_arguments(
    target: Span, source: Span, into: DType, out_of: DType
) -> tuple[int, HostArray]:
    """The number of blocks, and the kernel's argument, for spans of elements."""
    constants = _constants(into, out_of)
    assert constants is not None
    (target, source), argument = merge_axes(target, source), constants.copy()
    rank = len(target.shape)
    argument["count"], argument["rank"] = target.nbytes, rank
    argument["shape"][0, :rank] = target.shape
    for name, span in (("target", target), ("source", source)):
        argument[name] = span.address
        argument[f"{name}_strides"][0, :rank] = span.strides
    return grid_blocks(target.nbytes), argument
