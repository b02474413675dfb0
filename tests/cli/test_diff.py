from pathlib import Path

import numpy as np
import pytest

import asyncio_tensors as at

from .files import damage, records, sample, write

pytestmark = pytest.mark.usefixtures("tiny_pieces")


@pytest.fixture
def diff(cli):
    """What is said of two arrays, or None if they pass."""

    def run(a, b, *flags):
        format = "safetensors" if np.asarray(a).dtype == "bfloat16" else "npz"
        for path, array in (("a", a), ("b", b)):
            at.sync.save(path, {"x": np.asarray(array)}, format=format)
        status, data, err = cli("diff", "a", "b", *flags)
        assert (status in (0, 1), err) == (True, "")
        return data.decode().splitlines()[0] if status else None

    return run


@pytest.mark.parametrize("kind", ["deflated.npz", "safetensors", "chunked.h5"])
def test_format_order_and_layout_do_not_count(cli, kind):
    turned = {n: a.astype(a.dtype.newbyteorder(), order="F") for n, a in reversed(sample().items())}
    a, b = write("npz", turned), write(kind, sample())
    for arguments in ([a, b], [a, "-"], ["-", a]):
        result = cli("diff", *arguments, stdin=b.read_bytes())
        assert result.succeeded().out == "identical: 5 tensors\n"


def test_every_kind_of_difference_is_listed(cli):
    other = sample() | {"new": np.ones(1), "scalar": np.array([2.5], "f4")}
    del other["odd"]
    other["long"][1, 140:143] += [1, 7, 1]
    first = sample()["long"][1, 140]
    status, data, _ = cli("diff", write("npz", sample()), write("safetensors", other))
    assert status == 1
    assert data.decode().splitlines() == [
        "odd: only in A",
        "scalar: the dtypes are float64 and float32; the shapes are [] and [1]",
        f"long: 3 of 300 values differ, by up to 7; at [1, 140], {first} and {first + 1}",
        "new: only in B",
        "different: 4 of 6 tensors",
    ]
    cli("diff", "in.npz", "in.safetensors", "--only", "wide", "--only", "e*").succeeded()


@pytest.mark.parametrize("orders", ["FF", "FC"])
def test_the_place_of_a_difference_in_fortran_order(diff, orders):
    a, b = (np.zeros((9, 8, 7), order=order) for order in orders)
    b[7, 2, 5] = 1
    assert "at [7, 2, 5], 0.0 and 1.0" in diff(a, b)


def test_strings_that_differ_late_or_after_a_nul(cli, diff):
    a, b = (np.array(["x" * 500 + "\0" + last]) for last in "AB")
    assert "x\\x00A' and [481:] 'x" in diff(a, b)
    for name, text in ("a", a), ("b", b):
        at.sync.save(f"{name}.safetensors", {"text": text.astype("T")})
    assert cli("diff", "a.safetensors", "b.safetensors")[0] == 1


@pytest.mark.parametrize("dtype", ["f4", "bfloat16", "c8", "longdouble"])
def test_exact_means_the_bits(diff, dtype):
    a = np.array([np.nan, np.inf, 0.0]).astype(dtype)
    b = np.array([np.nan, np.inf, -0.0]).astype(dtype)
    assert diff(a, a) is None
    assert "1 of 3 values differ; at [2]" in diff(a, b)
    assert diff(a, b, "--atol", "0") is None
    assert "2 of 3" in diff(a, a[::-1], "--atol", "1e30")


def test_nans_of_other_bits(diff):
    a, b = np.array([[0x7FC00000], [0x7FC00001]], "u4").view("f4")
    assert diff(a, b).endswith("nan (0x7fc00000) and nan (0x7fc00001)")
    assert diff(a, b, "--rtol", "0") is None


def test_tolerances(diff):
    assert diff([100.0], [101.0], "--rtol", "0.01") is None
    assert diff([101.5], [100.0], "--rtol", "0.01", "--atol", "0.5") is None
    assert diff([101.5], [100.0], "--rtol", "0.01")
    assert diff([0.0], [1e-12], "--rtol", "0.5")
    assert diff(np.uint8([3, 9]), np.uint8([4, 8]), "--atol", "1") is None
    assert "by up to 255" in diff(np.int8([-128]), np.int8([127]), "--atol", "1")
    assert diff([2**62], [2**62 + 1], "--atol", "0.5")
    assert diff([True], [False], "--atol", "5")


def test_strings_times_and_fields(diff):
    assert diff(["a", "b\x1b"], ["a", "bc"], "--atol", "9").endswith(r"'b\x1b' and 'bc'")
    assert diff(np.array(["é"], ">U1"), np.array(["é"], "<U1")) is None
    assert diff(*[np.array(["NaT"], "M8[s]")] * 2) is None
    fields = [("id", "u1"), ("at", "f8", (2,))]
    a, b = np.zeros(40, fields), np.full(40 * 24, 255, "u1").view(np.dtype(fields, align=True))
    b["id"] = b["at"] = 0
    assert diff(a, b) is None
    b["at"][33, 1] = 0.5
    assert diff(a, b) == "x['at']: 1 value differs, by up to 0.5; at [33], 0.0 and 0.5"
    assert diff(a, b, "--atol", "0.5") is None


def test_pairing_by_order(cli):
    data, named = records(*sample().values()), write("npz", sample())
    status, out, _ = cli("diff", "-", named, stdin=data)
    assert (status, b"--ignore-names" in out) == (1, True)
    one = records(sample()["wide"])
    cli("diff", "-", named, "--ignore-names", "--only", "wide", stdin=one).succeeded()
    cli("diff", "-", named, "--ignore-names", stdin=data).succeeded()
    longer = cli("diff", "-", named, "--ignore-names", stdin=data + records(np.ones(1)))
    assert longer.out.startswith("arr_5: only in A\n")


def test_an_error_is_not_a_difference(cli):
    good, bad = write("npz", sample()), write("npz", sample(), "bad")
    damage(bad, sample()["long"])
    np.savez("objects.npz", odd=np.array([{}]))
    cli("diff", good, bad).failed("'long' is damaged")
    cli("diff", good, "objects.npz").failed("pickled")
    cli("diff", good, "missing").failed("No such file")
    cli("diff", "-", "-", stdin=Path(good).read_bytes()).failed("only one")
    cli("diff", good, good, "--rtol", "nan").failed("--rtol")
    cli("diff", good, good, "--only", "x").failed("matches none")


@pytest.mark.parametrize("flags", [["--exclude", "a"], ["--only", "b"], ["--only", "arr_2"]])
def test_choosing_among_pairs_does_not_shift_them(cli, flags):
    tensors = {name: np.array([number]) for number, name in enumerate("abc")}
    named, same = write("npz", tensors), write("npy", tensors)
    cli("diff", named, same, "--ignore-names", *flags).succeeded()
    other = write("npy", {name: array + 1 for name, array in tensors.items()})
    result = cli("diff", named, other, "--ignore-names", *flags)
    assert (result.status, result.out.count("values differ")) == (1, 1 + ("a" in flags))


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3fn"])
def test_small_floats_whose_letter_is_that_of_another_dtype(cli, dtype):
    for path, value in (("a", 1), ("b", 2)):
        at.sync.save(path, {"w": np.array([value]).astype(dtype)})
    assert "by up to 1; at [0], 1.0 and 2.0" in cli("diff", "a", "b").out
    assert cli("diff", "a", "b", "--atol", "0.99").status == 1
    cli("diff", "a", "b", "--atol", "300").succeeded()
