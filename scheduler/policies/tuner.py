"""Follows the load and the acceptance, and keeps the operating point that suits them."""

import math
from dataclasses import replace

import numpy as np

from nebulasd.scheduler.cost import BatchShape, Cost
from nebulasd.scheduler.messages import DRAFT, DRAFTED, FORCED, TARGET
from nebulasd.scheduler.policies.budget import likeliest, with_confidence
from nebulasd.scheduler.policies.confidence import PLACES, Calibration, kinds
from nebulasd.scheduler.policies.lookup_prices import LookupPrices, auto_prices, fixed_prices
from nebulasd.scheduler.policies.operating_point import (
    INTERVALS,
    SLACK,
    Load,
    OperatingPoint,
    Pools,
    devices,
    drafting_ahead,
    operating_point,
)
from nebulasd.scheduler.policies.probes import Probes
from nebulasd.scheduler.policies.tuning import TUNING
from nebulasd.scheduler.settings import MAX_AUTO_DEPTH, Settings
from nebulasd.scheduler.tables.kv import KvColumns
from nebulasd.scheduler.tables.requests import RequestColumns
from nebulasd.scheduler.tables.workers import WorkerState


class DepthTuner:
    def __init__(
        self, settings: Settings, requests: RequestColumns, drafts: KvColumns, looks_up: bool
    ) -> None:
        self._settings = settings
        self._auto = settings.depth == "auto"
        self._requests = requests
        self._drafts = drafts
        self._looks_up = looks_up  # so that a proposal needs no drafter
        self._tried = 0.0  # drafted positions, with older ones fading
        self._accepted = 0.0
        self._pools: Pools = ([], [])
        self._load = Load(0, 1, 0.0)
        self._rate = 0.0  # the acceptance that `point` is for
        self._stale_at = 0.0
        self._handoff_s = 0.0
        self._probing = False
        self._probes = Probes()
        self.calibration = Calibration()
        self.point = OperatingPoint()
        # Whether a draft does best to take all its requests at once: small cohorts never merge unaided.
        self.drafts_all_at_once = False
        self.lookup_prices = LookupPrices()

    @property
    def acceptance(self) -> float:
        """The chance that a drafted token is accepted, given that those before it were."""
        return (self._accepted + TUNING.prior_rate * TUNING.prior_tokens) / (
            self._tried + TUNING.prior_tokens
        )

    def observe(self, rows: np.ndarray, tried: np.ndarray, accepted: np.ndarray) -> None:
        """Of each row's proposal, the first `tried` tokens met the target's, and the first `accepted` agreed."""
        requests = self._requests
        source = requests.source[rows]
        compared = (tried[:, None] > PLACES) & (source != FORCED)
        if self._auto:
            kind = kinds(source[:, 0], requests.greedy[rows])
            self.calibration.observe(kind, requests.confidence[rows], compared, accepted)
        # A forced token inside a draft's proposal fills a place like any other, and so counts for its depth.
        drafted = (compared & (source == DRAFTED)).any(axis=1)
        count = sum(tried[drafted].tolist())
        fade = TUNING.acceptance_memory**count
        self._accepted = fade * self._accepted + sum(accepted[drafted].tolist())
        self._tried = fade * self._tried + count
        if self._auto and abs(self.acceptance - self._rate) > TUNING.acceptance_drift:
            self.invalidate()

    def observe_handoff(self, seconds: float) -> None:
        """From when a batch had its inputs and its device until it started. One stall moves this little."""
        seconds = min(max(seconds, 0.0), 2 * self._handoff_s + TUNING.handoff_margin_s)
        self._handoff_s += TUNING.handoff_gain * (seconds - self._handoff_s)

    def chances(self, rows: np.ndarray) -> np.ndarray:
        """For each row's proposal and each place in it, the chance that it stands up to there."""
        requests = self._requests
        source = requests.source[rows]
        kind = kinds(source[:, 0], requests.greedy[rows])
        return self.calibration.chances(
            kind, requests.confidence[rows], requests.proposed[rows], source == FORCED
        )

    def interval_s(self, stage: int) -> float:
        fixed = (self._settings.draft_interval_ms, self._settings.target_interval_ms)[stage]
        return INTERVALS[stage] * self.point.round_s if fixed is None else fixed / 1e3

    @property
    def slack_s(self) -> float:
        fixed = self._settings.slack_ms
        return SLACK * self.point.round_s if fixed is None else fixed / 1e3

    def invalidate(self) -> None:
        self._stale_at = 0.0

    def update(self, pools: Pools, count: int, now: float) -> None:
        steady = self._load.requests * TUNING.steady_share <= count <= self._load.requests
        if (steady and now < self._stale_at) or not count or not pools[TARGET]:
            return
        requests = self._requests
        prompts = requests.prompt_len[requests.live]
        outputs = np.minimum(requests.limit[requests.live] - prompts, TUNING.far_tokens)
        self._pools = pools
        self._load = Load(
            requests=count,
            context=int(requests.length[requests.live].mean()),
            prompt_share=prompts.sum() / outputs.sum(),
            handoff_s=self._handoff_s if self._auto else 0.0,
        )
        self._rate = self.acceptance
        if isinstance(depth := self._settings.depth, int):
            depth *= bool(self._drafter or self._looks_up)
            points = [operating_point(pools, self._load, depth, split, self._rate) for split in (1, 2)]
            self.point = max(points[: depth + 1] + self._points_ahead(points[:1], self._rate), key=_merit)
        else:
            self.point = self._choose()
        room = [len(pools[stage]) * self.point.rows[stage] for stage in (DRAFT, TARGET)]
        # If the targets need several batches for everyone, a small account would wait for all of a large one.
        unfair = count > room[1] and np.ptp(requests.account[requests.live]) > 0
        fits = self.point.split == 1 and count <= room[0]
        self.drafts_all_at_once = self.point.depth > 0 and fits and not unfair
        if self._looks_up:
            self.lookup_prices = self._price_lookups()
        self._stale_at = now + max(TUNING.retune_rounds * self.point.round_s, TUNING.retune_s * self._auto)

    @property
    def _drafter(self) -> Cost | None:
        drafts, targets = self._pools
        return drafts[0].cost if drafts else targets[0].head_cost

    def _choose(self) -> OperatingPoint:
        plain = operating_point(self._pools, self._load, 0, 1, 0.0)
        self._probing = False
        if not self._drafter:
            return plain
        if self.point.depth:
            point = self._best_drafting_point(self._load, self._rate)
            if _merit(point) / plain.tokens_per_s > TUNING.stay_margin:
                return point
        return self._begin_drafting(plain)

    def _begin_drafting(self, plain: OperatingPoint) -> OperatingPoint:
        """Drafting opens with the draft's prefill of every request, so it begins only if it clearly wins."""
        live = self._requests.live.nonzero()[0]
        left = np.minimum(self._requests.limit[live] - self._requests.length[live], TUNING.far_tokens)
        share = max(self._load.prompt_share, self._backlog(live).sum() / left.sum())
        load = replace(self._load, prompt_share=share)

        def wins_at(rate: float) -> bool:
            return (
                _merit(self._best_drafting_point(load, max(rate, 1e-3))) > TUNING.margin * plain.tokens_per_s
            )

        error = math.sqrt(self._rate * (1 - self._rate) / (self._tried + TUNING.prior_tokens))
        error *= 1 - 1 / load.requests  # a probe of the only request would risk no less
        if wins_at(self._rate - TUNING.caution * error):
            return self._best_drafting_point(load, self._rate)
        self._probing = wins_at(TUNING.easy_rate)
        return plain

    def _best_drafting_point(self, load: Load, rate: float) -> OperatingPoint:
        """The best point at a depth above 0."""
        pools = self._pools
        assert self._drafter
        depths = range(1 + (self._settings.max_depth if self._drafter.one_pass else MAX_AUTO_DEPTH))
        splits = (1, 2) if pools[DRAFT] and load.requests > len(pools[TARGET]) else (1,)
        grid = [[operating_point(pools, load, depth, split, rate) for depth in depths] for split in splits]
        best = max((point for points in grid for point in points[1:]), key=_merit)
        # A batch has room for whole proposals, so a depth that makes it smaller is not made up for by a cut.
        points = [point for point in grid[best.split - 1] if point.rows[TARGET] >= best.rows[TARGET]]
        stops_early = all(worker.spec.stops_early for worker in pools[DRAFT] or pools[TARGET])
        informed = with_confidence(
            points, self.calibration.sample(rate), stops_early, self._fixed_share(best)
        )
        return max(best, informed, *self._points_ahead(grid[0], rate), key=_merit)

    def _points_ahead(self, points: list[OperatingPoint], rate: float) -> list[OperatingPoint]:
        """Those of these points at which a draft is free to run ahead, if it does."""
        drafts, targets = map(devices, self._pools)
        settings = self._settings
        room = min(len(drafts), len(targets)) * drafts.isdisjoint(targets)
        if drafts == targets and settings.policy_name == "homes":  # it finds each draft an idle device
            room = len(targets) // 2
        if self._load.requests > room or settings.draft_ahead == "off":
            return []
        return [drafting_ahead(point, rate) for point in points if point.depth]

    @property
    def drafts_ahead(self) -> bool:
        return self.point.ahead or self._settings.draft_ahead == "on"

    def _fixed_share(self, point: OperatingPoint) -> float:
        """The part of a draft's step that does not shrink with its batch."""
        assert self._drafter
        rows = point.rows[DRAFT]
        whole = self._drafter.batch_s(BatchShape(rows, rows, rows * self._load.context, 1))
        return self._drafter.forward_s(1) / whole

    def _backlog(self, rows: np.ndarray) -> np.ndarray:
        """The tokens that a draft lacks. A head lacks none."""
        known = np.maximum(self._drafts.held[rows], self._drafts.stored[rows])
        return (self._requests.length[rows] - known) * bool(self._pools[DRAFT])

    def _price_lookups(self) -> LookupPrices:
        point = self.point
        if not self._auto:
            return fixed_prices(point.depth if self._drafter else 0)
        rows, skipped_s = point.rows[TARGET], point.beside_s
        if point.depth and rows > 1:
            skipped_s *= (1 - self._fixed_share(point)) / rows
        return auto_prices(
            point, self._pools[TARGET], self._load.context, skipped_s, self._settings.max_depth
        )

    def plain_wins(self, targets: list[WorkerState], growth: float) -> bool:
        """Whether decoding plainly would be as fast as drafting, if the load grew by this factor."""
        if not self.point.depth or not targets:
            return True
        load = replace(self._load, requests=int(growth * self._load.requests))
        return operating_point(([], targets), load, 0, 1, 0.0).tokens_per_s >= self.point.tokens_per_s

    def depths(self, rows: np.ndarray, now: float) -> np.ndarray:
        """The next proposal's depth for each request of a target batch."""
        depths = np.full(len(rows), self.point.depth, np.int32)
        if not (self._probing and len(rows) and self._drafter):
            return depths
        round_s = self.point.round_s
        apart = any(
            draft.sibling is None for draft in self._pools[DRAFT]
        )  # a probe then misses a verification
        waits_s = self._handoff_s + (round_s if apart else 0.0)
        self._probes.save(round_s, now)
        probed = self._probes.choose(self._backlog(rows), self._drafter, self._load.context, waits_s)
        if probed is not None:
            depths[probed] = TUNING.probe_depth
            keep = min(1.0, TUNING.probe_memory / max(self._tried, 1))
            self._accepted *= keep
            self._tried *= keep
        return depths

    def cut(self, worker: WorkerState, rows: np.ndarray, budget: int) -> np.ndarray:
        """The likeliest tokens of the rows' proposals, as many as make this batch's rounds fastest."""
        requests = self._requests
        proposed = min(sum(requests.proposed[rows].tolist()), budget)
        tokens = np.arange(-1, proposed + 1) + worker.spec.max_tokens - budget
        tokens[0] = len(rows)
        seconds = worker.cost.curve(tokens, sum(requests.length[rows].tolist()))
        # Prefills have to run anyway, so their time is left out.
        return likeliest(self.chances(rows), seconds[1:] + (seconds[0] - seconds[1] + self.point.beside_s))


def _merit(point: OperatingPoint) -> float:
    return point.tokens_per_s / TUNING.margin ** (point.split > 1) / TUNING.stay_margin**point.ahead
