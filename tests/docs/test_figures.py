"""The figures in the docs are those that the benchmarks recorded."""

import re

import pytest

from benchmarks import report
from benchmarks.harness import LIMIT, OURS, Result


@pytest.mark.parametrize("name", report.SECTIONS)
def test_a_page_shows_the_recorded_figures(name):
    assert (report.ROOT / name).read_text(encoding="utf-8") == report.page(name, report.recorded())


def test_the_chart_shows_the_recorded_figures():
    chart, columns = report.CHART.read_text(encoding="utf-8"), report.series(report.recorded())
    assert len(columns) >= 8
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


def race(title, ratio, point=None):
    return Result(title, {OURS: [1], "peer": [ratio]}, point=point).figures()


def rows_of(table):
    return table.splitlines()[2:]


def test_each_job_is_one_result_of_its_suite():
    suites = report.recorded()
    for job in report.JOBS:
        if job.suite in suites:
            titles = [result["title"] for result in suites[job.suite]["results"]]
            assert sum(bool(re.search(job.pattern, title)) for title in titles) == 1, job
    assert len(rows_of(report.headlines(suites))) == 5


def test_losses_are_grouped_by_work():
    ratios = {1024: 0.9, 2048: 0.5, 4096: 0.8, 8192: 1, 16384: 0.7}
    results = [race("", ratio, ("Writer", size)) for size, ratio in ratios.items()]
    results += [race(f"TCP, 9 of varying length, about {n} KB", n / 10) for n in (3, 6, 12)]
    results += [race("Won", 1.01), race("Lost", 0.99)]
    assert rows_of(report.losses({"suite": {"results": results, "notes": []}})) == [
        "| Writer (1 KiB to 4 KiB; 16 KiB) | peer | 0.50 |",
        "| TCP, varying lengths (3 KB; 6 KB) | peer | 0.30 |",
        "| Lost | peer | 0.99 |",
    ]


def test_a_note_that_a_peer_wins_is_a_loss():
    notes = [
        {"title": "One row, until it is acknowledged, p50", "value": 4},
        {"title": "The same for Valkey, p50", "value": 1},
        {
            "title": "A ready GPT-2 from a folder: loop delay, with the best peer's as target",
            "value": 10,
            "most": 5,
        },
    ]
    assert rows_of(report.losses({"suite": {"results": [], "notes": notes}})) == [
        "| One row, until it is acknowledged (p50) | Valkey | 0.25 |",
        "| Loop delay of `load_pretrained` (a folder) | from_pretrained | 0.50 |",
    ]


def test_the_recorded_notes_about_peers_are_found():
    peers = " ".join(peer for _, peer, _ in report.noted(report.recorded()))
    for peer in ("Valkey", "dcp.async_save", "a synced file", "np.load", "a bare ASGI app"):
        assert peer in peers


def test_the_performance_page_stays_short():
    assert len(report.page("docs/performance.md", report.recorded()).split()) < 1500
