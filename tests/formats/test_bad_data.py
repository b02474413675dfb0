"""Data that is something else, cut short, damaged, or past a limit."""

import gzip
import pickle
from contextlib import suppress

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import (
    assert_same,
    entry,
    noise,
    npy,
    npy_header,
    raw_safetensors,
    safetensors,
)
from ..support.endpoints import ForeignReader
from ..support.peers import on_host_and_device

A = np.arange(6, dtype="f4")
FILES = {"npy": npy(A), "safetensors": safetensors({"a": A[:2], "b": A})}
OTHER = {
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "HTML": b"\n<!DOCTYPE html><html><body>404</body></html>",
    "JSON": b'{"error": "not found"}',
    "gzip": gzip.compress(npy(A)),
    "pickle": pickle.dumps(0x1950A86A20F9469CFC6C, 2),
    "hello": b"hello",
}


@pytest.mark.parametrize("what", OTHER)
def test_another_kind_of_file_is_named(what, tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(OTHER[what])
    for load in at.sync.load, at.sync.load_dict:
        with pytest.raises(at.FormatError, match=rf"model\.safetensors.*{what}"):
            load(path)


def test_errors_of_the_system_stay_what_they_are(tmp_path):
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        at.sync.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        at.sync.load(tmp_path / "absent")


@pytest.mark.parametrize("format", FILES)
def test_a_file_one_byte_short_gives_both_sizes(format, tmp_path):
    size = len(FILES[format])
    (tmp_path / "short").write_bytes(FILES[format][:-1])
    with pytest.raises(
        at.TruncatedError, match=f"/short'.*expected {size} bytes, found {size - 1}"
    ):
        at.sync.load_dict(tmp_path / "short")


@on_host_and_device
@pytest.mark.parametrize("format", FILES)
def test_an_end_anywhere_inside_is_an_error(format, device, pool):
    data = FILES[format]
    for size in range(1, len(data)):
        recognised = format == "npy" or size > 8
        for source in data[:size], ForeignReader([data[:size]]):
            with pytest.raises(at.TruncatedError if recognised else at.FormatError):
                at.sync.load_dict(source, device=device, pool=pool)


def test_an_end_inside_a_tensor_that_was_not_asked_for_is_an_error():
    with pytest.raises(at.TruncatedError, match="'b'"):
        at.sync.load(ForeignReader([FILES["safetensors"][:-1]]), "a")


@pytest.mark.parametrize("format", FILES)
def test_damage_raises_only_the_librarys_errors(format):
    rng = np.random.default_rng(0)
    refused = 0
    for _ in range(600):
        data = bytearray(FILES[format])
        for index in rng.integers(len(data) - A.nbytes, size=rng.integers(1, 4)):
            data[index] = rng.choice([rng.integers(256), rng.choice(data)])
        refused += 1
        with suppress(at.FormatError, at.LimitError):
            at.sync.load_dict(data)
            refused -= 1
    assert refused > 300


def test_the_format_that_was_asked_for_must_be_there():
    with pytest.raises(at.FormatError, match="expected safetensors, found npy"):
        at.sync.load(npy(A), format="safetensors")
    with pytest.raises(ValueError, match=r"'pickle'.*npy"):
        at.sync.load(npy(A), format="pickle")


def test_a_tensors_name_stays_short_plain_text_in_a_message():
    data = raw_safetensors({"\x1b[2J\n" * 1000: entry("F32", [2], 0, 4)}, bytes(4))
    with pytest.raises(at.FormatError) as caught:
        at.sync.load(data)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize("format", FILES)
@pytest.mark.parametrize("limit", ["max_header_bytes", "max_tensor_bytes", "max_tensors"])
def test_a_limit_says_how_to_raise_it_and_that_works(format, limit, tmp_path):
    (path := tmp_path / "a").write_bytes(FILES[format] * (2 if format == "npy" else 1))
    with pytest.raises(at.LimitError, match=rf"/a'.*Limits\({limit}=\d+\)") as caught:
        at.sync.load_dict(path, limits=at.Limits(**{limit: 1 if limit == "max_tensors" else 8}))
    needed = int(str(caught.value).rpartition("=")[2].rstrip(")"))
    assert len(at.sync.load_dict(path, limits=at.Limits(**{limit: needed}))) == 2
    with pytest.raises(at.LimitError):
        at.sync.load_dict(path, limits=at.Limits(**{limit: needed - 1}))


@pytest.mark.parametrize("limit", ["max_header_bytes", "max_tensor_bytes"])
def test_limits_hold_for_a_small_file_that_was_loaded_before(limit, tmp_path):
    (path := tmp_path / "a").write_bytes(npy(array := noise(100)))
    assert_same(at.sync.load(path), array)
    for load, source in (at.sync.load, path), (at.sync.load_many, [path]):
        with pytest.raises(at.LimitError, match=limit):
            load(source, limits=at.Limits(**{limit: 99}))


@pytest.mark.parametrize(
    "start",
    [
        b"\x93NUMPY\2\0" + (2**20 + 1).to_bytes(4, "little"),
        (100_000_001).to_bytes(8, "little") + b'{"',
    ],
)
def test_the_default_limits_on_headers(start):
    with pytest.raises(at.LimitError, match="max_header_bytes"):
        at.sync.load(ForeignReader([start]))


@pytest.mark.parametrize("size", [(16 << 30) + 1, 1 << 60])
def test_a_claimed_size_is_checked_before_anything_is_allocated(size):
    for data in npy_header((size,)), raw_safetensors({"a": entry("U8", [size], 0, size)}):
        with pytest.raises(at.TruncatedError):
            at.sync.load(data)
        with pytest.raises(at.LimitError, match="max_tensor_bytes"):
            at.sync.load(ForeignReader([data]))
