"""The trial's producers and HTTP clients, and what they were told."""

import asyncio
import itertools
from contextlib import asynccontextmanager, suppress

import httpx
import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest, testing

from .servers import HOST

IN_FLIGHT = 8
SECONDS_PER_CUT = 1  # for each producer, on average


def batch(who, number, copy=0):
    """It has two rows."""
    steps = np.array([2 * number, 2 * number + 1])
    tokens = [np.full(step % 5, step) for step in steps]
    return {"who": np.full(2, who), "copy": np.full(2, copy), "step": steps, "tokens": tokens}


class Clients:
    """They are numbered, with the producers first.

    Attributes:
        sent: How many batches each has had acknowledged.
        acknowledged: For each run of a producer: who, which copy, and its first and last number.
        offsets: Each that a reply gave, and the row that must be there.
    """

    def __init__(self, servers, producers, http_clients, choice, events):
        self._servers, self._producers, self._choice = servers, producers, choice
        self._events, self._copies, self._stopping = events, itertools.count(1), False
        self.sent, self.acknowledged, self.offsets = [0] * (producers + http_clients), [], []

    async def _cut_connections(self):
        choice = self._choice
        while not self._stopping:
            sender = choice.choice(["client", "server"])
            choice.choice(self._links).cut(after=choice.randrange(1000), sender=sender)
            await asyncio.sleep(SECONDS_PER_CUT / self._producers)

    async def _run_producer(self, who):
        out = ingest.Producer(HOST, self._links[who].port, name=f"p{who}", window_bytes=8000)
        copy, first = next(self._copies), None
        try:
            async with out:
                first = out.sequence
                while not self._stopping:
                    await out.send(batch(who, out.sequence, copy))
                    await asyncio.sleep(self._choice.random() * 0.04)
                    if self._choice.random() < 0.01:
                        self._events["abandoned producers"] += 1
                        raise InterruptedError
            self.sent[who] = max(self.sent[who], out.sequence)
        finally:
            if first is not None and out.acknowledged is not None:
                self.acknowledged.append((who, copy, first, out.acknowledged))

    async def _produce(self, who):
        while True:
            try:
                return await self._run_producer(who)
            except InterruptedError:
                continue
            except ingest.RefusedError as error:
                if "newer connection" not in str(error):
                    raise
                self._events["fenced producers"] += 1
                return None

    async def double(self):
        self._tasks.create_task(self._produce(self._choice.randrange(self._producers)))

    async def _post(self, client, who, number):
        await at.save(body := at.VectoredStream(), batch(who, number))
        headers = {"Tensor-Producer": f"p{who}", "Tensor-Sequence": str(number)}
        while True:
            with suppress(httpx.TransportError):
                reply = await client.post("/", content=body.getvalue(), headers=headers)
                if reply.status_code != 503 and self._choice.random() > 0.05:  # or it got lost
                    return reply.raise_for_status().headers["Tensor-Offset"]
            self._events["HTTP retries"] += 1
            await asyncio.sleep(0.05)

    async def _request(self, client, who):
        while not self._stopping:
            number, self.sent[who] = self.sent[who], self.sent[who] + 1
            if (offset := await self._post(client, who, number)) != "duplicate":
                self.offsets.append((int(offset), (who, 2 * number)))
            await asyncio.sleep(self._choice.random() * 0.2)

    @asynccontextmanager
    async def running(self):
        url = f"http://{HOST}:{self._servers.http.getsockname()[1]}"
        async with (
            testing.TcpProxy() as proxy,
            httpx.AsyncClient(base_url=url, trust_env=False) as client,
            asyncio.TaskGroup() as self._tasks,
        ):
            address = self._servers.tcp.getsockname()
            self._links = [await proxy.to(*address) for _ in range(self._producers)]
            self._tasks.create_task(self._cut_connections())
            for who in range(self._producers):
                self._tasks.create_task(self._produce(who))
            for who in [*range(self._producers, len(self.sent))] * IN_FLIGHT:
                self._tasks.create_task(self._request(client, who))
            yield
            self._stopping = True
        self._events["cuts"] = sum(link.cuts for link in self._links)
