"""What every benchmark prints and saves: a table, versioned JSON, and plots."""

import json
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nebulasd.files import replacing
from nebulasd.runtime.setup.machine import gpus, usable_cores

RESULT_VERSION = 1
Row = dict[str, Any]


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    if isinstance(value, list):
        return " ".join(f"{item:.2f}" if isinstance(item, float) else cell(item) for item in value) or "-"
    if isinstance(value, dict):
        return ", ".join(f"{key} {cell(item)}" for key, item in value.items()) or "-"
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)


def table(rows: list[Row], title: str) -> None:
    """Print the rows as a Markdown table, so that they can be pasted."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, *([cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(len(line[i]) for line in cells) for i in range(len(columns))]
    cells.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells]
    print("", title, "", *lines, sep="\n", flush=True)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _commit() -> str | None:
    root = Path(__file__).resolve().parents[2]
    if not (root / ".git").exists():
        return None
    try:
        return subprocess.check_output(
            ["git", "describe", "--always", "--dirty"], cwd=root, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def hardware() -> Row:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())
    return dict(cpu=cpu, cores=usable_cores(), gpus=[gpu.name for gpu in gpus()])


def write_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write_text(json.dumps(content, indent=1, default=_plain) + "\n")


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def save(out: Path | None, name: str, settings: Row, rows: list[Row]) -> None:
    if out is None:
        return
    packages = ("nebulasd", "torch", "triton", "numba", "transformers", "flash-attn", "flashinfer-python")
    versions = {"python": platform.python_version(), **{package: _version(package) for package in packages}}
    result = dict(version=RESULT_VERSION, benchmark=name, hardware=hardware(), versions=versions)
    write_json(out / f"{name}.json", result | dict(commit=_commit(), settings=settings, rows=rows))


def canvas(out: Path | None, name: str, title: str, size: tuple[float, float]) -> Iterator[Any]:
    """Yield a figure to draw on, then save it. Yield nothing without `out` or without matplotlib."""
    if out is None:
        return
    if not find_spec("matplotlib"):
        print(f"no plot of {name}: matplotlib is missing (the `bench` extra installs it)", file=sys.stderr)
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, wrap=True)
    yield figure
    out.mkdir(parents=True, exist_ok=True)
    with replacing(out / f"{name}.png") as file:
        figure.savefig(file, dpi=90)


def plot(
    out: Path | None,
    name: str,
    rows: list[Row],
    x: str,
    y: str,
    by: str | None = None,
    logx: bool = False,
    title: str | None = None,
) -> None:
    """Plot `y` as lines if `x` is numeric, and otherwise as bars, with a series for each value of `by`."""
    rows = [row for row in rows if row.get(y) is not None]
    for figure in canvas(out if rows else None, name, title or name, (7.5, 4)):
        axes = figure.subplots()
        names = list(dict.fromkeys(row[by] if by else y for row in rows))
        ticks = list(dict.fromkeys(row[x] for row in rows))
        for i, series in enumerate(names):
            xs, ys = zip(*((row[x], row[y]) for row in rows if not by or row[by] == series))
            if isinstance(xs[0], str):
                width = 0.8 / len(names)
                places = [ticks.index(tick) - 0.4 + (i + 0.5) * width for tick in xs]
                axes.barh(places, ys, width, label=str(series))
                axes.set(yticks=range(len(ticks)), yticklabels=ticks, xlabel=y, ylim=(len(ticks) - 0.5, -0.5))
            else:
                axes.plot(xs, ys, marker="os^vD<>x"[i % 8], markersize=4, label=str(series))
                axes.set(xlabel=x, ylabel=y, xscale="log" if logx else "linear")
                axes.update_datalim([(xs[0], 0)])
        axes.grid(alpha=0.3)
        if by:
            figure.legend(title=by, fontsize=8, loc="outside right center")


TARGETS_TITLE = (
    "Targets. A CPU's are set for the SmolLM2 pair, and a GPU's for Qwen3-0.6B and 8B in bfloat16 on an H100."
)


def at_most(what: str, measured: float | None, bound: float) -> Row:
    return _verdict(what, measured, f"<= {bound:g}", measured is not None and measured <= bound)


def at_least(what: str, measured: float | None, bound: float) -> Row:
    return _verdict(what, measured, f">= {bound:g}", measured is not None and measured >= bound)


def _verdict(what: str, measured: float | None, target: str, met: bool) -> Row:
    verdict = "met" if met else "missed"
    if measured is None:
        verdict = "not measured"
    return dict(what=what, measured=measured, target=target, verdict=verdict)
