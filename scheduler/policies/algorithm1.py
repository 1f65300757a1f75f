"""The paper's batch reconstruction (Algorithm 1, Eq. 5 to 8), on arrays with one entry per request."""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nebulasd.scheduler.cost import MAX_ROUND_TOKENS


class Candidates(NamedTuple):
    finished: np.ndarray  # whether the request's previous stage (its predecessor) has finished
    ready: np.ndarray  # when the predecessor ends, observed or predicted
    fetch_s: np.ndarray  # the time to fetch the request's KV
    tokens: np.ndarray  # the most tokens that the request's step has to run
    order: np.ndarray  # of arrival, which breaks ties


class Bounds(NamedTuple):
    now: float
    available: float  # a_w, when the worker can start a batch
    rows: int  # B_max
    tokens: int  # the batch's token budget
    interval_s: float  # g_s, the service interval
    slack_s: float  # Delta_s, the delay allowed for forming a batch
    round_tokens: int = MAX_ROUND_TOKENS  # a step with more tokens is a prefill


class Selection(NamedTuple):
    sequences: np.ndarray  # indices of candidates, in ranked order
    scheduled_tokens: np.ndarray  # for each request; a prefill chunk has fewer than the request needs
    start: float  # Eq. 6


def reconstruct(candidates: Candidates, bounds: Bounds) -> Selection:
    """Algorithm 1: rank the candidates, and batch the first ones that make no request miss its deadline."""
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
    """Return the indices of the `count` least (key, order), least first, without sorting a long array."""
    if len(key) <= max(count, 256):
        return np.lexsort((order, key))[:count]
    cut = np.partition(key, count - 1)[count - 1]
    below = (key < cut).nonzero()[0]
    tied = (key == cut).nonzero()[0]
    room = count - len(below)
    index = np.concatenate([below, tied[order[tied].argpartition(room - 1)[:room]]])
    return index[np.lexsort((order[index], key[index]))]


def _front(key: np.ndarray, order: np.ndarray, tokens: np.ndarray, bounds: Bounds) -> tuple[np.ndarray, ...]:
    """Line 3: return the best-ranked candidates that fit the batch, and the tokens scheduled for each.

    Chunked prefill: prefills, oldest first, share the tokens that rounds leave, and at least a quarter of the
    budget.
    """
    long = tokens > bounds.round_tokens
    if np.count_nonzero(long):
        rounds, prefills = np.flatnonzero(~long), np.flatnonzero(long)
        rounds = rounds[first(key[rounds], order[rounds], bounds.rows)]
        prefills = prefills[first(order[prefills], order[prefills], bounds.rows)]
        budget = max(bounds.tokens - int(tokens[rounds].sum()), bounds.tokens // 4, MAX_ROUND_TOKENS)
        chunks = np.minimum(tokens[prefills], budget - (np.cumsum(tokens[prefills]) - tokens[prefills]))
        large_enough = chunks >= MAX_ROUND_TOKENS
        front = np.concatenate([rounds, prefills[large_enough]])
        ranked = first(key[front], order[front], bounds.rows)
        front = front[ranked]
        scheduled_tokens = np.concatenate([tokens[rounds], chunks[large_enough]])[ranked]
    else:
        front = first(key, order, bounds.rows)
        scheduled_tokens = tokens[front]
    within = bisect_right([*accumulate(scheduled_tokens.tolist())], bounds.tokens)
    return front[:within], scheduled_tokens[:within]


def admissible(
    ready: np.ndarray, fetch_s: np.ndarray, deadline: np.ndarray, now: float, available: float
) -> tuple[np.ndarray, float]:
    """Lines 4 to 8: add each request in order if the batch still starts by the deadline of all in it.

    Returns the indices taken and the batch's start. Fetches share one link, so Eq. 5 is their sum.
    """
    taken = np.arange(len(ready))
    while True:
        inputs = np.maximum(np.maximum.accumulate(ready[taken]), available)
        kv_ready = now + np.add.accumulate(fetch_s[taken])
        start = np.maximum(inputs, kv_ready)  # of each prefix of `taken`, as a batch
        due = np.minimum.accumulate(deadline[taken])
        late = int((start > due).argmax())
        if not late:  # the first is never late: its deadline is past its solo start
            return taken, float(start[-1])
        # The bounds only tighten, so whoever cannot join this prefix cannot join a longer one.
        rest = taken[late + 1 :]
        last = late - 1
        start = np.maximum(np.maximum(ready[rest], inputs[last]), kv_ready[last] + fetch_s[rest])
        taken = np.concatenate([taken[:late], rest[start <= np.minimum(deadline[rest], due[last])]])
