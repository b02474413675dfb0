"""A folder of torch.distributed.checkpoint's own writer in a bucket, which is moto's server."""

import numpy as np
import pytest

import asyncio_tensors as at

from ..io.remote.conftest import isolated  # noqa: F401
from .test_distributed import SAMPLE, assert_is_the_sample, saved

s3 = pytest.importorskip("tests.io.remote.test_buckets").s3


def upload(s3, paths):
    for path in paths:
        s3.put(f"run/step/{path.name}", path.read_bytes())
    return s3.url("run/step")


def test_it_opens_once_its_metadata_is_there(s3):
    url = upload(s3, (SAMPLE / "step").glob("*.distcp"))
    with pytest.raises(at.FormatError, match=r"run/step.* has no \.metadata"):
        at.sync.load_dict(url, storage_options=s3.options)
    upload(s3, [SAMPLE / "step" / ".metadata"])
    assert_is_the_sample(at.sync.load_dict(url, storage_options=s3.options))


def test_a_region_asks_only_for_its_own_chunk(s3, tmp_path):
    whole = np.arange(16 << 16, dtype="f4").reshape(16, -1)
    url, asked = upload(s3, saved(tmp_path, whole, [range(2, 16, 2)]).iterdir()), []
    with at.sync.open_archive(url, storage_options=s3.options) as archive:
        s3.script = lambda request: asked.append(request.path.rpartition("/")[2])
        assert np.array_equal(archive.read("m/w", region=np.s_[10:12]), whole[10:12])
        assert asked == ["__1_0.distcp"] * 3  # the two ends of its torch file, and the values
        assert np.array_equal(archive.read("m/w"), whole)
