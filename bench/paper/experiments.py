"""The paper's experiments on four GPUs (section 6.1 and appendix G), on the real engine or simulated."""

from dataclasses import replace

from nebulasd.bench.common import report
from nebulasd.bench.common.report import Row
from nebulasd.bench.paper import figures, published
from nebulasd.bench.paper.systems import SEARCHED, Study
from nebulasd.bench.paper.trials import Simulator
from nebulasd.scheduler.policies.operating_point import INTERVALS, SLACK
from nebulasd.scheduler.sim.profile import PAPER

RATES = ["rounds_per_s", "tokens_per_s"]


def _title(study: Study, name: str, rows: list[Row]) -> str:
    """Add the paper's figures to the rows, and return a title that mentions them if there are any."""
    title = f"{name}: {study.backend.label}"
    return f"{title}; {published.NOTE}" if published.annotate(name, rows) else title


def _beside(row: Row, key: str) -> object:
    theirs = row.get(published.PREFIX + key)
    return row[key] if theirs is None else f"{report.cell(row[key])} ({report.cell(float(theirs))})"


def show(study: Study, name: str, rows: list[Row], x: str, ys: list[str], logx: bool = False) -> None:
    title = _title(study, name, rows)
    for y in ys:
        by_system: dict[str, Row] = {row["system"]: dict(system=row["system"]) for row in rows}
        for row in rows:
            by_system[row["system"]][str(row[x])] = _beside(row, y)
        report.table(list(by_system.values()), f"{y} by {x}; {title}")
    figures.panels(study.out, f"paper-{name}", rows, x, ys, title, logx)


def compare(study: Study) -> list[Row]:
    """Co-located, paired and pooled (figure 4, table 1)."""
    # On the paper's profile, the paper's systems are measured over its window, so that the figures compare.
    theirs = isinstance(study.backend, Simulator) and study.backend.profile is PAPER
    as_set = [s for s in study.systems if theirs and s in ("colocated", "paired", "evict", "retain", "ideal")]
    others = [s for s in study.systems if s not in as_set]
    rows = study.sweep([({}, replace(study.base, paper_window=True))], as_set) if as_set else []
    rows += study.sweep([({}, study.base)], others) if others else []
    title = _title(study, "compare", rows)
    shares = ["sm_activity", "service_fraction"]
    spread = ["rounds_per_s_sd"] if "rounds_per_s_sd" in rows[0] else []
    stages = [
        f"{stage}_{key}" for key in ("batch", "ms", "gap_ms", "kv_wait_ms") for stage in ("draft", "target")
    ]
    for heading, columns in {
        title: [*RATES, "tokens_per_round", *spread, *shares],
        "Settings": SEARCHED,
        "Batches": stages,
    }.items():
        report.table([{name: _beside(row, name) for name in ("system", *columns)} for row in rows], heading)
    figures.bars(study.out, "paper-compare", rows, RATES + shares, title)
    return rows


def kv_growth(study: Study) -> list[Row]:
    """Longer outputs (figure 10, table 3), then prompts that take the context to 8,192."""
    traffic = study.base.traffic
    trials = [study.vary(output_len=traffic.output_len * k) for k in ((1, 2) if study.quick else (1, 2, 4))]
    longest = traffic.input_len + trials[-1].traffic.output_len
    on_cpu = not isinstance(study.backend, Simulator) and study.backend.on_cpu
    contexts = [512] if on_cpu else [2048, 8192]
    if study.quick:
        contexts = [128]
    for context in contexts:
        if context > longest:  # fewer requests, so that all their KV is no more than before
            requests = max(2 * study.base.gpus, traffic.requests * longest // context)
            trials.append(study.vary(input_len=context - traffic.output_len, requests=requests))
    loads = [trial.traffic for trial in trials]
    labels = [
        dict(context=t.input_len + t.output_len, output_len=t.output_len, requests=t.requests) for t in loads
    ]
    rows = study.sweep(list(zip(labels, trials)))
    show(study, "kv-growth", rows, "context", [*RATES, "target_fetched_mib", "target_kv_wait_ms"], logx=True)
    return rows


def depth(study: Study) -> list[Row]:
    """Proposal depths around the main experiment's (table 4a)."""
    base = study.base
    middle = int(base.settings.depth)
    depths = [d for d in (middle - 1, middle, middle + 1)[: 2 if study.quick else 3] if d > 0]
    rows = study.sweep(
        [(dict(depth=d), replace(base, settings=replace(base.settings, depth=d))) for d in depths]
    )
    show(study, "depth", rows, "depth", RATES)
    return rows


def concurrency(study: Study) -> list[Row]:
    """Fewer requests, with the same settings (figure 11)."""
    eighths = (4, 8) if study.quick else (1, 4, 6, 8)
    counts = dict.fromkeys(max(1, study.base.traffic.requests * k // 8) for k in eighths)
    rows = study.sweep([(dict(requests=count), study.vary(requests=count)) for count in counts])
    show(
        study,
        "concurrency",
        rows,
        "requests",
        ["rounds_per_s", "sm_activity", "draft_gap_ms", "target_gap_ms"],
    )
    return rows


def draft_size(study: Study) -> list[Row]:
    """A larger draft model (table 5)."""
    larger = replace(study.base, larger_draft=True)
    rows = study.sweep([(dict(draft="default"), study.base), (dict(draft="larger"), larger)])
    show(study, "draft-size", rows, "draft", ["rounds_per_s", "draft_ms"])
    return rows


def scheduler(study: Study) -> list[Row]:
    """Service intervals and slack (table 4b), as multiples of their defaults for the observed round."""
    base = study.base
    systems = [system for system in study.systems if system in ("evict", "retain")] or ["evict", "retain"]
    first = study.sweep([({}, base)], systems[:1])[0]
    round_ms = (first["draft_ms"] or 0) + first["target_ms"]
    points = []
    for intervals, slack in [(1, 1), (1, 0)] if study.quick else [(0.5, 1), (1, 1), (1.5, 1), (1, 0), (1, 2)]:
        times: Row = dict(
            draft_interval_ms=intervals * (base.settings.draft_interval_ms or INTERVALS[0] * round_ms),
            target_interval_ms=intervals * (base.settings.target_interval_ms or INTERVALS[1] * round_ms),
            slack_ms=slack * (base.settings.slack_ms or SLACK * round_ms),
        )
        label = "{draft_interval_ms:.0f}/{target_interval_ms:.0f}/{slack_ms:.0f}".format(**times)
        labels = {"intervals and slack, ms": label, "multiples": (intervals, slack)}
        points.append((labels, replace(base, settings=replace(base.settings, **times))))
    rows = study.sweep(points, systems)
    show(study, "scheduler", rows, "intervals and slack, ms", ["rounds_per_s"])
    return rows
