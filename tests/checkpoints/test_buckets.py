"""Steps in a bucket, which is moto's server."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._cli import main

from ..io.remote.conftest import isolated  # noqa: F401
from .states import MANIFEST, assert_same, numbered, order, save

buckets = pytest.importorskip("tests.io.remote.test_buckets")
s3 = buckets.s3


def keys(s3):
    found = s3.client.list_objects_v2(Bucket=s3.bucket).get("Contents", [])
    return sorted(each["Key"] for each in found)


def saved(s3, step, value, **options):
    with at.sync.Checkpoints(s3.url("run"), storage_options=s3.options, **options) as checkpoints:
        checkpoints.save(step, numbered(value, 2))


def loaded(s3, step=None):
    return at.sync.Checkpoints(s3.url("run"), storage_options=s3.options).load(step)


class Stall:
    """Holds the first request of this method whose URL has this text, until `go` is set."""

    def __init__(self, method, text):
        self.held, self.go, self._wanted = threading.Event(), threading.Event(), (method, text)

    def __call__(self, request):
        method, text = self._wanted
        if request.method == method and text in request.full_path and not self.held.is_set():
            self.held.set()
            self.go.wait(60)


def test_a_folder_that_is_copied_to_a_bucket_keeps_its_order(s3, tmp_path):
    save(tmp_path, 100, 200, 110)
    for path in sorted(tmp_path.glob("step-*/*")):
        s3.put(f"run/{path.relative_to(tmp_path).as_posix()}", path.read_bytes())
    assert order(s3.url("run"), storage_options=s3.options) == [100, 200, 110]
    saved(s3, 120, 120, keep=2)
    assert order(s3.url("run"), storage_options=s3.options) == [110, 120]
    assert len(keys(s3)) == 5


def test_a_save_asks_for_nothing_of_the_other_steps(s3):
    saved(s3, 1, 1)
    asked = []
    s3.script = lambda request: asked.append(request.args.get("prefix") or request.full_path)
    saved(s3, 2, 2)
    own = rf".*run/(\.last-commit\?|step-0*2/.*)|/{s3.bucket}\?delete.*"
    assert all(re.fullmatch(own, each) for each in asked), asked


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(
    ("request_held", "succeeds"),
    [(("PUT", ".last-commit"), False), (("PUT", "commit-"), False), (("PUT", MANIFEST), True)],
)
def test_of_two_saves_of_one_step_one_is_whole(s3, request_held, succeeds, before):
    if before:
        saved(s3, 7, 0)
    s3.script = stall = Stall(*request_held)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(saved, s3, 7, 1)
        assert stall.held.wait(60)
        saved(s3, 7, 2)
        assert_same(loaded(s3), numbered(2, 2))
        stall.go.set()
    assert isinstance(slow.exception(), type(None) if succeeds else FileNotFoundError)
    assert_same(loaded(s3), numbered(1 if succeeds else 2, 2))
    saved(s3, 7, 3)
    assert len(keys(s3)) == 3


@pytest.mark.parametrize(
    ("request_held", "succeeds"), [(("PUT", "sweep-"), True), (("GET", MANIFEST), False)]
)
def test_a_commit_during_a_sweep_is_spared_or_fails(s3, request_held, succeeds):
    committing, sweeping = Stall("PUT", "commit-"), Stall(*request_held)
    noted = []

    def script(request):  # a save reads the manifest before its commit too
        noted.append("sweep-" in request.path)
        return committing(request) or (sweeping(request) if any(noted) else None)

    s3.script = script
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(saved, s3, 7, 1)
        assert committing.held.wait(60)
        quick = threads.submit(saved, s3, 7, 2)
        assert sweeping.held.wait(60)
        committing.go.set()
        assert (slow.exception() is None) == succeeds
        sweeping.go.set()
        quick.result()
    assert_same(loaded(s3), numbered(1 if succeeds else 2, 2))
    assert len(keys(s3)) == 3


def test_keep_spares_an_earlier_step_that_is_being_committed(s3):
    s3.script = stall = Stall("PUT", MANIFEST)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(saved, s3, 7, 7)
        assert stall.held.wait(60)
        saved(s3, 8, 8, keep=2)
        stall.go.set()
        slow.result()
    assert_same(loaded(s3, 7), numbered(7, 2))


@pytest.mark.parametrize("step", [1, 2])
def test_a_commit_that_the_store_refuses_leaves_nothing(s3, step):
    def script(request):
        if request.method == "PUT" and request.path.endswith(MANIFEST):
            return buckets.refusal(403, "AccessDenied")
        return None

    saved(s3, 1, 1)
    before, s3.script = keys(s3), script
    with pytest.raises(PermissionError):
        saved(s3, step, 2)
    assert keys(s3) == before
    assert_same(loaded(s3), numbered(1, 2))


def test_the_best_step_is_kept_listed_exported_and_removed(s3, monkeypatch, capsys):
    options = {"keep": 1, "best": "loss", "storage_options": s3.options}
    with at.sync.Checkpoints(s3.url("run"), **options) as checkpoints:
        for step, loss in {1: 2.0, 2: 1.0, 3: 3.0}.items():
            checkpoints.save(step, {"model": {"w": np.full(2, step)}, "n": step}, {"loss": loss})
        checkpoints.save(3, {"model": {"w": np.full(2, 3)}, "n": 3})
        assert checkpoints.metrics() == {2: {"loss": 1.0}, 3: {"loss": 3.0}}
        assert checkpoints.load("best", only=["n"]) == {"n": 2}
        for key, value in {**buckets.KEYS, "aws_region": "us-east-1"}.items():
            monkeypatch.setenv(key.upper(), value)
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint"])
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        assert main(["info", s3.url("run")]) == 0
        assert "step-00000002  1.0" in capsys.readouterr().out
        assert main(["convert", s3.url("run/step-00000002"), s3.url("m"), "--subtree=model"]) == 0
        assert at.sync.load(s3.url("m"), "w", storage_options=s3.options).tolist() == [2, 2]
        checkpoints.remove(2)
        assert checkpoints.load("best")["n"] == 3
    assert not [key for key in keys(s3) if "step-00000002" in key]
