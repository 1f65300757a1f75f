"""The depth tuner: tracks load and acceptance rate, and chooses the operating point that suits them.

An operating point is a proposal depth with its batch sizes (operating_point.py). At a fixed `--depth` the
tuner chooses only the batch sizes and whether to draft ahead. Under `auto` it also chooses the depth, which
may be 0 (plain decoding). It then measures acceptance with probes, which draft for one request (probes.py).
To draft ahead is to go on drafting during verification. Equation numbers are the paper's.
"""

import math
from dataclasses import replace

import numpy as np

from nebulasd.scheduler.cost import BatchShape, Cost
from nebulasd.scheduler.messages import DRAFT, DRAFTED, FORCED, MAX_DEPTH, TARGET
from nebulasd.scheduler.policies.budget import likeliest, with_confidence
from nebulasd.scheduler.policies.confidence import PLACES, Calibration, kinds
from nebulasd.scheduler.policies.lookup_prices import LookupPrices, auto_prices, fixed_prices, row_price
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
        self._looks_up = looks_up  # whether a lookup is on, which can propose without a drafter
        # Exponentially decayed counts of the draft tokens that were compared with the target's, and accepted.
        self._tried = 0.0
        self._accepted = 0.0
        self._pools: Pools = ([], [])
        self._load = Load(0, 1, 0.0)
        self._rate = 0.0  # the acceptance rate for which `point` was chosen
        self._stale_at = 0.0
        self._handoff_s = 0.0
        self._probing = False
        self._probes = Probes()
        self.calibration = Calibration()
        self.point = OperatingPoint()
        self.tree_room = 0  # the most tokens that a proposal with branches may have
        # Whether a draft should wait until all its requests fit one batch. Otherwise, small groups of
        # requests that go through the stages together would never merge.
        self.drafts_all_at_once = False
        self.lookup_prices = LookupPrices()

    @property
    def acceptance(self) -> float:
        """The acceptance rate: the probability that a draft token is accepted, if those before it were.

        (accepted + prior_rate * prior_tokens) / (tried + prior_tokens)
        """
        return (self._accepted + TUNING.prior_rate * TUNING.prior_tokens) / (
            self._tried + TUNING.prior_tokens
        )

    def observe(self, rows: np.ndarray, tried: np.ndarray, accepted: np.ndarray) -> None:
        """Update the acceptance rate, and under `auto` the calibration, from one verified batch.

        For each row, the first `tried` proposed tokens were compared with the target's, and the first
        `accepted` matched. With n draft tokens compared in this batch, each running count becomes

          count = acceptance_memory^n * count + this batch's count
        """
        requests = self._requests
        source = requests.source[rows]
        compared = (tried[:, None] > PLACES) & (source != FORCED)
        if self._auto:
            kind = kinds(source[:, 0], requests.greedy[rows])
            self.calibration.observe(kind, requests.confidence[rows], compared, accepted)
        # A forced token inside a draft's proposal takes a position like any other, so it is counted too.
        drafted = (compared & (source == DRAFTED)).any(axis=1)
        count = sum(tried[drafted].tolist())
        fade = TUNING.acceptance_memory**count
        self._accepted = fade * self._accepted + sum(accepted[drafted].tolist())
        self._tried = fade * self._tried + count
        if self._auto and abs(self.acceptance - self._rate) > TUNING.acceptance_drift:
            self.invalidate()

    def observe_handoff(self, seconds: float) -> None:
        """Update the mean handoff: the time from when a batch has its inputs and device until it starts.

        The mean is an exponential moving average. Each observation is clipped, so one stall moves it little.
        """
        seconds = min(max(seconds, 0.0), 2 * self._handoff_s + TUNING.handoff_margin_s)
        self._handoff_s += TUNING.handoff_gain * (seconds - self._handoff_s)

    def chances(self, rows: np.ndarray) -> np.ndarray:
        """Return [rows, positions]: the probability that each proposal is accepted up to each position."""
        requests = self._requests
        source = requests.source[rows]
        kind = kinds(source[:, 0], requests.greedy[rows])
        return self.calibration.chances(
            kind, requests.confidence[rows], requests.proposed[rows], source == FORCED
        )

    def interval_s(self, stage: int) -> float:
        """The stage's service interval, g_s of Eq. 7: the user's, or else a multiple of the round time."""
        fixed = (self._settings.draft_interval_ms, self._settings.target_interval_ms)[stage]
        return INTERVALS[stage] * self.point.round_s if fixed is None else fixed / 1e3

    @property
    def slack_s(self) -> float:
        """The delay allowed for forming a batch, Delta_s of Eq. 7: the user's, or else a share of a round."""
        fixed = self._settings.slack_ms
        return SLACK * self.point.round_s if fixed is None else fixed / 1e3

    def invalidate(self) -> None:
        self._stale_at = 0.0

    def update(self, pools: Pools, count: int, now: float) -> None:
        """Choose the operating point for `count` live requests, unless the last choice still holds."""
        # Any rise in the request count forces a new choice, but a small fall does not.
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
            if not (self._drafter or self._looks_up):
                depth = 0
            splits = (1, 2) if depth else (1,)  # plain decoding has no second stage to overlap with
            points = [operating_point(pools, self._load, depth, split, self._rate) for split in splits]
            self.point = max(points + self._points_ahead(points[:1], self._rate), key=_merit)
        else:
            self.point = self._choose()
        room = [len(pools[stage]) * self.point.rows[stage] for stage in (DRAFT, TARGET)]
        # If the targets need several batches for everyone, a small account would wait for all of a large one.
        unfair = count > room[TARGET] and np.ptp(requests.account[requests.live]) > 0
        fits = self.point.split == 1 and count <= room[DRAFT]
        self.drafts_all_at_once = self.point.depth > 0 and fits and not unfair
        self.tree_room = self._tree_room()
        if self._looks_up:
            self.lookup_prices = self._price_lookups()
        least_s = TUNING.retune_s if self._auto else 0.0
        self._stale_at = now + max(TUNING.retune_rounds * self.point.round_s, least_s)

    @property
    def _drafter(self) -> Cost | None:
        """The cost model of the draft workers or of the targets' draft head; None if there is neither."""
        drafts, targets = self._pools
        return drafts[0].cost if drafts else targets[0].head_cost

    def _choose(self) -> OperatingPoint:
        """Choose the point under `auto`. Drafting needs less margin to go on than to begin (hysteresis)."""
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
        """Return a drafting point if it clearly beats `plain`, and otherwise `plain`.

        Drafting opens with a draft prefill of every request, whose cost is spread over the tokens still to be
        generated. With acceptance rate a, estimated from n tokens, and R requests, drafting begins if

          merit(a - caution * error) > margin * plain tokens/s
          error = sqrt(a (1 - a) / (n + prior_tokens)) * (1 - 1 / R)

        Otherwise probes are turned on, provided that drafting would win at `easy_rate`.
        """
        live = self._requests.live.nonzero()[0]
        left = np.minimum(self._requests.limit[live] - self._requests.length[live], TUNING.far_tokens)
        share = max(self._load.prompt_share, self._backlog(live).sum() / left.sum())
        load = replace(self._load, prompt_share=share)

        def wins_at(rate: float) -> bool:
            return (
                _merit(self._best_drafting_point(load, max(rate, 1e-3))) > TUNING.margin * plain.tokens_per_s
            )

        error = math.sqrt(self._rate * (1 - self._rate) / (self._tried + TUNING.prior_tokens))
        error *= 1 - 1 / load.requests  # with one request, a probe risks as much as drafting does
        if wins_at(self._rate - TUNING.caution * error):
            return self._best_drafting_point(load, self._rate)
        self._probing = wins_at(TUNING.easy_rate)
        return plain

    def _best_drafting_point(self, load: Load, rate: float) -> OperatingPoint:
        """Return the best point at a depth above 0: proposals uncut, cut by confidence, or drafted ahead."""
        pools = self._pools
        assert self._drafter
        most = self._settings.max_depth
        depths = range(1 + (most if self._drafter.one_pass else min(most, MAX_AUTO_DEPTH)))
        splits = (1, 2) if pools[DRAFT] and load.requests > len(pools[TARGET]) else (1,)
        grid = [[operating_point(pools, load, depth, split, rate) for depth in depths] for split in splits]
        best = max((point for points in grid for point in points[1:]), key=_merit)
        # A batch reserves room for uncut proposals. If a depth leaves it fewer rows, no cut wins them back.
        points = [point for point in grid[best.split - 1] if point.rows[TARGET] >= best.rows[TARGET]]
        stops_early = all(worker.spec.stops_early for worker in pools[DRAFT] or pools[TARGET])
        informed = with_confidence(
            points, self.calibration.sample(rate), stops_early, self._fixed_share(best)
        )
        return max(best, informed, *self._points_ahead(grid[0], rate), key=_merit)

    def _points_ahead(self, points: list[OperatingPoint], rate: float) -> list[OperatingPoint]:
        """Return the drafting-ahead version of each point, or nothing if drafts cannot run ahead.

        Drafting ahead needs one target device and one other draft device for each request.
        """
        drafts, targets = map(devices, self._pools)
        settings = self._settings
        room = min(len(drafts), len(targets)) if drafts.isdisjoint(targets) else 0
        if drafts == targets and settings.policy_name == "homes":  # that policy moves drafts to idle devices
            room = len(targets) // 2
        if self._load.requests > room or settings.draft_ahead == "off":
            return []
        return [drafting_ahead(point, rate) for point in points if point.depth]

    @property
    def drafts_ahead(self) -> bool:
        return self.point.ahead or self._settings.draft_ahead == "on"

    def _fixed_share(self, point: OperatingPoint) -> float:
        """The share of a draft step's time that remains however few requests are in the batch.

        time of a forward of one token / time of one step of the point's draft batch
        """
        assert self._drafter
        rows = point.rows[DRAFT]
        whole = self._drafter.batch_s(BatchShape(rows, rows, rows * self._load.context, 1))
        return self._drafter.forward_s(1) / whole

    def _backlog(self, rows: np.ndarray) -> np.ndarray:
        """For each row, return the tokens that a draft worker would have to prefill; 0 with a draft head."""
        if not self._pools[DRAFT]:
            return np.zeros(len(rows), int)
        known = np.maximum(self._drafts.held[rows], self._drafts.stored[rows])
        return self._requests.length[rows] - known

    def _tree_room(self) -> int:
        """Under `auto`, trees are grown only while a good runner-up would pay for its row in the forward."""
        most = min(target.spec.tree_size for target in self._pools[TARGET])
        if not (most and self._auto and self._settings.tree_size == "auto"):
            return most
        most = min(most, MAX_DEPTH)
        price = row_price(self.point, self._pools[TARGET], self._load.context, most)
        return most if price < TUNING.runner_up_rate and not self.drafts_ahead else 0

    def _price_lookups(self) -> LookupPrices:
        point = self.point
        if not self._auto:
            return fixed_prices(point.depth if self._drafter else 0)
        rows = point.rows[TARGET]
        # The time saved when one request skips its draft. Alone, it saves all the time between verifications.
        # In a batch it saves only its part of what shrinks: beside_s * (1 - fixed share) / rows.
        skipped_s = point.beside_s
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
        """Return the next proposal's depth for each request of a target batch, with a probe if one is due."""
        depths = np.full(len(rows), self.point.depth, np.int32)
        if not (self._probing and len(rows) and self._drafter):
            return depths
        round_s = self.point.round_s
        # If a draft has a device to itself, the target runs on, and the probed request misses one round.
        apart = any(draft.sibling is None for draft in self._pools[DRAFT])
        waits_s = self._handoff_s + (round_s if apart else 0.0)
        self._probes.save(round_s, now)
        probed = self._probes.choose(self._backlog(rows), self._drafter, self._load.context, waits_s)
        if probed is not None:
            depths[probed] = min(TUNING.probe_depth, self._settings.max_depth)
            # Scale down the old counts, so that the probe can move the acceptance rate.
            keep = min(1.0, TUNING.probe_memory / max(self._tried, 1))
            self._accepted *= keep
            self._tried *= keep
        return depths

    def cut(self, worker: WorkerState, rows: np.ndarray, budget: int) -> np.ndarray:
        """Return how many tokens of each row's chain or trunk to verify, at most `budget` in all."""
        proposed = min(sum(self._requests.proposed[rows].tolist()), budget)
        return self.cut_nodes(worker, rows, self.chances(rows), worker.spec.max_tokens - budget, proposed)

    def cut_nodes(
        self, worker: WorkerState, rows: np.ndarray, probabilities: np.ndarray, others: int, most: int
    ) -> np.ndarray:
        """Return how many of each row's draft tokens to verify, at most `most` in all.

        `probabilities` is [rows, draft tokens], likeliest first. The batch has `others` further tokens: one
        for each row, and any prefill chunks. With T(n) the target's time for n tokens, a round that verifies
        n draft tokens is charged

          seconds(n) = T(others + n) - prefill_s + beside_s + sequence_s * rows

        Prefills have to run anyway, so their time is left out: prefill_s = T(others) - T(rows).
        """
        tokens = others + np.arange(-1, most + 1)
        tokens[0] = len(rows)  # so that one call gives every time
        seconds = worker.cost.curve(tokens, sum(self._requests.length[rows].tolist()))
        prefill_s = seconds[1] - seconds[0]
        fixed_s = self.point.beside_s + worker.cost.sequence_s * len(rows)
        return likeliest(probabilities, seconds[1:] + (fixed_s - prefill_s))


def _merit(point: OperatingPoint) -> float:
    """A point's tokens/s, divided by the margins by which a second batch and drafting ahead must win."""
    merit = point.tokens_per_s
    if point.split > 1:
        merit /= TUNING.margin
    if point.ahead:
        merit /= TUNING.stay_margin
    return merit
