"""Turns a run's figures into the tables and the chart of the README and the performance page.

The figures are plain data, as `Bench.figures` gives them, by suite.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .harness import LIMIT, OURS

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "benchmarks/results.json"
CHART = ROOT / "docs/speed.svg"
DELAY_TARGET_MS = 10

CHARTED = "GPT-2 checkpoint, 548 MB, warm"
HEADLINES = (
    CHARTED,
    "One npy file of 1 GiB, warm",
    "20,000 npy files of 4 KiB, warm",
    "200,000 records of 1 KiB, one by one",
    "50,000 records of 1 KiB over TCP",
    "Shuffled batches of 256 x 3 KiB, cold",
)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _marked(text: str, *, missed: bool) -> str:
    return f"**{text}**" if missed else text


def _results(suites: dict) -> Iterator[tuple[str, dict]]:
    return ((name, result) for name, suite in suites.items() for result in suite["results"])


def _medians(result: dict, *, limits: bool) -> dict[str, float]:
    return {
        name.removeprefix(LIMIT): times["median"]
        for name, times in result["ms"].items()
        if name != OURS and name.startswith(LIMIT) == limits
    }


def _best_peer(result: dict) -> tuple[str, float]:
    """Its name, and its time over ours."""
    peers = _medians(result, limits=False)
    name = min(peers, key=peers.get)
    return name, peers[name] / result["ms"][OURS]["median"]


def _row(suite: str, result: dict) -> list[str]:
    ours, target, delay = result["ms"][OURS], result["target"], result["delay_ms"]
    peer, ratio = _best_peer(result)
    limit = min(_medians(result, limits=True).values(), default=None)
    return [
        f"`{suite}`",
        result["title"],
        f"{ours['median']:,.0f} ({ours['least']:,.0f} to {ours['most']:,.0f})",
        f"{peer}, {result['ms'][peer]['median']:,.0f}",
        _marked(f"{ratio:.2f}", missed=ratio < (target or 0)),
        f"{target or ''}",
        "" if limit is None else f"{limit:,.0f}",
        "" if delay is None else _marked(f"{delay:.1f}", missed=delay >= DELAY_TARGET_MS),
    ]


def comparisons(suites: dict) -> str:
    header = "Suite", "Work", "Ours, ms", "Best peer, ms", "Ratio", "Target", "Limit, ms"
    return _table([*header, "Loop delay, ms"], (_row(*each) for each in _results(suites)))


def notes(suites: dict) -> str:
    rows = []
    for name, suite in suites.items():
        for note in suite["notes"]:
            value, unit, most = note["value"], note["unit"], note["most"]
            result = _marked(f"{value:.3g}{unit}", missed=most is not None and value > most)
            target = "" if most is None else f"at most {most:g}{unit}"
            rows.append([f"`{name}`", note["title"], result, target])
    return _table(["Suite", "Measure", "Result", "Target"], rows)


def machines(suites: dict) -> str:
    users: dict[str, list[str]] = {}
    for name, suite in suites.items():
        users.setdefault(suite["machine"], []).append(f"`{name}`")
    return "\n".join(
        f"- {'All suites' if len(users) == 1 else ', '.join(names)}: {machine}."
        for machine, names in users.items()
    )


def headlines(suites: dict) -> str:
    results = {result["title"]: result for _, result in _results(suites)}
    rows = []
    for title in HEADLINES:
        peer, ratio = _best_peer(results[title])
        delay = results[title]["delay_ms"]
        rows.append([title, peer, f"{ratio:.1f}", f"{delay:.0f} ms"])
    return _table(["Work", "Best other way", "Times as fast", "Worst loop delay"], rows)


SECTIONS = {
    "README.md": [headlines],
    "docs/performance.md": [machines, comparisons, notes],
}


def page(name: str, suites: dict) -> str:
    """The page's text, with each generated section made anew between its two comments."""
    text = (ROOT / name).read_text(encoding="utf-8")
    for section in SECTIONS[name]:
        begin, end = f"<!-- {section.__name__} -->", f"<!-- /{section.__name__} -->"
        before, _, after = re.split(f"{begin}|{end}", text)
        text = f"{before}{begin}\n{section(suites)}\n{end}{after}"
    return text


def draw(suites: dict, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    result = next(result for _, result in _results(suites) if result["title"] == CHARTED)
    times = {OURS: result["ms"][OURS]["median"], **_medians(result, limits=False)}
    names = sorted(times, key=times.get, reverse=True)
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    colours = ["#0b6bcb" if name == OURS else "#b4bcc4" for name in names]
    bars = axes.barh(names, [times[name] for name in names], color=colours)
    axes.bar_label(bars, fmt="{:,.0f} ms", padding=4)
    axes.set(title=f"{CHARTED}: time to load", xticks=[], xmargin=0.12)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(length=0)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def recorded() -> dict:
    return json.loads(RECORD.read_text(encoding="utf-8"))


def record(suites: dict) -> None:
    """Keep these suites' figures in place of their last, and rewrite all that shows them."""
    suites = recorded() | suites
    RECORD.write_text(json.dumps(suites, indent=1) + "\n", encoding="utf-8")
    for name in SECTIONS:
        (ROOT / name).write_text(page(name, suites), encoding="utf-8")
    draw(suites, CHART)
