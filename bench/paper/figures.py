"""The plots of `bench paper`. A system has one colour in all of them."""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nebulasd.bench.common.report import Row, canvas
from nebulasd.bench.paper.published import NOTE, PREFIX
from nebulasd.scheduler.messages import STAGES
from nebulasd.scheduler.records.stats import Record
from nebulasd.scheduler.records.trace import TRACKS, path, spans

COLOURS = {
    **dict.fromkeys(("colocated", "colocated-best"), "tab:blue"),
    **dict.fromkeys(("paired", "paired-best", "simulated"), "tab:orange"),
    **dict.fromkeys(("retain", "dedicated-best"), "tab:green"),
    **dict(evict="tab:red", ideal="tab:pink", shared="tab:purple", plain="tab:gray"),
}
STAR: dict[str, Any] = dict(marker="*", s=90, edgecolor="black", linewidth=0.6, zorder=3)
SPAN_COLOURS = dict(draft="tab:orange", target="tab:blue", fetch="tab:green", export="tab:red")
SPAN_COLOURS |= dict(FILLING="#b5dfb0", READY="#e4e4e4", COMPUTING="#9a9a9a", EXPORTING="#f3b3b0")


def _known(rows: list[Row], ys: list[str]) -> list[str]:
    return [y for y in ys if any(row[y] is not None for row in rows)]


def _look(system: str) -> dict[str, Any]:
    hatch = "///" if system.endswith("-best") else None
    return dict(color=COLOURS.get(system, "black"), hatch=hatch, edgecolor="white", label=system)


def _legend(figure: Any, place: str = "outside right center", columns: int = 1) -> None:
    handles = {label: h for axes in figure.axes for h, label in zip(*axes.get_legend_handles_labels())}
    figure.legend(handles.values(), handles, loc=place, ncols=columns, fontsize=9)


def _starred(title: str) -> str:
    return title.replace(NOTE, NOTE.replace("in parentheses", "stars"))


def bars(out: Path | None, name: str, rows: list[Row], ys: list[str], title: str) -> None:
    """A panel for each metric, and a bar for each system."""
    ys = _known(rows, ys)
    for figure in canvas(out, name, _starred(title), (2 + 2.4 * len(ys), 1.4 + 0.3 * len(rows))):
        for axes, y in zip(figure.subplots(1, len(ys), sharey=True, squeeze=False)[0], ys):
            for i, row in enumerate(rows):
                if row[y] is not None:
                    text = f"{row[y]:,.0f}" if row[y] >= 10 else f"{row[y]:.2f}"
                    axes.bar_label(
                        axes.barh(i, row[y], **_look(row["system"])), [text], padding=2, fontsize=8
                    )
                if PREFIX + y in row:
                    axes.scatter(row[PREFIX + y], i, color="white", **STAR)
            axes.set(xlabel=y, yticks=range(len(rows)), yticklabels=[row["system"] for row in rows])
            axes.set_ylim(len(rows) - 0.5, -0.5)
            axes.margins(x=0.25)


def panels(
    out: Path | None, name: str, rows: list[Row], x: str, ys: list[str], title: str, logx: bool = False
) -> None:
    """A panel for each metric, and a series for each system: lines over a numeric `x`, else bars."""
    ys = _known(rows, ys)
    across, down = min(2, len(ys)), math.ceil(len(ys) / 2)
    systems, ticks = (list(dict.fromkeys(row[key] for row in rows)) for key in ("system", x))
    for figure in canvas(out, name, _starred(title), (5 + 3 * across, 0.6 + 3.3 * down)):
        for panel, y in enumerate(ys):
            axes = figure.add_subplot(down, across, panel + 1, xlabel=x, ylabel=y)
            for i, system in enumerate(systems):
                series = [(row[x], row[y]) for row in rows if row["system"] == system and row[y] is not None]
                theirs = {
                    row[x]: row[PREFIX + y] for row in rows if row["system"] == system and PREFIX + y in row
                }
                width = 0.85 / len(systems)
                for tick, value in theirs.items():
                    place = ticks.index(tick) - 0.425 + (i + 0.5) * width if isinstance(tick, str) else tick
                    axes.scatter(place, value, color=_look(system)["color"], **STAR)
                if series and isinstance(ticks[0], str):
                    places = [ticks.index(tick) - 0.425 + (i + 0.5) * width for tick, _ in series]
                    axes.bar(places, [value for _, value in series], width, **_look(system))
                elif series:
                    dashes = "--" if system.endswith("-best") or system not in COLOURS else "-"
                    look = dict(color=_look(system)["color"], marker="os^vD<>x+*"[i % 10], fillstyle="none")
                    axes.plot(*zip(*series), dashes, **look, label=system)
            values = [row[y] for row in rows if row[y] is not None]
            wide = logx and y.endswith("_per_s") and 0 < 12 * min(values) < max(values)
            axes.set(xscale="log" if logx else "linear", yscale="log" if wide else "linear")
            axes.set_ylim(bottom=None if wide else 0)
            axes.set_xticks(range(len(ticks)) if isinstance(ticks[0], str) else ticks, map(str, ticks))
            axes.set_xticks([], minor=True)
            axes.grid(alpha=0.3)
            axes.set_axisbelow(True)
        _legend(figure)


def loads(out: Path | None, name: str, rows: list[Row], title: str) -> None:
    """A panel for each number of GPUs, as in the paper's figure 12."""
    sizes = list(dict.fromkeys(row["gpus"] for row in rows))
    across, down = min(3, len(sizes)), math.ceil(len(sizes) / 3)
    for figure in canvas(out, name, title, (3 + 3 * across, 1.2 + 2.8 * down)):
        for panel, gpus in enumerate(sizes):
            axes = figure.add_subplot(down, across, panel + 1, title=f"{gpus} GPUs", xlabel="requests")
            for system in dict.fromkeys(row["system"] for row in rows):
                series = [row for row in rows if (row["gpus"], row["system"]) == (gpus, system)]
                for y in _known(series, ["sm_activity", "service_fraction"]):
                    xs, ys = zip(*((row["requests"], row[y]) for row in series))
                    dashes = "-o" if y == "sm_activity" else "--s"
                    axes.plot(xs, ys, dashes, color=COLOURS[system], markersize=4, label=f"{system}: {y}")
            axes.set_ylim(0, 1.05)
            axes.grid(alpha=0.3)
        _legend(figure, "outside lower center", 2)


def ratios(out: Path | None, name: str, cells: list[Row], title: str) -> None:
    """A row for each cell's two labels, and a column for each of its ratios."""
    columns = list(cells[0])[2:]
    grid = np.array([[cell[column] for column in columns] for cell in cells], float)
    for figure in canvas(
        out, name, f"{title}; above 1, the first system wins", (10, 1.4 + 0.26 * len(cells))
    ):
        axes = figure.subplots()
        axes.imshow(np.log2(grid), cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
        for (i, j), ratio in np.ndenumerate(grid):
            colour = "white" if ratio < 0.63 or ratio > 1.6 else "black"
            axes.text(
                j, i, "-" if np.isnan(ratio) else f"{ratio:.2f}", ha="center", va="center", color=colour
            )
        axes.set_yticks(range(len(cells)), ["{}: {}".format(*cell.values()) for cell in cells])
        axes.set_xticks(range(len(columns)), [column.replace(" / ", " /\n") for column in columns])
        axes.xaxis.tick_top()


def timeline(
    out: Path | None, name: str, records: Sequence[Record], window: tuple[float, float], title: str
) -> None:
    """The tracks of each worker, with arrows along one request's path."""
    workers = dict(sorted({(record.worker, record.stage) for record in records}))
    top = {worker: i * (len(TRACKS) + 1) for i, worker in enumerate(workers)}
    for figure in canvas(out, name, title, (11, 1.4 + 1.2 * len(workers))):
        axes = figure.subplots()
        for record in records:
            for track, what, start, end in spans(record):
                look = dict(color=SPAN_COLOURS[what], edgecolor="white", linewidth=0.4, label=what)
                axes.barh(top[record.worker] + track, 1e3 * (end - start), 0.9, 1e3 * start, **look)
        stops = [(500 * sum(record.compute or ()), top[record.worker]) for record in path(records)]
        for source, destination in pairwise(stop for stop in stops if stop[0] >= 1e3 * window[0]):
            axes.annotate("", destination, source, arrowprops=dict(arrowstyle="->", linewidth=1.3))
        tracks = {
            top[worker] + i: f"{STAGES[stage]} {worker}: {track}" if i == 0 else track
            for worker, stage in workers.items()
            for i, track in enumerate(TRACKS)
        }
        axes.set_yticks(list(tracks), tracks.values(), fontsize=8)
        axes.set(xlim=(1e3 * window[0], 1e3 * window[1]), ylim=(max(tracks) + 1, -1), xlabel="ms")
        _legend(figure, "outside lower center", len(SPAN_COLOURS))
