"""What fuzzing has found, each with others of its kind."""

import json

import pytest

import asyncio_tensors as at


@pytest.mark.parametrize("shard", ["\ud800", "a/\udbff.safetensors", "\udc00.x", "\udfff\ud800"])
def test_a_shard_whose_name_no_file_can_have(shard, tmp_path):
    (index := tmp_path / "index.json").write_text(json.dumps({"weight_map": {"x": shard}}))
    with pytest.raises(at.FormatError, match=r"shard.*'x'.*not valid Unicode"):
        at.sync.load_dict(index)
