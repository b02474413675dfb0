"""The figures in the docs are those that the benchmarks recorded."""

import pytest

from benchmarks import report
from benchmarks.harness import LIMIT, OURS, Result


@pytest.mark.parametrize("name", report.SECTIONS)
def test_a_page_shows_the_recorded_figures(name):
    assert (report.ROOT / name).read_text(encoding="utf-8") == report.page(name, report.recorded())


def test_the_chart_shows_the_recorded_figures():
    chart, columns = report.CHART.read_text(encoding="utf-8"), report.series(report.recorded())
    assert len(columns) == 8
    for name, column in columns.items():
        assert f">{report.chart_label(name, column)}<" in chart
    for lengths in report.bars(report.recorded()).values():
        assert len(lengths) >= 6
        for label, length in lengths.items():
            assert f">{label}<" in chart
            assert f">{length:.2f}<" in chart


def test_a_row_says_so_if_no_peer_is_installed():
    figures = Result("Work", {OURS: [0.1]}, target=3, delays=[]).figures()
    assert "| none installed |" in report.comparisons({"suite": {"results": [figures]}})


def test_a_ratio_is_against_the_best_peer_and_a_miss_is_bold():
    seconds = {OURS: [0.1, 0.2, 0.4], "slow": [2], "fast": [0.5], LIMIT + "bare": [0.05]}
    figures = Result("Work", seconds, target=3, delays=[0.002]).figures()
    row = report.comparisons({"suite": {"results": [figures]}}).splitlines()[-1]
    assert row == "| `suite` | Work | 200 (100 to 400) | fast, 500 | **2.50** | 3 | 50 | 2.0 |"
