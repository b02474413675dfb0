"""The time to a ready transformers model, and the loop's delay, beside `from_pretrained`.

That maps its file, so a model of its is ready only once each page of the weights has been touched.
The bucket is a server on loopback that answers S3's reads, with no delay and no limit.
"""

import asyncio
import importlib.util
import multiprocessing
import shutil
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from mmap import PAGESIZE
from multiprocessing.connection import Connection
from pathlib import Path

import boto3
from obstore.store import S3Store

import asyncio_tensors as at
from asyncio_tensors.testing._http import HttpServer

from .harness import OURS, Bench, Contender, evict, settle, worst_delay

BUCKET = "models"
KEYS = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}


def _serve(folder: Path, pipe: Connection) -> None:
    with HttpServer() as server:
        for path in folder.iterdir():
            server.put(f"{BUCKET}/{path.name}", path)
        pipe.send(server.url().rstrip("/"))
        pipe.poll(None)  # until the other end is closed


@contextmanager
def _bucket(folder: Path) -> Iterator[str]:
    """Its endpoint. The server has a process of its own, so it shares no GIL with a client."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(folder, theirs))
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        ours.close()
        process.join()


def _touched(kind, folder: Path, **options):
    model = kind.from_pretrained(folder, **options)
    for weight in model.parameters():
        weight.detach().view(-1)[:: PAGESIZE // weight.element_size()].sum()
    return model


def _same_as(expected) -> Callable[[object], bool]:
    return lambda model: all(
        ours.dtype == theirs.dtype and ours.equal(theirs)
        for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True)
    )


async def _compare(bench: Bench, title: str, contenders: dict[str, Contender], **options) -> None:
    result = await bench.compare(title, contenders, **options)
    least = []
    for name in contenders.keys() - {OURS}:
        delays = []
        for _ in result.delays:
            settle(options["nbytes"], options.get("before"))
            delays.append(await worst_delay(contenders[name]))
        least.append(statistics.median(delays))
    ours, theirs = statistics.median(result.delays) * 1e3, round(min(least) * 1e3, 1)
    bench.note(f"{title}: loop delay, with the best peer's as target", ours, " ms", most=theirs)


async def _from_a_folder(bench: Bench, kind, folder: Path, nbytes: int) -> None:
    cases = {
        "from a folder": ({}, None),
        "from a folder, cold": ({}, lambda: evict(folder.iterdir())),
        "from a folder, to bfloat16": ({"dtype": "bfloat16"}, None),
    }
    for case, (options, before) in cases.items():
        expected = kind.from_pretrained(folder, **options)
        for weight in expected.parameters():  # mapped pages could not be evicted
            weight.data = weight.data.clone()
        await _compare(
            bench,
            f"A ready GPT-2 {case}",
            {
                OURS: partial(at.load_pretrained, kind, folder, **options),
                "from_pretrained on a thread, touched": partial(
                    asyncio.to_thread, _touched, kind, folder, **options
                ),
            },
            check=_same_as(expected),
            nbytes=nbytes,
            target=1,
            before=before,
        )


async def _from_a_bucket(bench: Bench, kind, folder: Path, nbytes: int) -> None:
    names, copy = [path.name for path in folder.iterdir()], bench.folder / "downloaded"

    def with_boto3(name: str) -> None:
        client.download_file(BUCKET, name, str(copy / name))

    def with_obstore(name: str) -> None:
        with (copy / name).open("wb") as file:
            file.writelines(store.get(name))

    def download_and_load(download: Callable[[str], None]):
        copy.mkdir()
        for name in names:
            download(name)
        return _touched(kind, copy)

    with (
        _bucket(folder) as endpoint,
        closing(boto3.client("s3", "us-east-1", endpoint_url=endpoint, **KEYS)) as client,
    ):
        options = {"endpoint": endpoint, "region": "us-east-1", **KEYS}
        store = S3Store(BUCKET, client_options={"allow_http": True}, **options)
        on_a_thread = partial(partial, asyncio.to_thread, download_and_load)
        await _compare(
            bench,
            "A ready GPT-2 from a bucket on loopback",
            {
                OURS: lambda: at.load_pretrained(kind, f"s3://{BUCKET}", storage_options=options),
                "boto3, then from_pretrained": on_a_thread(with_boto3),
                "obstore, then from_pretrained": on_a_thread(with_obstore),
            },
            check=_same_as(kind.from_pretrained(folder)),
            nbytes=nbytes,
            target=1.5,
            before=partial(shutil.rmtree, copy, ignore_errors=True),
            rounds=5,
        )


async def run(bench: Bench) -> None:
    if importlib.util.find_spec("transformers") is None:
        print("transformers is not installed")
        return
    import transformers

    transformers.logging.disable_progress_bar()
    folder, kind = bench.folder / "gpt2", transformers.AutoModelForCausalLM
    sizes = {"n_layer": bench.scaled(12), "vocab_size": bench.scaled(50_257)}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    kind.from_config(config).save_pretrained(folder)
    nbytes = (folder / "model.safetensors").stat().st_size
    await _from_a_folder(bench, kind, folder, nbytes)
    await _from_a_bucket(bench, kind, folder, nbytes)
