"""What a batch's result does to its requests: a proposal is noted, or tokens are committed.

Both functions return the rows whose new KV is worth keeping.
"""

from typing import Any

import numpy as np

from nebulasd.scheduler.messages import DRAFT, TARGET, Done, Run
from nebulasd.scheduler.request import Update
from nebulasd.scheduler.state import State
from nebulasd.scheduler.table import Job
from nebulasd.scheduler.workers import Batch


def _spans(counts: np.ndarray) -> list[tuple[int, int]]:
    ends = np.cumsum(np.maximum(counts, 0)).tolist()
    return list(zip([0, *ends], ends))


def take_proposals(state: State, batch: Batch, run: Run, event: Done) -> np.ndarray:
    table, kv, live = state.table, state.kv[DRAFT], state.table.live[batch.rows]
    proposed, tokens, spans = live & (run.picks > 0), event.tokens.tolist(), _spans(event.counts)
    for i in np.flatnonzero(proposed).tolist():
        job: Job = table.job[batch.rows[i]]
        job.tokens.extend(tokens[slice(*spans[i])])
        job.strikes[DRAFT] = 0
    table.depth[batch.rows[proposed]] = event.counts[proposed]
    rows = batch.rows[live]
    kv.held[rows] = np.minimum(kv.reach[rows], table.length[rows] - 1)
    return rows


def commit(state: State, batch: Batch, run: Run, event: Done) -> np.ndarray:
    table, stats, record = state.table, state.stats, batch.record
    live, before = table.live[batch.rows], table.length[batch.rows]
    tokens, spans, scored = event.tokens.tolist(), _spans(event.counts), _spans(event.score_counts)
    rows, lengths, picks, counts = (a.tolist() for a in (batch.rows, before, run.picks, event.counts))
    ended, updates = [], []
    for i in np.flatnonzero(live & ((event.counts != 0) | (event.score_counts > 0))).tolist():
        job: Job = table.job[rows[i]]
        if counts[i] < 0:
            live[i] = False
            state.fail(job, "the target's logits are NaN")
            continue
        new, finish = _cut(job, tokens[slice(*spans[i])], lengths[i])
        drafted, accepted = max(picks[i] - 1, 0), max(counts[i] - 1, 0)
        if len(new) <= accepted:  # what lies past the end was never asked for
            drafted = accepted = len(new)
        extra = _logprobs(job, event, scored[i], counts[i] - len(new)) if job.score_from >= 0 else {}
        if extra:
            table.sampling["score_from"][rows[i]] = job.score_from
        if new:
            del job.tokens[lengths[i] :]
            job.tokens.extend(new)
            job.strikes[TARGET] = 0
            table.length[rows[i]] = len(job.tokens)
            first = lengths[i] == len(job.request.prompt)
            record.rounds += not first
            stats.prompt_tokens += first * lengths[i]
        updates.append(
            Update(job.request.id, new, drafted, accepted, job.migrations, job.cached_tokens, finish, **extra)
        )
        stats.cached_tokens += job.cached_tokens
        job.migrations = job.cached_tokens = 0
        if finish:
            ended.append(job)
    _count(state, batch, updates)

    kept, picked = batch.rows[live], (run.picks > 0)[live]
    agreed = (before + np.maximum(event.counts - 1, 0))[live]
    state.kv[TARGET].settle(kept, agreed)
    _next_round(state, kept[picked], agreed[picked])
    for job in ended:
        state.finish(job)
    return kept


def _cut(job: Job, new: list[int], length: int) -> tuple[list[int], Any]:
    assert length + len(new) <= job.limit
    stops = job.request.stop_ids
    if not stops.isdisjoint(new):
        return new[: 1 + next(i for i, token in enumerate(new) if token in stops)], "stop"
    return new, "length" if length + len(new) == job.limit else None


def _logprobs(job: Job, event: Done, span: tuple[int, int], dropped: int) -> dict[str, Any]:
    if span[0] == span[1]:
        return {}
    width = len(event.scores) // int(event.score_counts.sum())
    part = np.s_[span[0] : span[1] - dropped, : 1 + (job.request.logprobs or 0)]
    ids, values = event.score_ids.reshape(-1, width)[part], event.scores.reshape(-1, width)[part]
    job.score_from += len(ids)
    return dict(logprob_ids=ids, logprobs=values)


def _count(state: State, batch: Batch, updates: list[Update]) -> None:
    stats, record = state.stats, batch.record
    state.work.updates += updates
    record.generated = sum(len(update.tokens) for update in updates)
    stats.generated += record.generated
    stats.rounds += record.rounds
    pairs = [(update.drafted, update.accepted) for update in updates if update.drafted]
    if pairs:
        drafted, accepted = np.array(pairs).T
        state.policy.observe(drafted, accepted)
        stats.drafted += int(drafted.sum())
        stats.accepted += int(accepted.sum())
        for position in range(int(drafted.max())):
            stats.drafted_at[position] += int(np.count_nonzero(drafted > position))
            stats.accepted_at[position] += int(np.count_nonzero(accepted > position))


def _next_round(state: State, rows: np.ndarray, agreed: np.ndarray) -> None:
    """The lengths are known now: the draft keeps what was accepted, and the next proposal may shrink."""
    table = state.table
    state.kv[DRAFT].settle(rows, agreed)
    table.bound[rows], table.suspect[rows] = table.length[rows], False
    room = table.limit[rows] - table.length[rows] - 1
    state.decode_plainly(rows[(table.depth[rows] > 0) & (room < 1)])
    table.depth[rows] = np.minimum(table.depth[rows], np.maximum(room, 0))
