"""What fuzzing has found, each with others of its kind."""

import io
import json
import zipfile

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import npy

RECORD = npy(np.arange(3))


@pytest.mark.parametrize("shard", ["\ud800", "a/\udbff.safetensors", "\udc00.x", "\udfff\ud800"])
def test_a_shard_whose_name_no_file_can_have(shard, tmp_path):
    (index := tmp_path / "index.json").write_text(json.dumps({"weight_map": {"x": shard}}))
    with pytest.raises(at.FormatError, match=r"shard.*'x'.*not valid Unicode"):
        at.sync.load_dict(index)


@pytest.mark.parametrize("content", [RECORD[:-1], RECORD[:20]], ids=len)
def test_an_unreadable_array_without_the_suffix_is_not_passed_over(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("good.npy", RECORD)
        archive.writestr("bare", content)
    with pytest.raises(at.FormatError, match="'bare' cannot be read"):
        at.sync.load_dict(file.getvalue())
    assert at.sync.load(file.getvalue(), "good").tolist() == [0, 1, 2]
