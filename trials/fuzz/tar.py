"""Tar archives: torch's first format, and one around a torch file, beside `tarfile`."""

import io
import tarfile

import numpy as np

from asyncio_tensors._formats import registry
from trials import model_files

from . import common, torch

TOKENS = [*torch.TOKENS, b"ustar\0", b"storages", b"tensors", b"11 size=10\n", b"9 path=a\n"]


def _short(data):
    return data[: (len(data.rstrip(b"\0")) + 575) // 512 * 512]


def seeds():
    value = {"a": model_files.numbered(5), "b": [model_files.numbered(6)]}
    tensors = {5: (1, (2, 3), (1, 2), 1), 6: (2, (2,), (1,), 1)}
    first = model_files.torch_tar(value, {1: np.arange(24, dtype="f4")}, tensors, [(2, 1, 10, 5)])
    nemo = {"é": b"a: 1", "weights.ckpt": model_files.torch_legacy(*model_files.samples())}
    return [_short(model_files.tar(nemo)), _short(first)]


def _members(data):
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:", ignore_zeros=True) as archive:
        return {each.name: archive.extractfile(each).read(1 << 21) for each in archive}


def mutate(data, bytewise, choice):
    members = common.opinion(_members, data)
    if not members or choice.random() < 0.3:
        return common.mutate_in_place(data, bytewise, choice)
    name = choice.choice(list(members))
    members[name] = bytewise(members[name])
    return _short(common.opinion(model_files.tar, members) or data)


def check(data):
    ours = common.loaded(data, "torch") if common.parses(registry._TAR, data) else None
    members = common.opinion(_members, data) if ours else None
    if theirs := members and common.opinion(torch.all_views, members.get("weights.ckpt")):
        for name, array in ours.items():
            assert (array.dtype, array.shape, array.tobytes()) in theirs, name
    return ours is not None
