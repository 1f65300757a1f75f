"""Follows the load and the acceptance, and keeps the operating point that suits them."""

import math
from dataclasses import replace

import numpy as np

from nebulasd.scheduler.cost import MAX_ROUND_TOKENS, BatchShape, Cost
from nebulasd.scheduler.messages import DRAFT, DRAFTED, FORCED, TARGET
from nebulasd.scheduler.policies.budget import likeliest, with_confidence
from nebulasd.scheduler.policies.confidence import PLACES, Calibration, kinds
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
        self._hoped_per_s = 0.0  # tokens a second, while probes find out whether drafting wins as expected
        self._probe_share = 0.0
        self._probe_credit_s = 0.0
        self._probe_s = 0.0  # what the next probe is thought to cost
        self._routed_at = math.inf
        self.calibration = Calibration()
        self.point = OperatingPoint()
        # Whether a draft does best to take all its requests at once: small cohorts never merge unaided.
        self.drafts_all_at_once = False
        self.token_s = 0.0  # in which a target makes a token
        self.price = 0.0  # the tokens that it makes in the time of verifying one more
        self.draft_worth = 0.0  # the tokens that a request loses by skipping its draft
        self.lookup_depth = 0
        self.long_read = math.inf  # the tokens that a draft takes in during the rounds of a long read
        self._read_price = 0.0  # the tokens of output that pay for its reading one of a prompt

    @property
    def acceptance(self) -> float:
        """The chance that a drafted token is accepted, given that those before it were."""
        return (self._accepted + TUNING.prior_rate * TUNING.prior_tokens) / (
            self._tried + TUNING.prior_tokens
        )

    def observe(self, rows: np.ndarray, tried: np.ndarray, stood: np.ndarray) -> None:
        """Of each row's proposal, the first `tried` tokens met the target's, and the first `stood` agreed."""
        requests = self._requests
        source = requests.source[rows]
        chosen = (tried[:, None] > PLACES) & (source != FORCED)
        if self._auto:
            kind = kinds(source[:, 0], requests.greedy[rows])
            self.calibration.observe(kind, requests.confidence[rows], chosen, stood)
        # A forced token inside a draft's proposal fills a place like any other, and so counts for its depth.
        drafted = (chosen & (source == DRAFTED)).any(axis=1)
        count = sum(tried[drafted].tolist())
        fade = TUNING.acceptance_memory**count
        self._accepted = fade * self._accepted + sum(stood[drafted].tolist())
        self._tried = fade * self._tried + count
        if self._auto and abs(self.acceptance - self._rate) > TUNING.acceptance_drift:
            self.invalidate()

    def observe_handoff(self, seconds: float) -> None:
        """From when a batch had its inputs and its device until it started. One stall moves this little."""
        seconds = min(max(seconds, 0.0), 2 * self._handoff_s + TUNING.handoff_floor_s)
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
            handoff_s=self._handoff_s * self._auto,
        )
        self._rate = self.acceptance
        if isinstance(depth := self._settings.depth, int):
            depth *= bool(self._drafter or self._looks_up)
            points = [operating_point(pools, self._load, depth, split, self._rate) for split in (1, 2)]
            self.point = max(points[: depth + 1] + self._ahead(points[:1], self._rate), key=_merit)
        else:
            self.point = self._choose()
            self._price_reads()
        fits = self.point.split == 1 and len(pools[DRAFT]) * self.point.rows[DRAFT] >= count
        self.drafts_all_at_once = self.point.depth > 0 and fits
        if self._looks_up:
            self._price_lookups()
        self._stale_at = now + max(TUNING.retune_rounds * self.point.round_s, TUNING.retune_s * self._auto)

    @property
    def _drafter(self) -> Cost | None:
        drafts, targets = self._pools
        return drafts[0].cost if drafts else targets[0].head_cost

    def _choose(self) -> OperatingPoint:
        plain = operating_point(self._pools, self._load, 0, 1, 0.0)
        self._probe_share = 0.0
        self._hoped_per_s = 0.0
        if not self._drafter:
            return plain
        if self.point.depth:
            point = self._drafting(self._load, self._rate)
            if _merit(point) / plain.tokens_per_s > TUNING.stay_margin:
                return point
        return self._begin(plain)

    def _begin(self, plain: OperatingPoint) -> OperatingPoint:
        """Drafting opens with a prefill of every request. Where a mistake would be dear, probes go first."""
        live = self._requests.live.nonzero()[0]
        left = np.minimum(self._requests.limit[live] - self._requests.length[live], TUNING.far_tokens)
        share = max(self._load.prompt_share, self._backlog(live).sum() / left.sum())
        load = replace(self._load, prompt_share=share)
        rate = self._rate

        def wins_at(rate: float) -> bool:
            return _merit(self._drafting(load, max(rate, 1e-3))) / plain.tokens_per_s > TUNING.margin

        point = self._drafting(load, rate)
        gain = _merit(point) / plain.tokens_per_s - TUNING.margin
        if gain <= 0:
            self._probe_share = TUNING.probe_share * wins_at(TUNING.easy_rate)
            return plain
        # A mistake costs that prefill, and the rounds that show it.
        stake = TUNING.mistake_rounds * (point.round_s / plain.round_s - 1) / left.mean()
        if drafts := self._pools[DRAFT]:
            stake += share * drafts[0].read_s / len(drafts) * plain.tokens_per_s
        doubt = TUNING.caution * math.sqrt(rate * (1 - rate) / (self._tried + TUNING.prior_tokens))
        doubt *= 1 - 1 / load.requests  # a probe of the only request would risk no less
        if gain > TUNING.odds * stake or wins_at(rate - doubt):
            return point
        self._probe_share = TUNING.probe_share + TUNING.probe_gain_share * gain
        self._hoped_per_s = point.tokens_per_s
        return plain

    def _drafting(self, load: Load, rate: float) -> OperatingPoint:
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
        informed = with_confidence(points, self.calibration.sample(rate), stops_early, self._shared(best))
        return max(best, informed, *self._ahead(grid[0], rate), key=_merit)

    def _ahead(self, points: list[OperatingPoint], rate: float) -> list[OperatingPoint]:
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

    def _shared(self, point: OperatingPoint) -> float:
        """The part of a draft's step that does not shrink with its batch."""
        assert self._drafter
        rows = point.rows[DRAFT]
        whole = self._drafter.batch_s(BatchShape(rows, rows, rows * self._load.context, 1))
        return self._drafter.forward_s(1) / whole

    def _backlog(self, rows: np.ndarray) -> np.ndarray:
        """The tokens that a draft lacks. A head lacks none."""
        known = np.maximum(self._drafts.held[rows], self._drafts.stored[rows])
        return (self._requests.length[rows] - known) * bool(self._pools[DRAFT])

    def _price_reads(self) -> None:
        """A read on a device of its own holds nobody up. On a target's, it delays all of its requests."""
        drafts, targets = self._pools
        point = self.point
        self.long_read = math.inf
        self._read_price = 0.0
        if not drafts or not point.depth or not (token_s := drafts[0].read_s):
            return
        self.long_read = max(TUNING.long_read_rounds * point.round_s / token_s, MAX_ROUND_TOKENS)
        if not devices(drafts).isdisjoint(devices(targets)):
            plain = operating_point(self._pools, self._load, 0, 1, 0.0)
            saved_s = max(plain.round_s - point.round_s / (1 + point.accepted), 1e-9)
            delay_s = token_s * max(self._load.requests / len(targets), 1)
            self._read_price = delay_s / saved_s / (1 - TUNING.lookup_share * self._looks_up)

    def pays_to_read(self, row: int, tokens: int) -> bool:
        """An answer is taken to use half of its room, or to go on for as long as it has so far."""
        requests = self._requests
        length = requests.length.item(row)
        room = requests.limit.item(row) - length
        left = min(room, max(min(room, TUNING.far_tokens) / 2, length - requests.prompt_len.item(row)))
        return tokens <= self.long_read or tokens * self._read_price < left

    def _price_lookups(self) -> None:
        point = self.point
        if not self._auto:  # nothing is learnt, so no request's proposals depend on another's
            self.draft_worth = sum(
                TUNING.rival_rate**place for place in range(1, 1 + point.depth * bool(self._drafter))
            )
            return
        targets = self._pools[TARGET]
        rows = point.rows[TARGET]
        tokens = rows * (1 + point.verified) + np.array([0, rows])
        before, after = targets[0].cost.curve(tokens, rows * self._load.context).tolist()
        self.token_s = len(targets) / point.tokens_per_s
        self.price = max(after - before, 0.0) / rows / self.token_s
        self.draft_worth = 0.0
        if point.depth and self._drafter:
            saved_s = point.beside_s * ((1 - self._shared(point)) / rows if rows > 1 else 1)
            self.draft_worth = max(point.accepted - self.price * point.verified - saved_s / self.token_s, 0.0)
        # Most of the room that it is granted goes unused, so it gets half a batch at most.
        room = targets[0].spec.max_tokens // (2 * rows) - 1
        self.lookup_depth = max(min(self._settings.max_depth, room), 0) * (self.price < TUNING.easy_rate)

    def plain_wins(self, targets: list[WorkerState], growth: float) -> bool:
        """Whether decoding plainly would be as fast as drafting, if the load grew by this factor."""
        if not (self.point.depth or self._hoped_per_s) or not targets:
            return True
        load = replace(self._load, requests=int(growth * self._load.requests))
        return operating_point(([], targets), load, 0, 1, 0.0).tokens_per_s >= max(
            self.point.tokens_per_s, self._hoped_per_s
        )

    def depths(self, rows: np.ndarray, now: float) -> np.ndarray:
        """The next proposal's depth for each member of a target batch."""
        depths = np.full(len(rows), self.point.depth, np.int32)
        self._probe_credit_s += self._probe_share * min(max(now - self._routed_at, 0), 2 * self.point.round_s)
        self._routed_at = now
        if self._probe_share and len(rows) and self._probe_credit_s >= self._probe_s:
            depths[self._probe(rows)] = TUNING.probe_depth
        return depths

    def _probe(self, rows: np.ndarray) -> np.ndarray:
        """Plain decoding shows no acceptance, so the members that are cheapest to draft keep trying."""
        assert self._drafter
        backlog = self._backlog(rows).clip(min=1)
        chosen = backlog.argsort(kind="stable")[: 1 + len(rows) // TUNING.probe_one_in]
        count = len(chosen)
        shape = BatchShape(count, int(backlog[chosen].sum()), count * self._load.context, TUNING.probe_depth)
        apart = any(draft.sibling is None for draft in self._pools[DRAFT])  # they then miss a verification
        self._probe_s = self._drafter.batch_s(shape) + self._handoff_s + apart * self.point.round_s
        if self._probe_credit_s < self._probe_s:
            return chosen[:0]
        self._probe_credit_s -= self._probe_s
        self._probe_s = 0.0
        keep = min(1.0, TUNING.probe_memory / max(self._tried, 1))  # old evidence fades
        self._accepted *= keep
        self._tried *= keep
        return chosen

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
