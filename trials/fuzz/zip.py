"""npz archives, beside `zipfile` and `np.load`."""

import io
import zipfile

import numpy as np

import asyncio_tensors as at
from asyncio_tensors._formats import npz

from . import common, npy

TOKENS = [
    *(b"PK\1\2", b"PK\3\4", b"PK\5\6", b"PK\6\6", b"PK\6\7", b"PK\7\x08", b"\1\0\x18\0"),
    *(b"\xff" * 2, b"\xff" * 4, b"\xff" * 8, b".npy", b"/data.pkl", b"/._", b"\x93NUMPY"),
]


class _Unseekable(io.BytesIO):
    def seekable(self):
        return False


def zipped(members, method, comment=b""):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return file.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.open(name).read(1 << 21) for name in archive.namelist()}


def _with_zip64_end(data):
    zips = npz.zips
    *_, count, size, offset, _ = zips.END.unpack(data[-zips.END.size :])
    end = zips.END64.pack(b"PK\6\6", 44, 45, 45, 0, 0, count, count, size, offset)
    end += zips.LOCATOR.pack(b"PK\6\7", 0, offset + size, 1)
    return data[: -zips.END.size] + end + data[-zips.END.size :]


def seeds():
    one, streamed = {"x": np.arange(3, dtype="u1")}, _Unseekable()
    at.sync.save(streamed, common.samples(), format="npz", compress=True)
    with common.patched(npz, _is_wide=lambda size: True):
        wide = _with_zip64_end(common.saved(one, "npz"))
    mixed = {"notes.txt": b"no array", "a.npy": npy.seeds()[6], "b": npy.seeds()[5]}
    return [
        common.saved(one, "npz"),
        common.saved(one, "npz", compress=True),
        common.saved(common.samples(), "npz"),
        streamed.getvalue(),
        wide,
        zipped(mixed, zipfile.ZIP_DEFLATED, b"a comment"),
    ]


def mutate(data, bytewise, choice):
    members = common.opinion(unzipped, data) if choice.random() < 0.3 else None
    if not members:
        return common.mutate_in_place(data, bytewise, choice)
    name = choice.choice(list(members))
    if choice.random() < 0.2:
        members[bytewise(name.encode()).decode(errors="replace")] = members[name]
    else:
        members[name] = npy.mutate(members[name], bytewise, choice)
    method = choice.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    return common.opinion(zipped, members, method) or data


def _numpy(data):
    """Each name's candidates: both `x` and `x.npy` may be there."""
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            content = archive.open(member).read(1 << 21)
            if content.startswith(b"\x93NUMPY"):
                array = np.load(io.BytesIO(content))
                arrays.setdefault(member.filename.removesuffix(".npy"), {})[member.filename] = array
    return arrays


def check(data):
    ours = common.through_the_engine("npz", data, streams=False)
    if ours is not None and (theirs := common.opinion(_numpy, data)) is not None:
        assert ours.keys() == theirs.keys(), (list(ours), list(theirs))
        for name, candidates in theirs.items():
            if len(candidates) == 1:
                common.assert_same({name: ours[name]}, {name: candidates.popitem()[1]})
    return ours is not None
