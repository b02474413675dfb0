"""The parser of the command line's arguments."""

import argparse
import math
import re
from decimal import Decimal
from typing import NoReturn, get_args

from .. import __version__
from .._core import TEXT, Casts, Overflow, TensorSpec, quote
from .._io import url_label
from .terminal import PROGRAM

TOKEN_VARIABLE = "ASYNCIO_TENSORS_TOKEN"

_SOURCE = "a file, a checkpoint's folder or index, a URL, or - for standard input"
_URL = re.compile(r"""[a-z][a-z0-9+]*://[^\s'"]+""", re.IGNORECASE)
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_DURATION = re.compile(r"(\d+(?:\.\d+)?)([smhd])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_COLUMN = re.compile(r"(.+):([^\d:*][^:]*)(?::((?:\d+|\*)(?:[x,]\d+)*))?", re.DOTALL)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = _URL.sub(lambda url: url_label(url[0]).strip("'"), message)  # it may be signed
        raise ValueError(f"{message}; see {self.prog} --help")


def _expected(what: str, text: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"expected {what}, found {quote(text)}")


def _size(text: str) -> int:
    if match := _SIZE.fullmatch(text):
        power = " kmgt".index((match[2] or " ").lower())
        if nbytes := int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power):
            return nbytes
    raise _expected("a size such as 500MB or 2GiB", text)


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise _expected("a whole number", text)
    return int(text)


def _port(text: str) -> int:
    if _whole(text) > 0xFFFF:
        raise _expected("a port up to 65535", text)
    return int(text)


def _tolerance(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise _expected("a number of 0 or more", text)
    return value


def _duration(text: str) -> float:
    if (match := _DURATION.fullmatch(text)) is None or not float(match[1]):
        raise _expected("a time with its unit, such as 90s, 15m, 12h or 7d", text)
    return float(match[1]) * _SECONDS[match[2]]


def _sizes(text: str | None) -> tuple[int, ...]:
    return tuple(map(_whole, re.split("[x,]", text))) if text else ()


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition(":")
    if not name:
        raise _expected("NAME:SHAPE, such as image:1x3x224x224", text)
    return name, _sizes(sizes)


def _column(text: str) -> TensorSpec:
    if (match := _COLUMN.fullmatch(text)) is None:
        raise _expected("NAME:DTYPE[:SHAPE], such as image:uint8:28x28", text)
    try:
        free, sizes = (match[3] or "").startswith("*"), (match[3] or "").lstrip("*x,")
        dtype = TEXT if match[2] == "text" else match[2]
        return TensorSpec(match[1], dtype, [None] * free + [*_sizes(sizes)])
    except (TypeError, ValueError, SyntaxError):
        raise _expected("a dtype such as float32", match[2]) from None


def _dtype(text: str) -> Casts | None:
    try:
        return Casts.of(text, floats_only=True)
    except (TypeError, ValueError, SyntaxError):
        raise _expected("a type of number, such as bfloat16", text) from None


def _reading(command: argparse.ArgumentParser, *sources: str, choose: bool = False) -> None:
    add = command.add_argument
    for source in sources:
        add(source.lower(), metavar=source, help=_SOURCE)
    add("--no-limits", action="store_true", help="read headers of any size and tensor count")
    if choose:
        for flag, verb in (("--only", "take only"), ("--exclude", "leave out")):
            about = (
                f"{verb} the tensor of this name, or those that match *, ? and [...]; repeatable"
            )
            add(flag, action="append", default=[], metavar="PATTERN", help=about)


def _lossy(command: argparse.ArgumentParser, about: str) -> None:
    command.add_argument("--allow-loss", action="store_true", help=about)


def _convert(command: argparse.ArgumentParser) -> None:
    _reading(command, "SOURCE", choose=True)
    add = command.add_argument
    add("target", metavar="TARGET", help="a file, a folder for shards, a bucket's URL, or -")
    add(
        "--subtree",
        metavar="NAME",
        help="export only what is under this name, such as a step's model, with tied tensors once; "
        "a TARGET with no format's suffix is a folder for from_pretrained",
    )
    add("--format", help="npy, npz, safetensors, hdf5 or megengine (default: by TARGET's suffix)")
    add("--dtype", type=_dtype, help="cast the floating-point tensors to this; from npy, all")
    add(
        "--overflow",
        choices=get_args(Overflow),
        default="error",
        help="what to do with a value outside the range of --dtype (default: error)",
    )
    _lossy(command, "leave out what cannot be read, or what TARGET cannot hold")
    add("--shard-size", type=_size, metavar="SIZE", help="write shards of this size, such as 5GB")
    add("--compress", action="store_true", help="deflate an npz file")
    add(
        "--checksum",
        action=argparse.BooleanOptionalAction,
        help="store checksums in safetensors (default: if SOURCE is safetensors with checksums)",
    )


def _diff(command: argparse.ArgumentParser) -> None:
    _reading(command, "A", "B", choose=True)
    add = command.add_argument
    add("--rtol", type=_tolerance, help="let numbers, of any dtypes, differ by ATOL + RTOL * |B|")
    add("--atol", type=_tolerance, help="with only one of the two, the other is 0")
    add("--ignore-names", action="store_true", help="pair the tensors by their order")
    _lossy(command, "leave out what cannot be read")


def _golden(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a .onnx, .tflite or .circle file")
    add("--seed", type=_whole, metavar="N", help="of the inputs (default: a new one, printed)")
    add("--prefix", help="write PREFIX.input.h5 and PREFIX.expected.h5 (default: beside MODEL)")
    add("--backend", help="onnxruntime, litert or onert (default: the first that suits)")
    add(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME:SHAPE",
        help="an input's shape, such as image:8x3x224x224 (default: 1 for a dynamic size)",
    )


def _serve(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("folder", metavar="FOLDER", help="where the shards go")
    add("--host", default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=_port, default=8000, help="0 for any free one (default: 8000)")
    add(
        "--column",
        type=_column,
        action="append",
        default=[],
        metavar="NAME:DTYPE[:SHAPE]",
        help="one row's tensor, such as image:uint8:28x28, tokens:int32:* or label:text "
        "(default: as in the first request)",
    )
    add("--shard-size", type=_size, default="1GiB", metavar="SIZE", help="default: 1GiB")
    add(
        "--shard-time",
        type=_duration,
        metavar="TIME",
        help="begin a new shard this often, such as 1h",
    )
    add("--retain-size", type=_size, metavar="SIZE", help="remove the oldest shards beyond this")
    add("--retain-time", type=_duration, metavar="TIME", help="remove shards this old, such as 7d")
    add("--backup", metavar="TARGET", help="copy each closed shard to this folder or bucket")
    add("--producer-port", type=_port, metavar="PORT", help="also listen for producers there")
    add("--tls-cert", metavar="FILE", help="use TLS on both ports, with this certificate chain")
    add("--tls-key", metavar="FILE", help="its private key (default: in the same file)")
    add("--insecure", action="store_true", help="listen off loopback without a token or TLS")
    add = command.add_mutually_exclusive_group().add_argument
    add("--token-file", metavar="FILE", help=f"holds the bearer token (default: ${TOKEN_VARIABLE})")
    add("--no-token", action="store_true", help=f"ask for none, even if ${TOKEN_VARIABLE} is set")


def _bench(command: argparse.ArgumentParser) -> None:
    _reading(command, "SOURCE")
    add = command.add_argument
    add("--device", metavar="D", default="cpu", help="cpu, pinned, cuda:N, cpu:N or auto")
    add("--cold", action="store_true", help="drop a local file from the page cache before each run")
    add("--sample", type=_size, default="1GiB", metavar="SIZE", help="load at most this (1GiB)")


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        PROGRAM,
        description="Inspect, convert, check and receive tensor files.",
        epilog="The exit status is 1 for a difference or for damage, and 2 for an error.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    info = command("info", "list tensors from the headers alone, or a run's steps and metrics")
    _reading(info, "SOURCE")
    info.add_argument("--json", action="store_true", help="print one JSON object")
    _convert(command("convert", "copy tensors into any format, in bounded memory"))
    verify = command("verify", "read every tensor, and check the stored checksums")
    _reading(verify, "SOURCE")
    verify.add_argument("--finite", action="store_true", help="also refuse NaN and infinity")
    _lossy(verify, "pass a source with parts that cannot be read, if the rest is whole")
    _diff(command("diff", "compare two sources' tensors, bit for bit or with tolerances"))
    _golden(command("golden", "run a model on random inputs, and record them and its outputs"))
    _serve(
        command(
            "serve",
            "take rows over HTTP and from producers, and store them before acknowledging them",
        )
    )
    backup = command("backup", "copy what a folder or bucket lacks of a log, which may be in use")
    backup.add_argument("source", metavar="SOURCE", help="a log's folder, or a bucket's URL")
    backup.add_argument("target", metavar="TARGET", help="a folder, or a bucket's URL")
    _lossy(backup, "copy what is whole of a damaged log, or go on after rows that were removed")
    repair = "also read all of the target, and repair it, as a restore does"
    backup.add_argument("--verify", action="store_true", default=None, help=repair)
    _bench(command("bench", "time the loading of a source beside this machine's limits"))
    return top
