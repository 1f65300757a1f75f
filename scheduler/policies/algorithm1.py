"""Algorithm 1 and Eq. 5 to 8, on arrays with one entry per eligible request."""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nebulasd.scheduler.cost import MAX_ROUND_TOKENS


class Candidates(NamedTuple):
    finished: np.ndarray  # whether the predecessor has
    ready: np.ndarray  # its end, observed or predicted
    fetch_s: np.ndarray
    tokens: np.ndarray  # the most that the step has to run
    order: np.ndarray


class Bounds(NamedTuple):
    now: float
    available: float  # the worker's, a_w
    rows: int  # B_max
    tokens: int
    interval_s: float  # g_s
    slack_s: float  # Delta_s


class Selection(NamedTuple):
    sequences: np.ndarray  # indices of candidates, in ranked order
    scheduled_tokens: np.ndarray  # tokens for each; less than it needs for a chunk
    start: float  # Eq. 6


def reconstruct(candidates: Candidates, bounds: Bounds) -> Selection:
    finished, ready, fetch_s, tokens, order = candidates
    solo = np.maximum(np.maximum(ready, bounds.available), bounds.now + fetch_s)  # Eq. 6 for {r}
    # Line 2. Finished predecessors ended in the past and solo starts are not, so one key orders both.
    key = np.where(finished, np.minimum(ready, bounds.now) - 1.0, solo)
    front, scheduled_tokens = _front(key, order, tokens, bounds)
    ready = ready[front]
    deadline = np.maximum(ready + bounds.interval_s, solo[front]) + bounds.slack_s  # Eq. 7
    taken, start = admissible(ready, fetch_s[front], deadline, bounds.now, bounds.available)
    return Selection(front[taken], scheduled_tokens[taken], start)


def first(key: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """Indices of the `count` least (key, order), least first. Of many, only those are sorted."""
    if len(key) <= max(count, 256):
        return np.lexsort((order, key))[:count]
    cut = np.partition(key, count - 1)[count - 1]
    below = (key < cut).nonzero()[0]
    tied = (key == cut).nonzero()[0]
    room = count - len(below)
    index = np.concatenate([below, tied[order[tied].argpartition(room - 1)[:room]]])
    return index[np.lexsort((order[index], key[index]))]


def _front(key: np.ndarray, order: np.ndarray, tokens: np.ndarray, bounds: Bounds) -> tuple[np.ndarray, ...]:
    """Line 3, under the token budget. Prefills, oldest first, share what rounds leave, or a quarter."""
    long = tokens > MAX_ROUND_TOKENS
    if np.count_nonzero(long):
        rounds, prefills = np.flatnonzero(~long), np.flatnonzero(long)
        rounds = rounds[first(key[rounds], order[rounds], bounds.rows)]
        prefills = prefills[first(order[prefills], order[prefills], bounds.rows)]
        budget = max(bounds.tokens - int(tokens[rounds].sum()), bounds.tokens // 4, MAX_ROUND_TOKENS)
        chunks = np.minimum(tokens[prefills], budget - (np.cumsum(tokens[prefills]) - tokens[prefills]))
        front = np.concatenate([rounds, prefills[chunks >= MAX_ROUND_TOKENS]])
        ranked = first(key[front], order[front], bounds.rows)
        front, scheduled_tokens = (
            front[ranked],
            np.concatenate([tokens[rounds], chunks[chunks >= MAX_ROUND_TOKENS]])[ranked],
        )
    else:
        front = first(key, order, bounds.rows)
        scheduled_tokens = tokens[front]
    within = bisect_right([*accumulate(scheduled_tokens.tolist())], bounds.tokens)
    return front[:within], scheduled_tokens[:within]


def admissible(
    ready: np.ndarray, fetch_s: np.ndarray, deadline: np.ndarray, now: float, available: float
) -> tuple[np.ndarray, float]:
    """Lines 4 to 8: take each request in turn if the batch still starts by every member's deadline.

    Returns those taken and the start. Fetches share one link, so Eq. 5 is their sum.
    """
    taken = np.arange(len(ready))
    while True:
        inputs = np.maximum(np.maximum.accumulate(ready[taken]), available)
        kv_ready = now + np.add.accumulate(fetch_s[taken])
        start, due = np.maximum(inputs, kv_ready), np.minimum.accumulate(deadline[taken])
        late = int((start > due).argmax())
        if not late:  # the first is never late: its deadline is past its solo start
            return taken, float(start[-1])
        # The bounds only tighten, so whoever cannot join this prefix cannot join a longer one.
        rest, last = taken[late + 1 :], late - 1
        start = np.maximum(np.maximum(ready[rest], inputs[last]), kv_ready[last] + fetch_s[rest])
        taken = np.concatenate([taken[:late], rest[start <= np.minimum(deadline[rest], due[last])]])
