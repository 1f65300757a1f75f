"""The progress path (appendix F.1): workers' events move prepared batches through their banks.

A batch is fetched, dispatched, started, done, written back and freed, in the order of the functions here,
except that RUN may be issued before the fetch ends.
"""

from typing import NamedTuple

import numpy as np

from nebulasd.scheduler import trees
from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import (
    DRAFT,
    NO_EXTRAS,
    NO_GUIDED,
    NO_INTS,
    NO_RECURRENCE,
    TARGET,
    Done,
    Export,
    Exported,
    Fetched,
    Run,
    Started,
)
from nebulasd.scheduler.proposing import ahead, branching, guiding, path
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.commit import agreement, commit
from nebulasd.scheduler.tables.extras import extras_of
from nebulasd.scheduler.tables.recurrent import RecurrentLedger
from nebulasd.scheduler.tables.workers import Bank, Batch

MAX_DEATHS = 3  # a request fails once this many targets in a row have died running it, the last one alone


def dispatch(state: State, now: float) -> None:
    """Issue RUN for each prepared batch whose requests have finished their previous step (InputReady).

    A batch that drafts ahead, during its requests' verification, does not wait for them. The worker itself
    waits for the fetch (KVReady) and for its previous batch (WorkerReady, Eq. F.3). A batch that all its
    requests have left is freed.
    """
    if not state.touched:
        return
    batches = [state.batches[id] for id in sorted(state.touched) if id in state.batches]
    state.touched.clear()
    for batch in batches:
        if batch.run is not None:
            continue
        stayed = state.requests.batch[batch.pinned] == batch.id
        rows = batch.pinned[stayed]
        if not len(rows):
            if batch.state is Bank.READY:
                _free(state, batch, now)
        elif batch.ahead or not np.count_nonzero(_still_running(state, batch, rows)):
            batch.record.input_ready = state.view.now = now
            _issue(state, batch, rows, batch.scheduled_tokens[stayed])


def _still_running(state: State, batch: Batch, rows: np.ndarray) -> np.ndarray:
    """For each row, whether `batch` must wait for another batch that is running it."""
    running = state.requests.running[rows]
    return running | state.requests.running_ahead[rows] if batch.worker.stage == DRAFT else running


class _Work(NamedTuple):
    """What each row of a batch is to do."""

    num_computed: np.ndarray  # positions whose KV is already there
    counts: np.ndarray  # tokens to run
    num_logits: np.ndarray  # positions at which a target samples
    depth: np.ndarray  # tokens to propose
    first_sampled: np.ndarray  # the position of the first token that it samples, or 0 for a prefill chunk


def _draft_work(state: State, batch: Batch, rows: np.ndarray, scheduled_tokens: np.ndarray) -> _Work:
    if batch.ahead:
        num_computed, num_new, depth = ahead.step(state, rows)
        state.requests.run_ahead(rows)
    else:
        num_computed = state.kv[DRAFT].held[rows]
        num_new = state.requests.length[rows] - num_computed
        depth = state.requests.asked[rows]
    is_whole = num_new <= scheduled_tokens  # the others run a prefill chunk, and propose nothing yet
    counts = np.minimum(num_new, scheduled_tokens, dtype=np.int32)
    num_logits = np.zeros(len(rows), np.int32)
    return _Work(num_computed, counts, num_logits, depth * is_whole, (num_computed + num_new) * is_whole)


def _target_work(state: State, batch: Batch, rows: np.ndarray, scheduled_tokens: np.ndarray) -> _Work:
    num_computed = state.kv[TARGET].held[rows]
    lengths = state.requests.length[rows]
    num_new = lengths - num_computed
    spare = batch.worker.spec.max_tokens - sum(map(min, num_new.tolist(), scheduled_tokens.tolist()))
    proposed = state.policy.cut(state.view, rows, spare)
    counts = num_new + proposed
    num_logits = proposed + 1
    if np.count_nonzero(is_chunk := counts > scheduled_tokens):  # a chunk stops before the last token
        counts[is_chunk] = np.minimum(scheduled_tokens, num_new - 1)[is_chunk]
        num_logits[is_chunk] = lengths[is_chunk] = 0
    depth = path.depths_in_place(state, batch.worker, rows, num_logits)
    return _Work(num_computed, counts, num_logits, depth, lengths)


def _issue(state: State, batch: Batch, rows: np.ndarray, scheduled_tokens: np.ndarray) -> None:
    """Build the RUN command for the rows that are still in `batch`."""
    requests = state.requests
    worker = batch.worker
    kv = state.kv[worker.stage]
    drafting = worker.stage == DRAFT
    find_work = _draft_work if drafting else _target_work
    num_computed, counts, num_logits, depth, first_sampled = find_work(state, batch, rows, scheduled_tokens)
    parents = NO_INTS
    if drafting or not requests.any_tree(rows):
        tokens = requests.tokens(rows, num_computed, counts)
    else:
        trunks, branches = branching.choose(
            state, worker, rows, counts, num_logits, scheduled_tokens - counts
        )
        counts = counts - np.maximum(num_logits - 1, 0) + trunks
        tokens = requests.tokens(rows, num_computed, counts)
        counts, num_logits = counts + branches, np.minimum(num_logits, 1) + trunks + branches
        if branches.any():
            tokens, parents = branching.with_branches(state, rows, tokens, num_logits)
    kv.write(rows, num_computed + counts)
    ids = requests.id[rows]
    has_grammar = requests.guided[rows]
    needs_slot = np.ones_like(has_grammar) if worker.spec.keeps_state or worker.spec.states else has_grammar
    slots = worker.slots.assign(ids, needs_slot)
    recurrence = NO_RECURRENCE
    if isinstance(kv, RecurrentLedger):
        # A recurrent state cannot be rolled back. So a target's stops before the draft tokens, and a draft's
        # stops before the last token that it is sent, which it may have to run again.
        num_tentative = 1 if drafting else np.maximum(num_logits - 1, 0)
        recurrence = kv.advance_states(batch, rows, num_computed + counts - num_tentative)
    guided = NO_GUIDED
    if len(slots.numbers):
        guided = guiding.tell(state, worker, rows, first_sampled)
    run = Run(
        worker=worker.id,
        batch=batch.id,
        ids=ids,
        held=num_computed,
        tokens=tokens,
        tables=kv.tables(rows),
        sampling=requests.sampling.take(rows),
        picks=num_logits,
        depth=depth,
        extras=NO_EXTRAS if drafting else extras_of(requests, rows),
        guided=guided,
        slots=slots,
        recurrence=recurrence,
        parents=parents,
        runners_up=int(requests.tree_room > 0 and state.view.settings.grows_trees and not batch.ahead),
        min_confidence=state.tuner.point.min_confidence,
    )
    if drafting and not batch.ahead:
        # Until the draft reports otherwise, assume that it writes KV for all proposed tokens but the last.
        kv.write(rows, num_computed + counts + np.maximum(depth - 1, 0))
    shape = BatchShape(
        rows=len(rows),
        tokens=len(run.tokens.values),
        context=sum(num_computed.tolist()),
        steps=max(1 if drafting else 0, *depth.tolist()),
        prefill=max(counts.tolist()) > state.view.round_tokens(worker),
    )
    worker.issue(batch, run, rows, shape)
    state.actions.commands.append(run)


def fetched(state: State, batch: Batch, event: Fetched) -> None:
    batch.worker.fill(batch, event.began, event.at)
    state.touched.add(batch.id)


def started(state: State, batch: Batch, event: Started) -> None:
    """Make the batch's requests eligible for their next stage, at the batch's predicted end (Eq. 4)."""
    requests = state.requests
    stage = batch.worker.stage
    assert batch.run is not None
    batch.worker.start(batch, event.at)
    if batch.ahead:
        return
    live = requests.live[batch.rows]
    rows = batch.rows[live]
    free_since = max(worker.idle_since for worker in (batch.worker, batch.worker.sibling) if worker)
    state.tuner.observe_handoff(event.at - max([free_since, *requests.ready_at[rows].tolist()]))
    predecessors = {*requests.previous[rows].tolist()} - {NONE}
    if len(predecessors) > 1:
        state.tally.stages[stage].mixed_batches += 1
    requests.start(rows, stage, batch.id, batch.ends)
    if stage == DRAFT:
        if len(chunks := batch.rows[live & (batch.run.depth == 0)]):  # their draft prefill goes on
            requests.route_to_draft(chunks, requests.asked[chunks])
    else:
        is_sampling = np.logical_and(live, batch.run.picks)
        state.view.now = event.at
        most_new = batch.run.layout.longest_paths() if len(batch.run.parents) else batch.run.picks
        requests.expect(batch.rows[is_sampling], most_new[is_sampling])
        path.plan(state, batch, is_sampling, event.at)


def done(state: State, batch: Batch, event: Done) -> None:
    """Apply a batch's result: commit a target's tokens, collect new proposals, and queue the write-back."""
    worker = batch.worker
    record = batch.record
    run = batch.run
    shape = batch.shape
    assert run is not None
    if worker.spec.stops_early and shape.steps:
        shape = shape._replace(steps=max(1, *trees.trunk_lengths(event.proposals)))
    worker.finish(batch, shape, event)
    record.requests = run.ids
    record.tokens = shape.tokens
    record.context = shape.context
    record.depth = max(run.depth.tolist()) if worker.stage == DRAFT else max(1, *run.picks.tolist()) - 1
    state.tally.computed(record, event.at - event.began)
    state.touch(batch.rows)
    if worker.stage == TARGET:
        state.requests.stop(batch.rows, event.at)
        kept, advanced = _commit(state, batch, run, event)
    else:
        kept = advanced = _drafted(state, batch, run, event)
    path.collect(state, batch, event, advanced)
    state.unwritten.append((batch, kept))


def _drafted(state: State, batch: Batch, run: Run, event: Done) -> np.ndarray:
    """Apply a draft batch's result, and return the rows whose new KV is worth keeping."""
    if batch.ahead:
        ahead.done(state, batch.rows, run, event.proposals)
    else:
        state.requests.stop(batch.rows, event.at)
        state.kv[DRAFT].write(batch.rows, run.held + run.tokens.counts + event.proposals.kept)
    live = batch.rows[state.requests.live[batch.rows]]
    state.kv[DRAFT].mark_computed(live)
    return live


def _commit(state: State, batch: Batch, run: Run, event: Done) -> tuple[np.ndarray, np.ndarray]:
    """Commit a target batch's tokens, and finish the requests that they end.

    Return the rows whose new KV is worth keeping, and the rows that gained tokens and are still live.
    """
    requests = state.requests
    rows = batch.rows
    verified = event.verified
    counts = verified.tokens.counts
    if len(verified.faults.counts):
        for sequence, error in guiding.faults(run, verified):
            if requests.live[rows[sequence]]:
                state.fail(requests.state[rows[sequence]], error)
    if min(counts.tolist()) < 0:
        for request in requests.state[rows[requests.live[rows] & (counts < 0)]]:
            state.fail(request, "the target's logits are NaN")
    live = requests.live[rows]
    kept = rows[live]
    advanced = rows[np.logical_and(live, counts)]
    prompts = requests.prompt_len[advanced]
    prefilled = prompts[prompts == requests.length[advanced]].tolist()

    draft_valid = state.kv[DRAFT].written[advanced]
    trunk_logits, trunk_tokens = run.picks, verified.tokens
    if requests.any_tree(rows):
        trunk_logits, trunk_tokens = branching.judge(state, rows, run, verified.tokens)
        # A draft keeps only the trunk's KV, which is valid until the accepted path leaves the trunk.
        on_trunk = trunk_tokens.counts[np.logical_and(live, counts)] - 1
        draft_valid = np.minimum(draft_valid, requests.length[advanced] + on_trunk)
    if np.count_nonzero(requests.proposed[rows]):
        state.tuner.observe(*agreement(requests, rows, trunk_logits, trunk_tokens))
    updates = commit(requests, rows, run.picks, verified)
    state.kv[TARGET].settle(kept, verified.num_valid[live])
    state.kv[DRAFT].settle(advanced, draft_valid)
    if len(at_limit := requests.next_round(advanced)):
        state.skip_draft(at_limit[requests.for_draft(at_limit)])
    if updates.ids:
        state.actions.updates.append(updates)
        state.tally.committed(batch.record, updates, prefilled)
    for id, fields in updates.rare.items():
        if "finish" in fields:
            state.finish(requests.by_id[id])
    for row in at_limit.tolist():
        if requests.live[row] and requests.length[row] == requests.limit[row]:  # at LongRoPE's switch
            requests.enqueue(state.retire(row).as_long())
    return kept, advanced[requests.live[advanced]]


def write_back(state: State, now: float) -> None:
    """Export the batches that have ended. No worker waits for this, so it comes after RUN has gone out."""
    while state.unwritten:
        batch, rows = state.unwritten.pop(0)
        if batch.id not in state.batches:  # its worker was lost
            continue
        worker = batch.worker
        kv = state.kv[worker.stage]
        kv.seal(rows)
        rows, ends, copies = kv.begin_writeback(worker, rows)
        if isinstance(kv, RecurrentLedger):
            copies = np.concatenate([copies, *kv.snapshot_copies(batch)])
        if len(copies):
            worker.export(batch, rows, ends)
            batch.record.written_bytes = sum(copies[2::3].tolist()) * worker.spec.cost.token_bytes
            state.actions.commands.append(Export(worker.id, batch.id, copies))
        else:
            _free(state, batch, now)


def exported(state: State, batch: Batch, event: Exported) -> None:
    assert batch.exporting is not None
    kv = state.kv[batch.worker.stage]
    kv.end_writeback(*batch.exporting)
    if isinstance(kv, RecurrentLedger):
        kv.end_snapshots(batch, landed=True)
    batch.record.export = (event.began, event.at)
    _free(state, batch, event.at)


def abandon(state: State, batch: Batch, now: float) -> None:
    """Free a batch whose worker has died, and count the death against the requests that it was running."""
    requests = state.requests
    stage = batch.worker.stage
    state.kv[stage].abandon(batch)
    if batch.ahead and batch.state is not Bank.EXPORTING:
        rows = batch.rows[requests.live[batch.rows]]
        requests.stop_ahead(rows, [None] * len(rows))
        if batch.state is Bank.COMPUTING:
            requests.count_death(rows, stage)
        ahead.judge(state, rows)  # none has a guess, so this only clears `went_ahead`
    elif batch.state is Bank.COMPUTING:
        rows = batch.rows[requests.live[batch.rows]]
        requests.abandon(rows, stage, now)
        state.touch(rows)
        if stage == TARGET and len(batch.rows) == 1:
            for request in requests.state[rows]:
                if (deaths := request.target_deaths) >= MAX_DEATHS:
                    state.fail(request, f"{deaths} target workers in a row died running this request")
    if stage == DRAFT:
        state.skip_draft(batch.pinned[requests.batch[batch.pinned] == batch.id])
    _free(state, batch, now)


def _free(state: State, batch: Batch, now: float) -> None:
    batch.worker.free(batch, now)
    del state.batches[batch.id]
    state.unpin(batch.worker.stage, batch.pinned)
    state.tally.freed(batch.record)
    state.actions.records.append(batch.record)
