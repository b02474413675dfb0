"""Turns a run's figures into the tables and the chart of the README and the performance page.

The figures are plain data, as `Bench.figures` gives them, by suite.
"""

import json
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .harness import LIMIT, OURS, size_text

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "benchmarks/results.json"
CHART = ROOT / "docs/speed.svg"
DELAY_TARGET_MS = 10


HEADLINES = (
    "GPT-2 checkpoint, 548 MB, warm",
    "GPT-2 checkpoint, inside a saturated uvicorn",
    "One npy file of 1 GiB, warm",
    "20,000 npy files of 4 KiB, warm",
)
"""The README adds the worst size of each sweep, and every other row that we lose."""
PANELS = {
    "Reader, against np.load": ("Reader, kept", "Reader, dropped"),
    "load_dict, against safetensors": ("load_dict, kept", "load_dict, dropped"),
    "TCP, against ZeroMQ or Flight": ("TCP, kept", "TCP, dropped"),
    "Writing, against np.save and safetensors": ("Writer", "save"),
}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _marked(text: str, *, missed: bool) -> str:
    return f"**{text}**" if missed else text


def _results(suites: dict, *, swept: bool = False) -> Iterator[tuple[str, dict]]:
    for name, suite in suites.items():
        yield from ((name, each) for each in suite["results"] if ("point" in each) == swept)


def series(suites: dict) -> dict[str, dict[int, dict]]:
    """The results of the sweeps, by their series and tensor size."""
    found: dict[str, dict[int, dict]] = {}
    for _, result in _results(suites, swept=True):
        found.setdefault(result["point"][0], {})[result["point"][1]] = result
    return found


def _medians(result: dict, *, limits: bool) -> dict[str, float]:
    return {
        name.removeprefix(LIMIT): times["median"]
        for name, times in result["ms"].items()
        if name != OURS and name.startswith(LIMIT) == limits
    }


def _best_peer(result: dict) -> tuple[str, float]:
    """Its name, and its time over ours."""
    peers = _medians(result, limits=False)
    if not peers:
        return "none installed", math.nan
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
        f"{peer}, {result['ms'][peer]['median']:,.0f}" if peer in result["ms"] else peer,
        _marked(f"{ratio:.2f}", missed=ratio < (target or 0)),
        f"{target or ''}",
        "" if limit is None else f"{limit:,.0f}",
        "" if delay is None else _marked(f"{delay:.1f}", missed=delay >= DELAY_TARGET_MS),
    ]


def comparisons(suites: dict) -> str:
    header = "Suite", "Work", "Ours, ms", "Best peer, ms", "Ratio", "Target", "Limit, ms"
    return _table([*header, "Loop delay, ms"], (_row(*each) for each in _results(suites)))


def sweep(suites: dict) -> str:
    def cell(result: dict | None) -> str:
        if result is None:
            return ""
        ratio = _best_peer(result)[1]
        return _marked(f"{ratio:.2f}", missed=ratio < (result["target"] or 0))

    columns = series(suites)
    sizes = sorted({size for column in columns.values() for size in column})
    rows = (
        [size_text(size), *(cell(each.get(size)) for each in columns.values())] for size in sizes
    )
    return _table(["Tensor size", *columns], rows)


def notes(suites: dict) -> str:
    rows = []
    for name, suite in suites.items():
        for note in suite["notes"]:
            value, unit, most = note["value"], note["unit"], note["most"]
            least = note.get("least")
            missed = (most is not None and value > most) or (least is not None and value < least)
            result = _marked(f"{value:.3g}{unit}", missed=missed)
            target = "" if most is None else f"at most {most:g}{unit}"
            target = target if least is None else f"at least {least:g}{unit}"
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
    def ratio(result: dict) -> float:
        return _best_peer(result)[1]

    results = {result["title"]: result for _, result in _results(suites)}
    shown = [results[title] for title in HEADLINES]
    shown += [each for each in results.values() if ratio(each) < 1 and each not in shown]
    rows = [[each["title"], _best_peer(each)[0], f"{ratio(each):.2f}"] for each in shown]
    for name, column in series(suites).items():
        size = min(column, key=lambda size: ratio(column[size]))
        peer, worst = _best_peer(column[size])
        median = statistics.median(map(ratio, column.values()))
        rows.append(
            [
                f"{name}: median of all sizes; worst",
                peer,
                f"{median:.2f}; {worst:.2f} at {size_text(size)}",
            ]
        )
    return _table(["Work", "Best other way", "Times as fast"], rows)


SECTIONS = {
    "README.md": [headlines],
    "docs/performance.md": [machines, sweep, comparisons, notes],
}


def page(name: str, suites: dict) -> str:
    """The page's text, with each generated section made anew between its two comments."""
    text = (ROOT / name).read_text(encoding="utf-8")
    for section in SECTIONS[name]:
        begin, end = f"<!-- {section.__name__} -->", f"<!-- /{section.__name__} -->"
        before, _, after = re.split(f"{begin}|{end}", text)
        text = f"{before}{begin}\n{section(suites)}\n{end}{after}"
    return text


def chart_label(name: str, column: dict[int, dict]) -> str:
    return f"{name} (at worst {min(_best_peer(each)[1] for each in column.values()):.2f})"


def bars(suites: dict) -> dict[str, dict[str, float]]:
    """The chart's last panels: by title, each bar's label and length."""
    varying = {
        re.sub(r", dropped, .* about", ", about", result["title"]): _best_peer(result)[1]
        for _, result in _results(suites)
        if "of varying length" in result["title"]
    }
    times = {note["title"]: note["value"] for note in suites["busy_thread"]["notes"]}
    works = [title.removesuffix(": idle") for title in times if title.endswith(": idle")]
    return {
        "Lengths that vary, against np.load and ZeroMQ": varying,
        "Beside a busy thread: time over idle; less is better": {
            work: times[f"{work}: beside a busy thread"] / times[f"{work}: idle"] for work in works
        },
    }


def draw(suites: dict, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    columns = series(suites)
    figure = Figure(figsize=(9, 8), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=(7, 3))
    above.suptitle("Times as fast as the peer, by tensor size; below the line, we lose")
    grid = above.subplots(2, 2, sharex=True, sharey=True)
    for axes, (title, names) in zip(grid.flat, PANELS.items(), strict=True):
        axes.axhline(1, color="#444", linewidth=1)
        for name, colour in zip(names, ("#0b6bcb", "#d9730d"), strict=True):
            ratios = [_best_peer(each)[1] for each in columns[name].values()]
            label = chart_label(name, columns[name])
            axes.loglog(list(columns[name]), ratios, "o-", color=colour, markersize=3, label=label)
        sizes, steps = [16**power for power in range(2, 8)], [0.5, 1, 2, 4, 8, 16, 32]
        axes.set_xticks(sizes, map(size_text, sizes), fontsize=8)
        axes.set_yticks(steps, map(str, steps))
        axes.minorticks_off()
        axes.set_title(title, fontsize=10)
        axes.legend(frameon=False, fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    for panel, (title, lengths) in zip(below.subfigures(1, 2), bars(suites).items(), strict=True):
        panel.suptitle(title, fontsize=10)
        axes = panel.subplots()
        drawn = axes.barh(list(lengths), list(lengths.values()), color="#0b6bcb")
        axes.bar_label(drawn, fmt="%.2f", fontsize=8, padding=2)
        axes.axvline(1, color="#444", linewidth=1)
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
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
