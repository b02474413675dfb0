"""A loop that is always runnable hands the GIL to the library. An idle one never pauses."""

import sys
import threading
import time

import anyio
import pytest

import asyncio_tensors as at
from asyncio_tensors._runtime import relief

from ..support.arrays import assert_all_same, assert_same, noise, npy
from ..support.peers import PATIENCE, on_host_and_device, read_all, running

pytestmark = pytest.mark.anyio


@pytest.fixture
def pauses(monkeypatch):
    made, pause = [], relief._pause
    monkeypatch.setattr(relief, "_pause", lambda most: (made.append(most), pause(most))[1])
    return made


async def saturate():
    while True:
        end = time.perf_counter() + 0.002
        while time.perf_counter() < end:
            pass
        await anyio.lowlevel.checkpoint()


@on_host_and_device
async def test_calls_end_beside_a_saturated_loop(device, tmp_path, pool):
    arrays, interval = [noise(300_000, seed=seed) for seed in range(40)], sys.getswitchinterval()
    path = tmp_path / "a.npy"
    with anyio.fail_after(PATIENCE):
        async with running(saturate):
            async with at.open_writer(path, pool=pool) as writer:
                for array in arrays:
                    await writer.write(array)
            async with at.open_reader(path, device=device, pool=pool) as reader:
                assert_all_same(await read_all(reader), arrays)
    assert sys.getswitchinterval() == interval


class Held:
    """A file that is read only once `released` is set."""

    def __init__(self, data):
        self.released = threading.Event()
        self._data = data

    def read(self, size):
        assert self.released.wait(PATIENCE)
        piece, self._data = self._data[:size], self._data[size:]
        return piece


async def test_a_saturated_loop_pauses_while_it_waits_for_the_library(pauses, pool):
    file = Held(npy(array := noise(100)))

    async def release():
        while not pauses:
            await anyio.lowlevel.checkpoint()
        file.released.set()

    async with running(saturate), running(release):
        assert_same(await at.load(file, pool=pool), array)
    assert max(pauses) <= 0.01


class Clock:
    """Stands in for `relief`'s clocks, and for the library's threads while it sleeps."""

    def __init__(self, monkeypatch):
        self.now = self.cpu = self.slept = 0.0
        self.steps, self.working, self.contended_until = 0, {}, 0.0
        self.relief = relief.GilRelief()
        for name, stand_in in {
            "perf_counter": lambda: self.now,
            "thread_time": lambda: self.cpu,
            "gil_is_contended": lambda: self.now < self.contended_until,
            "time": self,
            "activity": self,
        }.items():
            monkeypatch.setattr(relief, name, stand_in)
        self.relief.hasten()

    def sleep(self, seconds):
        self.now += seconds
        self.slept += seconds
        self.steps += bool(self.working)

    def run(self, seconds, busy):
        """Turns of 2 ms, of which the loop works for the share `busy`. The checks that it made."""
        checks, end = 0, self.now + seconds
        while self.now < end:
            self.now += 0.002
            self.cpu += 0.002 * busy
            if self.relief.due:
                self.relief.check()
                checks += 1
        return checks


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def test_an_idle_loop_never_pauses_and_is_seldom_checked(clock):
    clock.relief.waiters, clock.working = 1, {"lane": True}
    assert clock.run(1, busy=0.05) < 40
    assert clock.slept == 0


def test_checks_end_once_nobody_waits(clock):
    clock.run(1, busy=1)
    assert clock.relief.interval is None


def test_a_saturated_loop_keeps_about_half_of_the_time(clock):
    clock.relief.waiters, clock.working = 1, {"lane": True}
    clock.run(1, busy=1)
    assert 0.4 < clock.cpu / clock.now < 0.6


def test_waiting_for_a_silent_peer_costs_a_saturated_loop_next_to_nothing(clock):
    clock.relief.waiters = 1
    clock.run(1, busy=1)
    assert clock.slept < 0.005
