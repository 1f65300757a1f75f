"""What a batch's result does to its requests: a proposal is noted, or tokens are committed.

Both functions return the rows whose new KV is worth keeping.
"""

from collections import Counter
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from nebulasd.scheduler.messages import DRAFT, TARGET, Done, Run
from nebulasd.scheduler.request import Finish, Update
from nebulasd.scheduler.state import State
from nebulasd.scheduler.table import Job
from nebulasd.scheduler.workers import Batch


def _spans(counts: np.ndarray) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(counts.tolist(), initial=0)))


def take_proposals(state: State, batch: Batch, run: Run, event: Done) -> np.ndarray:
    table, kv, live = state.table, state.kv[DRAFT], state.table.live[batch.rows]
    proposed, tokens = live & (run.picks > 0), event.tokens.tolist()
    for job, wanted, (start, end) in zip(table.job[batch.rows], proposed.tolist(), _spans(event.counts)):
        if wanted:
            job.tokens.fromlist(tokens[start:end])
            job.strikes[DRAFT] = 0
    table.depth[batch.rows[proposed]] = event.counts[proposed]
    # A proposal's last token is never fed to the draft, wherever the proposal ended.
    kv.reach[batch.rows[proposed]] = (run.held + run.counts + np.maximum(event.counts - 1, 0))[proposed]
    rows = batch.rows[live]
    kv.held[rows] = np.minimum(kv.reach[rows], table.length[rows] - 1)
    return rows


def commit(state: State, batch: Batch, run: Run, event: Done) -> np.ndarray:
    table, rows = state.table, batch.rows
    for job in table.job[rows[table.live[rows] & (event.counts < 0)]]:
        state.fail(job, "the target's logits are NaN")
    live, before, counts = table.live[rows], table.length[rows], np.maximum(event.counts, 0)
    tokens, scored = event.tokens.tolist(), _spans(event.score_counts)
    members = zip(table.job[rows], live.tolist(), before.tolist(), run.picks.tolist(), _spans(counts), scored)
    updates = []
    for job, alive, length, picks, (start, end), scores in members:
        if alive and (end > start or scores[1] > scores[0]):
            update = _append(job, length, picks, tokens[start:end])
            if scores[1] > scores[0]:
                update = update._replace(**_logprobs(job, event, scores, end - start - len(update.tokens)))
                table.sampling["score_from"][job.row] = job.score_from
            updates.append(update)

    picked = live & (counts > 0)
    moved = rows[picked]
    table.length[moved] = [len(job.tokens) for job in table.job[moved]]
    agreed = before + np.maximum(counts - 1, 0)
    state.kv[TARGET].settle(rows[live], agreed[live])
    _next_round(state, moved, agreed[picked])
    _count(state, batch, updates, before[picked], table.sampling["prompt_len"][moved])
    for update in updates:
        if update.finish:
            state.finish(state.jobs[update.id])
    return rows[live]


def _append(job: Job, length: int, picks: int, new: list[int]) -> Update:
    """Put the target's tokens in place of the proposal, up to the first that ends the request."""
    assert length + len(new) <= job.limit
    stops = job.request.stop_ids
    finish: Finish | None = None
    drafted, accepted = (picks - 1, len(new) - 1) if new else (0, 0)
    if not stops.isdisjoint(new):
        new, finish = new[: 1 + next(i for i, token in enumerate(new) if token in stops)], "stop"
        if len(new) <= accepted:  # what lies past the end was never asked for
            drafted = accepted = len(new)
    elif length + len(new) == job.limit:
        finish = "length"
    if new:
        del job.tokens[length:]
        job.tokens.fromlist(new)
        job.strikes[TARGET] = 0
    update = Update(job.request.id, new, drafted, accepted, job.migrations, job.cached_tokens, finish)
    job.migrations = job.cached_tokens = 0
    return update


def _logprobs(job: Job, event: Done, span: tuple[int, int], dropped: int) -> dict[str, Any]:
    width = len(event.scores) // int(event.score_counts.sum())
    part = np.s_[span[0] : span[1] - dropped, : 1 + (job.request.logprobs or 0)]
    ids, values = event.score_ids.reshape(-1, width)[part], event.scores.reshape(-1, width)[part]
    job.score_from += len(ids)
    return dict(logprob_ids=ids, logprobs=values)


def _count(
    state: State, batch: Batch, updates: list[Update], before: np.ndarray, prompts: np.ndarray
) -> None:
    """`before` and `prompts` are the lengths of the members that gained tokens, and of their prompts."""
    if not updates:
        return
    stats, record = state.stats, batch.record
    state.work.updates += updates
    _, tokens, drafted, accepted, _, cached, *_ = zip(*updates)
    prefilled = prompts[before == prompts].tolist()
    record.rounds, record.generated = len(before) - len(prefilled), sum(map(len, tokens))
    stats.rounds += record.rounds
    stats.generated += record.generated
    stats.prompt_tokens += sum(prefilled)
    stats.cached_tokens += sum(cached)
    stats.drafted += sum(drafted)
    stats.accepted += sum(accepted)
    tried = 0  # positions up to the first rejection
    for (depth, stood), count in Counter(zip(drafted, accepted)).items():
        tried += count * min(stood + 1, depth)
        for position in range(depth):
            stats.drafted_at[position] += count
            stats.accepted_at[position] += count * (position < stood)
    state.policy.observe(tried, sum(accepted))


def _next_round(state: State, rows: np.ndarray, agreed: np.ndarray) -> None:
    """The lengths are known now: the draft keeps what was accepted, and the next proposal may shrink."""
    table = state.table
    state.kv[DRAFT].settle(rows, agreed)
    table.bound[rows], table.suspect[rows] = table.length[rows], False
    room = table.limit[rows] - table.length[rows] - 1
    cramped = room < table.depth[rows]
    if np.count_nonzero(cramped):
        rows, room = rows[cramped], room[cramped]
        state.decode_plainly(rows[(table.depth[rows] > 0) & (room < 1)])
        table.depth[rows] = np.maximum(room, 0)
