"""The map of where pools beat co-location: each drafter under each load, simulated on replayed rounds."""

import multiprocessing
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from nebulasd.bench.common import report
from nebulasd.bench.common.report import Row
from nebulasd.bench.paper import figures
from nebulasd.bench.paper.systems import Study
from nebulasd.bench.paper.trials import Simulator, Trial
from nebulasd.bench.sim.scenarios import read_profile
from nebulasd.runtime.setup.machine import usable_cores
from nebulasd.scheduler.settings import MAX_AUTO_DEPTH, Settings
from nebulasd.scheduler.sim.profile import Profile
from nebulasd.scheduler.sim.recording import Recording
from nebulasd.scheduler.sim.scenario import Traffic

DRAFTERS = {
    "0.6B": "h100",
    "PARD": "h100-pard",
    "EAGLE-3": "h100-eagle3",
    "DFlash": "h100-dflash",
    "DSpark": "h100-dflash",
}
# Tokens a round in chains of 7: the means of table 1 of the DSpark paper. The others replay a recording.
PUBLISHED = {"EAGLE-3": 3.80, "DFlash": 4.07, "DSpark": 4.81}
CHAIN = 7
DEFAULT = "default / co-location"
DEDICATED = "dedicated / co-location"
AHEAD = "dedicated: ahead / not"
OVER_PLAIN = "default / plain"
LONG_PROMPT = 8192
SHOWN_FROM = 1.10


@dataclass(frozen=True)
class Point:
    """One drafter under one load. Systems serve the same requests, and rank by a request's mean time."""

    study: Study
    traffic: Traffic

    def run(self, drafts: int, targets: int, **settings: Any) -> Row:
        chosen = Settings(draft_workers=drafts, target_workers=targets, **settings)
        result = self.study.run(Trial(chosen, self.traffic, self.study.base.gpus))
        return dict(drafts=drafts, targets=targets, depth=chosen.depth) | result

    def at_best_depth(self, drafts: int, targets: int, **settings: Any) -> Row:
        """Return the better of `auto` and the best fixed depth, found by hill climbing from `auto`'s mean."""
        auto = self.run(drafts, targets, **settings)
        depth = min(round(auto["target_depth"] or 0), MAX_AUTO_DEPTH - 1)
        best = self.run(drafts, targets, depth=depth, **settings)
        for step in (1, -1):
            while 0 <= best["depth"] + step <= MAX_AUTO_DEPTH:
                beside = self.run(drafts, targets, depth=best["depth"] + step, **settings)
                if beside["request_ms"] >= best["request_ms"]:
                    break
                best = beside
        return _quickest(auto, best)

    def systems(self, head: bool) -> dict[str, Row]:
        gpus = self.study.base.gpus
        drafts = 0 if head else gpus
        systems = dict(
            default=self.run(drafts, gpus),
            colocated=self.at_best_depth(drafts, gpus, topology="colocated"),
            plain=self.run(0, gpus, depth=0),
        )
        if not head:  # a draft head runs on its target, so it has no worker pool
            splits = [self.run(m, gpus - m) for m in dict.fromkeys((gpus // 2, max(1, gpus // 4)))]
            best = systems["dedicated"] = _quickest(*splits)
            systems["dedicated, not ahead"] = self.run(best["drafts"], best["targets"], draft_ahead="off")
        return systems


def _quickest(*rows: Row) -> Row:
    return min(rows, key=lambda row: row["request_ms"])


def published(lengths: Recording, tokens_a_round: float) -> Recording:
    """Return a recording of the same lengths whose chains of CHAIN tokens give `tokens_a_round`.

    Tokens are accepted independently, at the rate a for which 1 + a + ... + a^CHAIN = tokens_a_round.
    Confidences are drawn as the simulator draws them.
    """
    rates = np.linspace(0.001, 0.999, 999)
    probability = np.interp(tokens_a_round, sum(rates**step for step in range(CHAIN + 1)), rates)
    rng = np.random.default_rng(0)
    answers = []
    for answer in lengths.answers:
        confidence = rng.beta(probability / (1 - probability), 1, len(answer.agreed)).astype(np.float32)
        answers.append(
            replace(answer, agreed=rng.random(len(confidence)) < confidence, confidence=confidence)
        )
    return replace(lengths, answers=tuple(answers))


def read_drafters(flags: Sequence[str], profile: str | None) -> dict[str, Profile]:
    """Return the profiles to map: --profile alone, or else each drafter's estimate or --drafter file."""
    if profile and flags:
        raise ValueError("--drafter and --profile exclude each other")
    sources = {"as profiled": profile} if profile else dict(DRAFTERS)
    for flag in flags:
        name, _, file = flag.partition("=")
        if name not in DRAFTERS or not file:
            raise ValueError(f"--drafter takes NAME=FILE, with one of {', '.join(DRAFTERS)}; not {flag!r}")
        sources[name] = file
    return {name: read_profile(source) for name, source in sources.items()}


def _closed_loop(study: Study, concurrency: int) -> Point:
    """Return a load at this concurrency, long enough for two waves and for every recorded answer."""
    assert isinstance(study.backend, Simulator) and study.backend.replay
    requests = max(2 * concurrency, len(study.backend.replay.answers))
    return Point(study, Traffic(requests=requests, concurrency=concurrency, seed=study.base.traffic.seed))


def _loads(study: Study) -> dict[str, Point]:
    gpus = study.base.gpus
    concurrencies = [gpus // 2] if study.quick else [gpus // 2, gpus, 8 * gpus, 128 * gpus]
    loads = {f"{concurrency} in flight": _closed_loop(study, concurrency) for concurrency in concurrencies}
    if not study.quick:
        assert isinstance(study.backend, Simulator) and study.backend.replay
        long = replace(study.backend, replay=study.backend.replay.resized(LONG_PROMPT))
        loads[f"{4 * gpus} in flight, prompts of {LONG_PROMPT:,}"] = _closed_loop(
            replace(study, backend=long), 4 * gpus
        )
    concurrency = gpus if study.quick else 16 * gpus
    full = _closed_loop(study, concurrency)
    rate = concurrency / full.run(0, gpus, depth=0)["request_ms"] * 1e3
    bursts = replace(full.traffic, concurrency=None, request_rate=rate, burst=max(2, concurrency // 4))
    return loads | {f"bursts of {bursts.burst}": Point(study, bursts)}


class Region(NamedTuple):
    """One drafter's part of the map."""

    source: Row  # where its stage times and rounds come from
    rows: list[Row]  # one for each load and system
    cells: list[Row]  # each load's ratios
    targets: list[Row]


def _region(study: Study, drafter: str) -> Region:
    assert isinstance(study.backend, Simulator) and study.backend.replay
    replay = study.backend.replay
    if study.quick:
        replay = replace(replay, answers=replay.answers[:4]).resized(None, 16)
    profile, label = study.drafters[drafter], replay.label
    if tokens := PUBLISHED.get(drafter):
        replay = published(replay, tokens)
        profile = replace(profile, max_depth=min(profile.max_depth, CHAIN))
        label = f"drawn, at the published {tokens:.2f} tokens a round"
    study = replace(study, backend=replace(study.backend, profile=profile, replay=replay))
    source = dict(drafter=drafter, stage_times=profile.name, rounds=label)
    rows, cells = [], []
    for load, point in _loads(study).items():
        systems = point.systems(profile.head)
        rows += [source | dict(load=load, system=name) | row for name, row in systems.items()]
        cells.append(dict(drafter=drafter, load=load) | _ratios(systems))
    return Region(source, rows, cells, [] if profile.head else [_drafting_ahead(study, drafter)])


def pooling_map(study: Study) -> list[Row]:
    """Where pools beat co-location, for each drafter or for --profile, on replayed rounds."""
    draw = partial(_region, replace(study, journal=study.journal.in_memory()))
    with multiprocessing.get_context("spawn").Pool(min(usable_cores(), len(study.drafters))) as pool:
        drawn = pool.imap(draw, study.drafters)
        regions = list(tqdm(drawn, "drafters", len(study.drafters), leave=False, disable=None))
    cells = [cell for region in regions for cell in region.cells]
    targets = [target for region in regions for target in region.targets]
    worst = min(cell[DEFAULT] for cell in cells)
    targets.append(report.at_least("default placement over the best co-location, at its worst", worst, 0.98))
    title = f"map: simulated on {study.base.gpus} GPUs"
    report.table([region.source for region in regions], "What is simulated")
    report.table(cells, f"{title}. Inverse ratios of a request's mean time")
    report.table(targets, "Targets, which are set for an H100's times")
    wins = [f"{cell['drafter']}, {cell['load']}" for cell in cells if cell[DEFAULT] >= SHOWN_FROM]
    print(
        f"\nThe default placement passes {SHOWN_FROM:.2f}x co-location at: {'; '.join(wins) or 'no point'}."
    )
    figures.ratios(study.out, "paper-map", cells, title)
    return [row for region in regions for row in region.rows] + targets


def _ratios(systems: dict[str, Row]) -> Row:
    def over(ours: str, rival: str) -> float | None:
        return systems[rival]["request_ms"] / systems[ours]["request_ms"] if ours in systems else None

    return {
        DEFAULT: over("default", "colocated"),
        DEDICATED: over("dedicated", "colocated"),
        AHEAD: over("dedicated", "dedicated, not ahead"),
        OVER_PLAIN: over("default", "plain"),
    }


def _drafting_ahead(study: Study, drafter: str) -> Row:
    """Check the gain from drafting ahead, with half the GPUs drafting and one request on each target.

    The runs with and without it each have their best depth.
    """
    half = study.base.gpus // 2
    point = _closed_loop(study, half)
    ahead, without = (point.at_best_depth(half, half, draft_ahead=mode) for mode in ("auto", "off"))
    what = f"{drafter}: drafting ahead on dedicated pools, one request a target"
    return report.at_least(what, without["request_ms"] / ahead["request_ms"], 1.10)
