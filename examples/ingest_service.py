"""A log's server as it is deployed: several workers, a token, TLS, retention and a backup.

    export LOG=events BACKUP=s3://bucket/events TOKEN=...
    uvicorn --factory ingest_service:make_service --workers 4 --ssl-certfile server.pem

As a script, it starts that on loopback, sends rows, and restores them from the backup. It needs
fastapi, and trustme for a certificate.
"""

import asyncio
import os
import secrets
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import trustme
from fastapi import FastAPI

import asyncio_tensors as at
from asyncio_tensors import ingest

SPECS = [at.TensorSpec("embedding", "float32", (128,)), at.TensorSpec("label", "int64", ())]


def make_service() -> FastAPI:
    """Each worker calls this, and has a writer of its own."""
    sink = ingest.ShardWriter(
        os.environ["LOG"], specs=SPECS, retain_bytes=100 << 30, backup=os.environ["BACKUP"]
    )

    @asynccontextmanager
    async def lifespan(_: FastAPI):
        async with sink:
            yield

    store = ingest.store(sink, token=os.environ["TOKEN"])
    service = FastAPI(lifespan=lifespan)
    service.mount("/rows", ingest.asgi_app(store, metrics=ingest.Metrics({"log": sink})))
    return service


async def send(client: httpx.AsyncClient, number: int) -> str:
    """The number makes it safe to send a batch again, to any worker."""
    body = at.VectoredStream()
    await at.save(body, {"embedding": np.ones((10, 128), "f4"), "label": np.full(10, number)})
    headers = {"Tensor-Producer": "camera-1", "Tensor-Sequence": str(number)}
    for attempt in range(8):
        with suppress(httpx.TransportError):
            reply = await client.post("/rows/", content=body.getvalue(), headers=headers)
            if not reply.is_server_error:
                return reply.raise_for_status().headers["Tensor-Offset"]  # it is on the disk
        await asyncio.sleep(0.1 * 2**attempt)
    raise ConnectionError(f"batch {number} may not be stored")


async def produce(url: str, token: str, tls: ssl.SSLContext) -> None:
    options = {"headers": {"Authorization": f"Bearer {token}"}, "verify": tls, "timeout": 60}
    async with httpx.AsyncClient(base_url=url, trust_env=False, **options) as client:
        await asyncio.gather(*(send(client, number) for number in range(20)))
        print("sent again:", await send(client, 7))
        print("a restart would resume from", (await client.get("/rows/producers/camera-1")).json())


def main(root: Path) -> None:
    authority, tls, token = trustme.CA(), ssl.create_default_context(), secrets.token_hex()
    authority.configure_trust(tls)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(root / "tls.pem")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            *(sys.executable, "-m", "uvicorn", "--factory", "ingest_service:make_service"),
            *("--app-dir", Path(__file__).parent, "--workers", "4", "--fd", str(listener.fileno())),
            *("--ssl-certfile", root / "tls.pem", "--log-level", "warning"),
        ]
        env = os.environ | {"LOG": f"{root}/log", "BACKUP": f"{root}/backup", "TOKEN": token}
        with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()]) as server:
            try:
                asyncio.run(produce(f"https://127.0.0.1:{listener.getsockname()[1]}", token, tls))
            finally:
                server.terminate()  # each writer backs up what is left as it closes
    asyncio.run(ingest.backup(root / "backup", root / "restored"))
    print(f"{len(at.sync.load_dict(root / 'restored')['label'])} rows are restored")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
