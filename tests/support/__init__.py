import pytest

pytest.register_assert_rewrite("tests.support.arrays", "tests.support.children")
