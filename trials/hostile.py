"""Input past each limit, and the headers within them that are worst for their parsers."""

import asyncio
import itertools
import os
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest

from .asgi import request
from .inputs import (
    deflated_zeros,
    nested_descr,
    npy,
    npy_of,
    numbered,
    plain_record,
    safetensors,
    safetensors_of,
    wide_descr,
    write_sparse,
    zip_end,
    zip_of,
    zipped,
)
from .model_files import Opcodes, gguf, key, opcodes, tensor, torch_legacy, torch_zip

MIB, GIB = 1 << 20, 1 << 30
JSON_CAP, NPY_CAP, TENSORS = 100_000_000, MIB - 100, 2_000_000
INFER = "/v2/models/m/infer"


class Case(NamedTuple):
    """`prepare(path)` gives the call to time. `outcome` matches its "ErrorType: message"."""

    name: str
    outcome: str
    prepare: Callable
    seconds: int = 1


class Refused(Exception):  # noqa: N818
    """What a server answered."""


def file(make):
    def prepare(path):
        path.write_bytes(make())
        return partial(at.sync.load_dict, path)

    return prepare


def sparse(start, hole, end=b""):
    return lambda path: partial(at.sync.load_dict, write_sparse(path, start, hole, end))


def pipe(start):
    """The pipe stays open, so only a refusal from the header can end the call."""

    def load():
        reading, writing = os.pipe()
        with open(reading, "rb", 0) as source, open(writing, "wb", 0) as sink:
            sink.write(start)
            at.sync.load_dict(source)

    return lambda path: load


ONE = np.ones(1, "f4")


def pickled(body):
    return torch_zip(Opcodes(body), {"0": ONE})


def long_pickle(mebibytes):
    """A torch file whose pickle inflates to just over that size."""
    return zip_of(deflated_zeros(b".", mebibytes), mebibytes * MIB + 1, name=b"a/data.pkl")


def hdf5(depth, links):
    def prepare(path):
        import h5py

        with h5py.File(path, "w") as root:
            group = root
            for _ in range(depth):
                above, group = group, group.create_group("0")
                for number in range(1, links):
                    above[str(number)] = group
            group["x"] = 1
        return partial(at.sync.load_dict, path)

    return prepare


def post(make, route="/", repeat=b"", times=0, end=b"", **headers):
    """A request with no length, whose body is `make()`, then `repeat` so many times, then `end`."""

    async def ignore(tensors):
        pass

    def send(start):
        pieces = itertools.chain([start], itertools.repeat(repeat, times), [end])
        named = [(k.replace("_", "-").encode(), str(v).encode()) for k, v in headers.items()]
        status, body = asyncio.run(request(ingest.asgi_app(ignore), route, pieces, named))
        raise Refused(f"{status} {body.decode()}")

    return lambda path: partial(send, make())


def socket(start, **options):
    """The server's answer to a client that sends `start`, while another is connected."""

    async def exchange():
        async def handler(reader, writer):
            accepted.set()
            async for _ in reader:
                pass

        accepted = asyncio.Event()
        async with (
            ingest.serve(handler, **options) as server,
            ingest.connect("127.0.0.1", server.port),
        ):
            await accepted.wait()
            reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
            writer.write(start)
            line = await reader.readline()
            writer.close()
        raise Refused(line.decode())

    return lambda path: lambda: asyncio.run(exchange())


def zip_bomb(claimed, mebibytes):
    start = npy_of(claimed)
    return zip_of(deflated_zeros(start, mebibytes), len(start) + claimed)


def index(count, shard=b"s"):
    return b'{"weight_map":{%b"":"s"}}' % numbered(b'"', count - 1, b'":"%b",' % shard)


def metadata(count, value=b""):
    return safetensors(b'{"__metadata__":{%b"":""}}' % numbered(b'"', count, b'":"%b",' % value))


def entries(count):
    entry = b'":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},'
    return safetensors(b'{%b"__metadata__":{}}' % numbered(b'"', count, entry))


def one_input(shape, rest=b'"data":[]'):
    return b'{"name":"x","datatype":"INT8","shape":%b,%b}' % (shape, rest)


def limit(name):
    return f"(LimitError|Refused: (413|ERROR)).*past the limit {name}"


HEADER, TENSOR = limit("max_header_bytes"), limit("max_tensor_bytes")
COUNT, REQUEST = limit("max_tensors"), limit("max_request_bytes")
RANK, DEEP = "(FormatError|Refused: 400).* axes", "(FormatError|Refused: 400).*nested"
LONG_NPY = b"\x93NUMPY\2\0" + struct.pack("<I", MIB + 1)
LONG_JSON = struct.pack("<Q", JSON_CAP + 1) + b'{"'
HUGE_DUMP = struct.pack("<10I", 0, 1, 7, GIB + 1, 16, 0, 0, 0, 0, 0)
AXES = b"1," * 65

# fmt: off
CASES = [
    Case("npy: header", HEADER, sparse(LONG_NPY, MIB + 1)),
    Case("npy: header, in a pipe", HEADER, pipe(LONG_NPY)),
    Case("npy: tensor larger than its file", "TruncatedError", file(lambda: npy_of(1 << 60))),
    Case("npy: tensor, in a pipe", TENSOR, pipe(npy_of(16 * GIB + 1))),
    Case("npy: rank 65", RANK, file(lambda: npy(shape=b"(%b)" % AXES))),
    Case("npy: 1 MiB of axes", RANK, file(lambda: npy(shape=b"(%b)" % (b"1," * (NPY_CAP // 2))))),
    Case("npy: nesting 33", DEEP, file(lambda: npy(nested_descr(33)))),
    Case("npy: 1 MiB of nesting", DEEP, file(lambda: npy(nested_descr(NPY_CAP // 8)))),
    Case("npy: nesting after 1 MiB of fields", DEEP,
         file(lambda: npy(wide_descr(NPY_CAP - 300, nested_descr(32))))),
    Case("npy: count", COUNT, file(lambda: plain_record() * (TENSORS + 1))),
    Case("safetensors: header", HEADER, sparse(LONG_JSON, JSON_CAP)),
    Case("safetensors: header, in a pipe", HEADER, pipe(LONG_JSON)),
    Case("safetensors: tensor larger than its file", "TruncatedError",
         file(lambda: safetensors_of(1 << 60))),
    Case("safetensors: tensor, in a pipe", TENSOR, pipe(safetensors_of(16 * GIB + 1))),
    Case("safetensors: rank 65", RANK,
         file(lambda: safetensors(safetensors_of(7)[8:].replace(b"[7]", b"[%b7]" % AXES[2:])))),
    Case("safetensors: 100 MB of axes", "FormatError",
         file(lambda: safetensors(b'{"a":{"shape":[%b1]}}' % (b"1," * (JSON_CAP // 2 - 20))))),
    Case("safetensors: 100 MB of nesting", "FormatError",
         file(lambda: safetensors(b'{"a":'.ljust(JSON_CAP, b"[")))),
    Case("safetensors: 100 MB of metadata entries", COUNT, file(lambda: metadata(7_500_000))),
    Case("index: size", HEADER, sparse(b'{"weight_map":', JSON_CAP)),
    Case("index: count", COUNT, file(lambda: index(TENSORS + 1))),
    Case("index: count, with long lines", COUNT, file(lambda: index(TENSORS + 1, b"s" * 36))),
    Case("zip: directory", HEADER, sparse(b"PK\3\4", 256 * MIB + 1, zip_end(1, 256 * MIB + 1, 4))),
    Case("zip: count, said to be 1", COUNT, file(lambda: zip_of(b"", 0, TENSORS + 1, claimed=1))),
    Case("zip: bomb of 17 GiB", TENSOR, file(lambda: zip_bomb(17 * GIB, 17 << 10))),
    Case("zip: bomb of 4 GiB, said to be 1 MiB", "FormatError.*inflates past",
         file(lambda: zip_bomb(MIB, 4 << 10))),
    Case("zip: 1 KiB, said to be 15 GiB", "FormatError.*cannot inflate",
         file(lambda: zip_bomb(15 * GIB, 1))),
    Case("zip: 10,000 members in one place", "FormatError.*overlaps",
         file(lambda: zip_of(deflated_zeros(npy_of(GIB), 1024), len(npy_of(GIB)) + GIB, 10_000))),
    Case("zip: a member's header", HEADER, file(lambda: zipped([LONG_NPY + bytes(MIB + 1)]))),
    Case("zip: bomb of headers", HEADER,
         file(lambda: zipped([npy(b"[%b]" % (b"('','V1')," * (NPY_CAP // 10)))] * 10))),
    Case("megengine: name", HEADER, lambda path: partial(
        at.sync.load_dict, write_sparse(path, struct.pack("<10I", 65535, 0, 7, *[1] * 7), 65539),
        limits=at.Limits(max_header_bytes=65534))),
    Case("megengine: tensor larger than its file", "TruncatedError", file(lambda: HUGE_DUMP)),
    Case("megengine: tensor, in a pipe", TENSOR, pipe(HUGE_DUMP)),
    Case("torch: pickle", HEADER, file(lambda: long_pickle(256))),
    Case("torch: nesting", "FormatError.*nested", file(lambda: pickled(b")" + b"\x85" * 200_000))),
    Case("torch: 2**40 names, by the memo", "FormatError.*too many times",
         file(lambda: pickled(tensor("0", ONE) + b"q\0h\0\x86" * 40))),
    Case("torch: 2**40 values but no tensor, by the memo", "no error",
         file(lambda: pickled(b")" + b"q\0h\0\x86" * 40))),
    Case("torch: long names, by the memo", HEADER, file(lambda: pickled(
        opcodes({"k" * MIB: [Opcodes(tensor("0", ONE) + b"q\0"), *[Opcodes(b"h\0")] * 300]})))),
    Case("torch: a memo's number", "no error", file(lambda: pickled(b"Nr\xff\xff\xff\xff"))),
    Case("torch: a string of 2**62 bytes", "TruncatedError",
         file(lambda: pickled(b"\x8d" + struct.pack("<Q", 2**62)))),
    Case("torch: a view of 4 TiB", "LimitError.*expand",
         file(lambda: pickled(tensor("0", ONE, (2**40,), (0,))))),
    Case("torch: 2,000 views of 1 MiB", "LimitError.*expand",
         file(lambda: pickled(opcodes([tensor("0", ONE, (MIB // 4,), (0,))] * 2000)))),
    Case("torch: storage larger than its file", "TruncatedError",
         file(lambda: torch_legacy(tensor("0", np.broadcast_to(ONE, 2**50)), {"0": ONE})[:-9])),
    Case("gguf: count", COUNT, file(lambda: b"GGUF" + struct.pack("<IQQ", 3, TENSORS + 1, 0))),
    Case("gguf: count of keys", COUNT, file(lambda: b"GGUF" + struct.pack("<IQQ", 3, 0, 2**40))),
    Case("gguf: header", HEADER,
         sparse(gguf({}, [key("a", 9, struct.pack("<IQ", 8, JSON_CAP // 8))]), 2 * JSON_CAP)),
    Case("gguf: nesting", "FormatError.*nested",
         file(lambda: gguf({}, [key("a", 9, struct.pack("<IQ", 9, 1) * 100_000)]))),
    Case("gguf: rank 65", "FormatError.*65 axes", file(lambda: gguf({"a": (0, (1,) * 65, b"")}))),
    Case("gguf: tensor larger than its file", "TruncatedError",
         file(lambda: gguf({"a": (0, (2**50,), b"")}))),
    Case("hdf5: nesting", DEEP, hdf5(depth=257, links=1)),
    Case("hdf5: 2**40 names, by links", COUNT, hdf5(depth=40, links=2)),
    Case("serve: header", HEADER, socket(b"\x93NUMPY\2\0" + struct.pack("<I", 65537))),
    Case("serve: tensor", TENSOR, socket(npy_of(256 * MIB + 1))),
    Case("serve: connections", "Refused: ERROR.*max_connections", socket(b"", max_connections=1)),
    Case("asgi: Content-Length", REQUEST, post(bytes, content_length=256 * MIB + 1)),
    Case("asgi: tensor", REQUEST, post(lambda: npy_of(256 * MIB + 1))),
    Case("asgi: endless records", REQUEST, post(bytes, "/", npy_of(MIB) + bytes(MIB), 10**6)),
    Case("asgi: endless npz", REQUEST, post(lambda: b"PK\3\4", "/", bytes(MIB), 10**6)),
    Case("asgi: zip bomb", REQUEST, post(lambda: zip_bomb(GIB, 1024))),
    Case("asgi: header", HEADER, post(lambda: struct.pack("<Q", MIB + 1) + b'{"')),
    Case("asgi: count", COUNT, post(lambda: entries(10_001))),
    Case("asgi: count of records", COUNT, post(lambda: plain_record() * 10_001)),
    Case("asgi: count of records, oddly spelled", COUNT, post(lambda: npy_of(0) * 10_001)),
    Case("asgi: many wide records", HEADER, post(lambda: npy(wide_descr(200_000)) * 100)),
    Case("asgi: many wide members", HEADER,
         post(lambda: zipped([npy(wide_descr(200_000))] * 100, zipfile.ZIP_STORED))),
    Case("kserve: endless JSON", REQUEST, post(bytes, INFER, b" " * MIB, 10**6)),
    Case("kserve: deflate bomb", REQUEST,
         post(lambda: deflated_zeros(b"{", 4096, wrapped=True), INFER, content_encoding="deflate")),
    Case("kserve: tensor", REQUEST,
         post(lambda: b'{"inputs":[%b]}' % one_input(b"[%d]" % (256 * MIB + 1)), INFER)),
    Case("kserve: rank 65", RANK,
         post(lambda: b'{"inputs":[%b]}' % one_input(b"[%b1]" % AXES[2:]), INFER)),
    Case("kserve: count", COUNT,
         post(lambda: b'{"inputs":[' + (one_input(b"[0]") + b",") * 10_001, INFER)),
    Case("kserve: 250 MiB of nesting", DEEP,
         post(lambda: b'{"inputs":[{"data":', INFER, b"[" * MIB, 250)),
    Case("kserve: 250 MiB of members", HEADER,
         post(lambda: b'{"inputs":[{' + numbered(b'"', 200_000, b'":[[],[]],'), INFER,
              b'"a":[[],[],[]], ' * (MIB // 16), 246)),
    Case("kserve: 250 MiB of name", HEADER,
         post(lambda: '{"id":"\N{FIRE}'.encode(), INFER, b"a" * MIB, 250, b'"}')),

    # These show no fault until they have been read, so they take time in proportion to their size.
    Case("npy: 2,000,001 records of two shapes", COUNT,
         file(lambda: (plain_record(1) + plain_record(2)) * (TENSORS // 2) + plain_record()), 60),
    Case("asgi: count of structured records", COUNT,
         post(lambda: npy(nested_descr(1)) * 10_001), 5),
    Case("npy: 1 MiB of fields", "no error", file(lambda: npy(wide_descr(NPY_CAP))), 5),
    Case("npy: 1 MiB of escapes", "FormatError",
         file(lambda: npy(b"[%b]" % (rb"'\n'," * (NPY_CAP // 5)))), 5),
    Case("npy: 1 MiB of fields in one string", "no error",
         file(lambda: npy(b"'%b'" % (b"b," * (NPY_CAP // 2)))), 5),
    Case("safetensors: 100 MB of tensors", "FormatError.*bytes follow",
         file(lambda: entries(1_720_000) + b"!"), 60),
    Case("safetensors: 100 MB of metadata", "no error",
         file(lambda: metadata(TENSORS, ("a" * 32 + "\N{FIRE}").encode())), 30),
    Case("safetensors: 100 MB in one string", "no error",
         file(lambda: safetensors(b'{"__metadata__":{"a":"%b"}}'
                                  % ("\N{FIRE}".encode().ljust(1000) * 99_999))), 5),
    Case("torch: 6,000,000 opcodes", "LimitError.*opcodes",
         file(lambda: pickled(b"]" * 6_000_000)), 30),
    Case("gguf: 100 MB of strings", "no error", lambda path: partial(
        at.sync.load_dict, write_sparse(
            path, gguf({}, [key("a", 9, struct.pack("<IQ", 8, 12_000_000))]), 96_000_000)), 10),
    Case("index: 2,000,000 names", "FileNotFoundError", file(lambda: index(TENSORS)), 30),
    Case("zip: 2,000,000 entries", "FormatError.*overlaps",
         file(lambda: zip_of(b"", 0, TENSORS)), 60),
    Case("kserve: 16 MiB of short rows", "Refused: 200",
         post(lambda: b'{"inputs":[{"name":"x","datatype":"INT8","shape":[3200001],"data":[',
              INFER, b"[10]," * 200_000, 16, b"[10]]}]}"), 10),
]
# fmt: on
