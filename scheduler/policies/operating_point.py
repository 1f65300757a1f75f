"""The operating point: proposal depth and batch limits, from the cost model and observed acceptance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.tables.workers import WorkerState

Pools = Sequence[Sequence[WorkerState]]  # the workers of each stage

# The paper's service intervals (160 and 130 ms) and slack (30 ms), as multiples of its round of 115 ms.
INTERVALS = (1.39, 1.13)
SLACK = 0.26


@dataclass(frozen=True)
class Load:
    requests: int
    context: int  # the requests' mean length
    prompt_share: float  # prompt tokens, which a draft has to prefill, per output token
    handoff_s: float = 0.0  # lost before each batch, to the engine and its messages


@dataclass(frozen=True, kw_only=True)
class OperatingPoint:
    depth: int = 0
    split: int = 1  # batches into which a worker's share of the requests is cut
    rows: tuple[int, int] = (1, 1)  # in a batch of each stage
    round_s: float = 0.0
    tokens_per_s: float = 0.0
    verified: float = 0.0  # proposed tokens that are verified, in a mean round of a request
    accepted: float = 0.0  # and that are accepted
    request_s: tuple[float, float] = (0.0, 0.0)  # each stage's batch time, divided by the batch's rows
    beside_s: float = 0.0  # from one verification's end to the next one's start on its worker
    min_confidence: float = 0.0  # as in `Run`
    ahead: bool = False  # whether drafts continue during verification


def devices(pool: Sequence[WorkerState]) -> set[tuple[int, str]]:
    return {(worker.node, worker.spec.device) for worker in pool}


def operating_point(pools: Pools, load: Load, depth: int, split: int, rate: float) -> OperatingPoint:
    """Predict the throughput of a closed loop of requests at one depth and acceptance rate (Eq. 2 and 3).

      tokens a round = 1 + rate + ... + rate^depth
      capacity       = a stage's devices * rows in a batch / (batch time + handoff)
      rounds/s       = min(draft capacity, target capacity, requests / time for one request's cycle)

    Where the stages share devices their times add, so the two capacities become 1 / (1 / draft + 1 / target).
    The draft's capacity also pays for its prefill of the prompts.
    """
    rows = [1, 1]
    capacity = [math.inf, math.inf]
    round_s = 0.0
    cycle_s = 0.0
    request_s = [0.0, 0.0]
    used = [devices(pool) for pool in pools]
    drafted = bool(depth and pools[DRAFT])
    for stage in (DRAFT, TARGET) if drafted else (TARGET,):
        worker = pools[stage][0]
        drafting = stage == DRAFT
        width = 1 if drafting else depth + 1  # tokens of each request in a forward
        share = math.ceil(load.requests / (len(pools[stage]) * split))
        count = rows[stage] = max(1, min(share, worker.spec.max_rows, worker.spec.max_tokens // width))
        shape = BatchShape(count, count * width, count * load.context, depth if drafting else 0)
        seconds = worker.predict(shape)
        request_s[stage] = (seconds + load.handoff_s if drafting else seconds) / count
        if depth and worker.spec.head:
            seconds = worker.predict(shape._replace(steps=depth))
            request_s[DRAFT] = seconds / count - request_s[TARGET]
        seconds += load.handoff_s
        capacity[stage] = len(used[stage]) * count / seconds
        round_s += seconds
        cycle_s += seconds * share / count  # a cohort past the limit takes several batches
    tokens = sum(rate**position for position in range(depth + 1))
    shared = used[DRAFT] & used[TARGET]

    def rounds_per_s(drafts: float) -> float:
        both = 1 / (1 / drafts + 1 / capacity[TARGET]) if shared else min(drafts, capacity[TARGET])
        return min(both, load.requests / cycle_s)

    busy = min(len(used[TARGET]), load.requests)
    beside_s = rows[TARGET] * (busy / rounds_per_s(capacity[DRAFT]) - request_s[TARGET])
    if drafted:
        prefill_s = tokens * load.prompt_share * pools[DRAFT][0].draft_prefill_s / len(used[DRAFT])
        capacity[DRAFT] = 1 / (1 / capacity[DRAFT] + prefill_s)
    return OperatingPoint(
        depth=depth,
        split=split,
        rows=(rows[DRAFT], rows[TARGET]),
        round_s=round_s,
        tokens_per_s=tokens * rounds_per_s(capacity[DRAFT]),
        verified=depth,
        accepted=tokens - 1,
        request_s=(request_s[DRAFT], request_s[TARGET]),
        beside_s=max(beside_s, 0.0) if depth else load.handoff_s,
    )


def drafting_ahead(point: OperatingPoint, rate: float) -> OperatingPoint:
    """Return the point as it would be if each request had its own target, and was drafted ahead.

    With draft time D, verification time V and depth k, the draft makes k + 1 tokens during a verification. It
    must draft again unless the proposal and its guess at the bonus token were all accepted. So the target
    waits

      max(D (k + 1) / k - V, 0) + (1 - rate^(k + 1)) D
    """
    draft_s = point.request_s[DRAFT] * point.rows[DRAFT]
    verify_s = point.round_s - draft_s
    right = rate ** (point.depth + 1)
    waits_s = max(draft_s * (point.depth + 1) / point.depth - verify_s, 0.0) + (1 - right) * draft_s
    speedup = point.round_s / (verify_s + waits_s)
    return replace(point, tokens_per_s=speedup * point.tokens_per_s, beside_s=waits_s, ahead=True)
