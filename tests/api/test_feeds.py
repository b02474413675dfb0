"""A source of several messages is never taken for its first."""

import gzip
import io
import socket

import numpy as np
import pytest

import asyncio_tensors as at

from ..cli.conftest import cli  # noqa: F401


def feed(names="ab", count=4, size=3):
    with at.sync.open_writer(file := io.BytesIO()) as writer:
        for number in range(count):
            writer.send({name: np.full(size, number, "f4") for name in names})
    return file.getvalue()


@pytest.fixture(params=["path", "buffer", "file", "gzip", "socket"])
def source_of(request, tmp_path):
    ours, theirs = socket.socketpair()

    def make(data):
        if request.param == "socket":
            theirs.sendall(data)
            theirs.shutdown(socket.SHUT_WR)
            return ours
        (path := tmp_path / "feed").write_bytes(data)
        stream = gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data)))
        return {"path": path, "buffer": data, "file": io.BytesIO(data), "gzip": stream}[
            request.param
        ]

    with ours, theirs:
        yield make


def numbers(reader):
    return [int(message["a"][0]) for message in reader.messages()]


def test_a_loop_over_tensors_stops_with_an_error_and_loses_nothing(source_of):
    with at.sync.open_reader(source_of(feed())) as reader:
        assert [next(reader)[0], next(reader)[0]] == ["a", "b"]
        with pytest.raises(at.FormatError, match=r"a message, which receive\(\) takes"):
            next(reader)
        assert numbers(reader) == [1, 2, 3]


def test_records_after_a_first_message_are_read(source_of):
    np.save(record := io.BytesIO(), np.arange(3))
    with at.sync.open_reader(source_of(feed(count=1) + record.getvalue()), dtype="f2") as reader:
        assert [(name, each.dtype) for name, each in reader] == [
            (n, "f2") for n in ("a", "b", "arr_0")
        ]


@pytest.mark.parametrize("names", ["a", "ab", "abc"])
@pytest.mark.parametrize("skips", [1, 2, 3, 4])
def test_skip_at_the_start_skips_whole_messages(source_of, names, skips):
    with at.sync.open_reader(source_of(feed(names))) as reader:
        for _ in range(skips):
            reader.skip()
        assert numbers(reader) == list(range(skips, 4))


def test_skip_at_the_start_with_large_tensors():
    with at.sync.open_reader(feed(size=100_000)) as reader:
        reader.skip()
        assert numbers(reader) == [1, 2, 3]


def test_a_skip_among_reads_is_of_one_tensor():
    with at.sync.open_reader(feed("abc")) as reader:
        reader.skip()
        assert reader.read()[0] == "b"
        reader.skip()
        assert numbers(reader) == [1, 2, 3]


@pytest.mark.parametrize("source_of", ["path", "file", "gzip", "socket"], indirect=True)
def test_a_damaged_second_message_is_no_clean_end(source_of):
    data = bytearray(feed(count=2))
    data[len(data) // 2 + 8] = ord("!")
    source = source_of(bytes(data))
    with at.sync.open_reader(source) as reader, pytest.raises(at.FormatError, match="bytes follow"):
        list(reader)


def test_a_dtype_by_name_needs_only_some_message_to_have_it():
    with at.sync.open_reader(feed() + feed("b"), dtype={"a": "f2"}) as reader:
        assert [len(each) for each in reader.messages()] == 4 * [2] + 4 * [1]
    with at.sync.open_reader(feed(), dtype={"c": "f2"}) as reader, pytest.raises(KeyError):
        list(reader.messages())


def test_calls_for_one_file_refuse_a_feed(cli):  # noqa: F811
    with open("feed", "wb") as file:
        file.write(data := feed("a"))
    for call in at.sync.load, at.sync.load_dict:
        with pytest.raises(at.FormatError, match=r"a second file.*messages\(\)"):
            call("feed")
    for source in "feed", "-":
        cli("convert", source, "out.npz", stdin=data).failed("a second file")
        cli("diff", source, "feed", stdin=data).failed("a second file")
        cli("verify", source, stdin=data).failed("a second file", status=1)
