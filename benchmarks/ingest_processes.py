"""The other processes of the ingest benchmarks. Each answers lines of input with lines of JSON."""

import io
import json
import selectors
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np

HOST = "127.0.0.1"
CLIENTS = 64


def npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def send(nbytes: str, count: str) -> None:
    """Send records to each port."""
    record = npy(np.ones(int(nbytes) // 4, np.float32))
    pieces = [record * int(count)] if int(nbytes) < 1 << 20 else [record] * int(count)
    for port in sys.stdin:
        with socket.create_connection((HOST, int(port))) as sock:
            for piece in pieces:
                sock.sendall(piece)
        print("null", flush=True)


def request(nbytes: str, count: str) -> None:
    """Be many clients of each port, and give the median and 99th percentile of their latency."""
    record, ack = npy(np.ones(int(nbytes) // 4, np.float32)), npy(np.array(1))
    for port in sys.stdin:
        latencies = []
        with selectors.DefaultSelector() as selector:
            for _ in range(CLIENTS):
                sock = socket.create_connection((HOST, int(port)))
                selector.register(sock, selectors.EVENT_READ, [int(count), time.perf_counter()])
                sock.sendall(record)
            while selector.get_map():
                for (sock, _, _, state), _ in selector.select():
                    if sock.recv(len(ack), socket.MSG_WAITALL) != ack:
                        raise RuntimeError("the server did not acknowledge")
                    now = time.perf_counter()
                    latencies.append(now - state[1])
                    state[:] = state[0] - 1, now
                    if state[0]:
                        sock.sendall(record)
                    else:
                        selector.unregister(sock)
                        sock.close()
        print(json.dumps(np.percentile(latencies, [50, 99]).tolist()), flush=True)


def _peak_memory() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def http(contender: str) -> None:
    """Post a body of each size to a server in this process, and give the growth of its peak."""
    import uvicorn
    from starlette.requests import Request
    from starlette.responses import Response

    from asyncio_tensors import ingest

    sizes = []

    async def handler(tensors: dict) -> None:
        sizes.append(tensors["arr_0"].size)

    async def buffering(scope: dict, receive: object, send: object) -> None:
        sizes.append(np.load(io.BytesIO(await Request(scope, receive).body())).size)
        await Response()(scope, receive, send)

    def post(nbytes: int) -> None:
        header, piece = io.BytesIO(), memoryview(bytes(1 << 16))
        fields = {"descr": "|u1", "fortran_order": False, "shape": (nbytes,)}
        np.lib.format.write_array_header_1_0(header, fields)
        with socket.create_connection(listener.getsockname()) as sock:
            start = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
            sock.sendall(start % (header.tell() + nbytes) + header.getvalue())
            for offset in range(0, nbytes, len(piece)):
                sock.sendall(piece[: nbytes - offset])
            if not sock.recv(99).startswith(b"HTTP/1.1 200") or sizes.pop() != nbytes:
                raise RuntimeError("the server did not take the body")

    app = ingest.asgi_app(handler) if contender == "ours" else buffering
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off"))
    with socket.create_server((HOST, 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        post(1)
        for nbytes in sys.stdin:
            before = _peak_memory()
            post(int(nbytes))
            print(_peak_memory() - before, flush=True)
        server.should_exit = True
        thread.join()


if __name__ == "__main__":
    {"send": send, "request": request, "http": http}[sys.argv[1]](*sys.argv[2:])
