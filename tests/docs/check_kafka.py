"""The manual's Kafka consumer, against librdkafka's mock broker. pytest takes this when named."""

import asyncio
import functools
from contextlib import suppress

import aiokafka
import confluent_kafka
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest

from ..support.children import ROOT
from .pages import compiled, fences

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
PAGE, PARTITION = ROOT / "docs" / "log.md", aiokafka.TopicPartition("rows", 0)
KEPT = 1500
"""The mock keeps 5 MiB of a partition, which is fewer records of 4 KiB than this."""


class Broker:
    def __init__(self):
        options = {"test.mock.num.brokers": 1, "batch.num.messages": 50, "log_level": 0}
        self.producer, self.count = confluent_kafka.Producer(options), 0
        [node] = self.producer.list_topics(timeout=10).brokers.values()
        self.address = f"{node.host}:{node.port}"

    def add(self, count):
        for number in range(self.count, self.count + count):
            self.producer.produce("rows", np.full(1024, number, "f4").tobytes(), partition=0)
        assert not self.producer.flush(30)
        self.count += count


async def consume_all(broker, folder):
    names = {"np": np, "AIOKafkaConsumer": aiokafka.AIOKafkaConsumer}
    [code] = [text for _, text in fences(PAGE) if "AIOKafkaConsumer" in text]
    exec(compiled(code, PAGE), names)
    async with ingest.ShardWriter(folder) as sink:

        @functools.wraps(real := sink.append)
        async def append(batch, *, producer, sequence):
            await real(batch, producer=producer, sequence=sequence)
            if sequence == broker.count - 1:
                raise EOFError

        sink.append = append
        with suppress(EOFError):
            await asyncio.wait_for(names["consume"](sink, broker.address, PARTITION), 60)
    return (await at.load_dict(folder))["x"][:, 0].tolist()


async def test_it_begins_at_the_oldest_record_resumes_and_skips_none(tmp_path):
    (broker := Broker()).add(KEPT)
    first = await consume_all(broker, tmp_path)
    assert 0 < first[0] < KEPT - 1000
    broker.add(100)
    assert await consume_all(broker, tmp_path) == [*range(int(first[0]), KEPT + 100)]
    broker.add(KEPT)
    with pytest.raises(aiokafka.errors.OffsetOutOfRangeError):
        await consume_all(broker, tmp_path)
