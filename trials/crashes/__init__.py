"""Puts a log's deployment through faults under many clients, and checks every row.

Four workers share the log, with retention and a backup in a bucket. They are killed, restarted in
turn and denied disk space. Producers reach them through a proxy that cuts connections, and are
abandoned and doubled; HTTP clients overlap their requests and retry. A follower reads throughout,
and copies are taken at random moments, to be restored and completed at the end.
"""

import asyncio
import random
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest

from .clients import Clients, batch
from .servers import Deployment

HTTP_CLIENTS = 2
COPIES = 6


def add_options(options):
    options.add_argument("--kills", type=int, default=200)
    options.add_argument("--producers", type=int, default=16)
    options.add_argument("--seed", type=int, default=0)


class Trial:
    def __init__(self, root, servers, producers, seed):
        self.root, self.servers, self.choice = root, servers, random.Random(seed)
        self.events, self.followed, self.copies = Counter(), [], []
        self.clients = Clients(servers, producers, HTTP_CLIENTS, self.choice, self.events)

    async def follow(self):
        async with ingest.follow(self.servers.folder) as batches:
            async for _, rows in batches:
                self.followed += zip(rows["who"].tolist(), rows["step"].tolist(), strict=True)

    async def copy(self):
        """Of the live log, or of its backup while the workers add to that."""
        source = self.servers.backup if len(self.copies) % 2 else self.servers.folder
        target = self.root / f"copy{len(self.copies)}"
        with suppress(FileNotFoundError):  # no shard has reached the bucket yet
            await ingest.backup(source, target, storage_options=self.servers.options)
            self.copies.append(target)

    async def disturb(self, kills):
        servers, others = self.servers, max(2, kills // 4)
        faults = {
            "kills": (kills, lambda: servers.kill(self.choice)),
            "rolling restarts": (others, servers.restart_oldest),
            "full disks": (others, lambda: servers.fill_disk(self.choice)),
            "second copies": (others, self.clients.double),
            "backups": (COPIES, self.copy),
        }
        plan = [name for name, (count, _) in faults.items() for _ in range(count)]
        for name in self.choice.sample(plan, len(plan)):
            await asyncio.sleep(self.choice.random() * 0.4)
            await faults[name][1]()
            self.events[name] += 1

    async def run(self, kills):
        async with asyncio.TaskGroup() as tasks, self.servers.running():
            following = tasks.create_task(self.follow())
            async with self.clients.running():
                await self.disturb(kills)
            with suppress(TimeoutError):
                async with asyncio.timeout(30):
                    while len(self.followed) < 2 * sum(self.clients.sent):
                        await asyncio.sleep(0.01)
            following.cancel()


async def resumes(copy, stored, sent):
    """Whether it is a run of the `stored` rows, to which clients can add exactly the rest."""
    async with ingest.ShardWriter(copy) as sink:
        held = pairs(await at.load_dict(copy)) if (end := sink.offset) else []
        known = set(stored[:end])
        for who, count in enumerate(sent):
            own = [number for number in range(count) if (who, 2 * number) in known]
            if await sink.last_sequence(name := f"p{who}") != max(own, default=None):
                return False
            rest = [number for number in range(count) if (who, 2 * number) not in known]
            await asyncio.gather(
                *(sink.append(batch(who, n), producer=name, sequence=n) for n in rest)
            )
            with suppress(ingest.ConflictError):  # a producer's rows name the copy that sent them
                if own and await sink.append(batch(who, own[-1]), producer=name, sequence=own[-1]):
                    return False
    added = pairs(await at.load_dict(copy))[len(held) :]
    return held == stored[end - len(held) : end] and sorted(added) == sorted(stored[end:])


def pairs(rows):
    return [*zip(rows["who"].tolist(), rows["step"].tolist(), strict=True)]


def run(kills, producers, seed):
    with tempfile.TemporaryDirectory() as root, Deployment(Path(root, "log")) as servers:
        trial = Trial(Path(root), servers, producers, seed)
        asyncio.run(trial.run(kills))
        rows = at.sync.load_dict(servers.backup, storage_options=servers.options)
        kept, stored, clients = pairs(at.sync.load_dict(servers.folder)), pairs(rows), trial.clients
        verify = [sys.executable, "-m", "asyncio_tensors", "verify", servers.folder]
        verified = subprocess.run(verify)
        restored = [asyncio.run(resumes(copy, stored, clients.sent)) for copy in trial.copies]
    who, step = rows["who"], rows["step"]
    events = ", ".join(f"{count:,} {name}" for name, count in sorted(trial.events.items()))
    print(f"{len(who):,} rows, of which retention has kept {len(kept):,}; {events}")
    checks = {
        "a client's rows are missing or repeated, or a producer's are out of order": all(
            np.array_equal(
                (np.sort if each >= producers else np.array)(step[who == each]), range(2 * n)
            )
            for each, n in enumerate(clients.sent)
        ),
        "a producer's acknowledged rows are another copy's": all(
            (rows["copy"][who == each][2 * first : 2 * last + 2] == copy).all()
            for each, copy, first, last in clients.acknowledged
        ),
        "a reply's offset is wrong": all(
            stored[offset : offset + 1] == [row] for offset, row in clients.offsets
        ),
        "tokens are wrong": np.array_equal(rows["tokens"].values, np.repeat(step, step % 5)),
        "the log is not the end of its backup": kept == stored[-len(kept) :],
        "the follower saw other rows": trial.followed == stored,
        "a restored copy did not resume exactly": restored and all(restored),
        "verify failed": not verified.returncode,
    }
    return [miss for miss, passed in checks.items() if not passed]
