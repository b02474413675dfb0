"""Messages, and the rows of varying length and text that they can carry."""

import io

import anyio
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._reading import messages as message_module

from ..support.cancelling import every_way

pytestmark = pytest.mark.anyio
TEXT = np.dtypes.StringDType()


def tensors(number, size=3):
    return {"é/x": np.full((size, 2), number, ml_dtypes.bfloat16), "id": np.array(number)}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_array_equal(found[name], array, strict=True)


def lists(rows):
    return [row.tolist() for row in rows]


@pytest.mark.parametrize("size", [0, 3, 300_000])
@pytest.mark.parametrize("device", [None, "cpu:0"])
async def test_a_file_of_messages_keeps_names_dtypes_and_metadata(tmp_path, size, device):
    async with at.open_writer(tmp_path / "feed") as writer:
        for number in range(5):
            await writer.send(tensors(number, size), metadata={"n": str(number)})
    async with at.open_reader(tmp_path / "feed", device=device) as reader:
        found = [message async for message in reader.messages()]
        with pytest.raises(at.EndOfTensors):
            await reader.receive()
    assert [each.metadata for each in found] == [{"n": str(n)} for n in range(5)]
    for number, message in enumerate(found):
        assert_same(message, tensors(number, size))
        assert all(array.flags.writeable and array.flags.aligned for array in message.values())


def test_a_message_is_a_plain_safetensors_file():
    plain, file = {"a": np.arange(3.0), "b": np.ones(2, "u1")}, io.BytesIO()
    with at.sync.open_writer(file) as writer:
        writer.send(plain)
    assert_same(safetensors.numpy.load(file.getvalue()), plain)
    with at.sync.open_reader(safetensors.numpy.save(plain, {"k": "v"}) * 2) as reader:
        first, second = reader.messages()
    assert_same(second, plain)
    assert first.metadata == {"k": "v"}


async def test_a_repeated_header_is_parsed_once():
    message_module.cached_index.cache_clear()
    async with at.open_reader(safetensors.numpy.save({"a": np.ones(2)}) * 50) as reader:
        assert len([each async for each in reader.messages()]) == 50
    assert message_module.cached_index.cache_info().misses == 1


async def test_on_a_connection_messages_alternate_with_records():
    async def handler(reader, writer):
        for _ in range(3):
            message = await reader.receive()
            await writer.write((await reader.read())[1])
            await writer.send(message, metadata=message.metadata)

    async with ingest.serve(handler) as server, ingest.connect(port=server.port) as (back, out):
        for size in (1, 500_000, 2):
            await out.send(tensors(7, size), metadata={"k": "名"})
            await out.write(np.arange(size))
            assert len((await back.read())[1]) == size
            assert_same(message := await back.receive(), tensors(7, size))
            assert message.metadata == {"k": "名"}


@pytest.mark.parametrize("cut", [1, 20, 90])
async def test_a_message_that_is_cut_short_is_an_error_after_the_whole_ones(cut):
    data = safetensors.numpy.save({"a": np.ones(4)})
    async with at.open_reader(data + data[:-cut]) as reader:
        await reader.receive()
        with pytest.raises(at.TruncatedError):
            await reader.receive()


async def test_a_message_past_the_limits_is_refused():
    data = safetensors.numpy.save({"a": np.ones(1000)})
    async with at.open_reader(data, limits=at.Limits(max_tensor_bytes=100)) as reader:
        with pytest.raises(at.LimitError):
            await reader.receive()


@every_way
async def test_a_cancelled_receive_loses_nothing(canceller):
    data = b"".join(safetensors.numpy.save({"n": np.full(40_000, n)}) for n in range(3))

    async def receive():
        found.append(await reader.receive())

    for step in canceller.steps():
        async with at.open_reader(io.BytesIO(data)) as reader:
            found = []
            await canceller.cancels(step, receive)
            found += [each async for each in reader.messages()]
        assert [set(each["n"].tolist()) for each in found] == [{0}, {1}, {2}]


async def test_read_stack_gives_what_has_come_once_the_delay_is_over():
    async def handler(reader, writer):
        for most, delay in ((100, 0.05), (2, 60)):
            await writer.write(await reader.read_stack(most, max_delay=delay))

    async with ingest.serve(handler) as server, ingest.connect(port=server.port) as (back, out):
        with anyio.fail_after(30):
            await out.write(np.array([0]))
            assert (await back.read())[1].tolist() == [[0]]
            await out.write(np.array([1]))
            await out.write(np.array([2]))
            assert (await back.read())[1].tolist() == [[1], [2]]


def test_ragged_rows_are_indexed_sliced_and_padded():
    rows = at.Ragged(np.arange(6), [0, 2, 2, 6])
    assert lists(rows) == [[0, 1], [], [2, 3, 4, 5]]
    assert (len(rows), rows[-1].tolist(), lists(rows[1:])) == (3, [2, 3, 4, 5], [[], [2, 3, 4, 5]])
    assert rows[:2].padded(-1).tolist() == [[0, 1], [-1, -1]]
    with pytest.raises(IndexError):
        rows[3]
    for offsets in ([0, 7], [2, 1], [-1, 1], []):
        with pytest.raises((TypeError, ValueError), match="offsets"):
            at.Ragged(np.arange(6), offsets)


@pytest.mark.parametrize("device", [None, "cpu:0"])
@pytest.mark.parametrize("repeats", [1, 20_000])
async def test_ragged_rows_and_text_travel_in_messages_and_files(tmp_path, device, repeats):
    sent = {
        "tokens": [np.arange(3, dtype="i4"), np.arange(0, dtype="i4")] * repeats,
        "part": at.Ragged(np.ones((9, 2), "f2"), [2, 3, 7]),
        "label": np.array([["名\0x", ""], ["a", "𝄞"]] * repeats, TEXT),
    }
    async with at.open_writer(tmp_path / "feed") as writer:
        await writer.send(sent)
    async with at.open_reader(tmp_path / "feed", device=device) as reader:
        message = await reader.receive()
    await at.save(tmp_path / "a.safetensors", sent)
    assert message.metadata == {}
    for found in (message, await at.load_dict(tmp_path / "a.safetensors", device=device)):
        assert found.keys() == sent.keys()
        assert lists(found["tokens"]) == [[0, 1, 2], []] * repeats
        assert [row.shape for row in found["part"]] == [(1, 2), (4, 2)]
        assert_array_equal(found["label"], sent["label"], strict=True)
    stock = safetensors.numpy.load_file(tmp_path / "a.safetensors")
    assert stock["part.offsets"].tolist() == [0, 1, 5]


@pytest.mark.parametrize(
    ("kind", "values", "offsets"), [("ragged", [1], [0, 2]), ("text", [255], [0, 1])]
)
async def test_damaged_rows_are_an_error_that_names_them(kind, values, offsets):
    stored = {"a": np.array(values, "u1"), "o": np.array(offsets)}
    data = safetensors.numpy.save(stored, {f"asyncio_tensors.{kind}.a": "o"})
    async with at.open_reader(data) as reader:
        with pytest.raises(at.FormatError, match="tensor 'a' are damaged"):
            await reader.receive()


async def test_messages_are_appended_to_a_file_of_them(tmp_path):
    (path := tmp_path / "feed").write_bytes(safetensors.numpy.save({"a": np.ones(4)}))
    async with at.open_writer(path, append=True) as writer:
        await writer.send({"a": np.zeros(4)})
    async with at.open_reader(path) as reader:
        assert [each["a"][0] async for each in reader.messages()] == [1, 0]
