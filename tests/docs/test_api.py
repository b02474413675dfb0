from . import api


def test_the_reference_is_current():
    assert api.PAGE.read_text("utf-8") == api.render(), "run: python -m tests.docs.api"
