"""Turns the recorded figures into the chart, and the tables of results.md, README and manual.

The figures are plain data, as `Bench.figures` gives them, by suite. `python -m benchmarks.report`
writes the pages again from results.json, and measures nothing.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from .harness import LIMIT, OURS, size_text

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "benchmarks/results.json"
CHART = ROOT / "docs/speed.svg"
DELAY_TARGET_MS = 10


class Job(NamedTuple):
    """A row of the manual: its label, and a pattern for the title of one result of a suite."""

    label: str
    suite: str
    pattern: str
    in_readme: bool = False


JOBS = (
    Job("Load GPT-2's weights (548 MB) from the page cache", "checkpoint", "warm$", in_readme=True),
    Job("Load them from disk", "checkpoint", "cold$"),
    Job("Load them inside a web server at full load", "service", "^GPT-2", in_readme=True),
    Job("Load them over a slow HTTP link", "remote", "^GPT-2"),
    Job("Load them as bfloat16", "model_files", "bfloat16, beside torch"),
    Job("`load_pretrained` of GPT-2, from the page cache", "pretrained", "folder$"),
    Job("`load_pretrained` of GPT-2, from a bucket", "pretrained", "bucket"),
    Job("Load one npy file of 1 GiB from disk", "large_file", "cold$", in_readme=True),
    Job("Load 20,000 small npy files from the page cache", "small_files", "KiB, warm$"),
    Job("Save 1 GiB and sync it", "saving", "durable=True"),
    Job("Pause training to checkpoint GPT-2", "training", "stops its caller"),
    Job("Shuffle rows of 3 KiB from the page cache", "datasets", "x 3 KiB, warm$"),
    Job("Receive arrays of about 300 KB over TCP", "sockets", "about 300 KB", in_readme=True),
    Job("Receive them from a process on the same host", "one_host", "about 300 KB"),
    Job("Store 20,000 rows of 1 KiB durably", "log", ", 1 to a batch", in_readme=True),
)
PANELS = {
    "Reader, against np.load": ("Reader, kept", "Reader, dropped"),
    "load_dict, against safetensors": ("load_dict, kept", "load_dict, dropped"),
    "Sockets, against the fastest peer": ("TCP, kept", "TCP, dropped", "One host"),
    "Writing, against np.save and safetensors": ("Writer", "save"),
}
PEERS_NOTES = (
    (r"The same for (?P<peer>Valkey), (p\d+)", r"One row, until it is acknowledged, \2"),
    (r"(.* while) (?P<peer>dcp\.async_save) writes", r"\1 we write"),
    (r"((?:Latency|Peak memory) .*), with (?P<peer>.*)", r"\1"),
)
"""A pattern for the title of a note that measures a peer, and the title of ours. Less is better."""
FAMILIES = (
    (r"(.*), [\d,]+ of varying length, about (.*)", r"\1, varying lengths", r"\2"),
    (r"(.*), [\d,]+ round trips of (.*)", r"\1, round trips", r"\2"),
    (r"(.*), [\d,]+ x 4 MiB reserved, (?:and )?(.*)", r"\1, `reserve`", r"\2"),
    (r"A ready GPT-2 from (.*): loop delay.*", "Loop delay of `load_pretrained`", r"\1"),
    (r"A ready GPT-2 from (.*)", "`load_pretrained`", r"\1"),
    (r"(?:.*, )?(.*): a bare ASGI app.*", "CPU for a request of 1 KiB in `asgi_app`", r"\1"),
    (r"(.*), (p\d+|warm|cold)", r"\1", r"\2"),
)
"""A pattern for the titles that share a row among the losses, with that row's work and a case."""


class Comparison(NamedTuple):
    work: str
    case: str
    peer: str
    ratio: float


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


def chosen(suites: dict) -> dict[Job, dict]:
    """The result of each job that has been recorded."""
    return {
        job: result
        for job in JOBS
        for suite, result in _results(suites)
        if suite == job.suite and re.search(job.pattern, result["title"])
    }


def hardware(suites: dict) -> str:
    found = {", ".join(suites[job.suite]["machine"].split(", ")[:3]) for job in chosen(suites)}
    return f"Measured on a virtual machine: {'; '.join(sorted(found))}."


def headlines(suites: dict) -> str:
    peers = {job.label: _best_peer(each) for job, each in chosen(suites).items() if job.in_readme}
    rows = ([label, peer, f"{ratio:.2f}"] for label, (peer, ratio) in peers.items())
    return _table(["Work", "Fastest alternative that we tried", "Times as fast"], rows)


def jobs(suites: dict) -> str:
    rows = []
    for job, result in chosen(suites).items():
        peer, ratio = _best_peer(result)
        rows.append([job.label, f"{result['ms'][OURS]['median']:,.0f}", peer, f"{ratio:.2f}"])
    return _table(["Work", "Ours, ms", "Fastest peer", "Ratio"], rows)


def delays(suites: dict) -> str:
    timed = [result for _, result in _results(suites) if result["delay_ms"] is not None]
    timed.sort(key=lambda result: result["delay_ms"])
    middle, worst = timed[len(timed) // 2], timed[-1]
    return (
        f"Over {len(timed)} jobs, the median loop delay is {middle['delay_ms']:.1f} ms."
        f' The longest is {worst["delay_ms"]:.1f} ms, for "{worst["title"]}".'
    )


def noted(suites: dict) -> Iterator[tuple[str, str, float]]:
    """The title, the peer and the ratio of each note that sets us beside a peer."""
    for suite in suites.values():
        values = {note["title"]: note["value"] for note in suite["notes"]}
        for note in suite["notes"]:
            title, value = note["title"], note["value"]
            if title.endswith("a bare ASGI app's CPU over ours"):
                yield title, "a bare ASGI app", value
            elif title.endswith("with the best peer's as target"):
                yield title, "from_pretrained", note["most"] / value
            for pattern, template in PEERS_NOTES:
                if match := re.fullmatch(pattern, title):
                    ours = match.expand(template)
                    yield ours, match["peer"], value / values[ours]


def _work_and_case(title: str) -> tuple[str, str]:
    for pattern, work, case in FAMILIES:
        if match := re.fullmatch(pattern, title):
            return match.expand(work), match.expand(case)
    return title, ""


def _lost(suites: dict) -> Iterator[Comparison]:
    """In a sweep, neighbouring sizes are one case, with the worst of their ratios."""
    for name, column in series(suites).items():
        points = [Comparison(name, size_text(size), *_best_peer(column[size])) for size in column]
        for lost, run in groupby(points, lambda point: point.ratio < 1):
            if lost:
                first, *rest = run
                worst = min([first, *rest], key=lambda point: point.ratio)
                yield worst._replace(case=f"{first.case} to {rest[-1].case}") if rest else worst
    timed = ((result["title"], *_best_peer(result)) for _, result in _results(suites))
    for title, peer, ratio in (*timed, *noted(suites)):
        if ratio < 1:
            yield Comparison(*_work_and_case(title), peer, ratio)


def losses(suites: dict) -> str:
    works: dict[str, list[Comparison]] = {}
    for each in _lost(suites):
        works.setdefault(each.work, []).append(each)
    rows = []
    for work, lost in works.items():
        worst, cases = min(lost, key=lambda each: each.ratio), "; ".join(each.case for each in lost)
        rows.append([f"{work} ({cases})" if cases else work, worst.peer, f"{worst.ratio:.2f}"])
    return _table(["Work", "Peer", "Worst ratio"], rows)


SECTIONS = {
    "README.md": [hardware, headlines],
    "docs/performance.md": [hardware, jobs, delays, losses],
    "benchmarks/results.md": [machines, sweep, comparisons, notes],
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
        re.sub(r", .* about", ", about", result["title"]): _best_peer(result)[1]
        for _, result in _results(suites)
        if "of varying length" in result["title"]
    }
    times = {note["title"]: note["value"] for note in suites["busy_thread"]["notes"]}
    works = [title.removesuffix(": idle") for title in times if title.endswith(": idle")]
    return {
        "Lengths that vary: times as fast as the peer": varying,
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
        measured = [name for name in names if name in columns]
        for name, colour in zip(measured, ("#0b6bcb", "#d9730d", "#2e8b57"), strict=False):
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
    publish(suites)


def publish(suites: dict) -> None:
    for name in SECTIONS:
        (ROOT / name).write_text(page(name, suites), encoding="utf-8")
    draw(suites, CHART)


if __name__ == "__main__":
    publish(recorded())
