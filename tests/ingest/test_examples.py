import pytest

from ..support.children import ROOT, python


def output_of(name):
    result = python(ROOT / "examples" / name, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_the_service():
    for module in ("fastapi", "uvicorn", "httpx"):
        pytest.importorskip(module)
    output = output_of("ingest_service.py")
    assert "400 tensor 'embedding' is float32 (10, 64)" in output
    assert "200 rows are stored" in output


def test_batched_inference():
    assert "100 requests were answered" in output_of("batched_inference.py")
