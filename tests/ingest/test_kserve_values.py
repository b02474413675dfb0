import json

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors.ingest._http.kserve import RequestScanner, from_json


def decoded(text, shape):
    scanner = RequestScanner(memoryview(text.encode()), at.Limits())
    runs = scanner.data()
    scanner.end()
    return runs, from_json("x", runs, np.dtype("i4"), shape)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("shape", [(20_000, 1), (3000, 2, 3), (3, 0), (2, 20_000)])
def test_rows_of_any_length_are_kept_as_few_runs(shape, indent):
    array = np.arange(np.prod(shape)).reshape(shape)
    runs, found = decoded(text := json.dumps(array.tolist(), indent=indent), shape)
    assert np.array_equal(found, array)
    assert len(runs) <= 1 + len(text) // 30_000


@pytest.mark.parametrize("text", ["[[1],[2],]", "[[1,],[2]]", "[[1][2]]", "[[1],,[2]]", "[[,1],2]"])
def test_rows_that_are_not_json_are_refused(text):
    with pytest.raises(at.FormatError):
        decoded(text, (2,))
