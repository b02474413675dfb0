"""S3 is moto's server. Reads from the other stores are plain GETs, which `server` answers."""

import asyncio
import base64
import io
import json
import logging
import pickle
import threading
import uuid
from contextlib import suppress
from functools import partial

import anyio
import boto3
import numpy as np
import pytest
import safetensors.numpy
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

import asyncio_tensors as at
from asyncio_tensors._cli import main
from asyncio_tensors._io import Access
from asyncio_tensors._io.remote import buckets as upload
from asyncio_tensors._io.remote import create_url, list_url
from asyncio_tensors._runtime.pool import Pool, default_pool
from asyncio_tensors._runtime.tasks import wait_detached
from asyncio_tensors.testing import assert_close
from asyncio_tensors.testing._http import Behaviour

from ...support.children import run_child
from .support import MIB, SECRET, checkpoint, everything_in, noise, npy, opened, read, until

pytestmark = pytest.mark.anyio

TENSORS, FILE = checkpoint()
KEYS = {"aws_access_key_id": "dummy", "aws_secret_access_key": SECRET, "aws_session_token": SECRET}


class S3:
    """One bucket. `script` sees each request, and may answer it in moto's place."""

    def __init__(self, port):
        endpoint = f"http://127.0.0.1:{port}"
        self.options = {"endpoint": endpoint, "region": "us-east-1", **KEYS}
        self.client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **KEYS)
        self.bucket = uuid.uuid4().hex
        self.script = lambda request: None
        self.parts = 0

    def url(self, key):
        return f"s3://{self.bucket}/{key}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=data)
        return self.url(key)

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])


@pytest.fixture
def s3(isolated):
    moto = create_backend_app("s3")

    def app(environ, start_response):
        request = Request(environ)
        s3.parts += "partNumber" in request.args
        answer = s3.script(request)
        if answer is not None:
            request.get_data()
        return (answer or moto)(environ, start_response)

    listener = make_server("127.0.0.1", 0, app, threaded=True)
    s3 = S3(listener.port)
    thread = threading.Thread(target=listener.serve_forever, args=(0.01,))
    thread.start()
    try:
        s3.client.create_bucket(Bucket=s3.bucket)
        yield s3
    finally:
        s3.client.close()
        listener.shutdown()
        thread.join()


def refusal(status, code):
    return Response(f"<Error><Code>{code}</Code><Token-0>{SECRET}</Token-0></Error>", status)


@pytest.fixture(params=["s3", "gs", "az"])
def store(request, server):
    """A URL and its options, for the object that `server` has under "box/a"."""
    endpoint = server.url().rstrip("/")
    account = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
    options = {
        "s3": {"endpoint": endpoint, "region": "us-east-1", **KEYS},
        "gs": {
            "service_account_key": json.dumps({**account, "gcs_base_url": endpoint}),
            "client_options": {"allow_http": True},
        },
        "az": {
            "endpoint": endpoint,
            "account_name": "dummy",
            "account_key": base64.b64encode(SECRET.encode()).decode(),
        },
    }
    return f"{request.param}://box/a", options[request.param]


async def test_a_checkpoint_goes_both_ways(s3):
    url = s3.url("models/a.safetensors")
    await at.save(url, TENSORS, storage_options=s3.options)
    assert s3.parts == 2
    assert_close(safetensors.numpy.load(s3.get("models/a.safetensors")), TENSORS)
    assert_close(await at.load_dict(url, storage_options=s3.options), TENSORS)


def test_the_command_line_reaches_a_bucket_through_the_environment(s3, monkeypatch, capsys):
    for key, value in {**KEYS, "aws_region": "us-east-1"}.items():
        monkeypatch.setenv(key.upper(), value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint"])
    source, target = s3.put("a.npy", npy(array := noise(100))), s3.url("a.npz")
    assert main(["convert", source, target]) == 2
    assert "AWS_ALLOW_HTTP" in capsys.readouterr().err
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    assert main(["convert", source, target]) == 0
    assert_close(np.load(io.BytesIO(s3.get("a.npz")))["arr_0"], array)
    named = s3.put("b.safetensors", FILE)
    assert main(["convert", named, named, "--format", "npy"]) == 2
    assert "the target is the source" in capsys.readouterr().err
    assert s3.get("b.safetensors") == FILE


@pytest.mark.parametrize("key", ["a.npy", "é [1]/100%41 a+b?c#d.npy"])
def test_a_small_object_is_one_put_and_its_key_is_literal(s3, key):
    array = noise(100)
    at.sync.save(s3.url(key), array, storage_options=s3.options)
    assert (s3.parts, s3.get(key)) == (0, npy(array))
    assert_close(at.sync.load(s3.url(key), storage_options=s3.options), array)


def test_a_writer_publishes_on_closing(s3):
    arrays = [noise(size, size) for size in (10, 5 * MIB, 100, 12 * MIB, 7)]
    s3.put("a.npy", b"old")
    with at.sync.open_writer(s3.url("a.npy"), storage_options=s3.options) as writer:
        for array in arrays:
            writer.write(array)
            writer.flush()
        assert s3.get("a.npy") == b"old"
    assert s3.get("a.npy") == npy(*arrays)


def test_empty_and_missing_objects(s3):
    with at.sync.open_writer(s3.url("empty.npy"), storage_options=s3.options):
        pass
    with pytest.raises(at.EndOfTensors):
        at.sync.load(s3.url("empty.npy"), storage_options=s3.options)
    with pytest.raises(FileNotFoundError, match=r"/none\.npy'"):
        at.sync.load(s3.url("none.npy"), storage_options=s3.options)
    with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
        at.sync.save("s3://none/a.npy", noise(1), storage_options=s3.options)
    with pytest.raises(IsADirectoryError):
        at.sync.save(s3.url("folder/"), noise(1), storage_options=s3.options)


@pytest.mark.parametrize("new", [bytes(2 * MIB), b"short"], ids=["same", "short"])
async def test_a_replaced_object_is_noticed(s3, new):
    async with opened(s3.put("a", FILE[: 2 * MIB]), **s3.options) as source:
        s3.put("a", new)
        with pytest.raises(at.SourceChangedError):
            await read(source, (MIB, 10))


async def test_listing(s3, server):
    for key in "d/b", "d/a%41 b", "d/", "d/sub/", "d/sub/c", "dd/x":
        s3.put(key, b"" if key.endswith("/") else b"data")
    access, proactor = Access(None, s3.options), default_pool().choose()
    inside = [s3.url(key) for key in ("d/a%41 b", "d/b", "d/sub/c")]
    assert await list_url(s3.url("d"), access, proactor) == inside
    assert await list_url(s3.url("d/"), access, proactor) == inside
    assert await list_url(f"s3://{s3.bucket}", access, proactor) == [*inside, s3.url("dd/x")]
    with pytest.raises(io.UnsupportedOperation, match="cannot list"):
        await list_url(server.url("d/"), Access(), proactor)


def test_every_store_survives_faults(server, store):
    url, options = store
    server.put("box/a", FILE)
    faults = {0: Behaviour(503), 1: Behaviour(cut_after=100), 3: Behaviour(cut_after=MIB)}
    server.script = lambda request: faults.get(request.index)
    assert_close(at.sync.load_dict(url, storage_options=options), TENSORS)


@pytest.mark.parametrize(
    ("behaviour", "kind"),
    [
        (Behaviour(403), PermissionError),
        (Behaviour(404), FileNotFoundError),
        (Behaviour(503), OSError),
        (Behaviour(cut_after=0), ConnectionError),
        (Behaviour(stall_after=0), TimeoutError),
    ],
    ids=range(5),
)
def test_every_store_gives_up_clearly(server, store, caplog, behaviour, kind):
    caplog.set_level(logging.DEBUG)
    url, options = store
    server.put("box/a", FILE)
    server.behaviour = behaviour
    timeout = 0.1 if kind is TimeoutError else 30
    with pytest.raises(kind, match=url) as caught:
        at.sync.load_dict(url, storage_options={**options, "retries": 1, "timeout": timeout})
    assert type(caught.value) is kind
    assert len(server.requests) <= 4
    assert SECRET not in everything_in(caught.value) + caplog.text


def test_bad_options_are_named_and_not_quoted(s3):
    for bad, words in ({"secrte": SECRET}, "secrte"), ({"skip_signature": SECRET}, "boolean"):
        with pytest.raises(ValueError, match=words) as caught:
            at.sync.load(s3.url("a"), storage_options={**s3.options, **bad})
        assert SECRET not in everything_in(caught.value)
    with pytest.raises(ValueError, match="headers are for"):
        at.sync.load(s3.url("a"), headers={"a": "b"}, storage_options=s3.options)


@pytest.mark.parametrize("step", ["first part", "last part", "completion"])
def test_a_refused_upload_is_aborted(s3, step):
    def script(request):
        part = request.args.get("partNumber")
        completing = request.method == "POST" and "uploadId" in request.args
        if {"first part": part == "1", "last part": part == "3", "completion": completing}[step]:
            return refusal(403, "AccessDenied")
        return None

    s3.put("a.npy", b"old")
    s3.script = script
    with pytest.raises(PermissionError, match="403 AccessDenied") as caught:
        at.sync.save(s3.url("a.npy"), noise(17 * MIB), storage_options=s3.options)
    assert SECRET not in everything_in(caught.value)
    assert (s3.get("a.npy"), s3.uploads()) == (b"old", [])


def test_a_busy_store_gets_its_part_again(s3):
    s3.script = lambda request: (
        refusal(503, "SlowDown") if s3.parts == 1 and "partNumber" in request.args else None
    )
    at.sync.save(s3.url("a.safetensors"), TENSORS, storage_options=s3.options)
    assert_close(safetensors.numpy.load(s3.get("a.safetensors")), TENSORS)


@pytest.mark.parametrize("how", ["cancelled", "failed"])
async def test_an_unfinished_writer_aborts_its_upload(s3, how):
    s3.put("a.npy", b"old")
    with anyio.CancelScope() as scope, suppress(ZeroDivisionError):
        async with at.open_writer(s3.url("a.npy"), storage_options=s3.options) as writer:
            await writer.write(noise(9 * MIB))
            assert len(s3.uploads()) == 1
            if how == "failed":
                raise ZeroDivisionError
            scope.cancel()
            await anyio.sleep_forever()
    assert (s3.get("a.npy"), s3.uploads()) == (b"old", [])


async def test_a_slow_store_slows_a_save_which_can_be_cancelled(s3, monkeypatch):
    monkeypatch.setattr(upload, "_PARTS_AT_ONCE", 2)
    full, go_on, done = threading.Event(), threading.Event(), [0]

    def script(request):
        if "partNumber" in request.args:
            if s3.parts == 2:
                full.set()
            go_on.wait(60)

    s3.script = script
    save = partial(at.save, storage_options=s3.options, progress=lambda n, total: done.append(n))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(save, s3.url("a.npy"), np.zeros(200 * MIB, np.uint8))
        await until(full)
        await anyio.sleep(0.1)
        assert done[-1] <= 3 * upload.PART_BYTES
        tasks.cancel_scope.cancel()
        go_on.set()
    assert s3.uploads() == []
    assert "Contents" not in s3.client.list_objects_v2(Bucket=s3.bucket)


async def test_a_pool_that_closes_first_aborts_the_upload(s3):
    pool = Pool()
    sink = await create_url(s3.url("a"), Access(None, s3.options), pool.choose())
    await sink.write([memoryview(FILE)])
    assert len(s3.uploads()) == 1
    await wait_detached(pool.close())
    await sink.aclose()
    assert s3.uploads() == []


def test_parts_grow_to_fit_a_known_size_and_an_unknown_one_is_limited(s3, monkeypatch):
    monkeypatch.setattr(upload, "_MAX_PARTS", 2)
    array = noise(20 * MIB)
    at.sync.save(s3.url("a.npy"), array, storage_options=s3.options)
    assert (s3.parts, s3.get("a.npy") == npy(array)) == (2, True)
    with at.sync.open_writer(s3.url("b.npy"), storage_options=s3.options) as writer:
        writer.write(array[: 9 * MIB])
        with pytest.raises(OSError, match="size was not known"):
            writer.write(array[: 9 * MIB])


def test_a_forked_child_reads_http_and_is_told_why_it_cannot_read_buckets(s3, server):
    code = """
        import json
        web, bucket, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
        arrays = at.sync.load(web), at.sync.load(bucket, storage_options=options)
        print(*map(len, arrays), flush=True)
        if not os.fork():
            try:
                print(at.sync.load(web).size, flush=True)
                at.sync.load(bucket, storage_options=options)
            except RuntimeError as error:
                print(error, flush=True)
            finally:
                os._exit(0)
        os.wait()
    """
    file = npy(noise(5))
    printed = run_child(code, server.put("a", file), s3.put("a", file), json.dumps(s3.options))
    parent, child, error = printed.splitlines()
    assert (parent, child) == ("5 5", "5")
    assert "'spawn'" in error


def test_declared_specs_size_the_parts(s3, monkeypatch):
    monkeypatch.setattr(upload, "_MAX_PARTS", 2)
    tensors = {name: noise(7 * MIB, seed) for seed, name in enumerate("abc")}
    specs = [at.TensorSpec(name, array.dtype, array.shape) for name, array in tensors.items()]
    with at.sync.open_writer(s3.url("a.npz"), specs=specs, storage_options=s3.options) as writer:
        for name, array in tensors.items():
            writer.write(array, name)
    assert s3.parts == 2
    assert_close(dict(np.load(io.BytesIO(s3.get("a.npz")))), tensors)


def test_a_folder_gives_what_was_saved_last(s3):
    options, folder = {"storage_options": s3.options}, s3.url("ck")
    for value in range(4):
        tensors = {"a": np.full(2, value), "b": np.full(2, value)}
        if value % 2:
            at.sync.save(f"{folder}/model.safetensors", tensors, **options)
        else:
            at.sync.save(folder, tensors, max_shard_bytes=1, **options)
        assert_close(at.sync.load_dict(folder, **options), tensors)
        data = asyncio.run(at.Dataset.scan(folder, **options))
        assert_close(list(data.iter_batches(2)), [tensors])


def keys(s3):
    return [each["Key"] for each in s3.client.list_objects_v2(Bucket=s3.bucket).get("Contents", [])]


def pair(value):
    return {"a": np.full(2, value), "b": np.full(2, value)}


def save_shards(s3, value, key="ck/"):
    at.sync.save(s3.url(key), pair(value), max_shard_bytes=1, storage_options=s3.options)


def shard_writer(s3):
    specs = [at.TensorSpec(name, array.dtype, array.shape) for name, array in pair(0).items()]
    options = {"specs": specs, "max_shard_bytes": 1, "storage_options": s3.options}
    return at.sync.open_writer(s3.url("ck/"), **options)


def stored(s3):
    """The value that the folder gives, and those of all its shards."""
    shards = [safetensors.numpy.load(s3.get(key)) for key in keys(s3) if "-of-" in key]
    found = at.sync.load_dict(s3.url("ck/"), storage_options=s3.options)
    assert_close(found, pair(value := found["a"][0]))
    return value, sorted(array[0] for shard in shards for array in shard.values())


@pytest.mark.parametrize("name", ["model", "diffusion_pytorch_model"])
def test_one_file_takes_the_place_of_its_own_shards(s3, name):
    s3.put("ck/config.json", b"{}")
    for value in 0, 1:
        save_shards(s3, value, key := f"ck/{name}.safetensors")
    at.sync.save(s3.url(key), pair(2), storage_options=s3.options)
    assert (keys(s3), stored(s3)) == (["ck/config.json", key], (2, []))


def test_saving_shards_again_keeps_only_the_last_copy(s3):
    save_shards(s3, 0)
    earlier = safetensors.numpy.save(pair(-1))  # releases that removed nothing named them so
    s3.put("ck/model.random-0123abcd-00001-of-00001.safetensors", earlier)
    for value in 1, 2, 3:
        save_shards(s3, value)
        assert stored(s3) == (value, [value - 1, value - 1, value, value])


@pytest.mark.parametrize("renamed", [False, True])
def test_the_shards_of_another_index_are_spared(s3, renamed):
    save_shards(s3, 0)
    s3.put(best := "ck/best.index.json", s3.get(index := "ck/model.safetensors.index.json"))
    if renamed:
        s3.client.delete_object(Bucket=s3.bucket, Key=index)
    for value in 1, 2:
        save_shards(s3, value)
    at.sync.save(s3.url("ck/model.safetensors"), pair(3), storage_options=s3.options)
    assert stored(s3) == (3, [0, 0])
    assert_close(at.sync.load_dict(s3.url(best), storage_options=s3.options), pair(0))


def test_a_save_into_a_steps_folder_is_refused(s3):
    s3.put("ck/checkpoint.tensors.json", b"{}")
    with pytest.raises(ValueError, match="is a checkpoint's step"):
        save_shards(s3, 0)
    with pytest.raises(ValueError, match="is a checkpoint's step"):
        at.sync.save(s3.url("ck/model.safetensors"), pair(0), storage_options=s3.options)
    assert len(keys(s3)) == 1


def test_a_bucket_that_cannot_be_listed_keeps_no_old_copy(s3):
    s3.script = lambda r: refusal(403, "AccessDenied") if "delimiter" in r.args else None
    for value in 0, 1, 2:
        save_shards(s3, value)
    assert stored(s3) == (2, [2, 2])


@pytest.mark.parametrize("overtaken", [1, 2])
def test_saves_of_shards_at_once_leave_a_whole_checkpoint(s3, overtaken):
    save_shards(s3, 0)
    writer = shard_writer(s3).__enter__()
    for array in pair(9).values():
        writer.write(array)
    for value in range(overtaken):
        save_shards(s3, value + 1)
    if overtaken == 1:
        writer.close()
        assert stored(s3)[0] == 9
    else:
        with pytest.raises(FileNotFoundError, match="a later save has removed"):
            writer.close()
        assert stored(s3) == (2, [1, 1, 2, 2])


def test_a_failed_save_takes_back_its_shards(s3):
    save_shards(s3, 0)
    s3.script = lambda r: refusal(403, "No") if r.method == "PUT" and "00002-" in r.path else None
    with pytest.raises(PermissionError):
        save_shards(s3, 1)
    assert stored(s3) == (0, [0, 0])


def test_an_old_entry_that_cannot_be_removed_is_an_error(s3):
    s3.script = lambda r: refusal(403, "No") if r.method == "DELETE" or "delete" in r.args else None
    for value in 0, 1:  # there is no other entry
        save_shards(s3, value)
    with pytest.raises(PermissionError, match="may still give the old weights"):
        at.sync.save(s3.url("ck/model.safetensors"), pair(2), storage_options=s3.options)
    with pytest.raises(PermissionError, match="may still give the old weights"):
        save_shards(s3, 3)


def test_a_durable_writer_cannot_flush_an_upload(s3):
    with at.sync.open_writer(s3.url("a.npy"), durable=True, storage_options=s3.options) as writer:
        writer.write(np.arange(3))
        with pytest.raises(io.UnsupportedOperation, match="append=True"):
            writer.flush()
    assert s3.get("a.npy") == npy(np.arange(3))


def test_shards_that_are_newer_than_the_single_file_win(server, tmp_path):
    """As earlier releases left a bucket, since they removed nothing."""
    server.put("model.safetensors", safetensors.numpy.save({"a": np.zeros(2)}))
    at.sync.save(tmp_path, {"a": np.ones(2)}, max_shard_bytes=1)
    for path in tmp_path.iterdir():
        server.put(path.name, path)
    assert_close(at.sync.load(server.url()), np.ones(2))


def test_a_folders_only_checkpoint_is_found_by_listing(s3):
    target, options = (
        s3.url("ck/model.safetensors.index.fp16.json"),
        {"storage_options": s3.options},
    )
    at.sync.save(target, {"a": np.ones(2)}, max_shard_bytes=1, **options)
    assert_close(at.sync.load(s3.url("ck"), **options), np.ones(2))


def test_arguments_beat_the_environment(server, other_server, monkeypatch):
    for each in server, other_server:
        each.put("box/a", npy(np.array(each is server)))
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", other_server.url().rstrip("/"))
    monkeypatch.setenv("AWS_SESSION_TOKEN", "stray")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    monkeypatch.setenv("AZURE_STORAGE_TOKEN", "stray")
    endpoint = {"endpoint": server.url().rstrip("/")}
    keys = {"access_key_id": "mine", "secret_access_key": "dummy", "region": "us-east-1"}
    assert at.sync.load("s3://box/a", storage_options=endpoint | keys)
    keys = {"account_name": "mine", "account_key": "ZHVtbXk="}
    assert at.sync.load("az://box/a", storage_options=endpoint | keys)
    assert all("mine" in request.headers["authorization"] for request in server.requests)
    assert "stray" not in repr(server.requests)


def test_google_takes_an_endpoint_too(server):
    server.put("box/a", npy(np.ones(2)))
    server.behaviour = Behaviour(headers={"Content-Encoding": "utf-8"})
    options = {"endpoint": server.url().rstrip("/"), "skip_signature": True}
    assert_close(at.sync.load("gs://box/a", storage_options=options), np.ones(2))


def test_a_key_with_an_empty_part_is_named_if_it_is_in_the_way(s3):
    for key in "d/x.npy", "d/a//b":
        s3.put(key, npy(np.ones(2)))
    assert len(asyncio.run(at.Dataset.scan(s3.url("d"), storage_options=s3.options))) == 2
    with pytest.raises(OSError, match="the key 'd/a//b'"):
        asyncio.run(at.Dataset.scan(s3.url("d/**"), storage_options=s3.options))


@pytest.mark.parametrize("status", [400, 403])
def test_an_expired_token_is_named(s3, status):
    s3.script = lambda _: refusal(status, "ExpiredToken")
    with pytest.raises(PermissionError, match="ExpiredToken"):
        at.sync.load(s3.url("a.npy"), storage_options=s3.options)


def test_a_credential_provider_that_fails_is_named(s3):
    def provider():
        raise KeyError(SECRET)

    options = {**s3.options, "credential_provider": provider}
    with pytest.raises(PermissionError, match="credential_provider failed with KeyError") as caught:
        at.sync.load(s3.url("a.npy"), storage_options=options)
    assert SECRET not in everything_in(caught.value)


def test_a_pickled_dataset_keeps_where_its_store_is(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(2))
    public = {
        "azure_storage_account_name": "me",
        "base_url": "http://127.0.0.1",
        "request_payer": True,
    }
    secret = {"account_key": SECRET, "config": {"region": "x", "secret_access_key": SECRET}}
    data = asyncio.run(at.Dataset.scan(tmp_path, storage_options=public | secret))
    kept = pickle.loads(pickle.dumps(data))._access.groups[0].storage_options
    assert kept == {**public, "config": {"region": "x"}}


async def test_checkpoints_in_a_bucket(s3):
    options = {"storage_options": s3.options}
    async with at.Checkpoints(s3.url("run"), keep=2, snapshot_bytes=100, **options) as checkpoints:
        assert await checkpoints.steps() == []
        for step in (1, 2, 3, 3):
            await checkpoints.save(step, {"step": step, "small": np.full(2, step), **TENSORS})
        state = await checkpoints.load()
        assert (state.pop("step"), await checkpoints.steps()) == (3, [2, 3])
    assert_close(state, {"small": np.full(2, 3), **TENSORS})
    assert (await at.load(s3.url("run/step-00000002"), "small", **options)).tolist() == [2, 2]
    assert s3.client.list_objects_v2(Bucket=s3.bucket)["KeyCount"] == 7
