"""The figures of `bench stages`."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from nebulasd.bench.common import report
from nebulasd.scheduler.messages import STAGES


def usual_depth(depths: Iterable[int]) -> int:
    return min(depths, key=lambda depth: abs(depth - 4))


def plot_stages(out: Path, rows: list[report.Row], context: int, label: str) -> None:
    """The paper's figures 1a and 6 (time and SM activity over batch size) and 1b (memory traffic)."""
    rounds = [row for row in rows if row["kind"] == "round"]
    plot = partial(report.plot, out, x="batch", by="series", logx=True)

    def lines(chosen: list[report.Row], y: str, by: str, **series: str) -> list[report.Row]:
        return [
            {"batch": row["batch"], y: row[key], "series": f"{by} {row[by]}, {name}"}
            for name, key in series.items()
            for row in chosen
        ]

    for stage in STAGES:
        stage_rounds = [row for row in rounds if row["stage"] == stage]
        depth = usual_depth(row["depth"] for row in stage_rounds)
        deep = [
            row | dict(read=row["floor_ms"] and row["weights_read_mib"] + row["kv_read_mib"])
            for row in stage_rounds
            if row["depth"] == depth
        ]
        short = [row for row in stage_rounds if row["context"] == context]
        times, title = dict(measured="ms", floor="floor_ms"), f"{stage}, depth {depth}{label}"
        plot(f"stages-{stage}", lines(deep, "ms", "context", **times), y="ms", title=title)
        traffic = lines(deep, "MiB", "context", read="read", written="written_mib")
        plot(f"stages-{stage}-bytes", traffic, y="MiB", title=title)
        plot(f"stages-{stage}-sm", deep, y="sm_active", by=None, title=title)
        title = f"{stage}, context {context}{label}"
        plot(f"stages-{stage}-depth", lines(short, "ms", "depth", **times), y="ms", title=title)
