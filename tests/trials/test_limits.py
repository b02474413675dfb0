import sys

import pytest

if sys.platform != "linux":
    pytest.skip("the trials need Linux", allow_module_level=True)
pytest.importorskip("h5py")

from trials import hostile, limits


def test_a_case_fails_by_its_outcome_or_its_time():
    case = hostile.Case("case", "ZeroDivisionError", lambda path: lambda: 1 / 0, 0)
    assert limits.attempt(case, timed=False) is None
    assert "took" in limits.attempt(case, timed=True)
    assert "found no error" in limits.attempt(case._replace(prepare=lambda path: int), timed=False)
