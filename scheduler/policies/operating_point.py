"""The operating point: proposal depth and batch limits, from the cost model and observed acceptance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.requests import RequestColumns
from nebulasd.scheduler.settings import MAX_AUTO_DEPTH, Settings
from nebulasd.scheduler.workers import WorkerState

MARGIN = 1.04  # by which speculation must be predicted to beat plain decoding
EASY_RATE = 0.9  # the acceptance of text that a draft finds easy
PROBE_DEPTH = 3
PROBE_SHARE = 0.01  # of the time
# The paper's 160, 130 and 30 ms, as multiples of its round of 115 ms.
INTERVALS, SLACK = (1.39, 1.13), 0.26


@dataclass(frozen=True)
class Load:
    requests: int
    context: int  # their mean length
    prompt_share: float  # prompt tokens, which a draft has to prefill, per output token


@dataclass(frozen=True)
class OperatingPoint:
    depth: int
    split: int  # batches into which a worker's share of the requests is cut
    rows: tuple[int, int]  # in a batch of each stage
    round_s: float
    tokens_per_s: float


def operating_point(
    pools: Sequence[Sequence[WorkerState]], load: Load, depth: int, split: int, rate: float
) -> OperatingPoint:
    """Eq. 2 and 3 for a closed loop of requests, at `rate` acceptance per position."""
    rows, capacity, round_s, cycle_s = [1, 1], [math.inf, math.inf], 0.0, 0.0
    devices = [{(worker.node, worker.spec.device) for worker in pool} for pool in pools]
    drafted = bool(depth and pools[DRAFT])
    for stage in (DRAFT, TARGET) if drafted else (TARGET,):
        worker, width = pools[stage][0], depth + 1 if stage == TARGET else 1
        share = math.ceil(load.requests / (len(pools[stage]) * split))
        count = rows[stage] = max(1, min(share, worker.spec.max_rows, worker.spec.max_tokens // width))
        steps = depth if stage == DRAFT or worker.spec.head else 0
        seconds = worker.predict(BatchShape(count, count * width, count * load.context, steps))
        capacity[stage] = len(devices[stage]) * count / seconds
        round_s += seconds
        cycle_s += seconds * share / count  # a cohort past the limit takes several batches
    tokens = sum(rate**position for position in range(depth + 1))
    if drafted:
        prefill_s = tokens * load.prompt_share * pools[DRAFT][0].spec.cost.catch_up_s / len(devices[DRAFT])
        capacity[DRAFT] = 1 / (1 / capacity[DRAFT] + prefill_s)
    shared = devices[DRAFT] & devices[TARGET]
    rounds = 1 / (1 / capacity[DRAFT] + 1 / capacity[TARGET]) if shared else min(capacity)
    return OperatingPoint(
        depth, split, (rows[0], rows[1]), round_s, tokens * min(rounds, load.requests / cycle_s)
    )


class DepthTuner:
    """Follows the load and the acceptance, and keeps the operating point that suits them."""

    def __init__(self, settings: Settings, looks_up: bool) -> None:
        self._settings = settings
        self._looks_up = looks_up  # so that a proposal needs no draft worker
        self._accepted = self._tried = 0.0  # positions, with older ones fading
        self._requests, self._stale_at = 0, 0.0
        self._load = Load(1, 1, 0.0)
        self._probe_s = math.inf  # what a probe costs; infinite where no acceptance would pay
        self._probed_at = -math.inf
        self.point = OperatingPoint(0, 1, (1, 1), 0.0, 0.0)
        # Whether a draft does best to take all its requests at once: small cohorts never merge unaided.
        self.drafts_all_at_once = False
        # A draft that stops when it is unsure may go deeper than `point.depth` while it is sure.
        self.min_confidence = 0.0
        self._sure_depth = 0

    @property
    def acceptance(self) -> float:
        """The chance that a proposed token is accepted, given that those before it were."""
        return (self._accepted + 3) / (self._tried + 4)

    def observe(self, tried: int, accepted: int) -> None:
        """`tried` counts each proposal's positions up to its first rejection."""
        fade = 0.997**tried
        self._accepted = fade * self._accepted + accepted
        self._tried = fade * self._tried + tried

    def interval_s(self, stage: int) -> float:
        fixed = (self._settings.draft_interval_ms, self._settings.target_interval_ms)[stage]
        return INTERVALS[stage] * self.point.round_s if fixed is None else fixed / 1e3

    @property
    def slack_s(self) -> float:
        fixed = self._settings.slack_ms
        return SLACK * self.point.round_s if fixed is None else fixed / 1e3

    def invalidate(self) -> None:
        self._stale_at = 0.0

    def update(
        self, pools: Sequence[Sequence[WorkerState]], requests: RequestColumns, count: int, now: float
    ) -> None:
        steady = self._requests * 7 <= count * 8 <= self._requests * 8
        if (steady and now < self._stale_at) or not count or not pools[TARGET]:
            return
        prompts = requests.prompt_len[requests.live]
        outputs = np.minimum(requests.limit[requests.live] - prompts, 256)  # a far limit is seldom reached
        load = self._load = Load(
            count, int(requests.length[requests.live].mean()), prompts.sum() / outputs.sum()
        )
        self.point = self._best(pools, load, self.acceptance)
        fits = self.point.split == 1 and len(pools[DRAFT]) * self.point.rows[DRAFT] >= load.requests
        self.drafts_all_at_once = self.point.depth > 0 and fits
        self._probe_s = math.inf
        if not self.point.depth and self._best(pools, load, EASY_RATE).depth:
            probe = BatchShape(1, load.context, load.context, PROBE_DEPTH)
            self._probe_s = self.point.round_s + (pools[DRAFT][0].predict(probe) if pools[DRAFT] else 0)
        self._sure_depth, self.min_confidence = self._stopping_rule(pools, load)
        self._requests, self._stale_at = count, now + 4 * self.point.round_s

    def _best(self, pools: Sequence[Sequence[WorkerState]], load: Load, rate: float) -> OperatingPoint:
        depth = self._settings.depth if pools[DRAFT] or self._looks_up or pools[TARGET][0].spec.head else 0
        depths = [depth] if isinstance(depth, int) else range(MAX_AUTO_DEPTH + 1)
        points = [operating_point(pools, load, d, split, rate) for d in depths for split in (1, 2)[: d + 1]]
        return max(points, key=lambda p: p.tokens_per_s / MARGIN ** ((p.depth > 0) + (p.split > 1)))

    def plain_wins(self, targets: Sequence[WorkerState], growth: float) -> bool:
        """Whether decoding plainly would be as fast as now, if the load grew by this factor."""
        if not self.point.depth or not targets:
            return True
        load = replace(self._load, requests=int(growth * self._load.requests))
        return operating_point(([], targets), load, 0, 1, 0.0).tokens_per_s >= self.point.tokens_per_s

    def _stopping_rule(self, pools: Sequence[Sequence[WorkerState]], load: Load) -> tuple[int, float]:
        """The deepest proposal of a greedy request, and the chance of standing below which it ends.

        One more token pays if it is likely to yield more than its time would at the present rate.
        """
        point = self.point
        if self._settings.depth != "auto" or not point.depth:
            return point.depth, 0.0
        if not pools[DRAFT] or not all(worker.spec.stops_early for worker in pools[DRAFT]):
            return point.depth, 0.0
        easy = self._best(pools, load, max(EASY_RATE, self.acceptance))
        plain = operating_point(pools, load, 0, easy.split, 0.0)
        token_s = (easy.round_s - plain.round_s) / max(easy.depth, 1)
        return max(easy.depth, point.depth), token_s * point.tokens_per_s / load.requests / self.acceptance

    def depths(self, greedy: np.ndarray, now: float) -> np.ndarray:
        """The next proposal's depth for each member of a target batch that starts now."""
        depths = np.where(greedy, np.int32(self._sure_depth), np.int32(self.point.depth))
        due = self._probe_s < math.inf and (now - self._probed_at) * PROBE_SHARE >= self._probe_s
        if due and len(depths):
            # Plain decoding shows no acceptance, so one request keeps trying, and old evidence fades.
            self._probed_at, depths[-1] = now, PROBE_DEPTH
            keep = min(1.0, 32 / max(self._tried, 1))
            self._accepted, self._tried = keep * self._accepted, keep * self._tried
        return depths
