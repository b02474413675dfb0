"""The trial's workers and its bucket, each in a process, and what can be done to them."""

import asyncio
import logging
import multiprocessing
import resource
import socket
from contextlib import ExitStack, asynccontextmanager, closing

import boto3
import uvicorn
from moto.server import create_backend_app
from werkzeug.serving import make_server

from asyncio_tensors import ingest

HOST, WORKERS = "127.0.0.1", 4
KEYS = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
SHARD_BYTES = 64 << 10


def _bucket(listener):
    logging.disable()
    app = create_backend_app("s3")
    make_server(HOST, 0, app, threaded=True, fd=listener.fileno()).serve_forever()


async def _serve(parent, folder, options, tcp, http):
    async with (
        ingest.ShardWriter(folder, **options) as sink,
        ingest.serve(store := ingest.store(sink), sock=tcp),
    ):
        server = uvicorn.Server(uvicorn.Config(ingest.asgi_app(store), log_config=None))
        serving = asyncio.create_task(server.serve([http]))
        parent.send(None)
        await asyncio.to_thread(parent.poll, None)  # until it is closed
        server.should_exit = True
        await serving


def _worker(*arguments):
    logging.disable()
    asyncio.run(_serve(*arguments))


class Deployment(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.backup, self._workers = folder, "s3://trial/log", []
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__])  # which spares each worker the imports

    def __enter__(self):
        self.tcp, self.http, s3 = (
            self.enter_context(socket.create_server((HOST, 0), backlog=1024)) for _ in range(3)
        )
        self._start(_bucket, s3)
        endpoint = f"http://{HOST}:{s3.getsockname()[1]}"
        self.options = {"endpoint": endpoint, "region": "us-east-1", **KEYS}
        with closing(boto3.client("s3", "us-east-1", endpoint_url=endpoint, **KEYS)) as client:
            client.create_bucket(Bucket="trial")
        return self

    def _start(self, function, *arguments):
        (process := self._context.Process(target=function, args=arguments)).start()
        self.callback(process.join)
        self.callback(process.kill)
        return process

    async def _add_worker(self):
        ours, theirs = self._context.Pipe()
        options = {
            "max_shard_bytes": SHARD_BYTES,
            "retain_bytes": 8 * SHARD_BYTES,
            "backup": self.backup,
            "storage_options": self.options,
        }
        with theirs:
            process = self._start(_worker, theirs, self.folder, options, self.tcp, self.http)
        await asyncio.to_thread(ours.recv)  # EOFError if it could not open the log
        self._workers.append((process, ours))

    async def _stop_oldest(self):
        process, pipe = self._workers.pop(0)
        pipe.close()
        await asyncio.to_thread(process.join, 120)
        if process.exitcode != 0:
            raise RuntimeError(f"a worker that was told to stop has the status {process.exitcode}")

    @asynccontextmanager
    async def running(self):
        await asyncio.gather(*(self._add_worker() for _ in range(WORKERS)))
        yield
        await asyncio.gather(*(self._stop_oldest() for _ in range(WORKERS)))

    async def kill(self, choice):
        """One worker, or at times all of them."""
        doomed = choice.sample(self._workers, WORKERS if choice.random() < 0.1 else 1)
        for process, pipe in doomed:
            process.kill()
            pipe.close()
            self._workers.remove((process, pipe))
        await asyncio.gather(*(self._add_worker() for _ in doomed))

    async def restart_oldest(self):
        await self._add_worker()
        await self._stop_oldest()

    async def fill_disk(self, choice):
        """A limit on file size makes the kernel take part of a write and refuse the rest."""
        for size in choice.choice([0, choice.randrange(SHARD_BYTES)]), resource.RLIM_INFINITY:
            for process, _ in self._workers:
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
            await asyncio.sleep(0.3)
