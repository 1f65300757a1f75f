"""The prices, in tokens, by which a lookup's hit is weighed against the draft that it would replace."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nebulasd.scheduler.messages import TARGET
from nebulasd.scheduler.policies.operating_point import OperatingPoint
from nebulasd.scheduler.policies.tuning import TUNING
from nebulasd.scheduler.tables.workers import WorkerState


@dataclass(frozen=True, kw_only=True)
class LookupPrices:
    token_s: float = 0.0  # the time in which a target makes a token
    verified_token: float = 0.0  # the tokens that a target makes in the time of verifying one more
    draft_worth: float = 0.0  # the tokens that a request loses by skipping its draft
    depth: int = 0  # the most tokens to look up, whatever the draft's depth


def fixed_prices(draft_depth: int) -> LookupPrices:
    """Return prices for a fixed depth. Nothing is learnt, so no request's proposals depend on another's."""
    return LookupPrices(draft_worth=sum(TUNING.rival_rate**place for place in range(1, 1 + draft_depth)))


def auto_prices(
    point: OperatingPoint, targets: Sequence[WorkerState], context: int, skipped_s: float, max_depth: int
) -> LookupPrices:
    """Return prices under `auto`. `skipped_s` is the time that a round saves if one request skips its draft.

    token_s        = targets / tokens per second
    verified_token = (what one more token for every row adds to a batch's time) / rows / token_s
    draft_worth    = max(accepted - verified_token * verified - skipped_s / token_s, 0)
    """
    rows = point.rows[TARGET]
    token_s = len(targets) / point.tokens_per_s
    price = row_price(point, targets, context)
    # Most of the room that is reserved for lookups goes unused, so they get half a batch at most.
    room = targets[0].spec.max_tokens // (2 * rows) - 1
    return LookupPrices(
        token_s=token_s,
        verified_token=price,
        draft_worth=max(point.accepted - price * point.verified - skipped_s / token_s, 0.0),
        depth=max(min(max_depth, room), 0) if price < TUNING.easy_rate else 0,
    )


def row_price(point: OperatingPoint, targets: Sequence[WorkerState], context: int, most: int = 1) -> float:
    """Return what verifying one more draft token costs, in the output tokens that its time would give.

    Each request may add up to `most` tokens. The price is the lowest average, since the cost curve has steps.
    """
    rows = point.rows[TARGET]
    added = np.arange(most + 1)
    seconds = targets[0].cost.curve(rows * (1 + point.verified + added), rows * context)
    each_s = ((seconds[1:] - seconds[0]) / added[1:]).min()
    return max(float(each_s), 0.0) / rows / (len(targets) / point.tokens_per_s)
