"""Builds large and malformed files quickly, without the library's writers."""

import io
import struct
import zipfile
import zlib

import numpy as np

from asyncio_tensors._formats import zips


def numbered(before, count, after, digits=7):
    """`before + number + after` for each number up to `count`, joined."""
    template = np.frombuffer(before + b"0" * digits + after, np.uint8)
    rows, numbers = np.tile(template, (count, 1)), np.arange(count, dtype=np.int32)
    for place in range(digits):
        numbers, digit = np.divmod(numbers, 10)
        rows[:, len(before) + digits - 1 - place] += digit.astype(np.uint8)
    return rows.tobytes()


def npy(descr=b"'u1'", shape=b"(0,)"):
    text = b"{'descr':%b,'fortran_order':False,'shape':%b}\n" % (descr, shape)
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(text)) + text


def npy_of(nbytes):
    return npy(shape=b"(%d,)" % nbytes)


def wide_descr(nbytes, last=b"'u1'"):
    return b"[%b('last',%b)]" % (numbered(b"('", nbytes // 14, b"','b'),", 5), last)


def nested_descr(depth):
    return b"[('a'," * depth + b"'u1'" + b")]" * depth


def safetensors(text):
    return struct.pack("<Q", len(text)) + text


def safetensors_of(nbytes):
    return safetensors(
        b'{"a":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (nbytes, nbytes)
    )


def zipped(members, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for number, content in enumerate(members):
            archive.writestr(f"{number}.npy", content)
    return file.getvalue()


def zip_end(count, nbytes, offset):
    end = zips.END64.pack(b"PK\6\6", 44, 45, 45, 0, 0, count, count, nbytes, offset)
    end += zips.LOCATOR.pack(b"PK\6\7", 0, offset + nbytes, 1)
    return end + zips.END.pack(b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, zips.MAX32, zips.MAX32, 0)


def zip_of(stream, size, entries=1, claimed=None, name=b"a.npy"):
    """An archive whose entries all lead to one deflate stream, said to hold `size` bytes."""
    fields = (45, 0, zips.DEFLATED, 0, 0, 0, len(stream), min(size, zips.MAX32), len(name))
    extra = struct.pack("<HHQ", 1, 8, size) if size >= zips.MAX32 else b""
    member = zips.LOCAL.pack(b"PK\3\4", *fields, 0) + name + stream
    entry = zips.CENTRAL.pack(b"PK\1\2", 45, *fields, len(extra), 0, 0, 0, 0, 0) + name + extra
    return member + entry * entries + zip_end(claimed or entries, len(entry) * entries, len(member))


def deflated_zeros(start, mebibytes, *, wrapped=False):
    """A deflate stream of `start` and then zeros. It is whole, but for a wrapper's checksum."""
    deflater = zlib.compressobj(9, wbits=15 if wrapped else -15)
    first = deflater.compress(start) + deflater.flush(zlib.Z_FULL_FLUSH)
    block = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    return first + block * mebibytes + deflater.flush()


def write_sparse(path, start, hole, end=b""):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(file.seek(hole, io.SEEK_CUR))
        file.write(end)
    return path


def plain_record(size=4):
    """A small record as `np.save` writes it."""
    file = io.BytesIO()
    np.save(file, np.arange(size, dtype="f4"))
    return file.getvalue()
