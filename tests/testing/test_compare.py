import re

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors.testing import assert_close

INTEGERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "int4", "uint4"]
FLOATS = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


def complaint(actual, expected, **options):
    with pytest.raises(AssertionError) as caught:
        assert_close(actual, expected, **options)
    return str(caught.value)


def passes(check, *args, **options):
    try:
        check(*args, **options)
    except AssertionError:
        return False
    return True


def test_a_failure_names_the_tensor_the_count_and_the_worst_element():
    expected = np.zeros((500, 400), "f4")
    actual = expected.copy()
    actual[0, 1], actual[250, 7], actual[499, 399] = 0.5, -3.25, 1
    assert complaint({"layers": [actual]}, {"layers": [expected]}) == (
        "actual['layers'][0]: 3 of 200,000 float32 elements differ; "
        "the worst, at [250, 7], is -3.25, expected 0.0 (rtol=1.3e-06, atol=1e-05)"
    )


def test_the_worst_element_is_one_that_is_out_of_tolerance():
    actual, expected = np.array([1e9 + 5, 0.5]), np.array([1e9, 0])
    assert "1 of 2 float64 elements differ; the worst, at [1]" in complaint(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (np.ones(3, "f8"), np.ones(3, "f4"), "the dtype is float64, expected float32"),
        (np.ones(3, "bfloat16"), np.ones(3, "f2"), "the dtype is bfloat16, expected float16"),
        (np.ones(3, "u1"), np.ones(3, "?"), "the dtype is uint8, expected bool"),
        (np.ones(3), np.ones((1, 3)), "the shape is (3,), expected (1, 3)"),
        (np.ones(3), 1.0, "the shape is (3,), expected ()"),
        (np.ones((0, 2)), np.ones((0, 3)), "the shape is (0, 2), expected (0, 3)"),
        ([np.ones(1)], [np.ones(1)] * 2, "the count is 1, expected 2"),
        ({"a": 1}, {"a": 1, "b": 2}, "missing 'b'"),
        ({"a": 1, "\x1b": 2}, {"a": 1}, "unexpected '\\x1b'"),
        (np.ones(2), [1.0, 1.0], "found an array, expected a list"),
        ([], {}, "found a list, expected a mapping"),
        (None, np.ones(1), "found None, expected an array"),
        (("a", np.ones(1)), ("b", np.ones(1)), "found 'a', expected 'b'"),
    ],
)
def test_the_structure_must_match(actual, expected, message):
    assert message in complaint(actual, expected)
    assert_close(actual, actual)


def test_strides_byte_order_and_the_order_of_keys_do_not_matter():
    array = np.arange(24, dtype="<f4").reshape(4, 6)
    assert_close({"a": array, "b": (array,)}, {"b": [array.astype(">f4")], "a": array.T.copy().T})
    assert "at [0, 1], is 1.0, expected 6.0" in complaint(array[:2, :2], array[:2, :2].T)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_whatever_the_tolerance(dtype):
    least, most = (int(getattr(ml_dtypes.iinfo(dtype), end)) for end in ("min", "max"))
    expected = np.array([most, most], dtype)
    assert_close(expected.copy(), expected)
    message = complaint(np.array([most - 1, least], dtype), expected, rtol=1, atol=9)
    assert message.endswith(
        f"2 of 2 {expected.dtype} elements differ; the worst, at [1], is {least}, expected {most}"
    )


def test_bools_compare_by_truth():
    twos = np.array([0, 2, 255], "u1").view("?")
    assert_close(twos, np.array([False, True, True]))
    assert "at [1], is True, expected False" in complaint(twos, np.array([False, False, True]))


@pytest.mark.parametrize("dtype", [*FLOATS, "float8_e5m2", "longdouble"])
def test_nan_and_infinity(dtype):
    def one(value):
        return np.array([1, value], dtype)

    assert "equal_nan=True" in complaint(one(np.nan), one(np.nan))
    assert_close(one(np.nan), one(np.nan), equal_nan=True)
    assert_close(one(np.inf), one(np.inf))
    assert_close(one(0.0), one(-0.0))
    for actual, expected in [(np.nan, 1), (1, np.nan), (1, np.inf), (np.inf, 1), (np.inf, -np.inf)]:
        assert "at [1]" in complaint(one(actual), one(expected), rtol=1, equal_nan=True)


def test_a_nan_is_the_worst_element():
    assert "at [1], is nan" in complaint(np.array([1e300, np.nan]), np.zeros(2))


def test_the_largest_floats_do_not_overflow_into_a_pass():
    most = np.finfo("f8").max
    assert "1 of 1" in complaint(np.array(most), np.array(-most))
    assert "1 of 1" in complaint(np.array(0j), np.array(complex(most, most)))


def test_floats_narrower_than_16_bits_are_exact():
    actual, expected = (np.array([value], "float8_e4m3fn") for value in (0.001953125, 0))
    assert "is 0.001953125, expected 0.0 (rtol=0, atol=0)" in complaint(actual, expected)


def test_each_tolerance_can_be_given_alone():
    actual, expected = np.float32(101), np.float32(100)
    assert_close(actual, expected, rtol=0.01)
    assert_close(actual, expected, atol=1)
    assert "(rtol=1.3e-06, atol=0.9)" in complaint(actual, expected, atol=0.9)
    assert "(rtol=0, atol=0)" in complaint(np.float32(1e-9), np.float32(0), rtol=0, atol=0)
    for bad in (-1, np.nan):
        with pytest.raises(ValueError, match="rtol must be at least 0"):
            assert_close(actual, actual, rtol=bad)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_default_tolerances_are_torchs(dtype):
    torch = pytest.importorskip("torch")
    verdicts = set()
    for size in (0, 1, 1000):
        for gap in np.geomspace(1.1e-8, 110, 61):  # torch rounds the limits, so none is hit
            pair = [torch.tensor([x], dtype=getattr(torch, dtype)) for x in (size + gap, size)]
            verdict = passes(torch.testing.assert_close, *pair)
            assert passes(assert_close, *pair) == verdict, pair
            verdicts.add(verdict)
    assert verdicts == {True, False}


def test_records_strings_and_dates():
    expected = np.zeros(2, [("x", "f4", 2), ("name", "U3"), ("when", "M8[D]")])
    actual = expected.copy()
    actual["x"] += 1e-6
    assert_close(actual, expected)
    actual[1] = ((0, 1), "a\n", "NaT")
    assert re.findall(r"actual\['(\w+)'\].* is (.*), expected", complaint(actual, expected)) == [
        ("x", "1.0"),
        ("name", "'a\\n'"),
        ("when", "NaT"),
    ]
    assert_close(actual, actual, equal_nan=True)


def test_every_tensor_that_differs_is_counted():
    lines = complaint(list(range(1, 51)), [0] * 50).splitlines()
    assert (len(lines), lines[-1]) == (21, "and 30 more")


@pytest.mark.parametrize("bad", [np.ma.masked_all(2), np.array([None]), object(), iter([1])])
def test_what_is_no_tensor_is_refused(bad):
    with pytest.raises(TypeError, match="actual"):
        assert_close(bad, bad)


@pytest.mark.anyio
async def test_arrays_on_a_device(tensor_device):
    array = np.arange(12, dtype="f4").reshape(3, 4)
    there = await at.to_device(array, tensor_device)
    assert_close(there[:, ::2], array[:, ::2])
    assert "12 of 12" in complaint(array + 1, there)


@pytest.mark.parametrize("dtype", [name for name in dir(ml_dtypes) if name.startswith("float")])
def test_the_tolerance_is_not_rounded_to_a_small_float(dtype):
    one, two = np.array([[1], [2]]).astype(dtype)
    assert not passes(assert_close, one, two, rtol=0, atol=0.99)
    assert passes(assert_close, one, two, rtol=0, atol=300)


def test_a_python_number_takes_the_others_dtype():
    for actual, expected in [
        (np.float32(0.1), 0.1),
        (3, np.uint8(3)),
        (np.float16(2), 2),
        (1, 1.0),
    ]:
        assert_close(actual, expected)
        assert_close(expected, actual)
    for actual, expected in [(np.float32(0.5), 0.6), (np.int8(1), 1.5), (np.uint8(0), 256)]:
        with pytest.raises(AssertionError):
            assert_close(actual, expected)


def ragged(*rows):
    return at.Ragged(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))


ROWS = ragged(np.ones(2), np.ones(0), np.arange(3.0))
WORDS = np.array(["cat", "名"], "T")


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (ROWS[:2], ROWS, "the count of rows is 2, expected 3"),
        (
            at.Ragged(ROWS.values, [0, 1, 2, 5]),
            ROWS,
            "2 of 3 rows differ in length; the first, at [0], has 1, expected 2",
        ),
        (ragged(np.ones(2), np.ones(0), np.float64([7, 1, 2])), ROWS, "at [2, 0], is 7.0"),
        (ragged(np.eye(2), np.eye(2))[1:], ragged(np.tri(2)), "at [0, 1, 0], is 0.0"),
        (at.Ragged(ROWS.values.astype("f4"), ROWS.offsets), ROWS, "the dtype is float32"),
        (ROWS, [np.ones(2), np.ones(0), np.ones(3)], "actual[2]: 2 of 3"),
        (ROWS, ROWS.values, "found a Ragged, expected an array"),
        (
            WORDS,
            np.array(["cat", "x"], "T"),
            "1 of 2 text elements differ; the worst, at [1], is '名'",
        ),
        (np.array(["a\0b"], "T"), np.array(["a\0c"], "T"), r"is 'a\x00b', expected 'a\x00c'"),
        (WORDS, ["cat", "x"], "actual[1]: found '名', expected 'x'"),
        (WORDS, np.ones(2), "the dtype is StringDType(), expected float64"),
        (at.Message({}, {"k": "a"}), at.Message({}, {"k": "b"}), "actual.metadata['k']: found 'a'"),
        (b"a", b"b", "found b'a', expected b'b'"),
        (1 << 100, (1 << 100) + 1, f"found {1 << 100}"),
    ],
)
def test_ragged_rows_text_messages_and_states(actual, expected, message):
    assert message in complaint(actual, expected)
    assert_close(actual, actual)


@pytest.mark.parametrize("form", [str, str.encode, np.array, lambda text: np.array(text, "T")])
@pytest.mark.parametrize("filler", ["x", "\U000e0001"])
def test_long_strings_are_shown_where_they_differ(form, filler):
    one, other = (form(filler * 500 + middle + "y" * 500) for middle in "AB")
    assert re.search(r"\[\d+:\] b?'.*A.*, expected \[\d+:\] b?'.*B", complaint(one, other))


def test_a_long_string_that_ends_early():
    assert complaint("x" * 500, "x" * 501).endswith(f"'{'x' * 20}', expected [480:] '{'x' * 21}'")


@pytest.mark.anyio
async def test_what_was_received_equals_what_was_sent(tensor_device, tmp_path):
    sent = {"rows": list(ROWS), "slice": ROWS[1:], "words": WORDS.tolist(), "word": "one"}
    async with at.open_writer(tmp_path / "feed") as writer:
        await writer.send(sent, metadata={"k": "v"})
    async with at.open_reader(tmp_path / "feed", device=tensor_device) as reader:
        message = await reader.receive()
    assert_close(message, sent)
    assert_close(at.Message(sent, {"k": "v"}), message)
    assert complaint(sent, message) == "actual.metadata: missing 'k'"
    assert_close(message, at.Message(sent, {"k": "v"}))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "int64", "bool"])
def test_sparse_tensors_compare_by_value(dtype):
    torch = pytest.importorskip("torch")

    def layouts(dense):
        compressed = [dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 2))]
        return [dense, dense.to_sparse(), dense.to_sparse(1), *compressed]

    one = torch.eye(4).to(getattr(torch, dtype))
    other = one.clone()
    other[3, 1] = 1
    for actual in layouts(one):
        for same, different in zip(layouts(one), layouts(other), strict=True):
            assert_close(actual, same)
            assert f"1 of 16 {dtype} elements differ; the worst, at [3, 1]" in complaint(
                actual, different
            )
        assert "the shape is (4, 4), expected (2, 4)" in complaint(actual, one[:2].to_sparse())
        assert "the dtype is" in complaint(actual, torch.eye(4).double().to_sparse())


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_are_not_made_dense():
    torch = pytest.importorskip("torch")

    def vast(columns, values):
        indices = torch.tensor([[5] * len(columns), columns], dtype=torch.int64)
        return torch.sparse_coo_tensor(indices, values, (10**9, 10**9), check_invariants=True)

    assert_close(vast([7, 7, 9], [1.0, 2.0, 0.0]), vast([7], [3.0]))
    assert_close(vast([], []), vast([1], [0.0]))
    assert "at [5, 7], is 0.0, expected 3.0" in complaint(vast([], []), vast([7], [3.0]))
    assert_close(torch.tensor(2.0).to_sparse(), 2.0)


def test_lazy_views_and_packed_floats_of_torch():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([1 + 2j], requires_grad=True)
    assert_close([tensor.conj(), tensor.conj().imag], [np.complex64([1 - 2j]), np.float32([-2])])
    assert "1 of 1" in complaint(tensor.conj(), tensor)
    if hasattr(torch, "float4_e2m1fn_x2"):
        one, other = torch.tensor([[1], [2]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        assert_close(one, one)
        assert "1 of 1" in complaint(one, other)
