"""The scale and soak trials fail on what they are meant to find."""

import sys

import pytest

from ..support.children import run_child

if sys.platform != "linux":
    pytest.skip("the trials need Linux", allow_module_level=True)
pytest.importorskip("h5py")
pytest.importorskip("httpx")
pytest.importorskip("trio")

from trials import scale


def test_growth_faster_than_the_job_fails():
    usual = scale.Cost(1.0, 100 << 20)
    assert scale.verdict(usual, scale.Cost(11.0, 1050 << 20)) == []
    assert scale.verdict(usual, scale.Cost(30.0, 1000 << 20)) == ["time grew 30.0 times"]
    assert "memory grew" in scale.verdict(usual, scale.Cost(10.0, 2000 << 20))[0]


@pytest.mark.slow
def test_the_soak_passes_a_clean_job_and_names_each_kind_of_leak():
    code = """
        from contextlib import redirect_stdout
        from trials import jobs, soak

        kept = []

        async def leak(turn):
            kept.append((b"1" * (8 << 20), [[] for _ in range(2000)]))
            for _ in range(3):
                os.open(os.devnull, os.O_RDONLY)
                threading.Thread(target=threading.Event().wait, daemon=True).start()

        jobs.ROWS = (3,)
        for job, patience in (jobs.load_files, 60), (leak, 0):
            with redirect_stdout(io.StringIO()):
                misses = soak.run(0, jobs=[job], patience=patience)
            print([miss.split()[0] for miss in misses])
    """
    assert run_child(code).splitlines() == [
        "[]",
        str(
            [
                "resident_bytes",
                "python_blocks",
                "descriptors",
                "threads",
                "descriptors:",
                "threads:",
            ]
        ),
    ]
