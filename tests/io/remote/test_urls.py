import pickle

import pytest

from asyncio_tensors._io import folder_at
from asyncio_tensors._io.remote.urls import (
    Access,
    RemoteOptions,
    sibling_url,
    url_file_name,
    url_label,
)

from .support import SECRET, everything_in


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (f"https://me:{SECRET}@host:8/a/b.npy?sig={SECRET}#{SECRET}", "https://host:8/a/b.npy"),
        (f"https://me:a@{SECRET}@host/a", "https://host/a"),
        (f"https://me:{SECRET}/x@host/a", "https://..."),
        (f"https://me:{SECRET}?x@host/a", "https://..."),
        (f"s3://id:{SECRET}@bucket/a b", "s3://bucket/a b"),
        (f"az://box/a?sig={SECRET}", "az://box/a"),
        ("hf://owner/repo@main/a", "hf://owner/repo@main/a"),
        ("http://[::1]:80/\x1b[2J", "http://[::1]:80/\x1b[2J"),
    ],
)
def test_a_label_is_escaped_and_has_no_credential(url, shown):
    assert url_label(url) == repr(shown)


def test_a_file_name_is_the_path():
    assert url_file_name("https://host/a%20b%2Enpz?x=.npy#.h5") == "/a b.npz"
    assert url_file_name("s3://bucket/100%25?#.npz") == "/100%25?#.npz"


def test_relative_names_stay_text():
    name = "é 1/a?b#c%41"
    assert (
        sibling_url("http://h/m/index.json?k=1/2", name)
        == "http://h/m/%C3%A9%201/a%3Fb%23c%2541?k=1/2"
    )
    assert sibling_url("s3://bucket/m/index.json", name) == f"s3://bucket/m/{name}"


@pytest.mark.parametrize(
    ("folder", "file"),
    [
        ("http://h", "http://h/a"),
        ("http://h/", "http://h/a"),
        ("http://h/m/?k=1", "http://h/m/a?k=1"),
        ("http://h/m?k=1/", "http://h/m/a?k=1/"),
        ("hf://owner/repo@refs/pr/1", "hf://owner/repo@refs/pr/1/a"),
    ],
)
def test_a_folder_drops_the_last_slash_of_its_path_and_keeps_its_query(folder, file):
    assert folder_at(folder, Access()).at("a") == file


@pytest.mark.parametrize("name", ["", "/a", "../a", "a/../../b", "http://elsewhere/a"])
def test_a_relative_name_cannot_leave_its_folder(name):
    with pytest.raises(ValueError, match="inside its folder"):
        sibling_url("http://h/m/index.json", name)


def test_access_is_neither_shown_nor_pickled():
    for access in Access({"X-Key": SECRET}), Access(None, {"token": SECRET}):
        assert SECRET not in f"{access} {access!r} {RemoteOptions.of(access)!r}"
        with pytest.raises(TypeError, match="credentials"):
            pickle.dumps(access)
    assert pickle.loads(pickle.dumps(Access())) == Access()


@pytest.mark.parametrize(
    ("access", "kind", "words"),
    [
        (Access({"X-Key": f"{SECRET}\r\nHost: x"}), ValueError, "line break"),
        (Access({f"X-Key: {SECRET}": ""}), ValueError, "name"),
        (Access({"X-Key": SECRET.encode()}), TypeError, "must be a string"),
        (Access([("X-Key", SECRET)]), TypeError, "mapping"),
        (Access({"Range": "bytes=0-1"}), ValueError, "set by the library"),
        (Access(None, {"timeout": "3s"}), TypeError, "timeout"),
        (Access(None, {"timeout": 0}), ValueError, "positive"),
        (Access(None, {"retries": -1}), ValueError, "at least 0"),
    ],
)
def test_bad_options_are_refused_without_being_quoted(access, kind, words):
    with pytest.raises(kind, match=words) as caught:
        RemoteOptions.of(access)
    assert SECRET not in everything_in(caught.value)


def test_a_name_that_is_not_utf8_keeps_its_bytes():
    assert sibling_url("http://h/m/index.json", "a\udc80") == "http://h/m/a%80"
