"""Experiments that need the simulator: more GPUs than a machine has, other stage times, and its own error."""

import math
from dataclasses import replace

from tqdm import tqdm

from nebulasd.bench.common import report
from nebulasd.bench.common.report import Row
from nebulasd.bench.paper import figures
from nebulasd.bench.paper.experiments import show
from nebulasd.bench.paper.systems import UNSET, Study, candidates
from nebulasd.bench.paper.trials import RealEngine, Simulator, Trial
from nebulasd.scheduler.messages import TARGET
from nebulasd.scheduler.records.trace import timeline
from nebulasd.scheduler.sim.simulator import simulate

# Draft workers, target workers, target batch and requests, with the paper's rounds/s from its table 6.
# It gives the target batch only as "24 or 32"; each row's requests and rate fit just one of them.
TABLE_6 = {
    (3, 16, 32, 2048): 17_408,
    (8, 40, 24, 4800): 39_680,
    (12, 64, 32, 8192): 69_632,
    (16, 80, 24, 9600): 79_360,
    (24, 128, 32, 16384): 139_264,
    (32, 160, 24, 19200): 158_720,
}
FIGURE_5 = [(4, 20, 24, 2400), (6, 32, 32, 4096)]
SPEEDUPS = {"as profiled": (1, 1), "draft 8x faster": (8, 1), "draft 8x, target 4x": (8, 4)}
TOLERANCE = 0.15  # the relative error allowed between the simulator and the real engine


def cluster(base: Trial, drafts: int, targets: int, batch: int, requests: int) -> Trial:
    """Return a trial with appendix H's settings."""
    settings = replace(base.settings, draft_workers=drafts, target_workers=targets)
    settings = replace(settings, max_draft_batch=512, max_target_batch=batch)
    traffic = replace(base.traffic, requests=requests)
    return Trial(settings, traffic, drafts + targets, free_migration=True, paper_window=True)


def _within(study: Study, clusters: list[tuple[int, int, int, int]]) -> list[tuple[int, int, int, int]]:
    """Return the clusters of at most --max-gpus GPUs, or the smallest if there is none."""
    ordered = sorted(clusters, key=lambda c: c[0] + c[1])
    return [c for c in ordered if c[0] + c[1] <= study.max_gpus] or ordered[:1]


def scaling(study: Study) -> list[Row]:
    """Capacity from 19 to 192 GPUs, with free migration (table 6, figure 5a)."""
    rows = []
    for shape in tqdm(_within(study, list(TABLE_6)), "clusters", leave=False, disable=None):
        trial = cluster(study.base, *shape)
        result = study.run(trial)
        row: Row = dict(gpus=trial.gpus, drafts=shape[0], targets=shape[1], requests=shape[3])
        row |= {name: result[name] for name in ("sm_activity", "service_fraction", "rounds_per_s")}
        rows.append(row | dict(paper=TABLE_6[shape], ratio=row["rounds_per_s"] / TABLE_6[shape]))
    title = f"scaling: {study.backend.label}"
    report.table(rows, title)
    published = [dict(gpus=row["gpus"], rounds_per_s=row["paper"], system="the paper's") for row in rows]
    ours = [row | dict(system="ideal") for row in rows]
    figures.panels(study.out, "paper-scaling", ours + published, "gpus", ["rounds_per_s"], title)
    return rows


def load(study: Study) -> list[Row]:
    """SM activity and service against load, beside co-location (figures 5b, 5c and 12)."""
    rows = []
    grid = [
        (shape, share)
        for shape in _within(study, [*TABLE_6, *FIGURE_5])
        for share in ((0.25, 1) if study.quick else (0.25, 0.5, 0.75, 1, 1.25, 1.5))
    ]
    for (drafts, targets, batch, balanced), share in tqdm(grid, "loads", leave=False, disable=None):
        pooled = cluster(study.base, drafts, targets, batch, int(balanced * share))
        for system, trial in dict(ideal=pooled, colocated=candidates("colocated", pooled)[0]).items():
            row: Row = dict(gpus=trial.gpus, requests=trial.traffic.requests, system=system)
            result = study.run(trial)
            rows.append(
                row | {name: result[name] for name in ("rounds_per_s", "sm_activity", "service_fraction")}
            )
    title = f"load: {study.backend.label}"
    report.table(rows, title)
    figures.loads(study.out, "paper-load", rows, title)
    return rows


def _sped_up(trial: Trial, speedups: tuple[float, float]) -> Trial:
    """Return the trial with faster stages. Its intervals and slack are unset, to follow the round time."""
    if speedups == (1, 1):
        return trial
    times: Row = {name: None for name in UNSET if name.endswith("_ms")}
    return replace(trial, speedups=speedups, settings=replace(trial.settings, **times))


def speed(study: Study) -> list[Row]:
    """What faster kernels would do to the gain: the profile's stage times, scaled."""
    kinds = list(SPEEDUPS.items())[: 2 if study.quick else None]
    rows = study.sweep([({"scaled stage times": name}, _sped_up(study.base, by)) for name, by in kinds])
    show(study, "speed", rows, "scaled stage times", ["tokens_per_s"])
    return rows


def check(study: Study, engine: RealEngine) -> list[Row]:
    """The simulator against the real engine that its profile came from."""
    devices = min(2, len(set(engine.devices)))  # for one worker of each stage; a CPU is one device
    most = study.base.traffic.requests
    rows = []
    for system in ("evict",) if study.quick else ("paired", "evict", "retain"):
        for concurrency in dict.fromkeys((most,) if study.quick else (math.ceil(most / 4), most)):
            trial = replace(
                candidates(system, replace(study.vary(requests=concurrency), gpus=2))[0], gpus=devices
            )
            real, simulated = (
                run["rounds_per_s"] for run in (study.journal.run(engine, trial), study.run(trial))
            )
            row = dict(system=system, requests=concurrency, measured=real, simulated=simulated)
            error = simulated / real - 1 if real else math.inf
            rows.append(row | dict(error=error, within_15_percent=abs(error) <= TOLERANCE))
    title = f"check: {engine.label}; {study.backend.label}"
    report.table(rows, f"rounds_per_s; {title}")
    bars = [
        dict(system=source, load="{system}, {requests}".format(**row), rounds_per_s=row[source])
        for row in rows
        for source in ("measured", "simulated")
    ]
    figures.panels(study.out, "paper-check", bars, "load", ["rounds_per_s"], title)
    return rows


def trace(study: Study) -> list[Row]:
    """A picture of the timeline that --trace writes, for the paper's system."""
    assert isinstance(study.backend, Simulator)
    trial = candidates("evict", study.base)[0]
    records = simulate(study.backend.scenario(trial)).records
    ends = sorted(r.compute[1] for r in records if r.compute and r.stage == TARGET and r.rounds)
    start, end = ends[len(ends) // 4], ends[min(len(ends) - 1, len(ends) // 4 + 40)]
    shown = [record for record in records if record.prepared < end and record.freed > start]
    figures.timeline(study.out, "paper-trace", shown, (start, end), f"trace: {study.backend.label}")
    if study.out:
        report.write_json(study.out / "paper-trace.perfetto.json", timeline(records))
    rows = [dict(start_s=start, end_s=end, batches=len(shown))]
    report.table(rows, "The part of the run that is drawn (with --out)")
    return rows
