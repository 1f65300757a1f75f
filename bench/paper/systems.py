"""The systems that the paper's experiments compare, as the paper set them and at their best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nebulasd.bench.common.report import Row
from nebulasd.bench.paper.trials import Journal, RealEngine, Simulator, Trial
from nebulasd.bench.sim.scenarios import in_flight, merit
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.profile import Profile

SYSTEMS = {
    "colocated": "the paper's Co-located: one batch of the target's limit on each GPU",
    "paired": "the paper's Native Distributed: one cohort of the draft's limit on each pair",
    "evict": "the paper's NebulaSD: half the GPUs draft, and KV is fetched every round",
    "retain": "the same, but KV stays where it was last used",
    "ideal": "`evict` with free migration; in the simulator only",
    "colocated-best": "the best batch size",
    "paired-best": "the best number of cohorts and batch sizes",
    "dedicated-best": "`retain` at the best split, with the paper's limits or the engine's",
    "shared": "the engine's default: both stages pooled on every GPU",
    "plain": "no speculation, on every GPU",
}
SEARCHED = ("draft_workers", "target_workers", "cohorts", "max_draft_batch", "max_target_batch")
UNSET: dict[str, Any] = dict.fromkeys(
    ("max_draft_batch", "max_target_batch", "draft_interval_ms", "target_interval_ms", "slack_ms")
)


def candidates(system: str, point: Trial) -> list[Trial]:
    """Return the trials to run for a system at one point of an experiment. `point` has the paper's limits."""
    paper = point.settings
    every = point.gpus
    half = point.gpus // 2
    defaults = replace(paper, **UNSET, kv="retain")
    batch = paper.max_target_batch or 1
    concurrency = in_flight(point.traffic)

    def on(settings: Settings, drafts: int, targets: int, **changes: Any) -> Trial:
        return replace(
            point, settings=replace(settings, draft_workers=drafts, target_workers=targets, **changes)
        )

    def colocated(size: int) -> Trial:
        return on(paper, every, every, topology="colocated", max_draft_batch=size, max_target_batch=size)

    def paired(cohorts: int, verified: int) -> Trial:
        size = min(math.ceil(concurrency / half / cohorts), 4096)
        limits = dict(max_draft_batch=size, max_target_batch=min(size, verified))
        return on(paper, half, half, topology="paired", cohorts=cohorts, **limits)

    share = min(math.ceil(concurrency / every), 4096)
    as_set = on(paper, half, half, topology="paired")
    evict, retain = (on(paper, half, every - half, kv=kv) for kv in ("evict", "retain"))
    trials = {
        "colocated": [colocated(batch)],
        "paired": [as_set],
        "evict": [evict],
        "retain": [retain],
        "ideal": [replace(evict, free_migration=True)],
        "colocated-best": [colocated(max(size, batch)) for size in (batch, math.ceil(share / 2), share)],
        "paired-best": [as_set, paired(1, concurrency), paired(2, batch), paired(2, concurrency)],
        "dedicated-best": [retain, *(on(defaults, m, every - m) for m in (half, math.ceil(half / 2)))],
        "shared": [on(defaults, every, every)],
        "plain": [on(defaults, 0, every, depth=0)],
    }
    return list(dict.fromkeys(trials[system]))


@dataclass(frozen=True)
class Study:
    """What one command's experiments have in common."""

    backend: Simulator | RealEngine
    journal: Journal
    base: Trial  # the main experiment's load and limits
    systems: tuple[str, ...]
    out: Path | None
    quick: bool
    max_gpus: int  # the size of the largest cluster that `scaling` and `load` simulate
    drafters: dict[str, Profile]  # the profiles that `map` compares

    def run(self, trial: Trial) -> Row:
        return self.journal.run(self.backend, trial)

    def vary(self, **changes: Any) -> Trial:
        """The main experiment with other traffic."""
        return replace(self.base, traffic=replace(self.base.traffic, **changes))

    def sweep(self, points: Sequence[tuple[Row, Trial]], systems: Sequence[str] = ()) -> list[Row]:
        """Return a row for each system at each labelled point, with the results of its best candidate."""
        grid = [(s, label, candidates(s, point)) for s in systems or self.systems for label, point in points]
        # Equal settings are run one after another, so that the real engine restarts less often.
        trials = list(dict.fromkeys(trial for _, _, tried in grid for trial in tried))
        trials.sort(key=lambda trial: (trial.larger_draft, repr(trial.settings)))
        results = {trial: self.run(trial) for trial in tqdm(trials, "trials", leave=False, disable=None)}
        rows = []
        for system, label, tried in grid:
            best = max(tried, key=lambda trial: merit(results[trial], trial.traffic))
            row = label | dict(system=system) | _chosen(best) | results[best]
            scores = ("rounds_per_s", "tokens_per_s", "request_ms")
            rows.append(row | dict(tried=[_chosen(t) | {k: results[t][k] for k in scores} for t in tried]))
        return rows


def _chosen(trial: Trial) -> Row:
    return {name: getattr(trial.settings, name) for name in SEARCHED}
