import asyncio
import io
import os
import queue
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import safetensors.numpy

from asyncio_tensors import ingest
from asyncio_tensors._cli.arguments import TOKEN_VARIABLE

from .files import listed, records


class Lines(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = queue.Queue()

    def write(self, text):
        self.written.put(text)


@pytest.fixture
def serving(cli):
    """Serves until `use(client, stop)` has returned or has called `stop`, which sends a signal."""

    def run(use, *flags, number=signal.SIGTERM):
        out, once = Lines(), threading.Lock()

        def stop():
            if once.acquire(blocking=False):
                os.kill(os.getpid(), number)

        def client():
            run.greeting = out.written.get()
            url = re.search(r"listening at (https?://127\.0\.0\.1:\d+) ", run.greeting)[1]
            try:
                with httpx.Client(base_url=url, trust_env=False, timeout=60, verify=False) as http:
                    use(http, stop)
            finally:
                stop()

        with ThreadPoolExecutor(1) as threads:
            using = threads.submit(client)
            try:
                result = cli("serve", "rows", "--port", "0", *flags, stdout=out)
            finally:
                out.write("it has ended")
            assert result.status == 0, result.err
            using.result()
        assert out.written.get().startswith("stopped; stored ")
        return result

    return run


def stored(column):
    return [row for path in sorted(Path("rows").glob("*.npy")) for row in np.load(path)[column]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_request_that_has_begun_is_stored_and_answered(serving, number):
    def use(http, stop):
        body = safetensors.numpy.save({"x": np.arange(3)})
        http.post("/", content=body).raise_for_status()
        head = f"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: {len(body)}\r\n"
        with socket.create_connection((http.base_url.host, http.base_url.port)) as sock:
            sock.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
            assert b" 100 " in sock.recv(999)
            with socket.create_connection(sock.getpeername()) as idle:
                idle.sendall(b"GET /v2 HTTP/1.1\r\nHost: h\r\n\r\n")
                assert idle.recv(999)
                stop()
                while idle.recv(999):  # until the server closes it, as it begins to stop
                    pass
            sock.sendall(body)
            assert b" 200 " in sock.recv(999)

    assert serving(use, "--shard-size", "170", number=number).err == ""
    assert stored("x") == [0, 1, 2] * 2


def test_producers_tls_retention_and_metrics(serving, tls):
    async def produce(port):
        async with ingest.Producer("127.0.0.1", port, name="p", ssl=tls.client) as producer:
            for each in range(20):
                batch = {"id": np.array([each]), "tokens": [np.arange(each)], "label": ["é"]}
                await producer.send(batch)
                await producer.flush()

    def use(http, _):
        asyncio.run(produce(int(re.search(r"tls://.*:(\d+)", serving.greeting)[1])))
        assert http.base_url.scheme == "https"
        assert 'asyncio_tensors_offset{service="log"} 20.0' in http.get("/metrics").text

    columns = [f"--column={each}" for each in ("id:int64", "tokens:int64:*", "label:text")]
    limits = ["--shard-size=1", "--retain-size=3kB", "--retain-time=7d", "--shard-time=1h"]
    serving(use, "--producer-port", "0", "--tls-cert", tls.path, *columns, *limits)
    assert 0 < stored("id")[0] < stored("id")[-1] == 19


def test_columns_name_and_check_what_comes(serving):
    def use(http, _):
        http.post("/", content=records(np.ones((2, 3), "u1"), np.array(5))).raise_for_status()
        http.post("/", content=records(np.ones((1, 2, 3), "u1"), np.array([6]))).raise_for_status()
        inputs = [
            {"name": "image", "datatype": "UINT8", "shape": [2, 3], "data": [1] * 6},
            {"name": "label", "datatype": "INT64", "shape": [], "data": [7]},
        ]
        http.post("/v2/models/rows/infer", json={"inputs": inputs}).raise_for_status()
        wrong = safetensors.numpy.save({"\x1b[2J": np.ones(1)})
        assert http.post("/", content=wrong).status_code == 400

    [line] = serving(use, "--column", "image:uint8:2x3", "--column", "label:int64").err.splitlines()
    assert line.startswith("asyncio-tensors: warning: refused 127.0.0.1:")
    assert line.isprintable()
    assert stored("label") == [5, 6, 7]


@pytest.mark.parametrize("in_file", [False, True])
def test_the_token(serving, monkeypatch, in_file):
    def use(http, _):
        for token, status in [("wrong", 401), ("s3cret", 200)]:
            headers = {"Authorization": f"Bearer {token}"}
            assert http.post("/", content=records([1]), headers=headers).status_code == status

    Path("token").write_bytes(b"s3cret\r\n")
    monkeypatch.setenv(TOKEN_VARIABLE, "wrong" if in_file else "s3cret")
    assert "s3cret" not in serving(use, *["--token-file", "token"] * in_file).err
    assert stored("arr_0") == [1]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1"])
def test_off_loopback_it_needs_a_token_and_tls_or_an_opt_out(cli, monkeypatch, tls, host):
    def never_listens(*_, **__):
        raise OSError("got as far as listening")

    def serve(*flags):
        return cli("serve", "rows", "--host", host, *flags)

    monkeypatch.setattr(socket, "create_server", never_listens)
    serve().failed("not a loopback", TOKEN_VARIABLE, "--tls-cert", "--insecure")
    serve("--tls-cert", tls.path).failed("no token")
    serve("--insecure").failed("as far as listening")
    monkeypatch.setenv(TOKEN_VARIABLE, " ")
    serve().failed("not empty")
    monkeypatch.setenv(TOKEN_VARIABLE, "s3cret")
    serve().failed("no TLS")
    serve("--tls-cert", tls.path, "--no-token").failed("no token")
    serve("--tls-cert", tls.path).failed("as far as listening")
    assert listed() == []


@pytest.mark.parametrize("flag", ["--retain-time", "--shard-time"])
def test_a_time_needs_its_unit(cli, flag):
    cli("serve", "file", flag, "7", "--port", "65536").failed(flag, "with its unit", "'7'")


def test_web_pages_are_refused_and_producers_numbers_are_served(serving):
    def use(http, _):
        page = {"Origin": "https://other.example", "Content-Type": "text/plain"}
        assert http.post("/", content=records([0.5]), headers=page).status_code == 403
        numbered = {"Tensor-Producer": "p", "Tensor-Sequence": "4"}
        http.post("/", content=records([1]), headers=numbered).raise_for_status()
        assert http.get("/producers/p").json() == {"sequence": 4, "missing": [[0, 3]]}

    serving(use)
    assert stored("arr_0") == [1]


def test_what_keeps_it_from_starting(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        cli("serve", "rows", "--port", port).failed(f"127.0.0.1:{port}: Address already in use")
    cli("serve", "rows", "--token-file", "missing").failed("'missing': No such file")
    cli("serve", "rows", "--column", "x:float33").failed("'float33'")
    cli("serve", "rows", "--column", "x:object").failed("cannot hold the column 'x'")
    cli("serve", "rows", "--port", "65536").failed("65535")
    assert listed() == []
    Path("file").touch()
    cli("serve", "file", "--port", "0").failed("file': Not a directory")


def test_a_signal_brings_the_backup_up_to_date(serving):
    serving(lambda http, _: http.post("/", content=records([1, 2])), "--backup", "copy")
    assert np.load("copy/00000000.rows.npy")["arr_0"].tolist() == [1, 2]
