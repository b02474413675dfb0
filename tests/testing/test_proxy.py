"""`TcpProxy`, between plain sockets."""

import socket
import struct
import threading
from contextlib import ExitStack, suppress

import anyio
import numpy as np
import psutil
import pytest

from asyncio_tensors import ingest
from asyncio_tensors.testing import TcpProxy, assert_close

from ..ingest.tools import LOOPBACK, echo

MANY = np.random.default_rng(0).bytes(8 << 20)


@pytest.fixture
def listener():
    with socket.create_server((LOOPBACK, 0)) as listener:
        listener.settimeout(30)
        yield listener


@pytest.fixture
def link(tensor_proxy, listener):
    return tensor_proxy.to_blocking(*listener.getsockname())


def dial(link):
    return socket.create_connection((link.host, link.port), timeout=30)


@pytest.fixture
def connect(link, listener):
    """Gives the client's and the server's end of a new connection."""

    def connect():
        client, server = stack.enter_context(dial(link)), stack.enter_context(listener.accept()[0])
        server.settimeout(30)
        return client, server

    with ExitStack() as stack:
        yield connect


def rest_of(sock):
    pieces = []
    with suppress(ConnectionResetError):
        while piece := sock.recv(1 << 20):
            pieces.append(piece)
    return b"".join(pieces)


def passes(source, target):
    source.sendall(b"x")
    return target.recv(9) == b"x"


def send_aside(sock, data):
    def send():
        with suppress(OSError):
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)

    (thread := threading.Thread(target=send)).start()
    return thread


def fill(sock):
    """Send until nothing more is taken. Gives the count of bytes."""
    count = 0
    sock.settimeout(0.1)
    with suppress(TimeoutError):
        while count < 1 << 30:
            count += sock.send(MANY)
    sock.settimeout(30)
    return count


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def test_each_direction_carries_its_bytes_and_its_end(connect):
    client, server = connect()
    for source, target in [(client, server), (server, client)]:
        sending = send_aside(source, MANY)
        assert rest_of(target) == MANY
        sending.join()


def test_a_cut_ends_all_that_are_open_and_no_later_one(link, connect):
    first, second = connect(), connect()
    link.cut()
    first[0].sendall(b"too late")
    later = connect()
    assert [rest_of(end) for end in (*first, *second)] == [b""] * 4
    assert passes(*later)
    assert link.cuts == 1


def test_a_cut_reaches_a_connection_that_has_only_just_been_made(link):
    for count in range(1, 30):
        with dial(link) as client:
            link.cut()
            assert (link.cuts, rest_of(client)) == (count, b"")


@pytest.mark.parametrize("after", [0, 1, 1000, 3 << 20])
@pytest.mark.parametrize("upload", [True, False])
def test_a_cut_lets_exactly_that_many_bytes_through(link, connect, after, upload):
    link.cut(after=after)
    source, target = connect()[:: 1 if upload else -1]
    sending = send_aside(source, MANY)
    assert rest_of(target) == MANY[:after]
    sending.join()
    assert passes(*connect())


def test_a_cut_counts_both_directions_or_one(link, connect):
    client, server = connect()
    link.cut(after=3)
    assert passes(client, server)
    server.sendall(b"abc")
    assert rest_of(client) == b"ab"
    client, server = connect()
    link.cut(sender="server")
    assert passes(client, server)
    server.sendall(b"lost")
    assert (rest_of(client), rest_of(server), link.cuts) == (b"", b"", 2)


def test_a_stall_holds_everything_back_and_loses_nothing(link, connect):
    old = connect()
    link.stall()
    link.stall()
    new = connect()
    new[1].close()
    assert (count := fill(old[0])) < 1 << 30
    old[0].shutdown(socket.SHUT_WR)
    for end in (old[1], new[0]):
        end.setblocking(False)
        with pytest.raises(BlockingIOError):
            end.recv(1)
        end.settimeout(30)
    link.resume()
    link.resume()
    assert (len(rest_of(old[1])), rest_of(new[0])) == (count, b"")


def test_a_link_has_its_own_faults(tensor_proxy, listener, connect):
    ends = connect()
    other = tensor_proxy.to_blocking("localhost", listener.getsockname()[1])
    other.stall()
    other.cut()
    assert passes(*ends)


def test_a_reset_and_a_refusal_arrive_as_resets(link, connect, listener):
    client, server = connect()
    assert passes(client, server)
    reset(server)
    with pytest.raises(ConnectionResetError):
        client.recv(1)
    listener.close()
    with pytest.raises(ConnectionResetError), dial(link) as client:
        client.recv(1)


def test_a_server_that_only_writes_learns_that_its_client_has_gone(connect):
    client, server = connect()
    fill(client)
    reset(client)
    sending = send_aside(server, MANY * 4)
    sending.join(20)
    assert not sending.is_alive()


def test_closing_ends_every_connection_and_thread(listener):
    def resources():
        return psutil.Process().num_fds(), {*threading.enumerate()}

    with TcpProxy() as proxy:  # the first loop leaves descriptors that libuv shares
        proxy.to_blocking(*listener.getsockname())
    descriptors, threads = resources()
    with TcpProxy() as proxy:
        link = proxy.to_blocking(*listener.getsockname())
        link.stall()
        with dial(link) as client, listener.accept()[0] as server:
            client.sendall(b"held")
            proxy.close()
            assert rest_of(client) == rest_of(server) == b""
    assert resources()[0] <= descriptors
    assert {thread.name for thread in resources()[1] - threads} <= {"tensors-helper"}
    with pytest.raises(ValueError, match="the proxy is closed"):
        proxy.to_blocking(*listener.getsockname())


def test_bad_arguments(tensor_proxy, link):
    for port in (0, 65536):
        with pytest.raises(ValueError, match="port must be"):
            tensor_proxy.to_blocking(LOOPBACK, port)
    with pytest.raises(TypeError, match="host must be a str"):
        tensor_proxy.to_blocking(None, link.port)
    with pytest.raises(ValueError, match="after must be"):
        link.cut(-1)
    with pytest.raises(ValueError, match="sender must be"):
        link.cut(sender="both")


@pytest.mark.anyio
async def test_on_any_loop():
    async with TcpProxy() as proxy, ingest.serve(echo) as server:
        link = await proxy.to(LOOPBACK, server.port)
        async with ingest.connect(link.host, link.port, drain_timeout=0) as (reader, writer):
            link.stall()
            await writer.write(np.arange(3))
            with anyio.move_on_after(0.02) as scope:
                await reader.read()
            assert scope.cancelled_caught
            link.resume()
            assert_close((await reader.read())[1], np.arange(3))
