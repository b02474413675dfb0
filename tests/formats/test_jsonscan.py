import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncio_tensors as at
from asyncio_tensors._core import jsonscan

TEXT = st.text(st.sampled_from('a"\\/\n:,{} é\U0001f525\U0010ffff'), max_size=30)


def scanner(text):
    return jsonscan.JsonScanner(memoryview(text.encode()))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.dictionaries(TEXT, TEXT), st.integers(1, 200), st.booleans(), st.sampled_from([None, 1]))
def test_strings_are_counted_and_read_across_any_window(strings, window, escaped, indent):
    counts = [0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonscan, "_WINDOW", window)
        reading = scanner(json.dumps(strings, ensure_ascii=escaped, indent=indent))
        assert list(reading.strings("key", counts.append)) == list(strings.items())
        reading.end()
    assert counts[-1] == len(strings)


@pytest.mark.parametrize("string", ['"\\x"', '"\\u12"', '"\\u12g4"', '"\n"', '"\\', '"a', "1"])
@pytest.mark.parametrize("after", ["}", ',"c":"d"}'])
def test_a_broken_string_is_refused_in_a_run_and_alone(string, after):
    with pytest.raises(at.FormatError):
        list(scanner('{"a":"b","b":' + string + after).strings("key", int))


def test_nothing_is_decoded_that_is_too_deep_to_show():
    assert scanner("[" * 100 + "]" * 100).value()
    for depth in 101, *range(900, 1001, 5), 100_000:
        with pytest.raises(at.FormatError):
            scanner("[" * depth + "]" * depth).value()
