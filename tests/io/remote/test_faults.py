"""A server that misbehaves gives right values or an error, never mixed data."""

import gzip
import socket
import zlib
from dataclasses import replace

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._io.remote import download
from asyncio_tensors.testing import assert_close
from asyncio_tensors.testing._http import Behaviour

from .support import KIB, MIB, checkpoint, noise, npy, opened, read

pytestmark = pytest.mark.anyio

TENSORS, FILE = checkpoint()
OTHER_FILE = checkpoint(seed=100)[1]
UNTAGGED = {"ETag": None, "Last-Modified": None}
SERVERS = {
    "ranges": Behaviour(),
    "only a date": Behaviour(headers={"ETag": None}),
    "no ranges": Behaviour(ranges=False),
    "no tag": Behaviour(headers=UNTAGGED),
    "no ranges or tag": Behaviour(ranges=False, headers=UNTAGGED),
    "no ranges or length": Behaviour(ranges=False, chunked=True),
    "chunked ranges": Behaviour(chunked=True),
}


@pytest.fixture
def anyio_backend():
    return "asyncio"  # all of this happens on the pool's loop


@pytest.fixture(params=SERVERS)
def any_server(request, server):
    server.behaviour = SERVERS[request.param]
    return server


@pytest.mark.parametrize("device", [None, "cpu:0"])
async def test_every_kind_of_server_is_read(any_server, pool, device):
    url = any_server.put("a", FILE)
    assert_close(await at.load_dict(url, device=device, pool=pool), TENSORS)
    assert any_server.bytes_sent < len(FILE) + MIB


async def test_a_server_without_ranges_is_asked_once_and_can_seek(server):
    server.behaviour = Behaviour(ranges=False)
    async with opened(server.put("a", FILE)) as source:
        for offset in 5 * MIB, 10, len(FILE) - 100, MIB:
            assert await read(source, (offset, 100)) == [FILE[offset : offset + 100]]
    assert len(server.requests) == 1


async def test_a_server_may_stop_honouring_ranges_or_give_short_ones(server):
    url = server.put("a", FILE)
    server.script = lambda request: Behaviour(ranges=request.index == 0)
    assert_close(await at.load_dict(url), TENSORS)
    server.script = lambda request: Behaviour(max_range=200 * KIB)
    assert_close(await at.load_dict(url), TENSORS)


@pytest.mark.parametrize("cut_after", [0, 1, 100 * KIB])
async def test_cut_bodies_are_resumed(any_server, cut_after):
    cut = replace(any_server.behaviour, cut_after=cut_after)
    any_server.script = lambda request: cut if request.index in (0, 1, 3, 4) else None
    assert_close(await at.load_dict(any_server.put("a", FILE)), TENSORS)
    assert len(any_server.requests) > 2


async def test_cuts_without_end_are_survived_while_they_make_headway(server):
    server.behaviour = Behaviour(cut_after=200 * KIB)
    assert_close(await at.load_dict(server.put("a", FILE), storage_options={"retries": 1}), TENSORS)
    assert server.bytes_sent < len(FILE) + 100 * KIB


@pytest.mark.parametrize("cut", [Behaviour(cut_after=10), Behaviour(cut_after=MIB, ranges=False)])
async def test_cuts_that_lead_nowhere_are_given_up_on(server, cut):
    server.behaviour = cut
    with pytest.raises(ConnectionError, match=r"/a' at offset [\d,]+: .*cut short.*6 attempts"):
        await at.load_dict(server.put("a", FILE))
    assert len(server.requests) == 6


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_a_busy_server_is_asked_again(server, status):
    server.script = lambda request: Behaviour(status=status) if request.index in (0, 1, 3) else None
    assert_close(await at.load_dict(server.put("a", FILE)), TENSORS)


async def test_retries_back_off_obey_retry_after_and_end(server, monkeypatch):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(download, "FIRST_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(download.anyio, "sleep", sleep)
    waits = {4: "7", 5: "Fri, 01 Jan 2100 00:00:00 GMT", 0: "soon"}
    server.script = lambda request: Behaviour(503, {"Retry-After": waits.get(request.index)})
    with pytest.raises(OSError, match=r"503 Service Unavailable \(7 attempts\)"):
        await at.load(server.url("a"), storage_options={"retries": 6})
    assert len(server.requests) == 7
    assert pauses[:4] == pytest.approx([0.1, 0.2, 0.4, 0.8], rel=0.5)
    assert pauses[4:] == [7, download.LONGEST_PAUSE_SECONDS]


@pytest.mark.parametrize(
    ("status", "kind"),
    [(404, FileNotFoundError), (401, PermissionError), (403, PermissionError), (400, OSError)],
)
async def test_a_refusal_is_not_repeated(server, status, kind):
    server.behaviour = Behaviour(status=status)
    with pytest.raises(kind, match=f"/a.npy': the server answered {status}"):
        await at.load(server.url("a.npy"))
    assert len(server.requests) == 1


async def test_a_closed_port_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match=r"cannot connect: .*refused"):
            await at.load(f"http://127.0.0.1:{reserved.getsockname()[1]}/a")


@pytest.mark.parametrize("silent", [Behaviour(delay=600), Behaviour(stall_after=100)])
async def test_silence_times_out(other_server, silent):
    other_server.behaviour = silent
    with pytest.raises(TimeoutError, match=r"no answer for 0.05 s \(2 attempts\)"):
        await at.load(other_server.put("a", FILE), storage_options={"timeout": 0.05, "retries": 1})


async def test_a_stalled_body_is_resumed(server):
    def script(request):  # on a busy machine, other requests time out too
        begun = not request.headers["range"].startswith("bytes=0-")
        return Behaviour(stall_after=KIB) if begun and not server.stalled.is_set() else None

    server.script, array = script, noise(2 * MIB)
    options = {"timeout": 0.2, "retries": 12}
    assert_close(await at.load(server.put("a", npy(array)), storage_options=options), array)
    assert server.stalled.is_set()


@pytest.mark.parametrize(
    "new", [OTHER_FILE, FILE[: 300 * KIB], None], ids=["same", "short", "gone"]
)
async def test_a_swap_during_a_read_is_noticed(any_server, new):
    server = any_server
    swap_at = 2 if server.behaviour is SERVERS["no tag"] else 1

    def script(request):
        if request.index == swap_at:
            server.delete("a") if new is None else server.put("a", new)
        return replace(server.behaviour, cut_after=MIB) if request.index < swap_at else None

    server.script = script
    with pytest.raises(at.SourceChangedError, match="/a' changed"):
        await at.load_dict(server.put("a", FILE))


@pytest.mark.parametrize(
    "described",
    ["bytes 1048577-1048676/2097152", "bytes 0-99/2097152", "bytes 0-5/2097152", "x", None],
)
async def test_the_wrong_range_is_never_used(server, described):
    async with opened(server.put("a", FILE[: 2 * MIB])) as source:
        server.behaviour = Behaviour(headers={"Content-Range": described})
        with pytest.raises(OSError, match=r"asked for|Content-Range"):
            await read(source, (MIB, 100))


async def test_a_compressed_reply_is_inflated_and_resumed(server):
    array = np.arange(MIB, dtype=np.int32)
    server.script = lambda request: Behaviour(
        gzip=True, cut_after=MIB if request.index == 1 else None
    )
    assert_close(await at.load(server.put("a", npy(array))), array)
    assert len(server.requests) == 3


@pytest.mark.parametrize("size", [0, 256 * KIB - 128, 256 * KIB - 127, 4 * MIB])
@pytest.mark.parametrize(
    ("coding", "compress"),
    [
        ("deflate", zlib.compress),
        ("gzip", lambda file: gzip.compress(file[:50]) + gzip.compress(file[50:])),
    ],
)
async def test_content_encodings(server, coding, compress, size):
    array = np.zeros(size, np.uint8)
    server.behaviour = Behaviour(headers={"Content-Encoding": coding})
    assert_close(await at.load(server.put("a", compress(npy(array)))), array)


@pytest.mark.parametrize(("coding", "words"), [("br", "cannot decode"), ("gzip", "cannot inflate")])
async def test_a_reply_that_cannot_be_decoded_is_an_error(server, coding, words):
    server.behaviour = Behaviour(headers={"Content-Encoding": coding})
    with pytest.raises(OSError, match=words):
        await at.load(server.put("a", npy(noise(10))))


async def test_records_arrive_before_a_reply_of_unknown_length_ends(server):
    first, second = noise(100), noise(100, 1)
    server.behaviour = Behaviour(ranges=False, chunked=True, stall_after=len(npy(first)))
    async with at.open_reader(server.put("a", npy(first, second))) as reader:
        with anyio.fail_after(20):
            assert_close((await reader.read())[1], first)
        server.release()
        assert_close([array async for _, array in reader], [second])


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("ftp://127.0.0.1/a", "not supported"),
        ("http:///a", "valid URL"),
        ("http://127.0.0.1:99999/", "valid URL"),
    ],
)
async def test_bad_urls(url, words):
    with pytest.raises(ValueError, match=words):
        await at.load(url)


async def test_an_unknown_option_is_refused(server):
    with pytest.raises(ValueError, match="unknown storage_options 'timeuot'"):
        await at.load(server.url("a"), storage_options={"timeuot": 1})


async def test_a_small_file_without_a_tag_is_one_request_and_never_mixed(server):
    server.behaviour = SERVERS["no tag"]
    url = server.put("a", npy(noise(1000)))
    assert_close(await at.load(url), noise(1000))
    assert len(server.requests) == 1

    def script(request):
        if request.index == 2:
            server.put("a", npy(noise(1000, seed=1)))
        return replace(server.behaviour, cut_after=500) if request.index == 1 else None

    server.script = script
    with pytest.raises(at.SourceChangedError, match="first 500 bytes differ"):
        await at.load(url)
