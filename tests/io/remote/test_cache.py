import subprocess
import sys
from functools import partial
from itertools import count, product

import anyio
import numpy as np
import pytest
from huggingface_hub import constants

import asyncio_tensors as at
from asyncio_tensors._io import Access
from asyncio_tensors._io.remote import cache, open_url
from asyncio_tensors._io.remote.sources import HEAD_BYTES
from asyncio_tensors._runtime.pool import default_pool
from asyncio_tensors.testing._http import Behaviour

from ...support.arrays import assert_all_same, assert_same
from ...support.cancelling import every_way
from ...support.children import PRELUDE
from .support import MIB, SECRET, checkpoint, noise, npy, read

TENSORS, FILE = checkpoint()


@pytest.fixture
def options(tmp_path):
    return {"cache_dir": tmp_path / "cache"}


def held(options):
    return sum(path.stat().st_size for path in options["cache_dir"].glob("*-*.block*"))


def ranges(server):
    """Those that were asked for since the last call."""
    asked = [request.headers.get("range") for request in server.requests]
    server.requests.clear()
    return asked


@pytest.mark.parametrize("device", [None, "cpu:0"])
def test_a_second_load_only_checks_the_version(server, options, device):
    url = server.put("a", FILE)
    first = at.sync.load_dict(url, storage_options=options, device=device)
    assert (len(ranges(server)), held(options)) == (1 + 4, len(FILE))
    assert_all_same(at.sync.load_dict(url, storage_options=options, device=device), first)
    assert ranges(server) == ["bytes=0-0"]
    assert_same(first["big"], TENSORS["big"])


def test_a_new_version_is_fetched_anew(server, options):
    for seed in 0, 1, 0:
        url = server.put("a", npy(array := noise(MIB, seed)))
        assert_same(at.sync.load(url, storage_options=options), array)


def test_a_region_fetches_only_its_blocks(server, options):
    url = server.put("a", npy(array := noise(20 * MIB)))
    assert_same(at.sync.load(url, region=np.s_[-9:], storage_options=options), array[-9:])
    assert held(options) == HEAD_BYTES + 128


def test_the_least_recently_used_go_first(server, options):
    options["cache_max_bytes"] = int(3.5 * MIB)
    urls = [server.put(str(seed), npy(noise(MIB, seed))) for seed in range(4)]
    (stranger := options["cache_dir"] / "notes.txt").parent.mkdir()
    stranger.write_text("mine")
    for number in 0, 1, 2, 0, 3:
        at.sync.load(urls[number], storage_options=options)
        assert held(options) <= options["cache_max_bytes"]
    ranges(server)
    for number, requests in (0, 1), (3, 1), (1, 3):
        assert_same(at.sync.load(urls[number], storage_options=options), noise(MIB, number))
        assert len(ranges(server)) == requests
    assert stranger.read_text() == "mine"


def test_what_a_crash_leaves_is_not_trusted_and_is_removed(server, options):
    options["cache_max_bytes"] = 10 * MIB
    url = server.put("a", FILE)
    at.sync.load_dict(url, storage_options=options)
    first, second, *_ = sorted(options["cache_dir"].glob("*.block"))
    first.write_bytes(b"")
    second.rename(f"{second}.abc.tmp")
    (options["cache_dir"] / ".blocks.lock").write_bytes(b"")
    assert_same(at.sync.load_dict(url, storage_options=options)["big"], TENSORS["big"])
    assert held(options) <= 10 * MIB


@pytest.mark.slow
def test_processes_share_a_cache_that_is_too_small(server, options):
    code = """
options = {"cache_dir": sys.argv[2], "cache_max_bytes": 9 << 20}
print({int(at.sync.load(sys.argv[1], storage_options=options).sum()) for _ in range(4)})
"""
    url = server.put("a", npy(array := noise(14 * MIB)))
    command = [sys.executable, "-W", "error", "-c", PRELUDE + code, url, options["cache_dir"]]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert {child.communicate()[0] for child in children} == {f"{{{array.sum()}}}\n"}
    assert 0 < held(options) <= 9 * MIB


def test_a_folder_that_cannot_be_written_costs_only_the_cache(server, options):
    options["cache_dir"].write_text("a file")
    with pytest.warns(RuntimeWarning, match="is not cached in") as warned:
        loaded = at.sync.load(server.put("a", FILE), "big", region=999, storage_options=options)
    assert_same(loaded, TENSORS["big"][999])
    assert (len(warned), server.bytes_sent < MIB) == (1, True)


@pytest.mark.filterwarnings("ignore:.*shuffl.*:RuntimeWarning")
@pytest.mark.parametrize("files", [1, 6])
def test_a_small_cache_fetches_no_more_than_none(server, options, files):
    parts = np.split(rows := noise(24 * MIB).reshape(96, -1), files)
    urls = [server.put(f"{number}.npy", npy(part)) for number, part in enumerate(parts)]
    options["cache_max_bytes"] = 12 * MIB

    def fetched(options):
        server.requests.clear()
        data = at.sync.scan(urls, storage_options=options)
        batches = data.iter_batches(2, shuffle=True, seed=0, read_ahead=MIB)
        assert sum(int(batch["arr_0"].sum()) for batch in batches) == rows.sum()
        return server.bytes_sent - ranges(server).count("bytes=0-0")

    without = fetched({})
    assert fetched(options) <= without
    assert 8 * MIB < held(options) <= 12 * MIB
    assert fetched(options) <= without


def test_a_job_that_was_crowded_out_long_ago_evicts_again(server, options, monkeypatch):
    urls = [server.put(str(seed), npy(noise(1000, seed))) for seed in range(2)]
    options["cache_max_bytes"] = 1500
    monkeypatch.setattr(cache, "_PATIENCE_NS", -1)

    async def read_each():
        access = Access(None, options)
        for url in (*urls, urls[1], urls[1]):
            source = await open_url(url, access, default_pool().choose())
            await read(source, (0, 1000))
            await source.aclose()

    anyio.run(read_each)
    assert ranges(server)[-2:] == ["bytes=1-1127", "bytes=0-0"]


SAME = Behaviour(headers={"ETag": '"same"', "Last-Modified": None})


@pytest.mark.parametrize("target", ["v{}", "blob?id={}", "blob?id={}&X-Amz-Signature=1"])
def test_a_redirect_that_moves_gives_the_new_object(server, other_server, options, target):
    other_server.behaviour = SAME
    for seed in 0, 1:
        other_server.put((name := target.format(seed)).partition("?")[0], npy(noise(99, seed)))
        server.behaviour = Behaviour(302, {"Location": other_server.url() + name})
        assert_same(at.sync.load(server.url("latest"), storage_options=options), noise(99, seed))


def test_other_headers_may_mean_another_object(server, options):
    server.behaviour = SAME
    for seed in 0, 1:
        url, headers = server.put("a", npy(noise(99, seed))), {"X-Tenant": str(seed)}
        assert_same(at.sync.load(url, headers=headers, storage_options=options), noise(99, seed))


SIGNED = [
    "X-Amz-Date={0}&X-Amz-Credential={0}&X-Amz-Signature={0}&x-id=GetObject",
    "Expires={0}&Policy={0}&Signature={0}&Key-Pair-Id=K",
    "X-Goog-Date={0}&X-Goog-Signature={0}",
    "sv=1&st={0}&se={0}&sp=r&sig={0}",
]


@pytest.mark.parametrize(
    ("query", "redirected"), [*product(SIGNED, [False, True]), ("token={0}&expires={0}", True)]
)
def test_a_newly_signed_url_is_a_hit(server, other_server, options, query, redirected):
    url, numbers = other_server.put("blob", npy(noise(99))), count()

    def signed():
        return f"{url}?{query.format(next(numbers))}"

    server.script = lambda request: Behaviour(302, {"Location": signed()})
    for _ in range(2):
        other_server.requests.clear()
        given = server.url("a") if redirected else signed()
        assert_same(at.sync.load(given, storage_options=options), noise(99))
    assert ranges(other_server) == ["bytes=0-0"]


def test_no_secret_is_stored(server, options):
    at.sync.load(server.put("a", npy(noise(9))) + f"?key={SECRET}", storage_options=options)
    files = list(options["cache_dir"].iterdir())
    assert len(files) == 2
    assert not any(SECRET in path.name or SECRET.encode() in path.read_bytes() for path in files)


def test_a_shuffled_epoch_fetches_each_block_once(server, options):
    url = server.put("a.npy", npy(rows := noise(9 * MIB).reshape(-1, 1024)))
    data = anyio.run(partial(at.Dataset.scan, url, storage_options=options))
    total = sum(int(batch["arr_0"].sum()) for batch in data.iter_batches(256, shuffle=True))
    assert (total, len([each for each in ranges(server) if each != "bytes=0-0"])) == (rows.sum(), 4)


@pytest.mark.anyio
@every_way
async def test_a_cancelled_load_leaves_whole_blocks_only(server, options, canceller):
    url, array = server.put("a", npy(noise(MIB))), noise(MIB)
    for step in canceller.steps():
        options["cache_dir"] = options["cache_dir"].with_name(str(step))
        await canceller.cancels(step, partial(at.load, url, storage_options=options))
        assert not list(options["cache_dir"].glob("*.tmp"))
        assert_same(await at.load(url, storage_options=options), array)


COMMIT, LATER, BLOB = "a" * 40, "c" * 40, "b" * 64


@pytest.fixture
def hub_cache(server, tmp_path, monkeypatch):
    """A sharded checkpoint, as huggingface_hub keeps it. The Hub has other values."""
    repo = tmp_path / "models--me--repo"
    for folder in "blobs", "refs", f"snapshots/{COMMIT}":
        (repo / folder).mkdir(parents=True)
    (repo / "refs/main").write_text(COMMIT)
    at.sync.save(repo / "snapshots" / COMMIT, {"a": noise(9), "b": noise(8)}, max_shard_bytes=9)
    (repo / "blobs" / BLOB).write_bytes(npy(noise(5)))
    (repo / "snapshots" / COMMIT / "a.npy").symlink_to(f"../../blobs/{BLOB}")
    server.put(f"me/repo/resolve/{LATER}/a.npy", npy(noise(6)))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield {"endpoint": server.url(), "token": False}
    sys.modules["huggingface_hub"].close_session()


def test_hugging_faces_cache_serves_offline_and_commits(server, hub_cache, monkeypatch):
    assert_same(at.sync.load(f"hf://me/repo@{COMMIT}/a.npy", storage_options=hub_cache), noise(5))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for url in "hf://me/repo", "hf://me/repo/", "hf://me/repo/model.safetensors.index.json":
        loaded = at.sync.load_dict(url, storage_options=hub_cache)
        assert_all_same(loaded, {"a": noise(9), "b": noise(8)})
    data = anyio.run(partial(at.Dataset.scan, "hf://me/repo/a.npy", storage_options=hub_cache))
    assert_all_same([batch["arr_0"] for batch in data.iter_batches(5)], [noise(5)])
    assert not server.requests


def about(etag):
    return Behaviour(200, {"X-Linked-ETag": f'"{etag}"', "X-Repo-Commit": LATER})


@pytest.mark.parametrize(("etag", "size"), [(BLOB, 5), ("newer", 6)], ids=["same", "newer"])
@pytest.mark.parametrize("shared", [False, True])
def test_a_branch_is_checked_with_the_hub(server, hub_cache, tmp_path, etag, size, shared):
    if shared:  # as huggingface_hub leaves a file that came through Xet
        (blob := tmp_path / "models--me--repo/blobs" / BLOB).rename(tmp_path / "shared")
        blob.symlink_to("../../shared")
    server.script = lambda r: about(etag) if r.method == "HEAD" and "repo" in r.name else None
    assert_same(at.sync.load("hf://me/repo/a.npy", storage_options=hub_cache), noise(size))


def test_an_outage_leaves_a_branch_at_its_cached_commit(server, hub_cache):
    server.behaviour = Behaviour(503)
    loaded = at.sync.load_dict("hf://me/repo", storage_options=hub_cache)
    assert_all_same(loaded, {"a": noise(9), "b": noise(8)})
