"""The progress path (appendix F.1): events move frozen batches through their banks."""

from array import array

import numpy as np

from nebulasd.scheduler.blocks import flatten
from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import (
    DRAFT,
    TARGET,
    Done,
    Export,
    Exported,
    Fetched,
    Run,
    Started,
)
from nebulasd.scheduler.placement import place_drafts
from nebulasd.scheduler.reconstruct import SHORT
from nebulasd.scheduler.rounds import commit, take_proposals
from nebulasd.scheduler.state import State
from nebulasd.scheduler.table import NONE, Job
from nebulasd.scheduler.workers import Bank, Batch


def dispatch(state: State, now: float) -> None:
    """Issue RUN on InputReady. The worker itself waits for KVReady and WorkerReady (Eq. F.3)."""
    if not state.touched:
        return
    touched, state.touched = state.touched, set()
    for batch in [state.batches[id] for id in sorted(touched) if id in state.batches]:
        if batch.run is not None:
            continue
        stayed = state.table.planned[batch.pinned] == batch.id
        if not np.count_nonzero(stayed):
            if batch.state is Bank.READY:
                free(state, batch, now)
        elif not np.count_nonzero(state.table.running[batch.pinned[stayed]]):
            batch.rows = batch.pinned[stayed]
            batch.run = _run(state, batch, batch.grants[stayed])
            batch.record.input_ready = now
            state.work.commands.append(batch.run)


def _run(state: State, batch: Batch, grants: np.ndarray) -> Run:
    table, stage, rows = state.table, batch.worker.stage, batch.rows
    kv, jobs = state.kv[stage], table.job[rows]
    held, length, depth = kv.held[rows], table.length[rows], table.depth[rows]
    counts, picks = (length - held + depth, depth + 1) if stage == TARGET else (length - held, depth)
    if np.count_nonzero(chunk := counts > grants):
        counts[chunk], picks[chunk] = np.minimum(grants, length - 1 - held)[chunk], 0
    ends = held + counts
    kv.reach[rows] = ends + np.maximum(picks - 1, 0) if stage == DRAFT else ends
    tokens = flatten([job.tokens[i:j] for job, i, j in zip(jobs, held.tolist(), ends.tolist())])
    steps = max(1, int(picks.max())) if stage == DRAFT else 0
    batch.work = BatchShape(len(rows), len(tokens), sum(held.tolist()), steps, max(counts.tolist()) > SHORT)
    special = table.special[rows].nonzero()[0].tolist() if stage == TARGET else []
    return Run(
        worker=batch.worker.id,
        batch=batch.id,
        held=held,
        counts=counts,
        tokens=tokens,
        picks=picks,
        table_counts=kv.block_count[rows],
        tables=flatten(kv.blocks[rows].tolist()),
        sampling=table.sampling.take(rows),
        min_confidence=state.policy.min_confidence,
        **_rules({i: jobs[i] for i in special}, length),
    )


def _rules(jobs: dict[int, Job], length: np.ndarray) -> dict[str, np.ndarray]:
    """The fields of Run that only some requests need: history, biases and banned ids."""
    counts = np.zeros((3, len(length)), np.int32)
    history, banned, bias = array("i"), array("i"), list[tuple[int, float]]()
    for i, job in jobs.items():
        request, sampling = job.request, job.request.sampling
        outputs = length[i] - len(request.prompt)
        needs_history = sampling.penalized or (request.prompt_logprobs and not outputs)
        tokens = job.tokens[: length[i] if needs_history else 0]
        stops = request.stop_ids if outputs < sampling.min_tokens else ()
        counts[:, i] = len(tokens), len(sampling.logit_bias), len(stops)
        history.extend(tokens)
        bias.extend(sampling.logit_bias)
        banned.extend(stops)
    ids, values = np.array(bias).reshape(-1, 2).T
    return dict(
        history_counts=counts[0],
        history=flatten([history]),
        bias_counts=counts[1],
        bias_ids=ids.astype(np.int32),
        bias=values.astype(np.float32),
        banned_counts=counts[2],
        banned=flatten([banned]),
    )


def fetched(state: State, batch: Batch, event: Fetched) -> None:
    batch.state, batch.record.fetch = Bank.READY, (event.began, event.at)
    state.touched.add(batch.id)


def started(state: State, batch: Batch, event: Started) -> None:
    """From here on the members are eligible for their next stage, at a predicted time (Eq. 4)."""
    table, worker, record = state.table, batch.worker, batch.record
    assert batch.run is not None and batch.state is Bank.READY and worker.computing is None
    batch.state, worker.prepared, worker.computing = Bank.COMPUTING, None, batch
    batch.ends = event.at + worker.predict(batch.work)
    if record.fetch:  # Eq. G.1
        record.kv_wait_s = max(0.0, record.fetch[1] - max(record.input_ready, worker.idle_since))
    live = table.live[batch.rows]
    rows, picks = batch.rows[live], batch.run.picks[live]
    state.stage_stats(worker.stage).mixed_batches += len({*table.previous[rows].tolist()} - {NONE}) > 1
    table.planned[rows], table.running[rows], table.previous[rows] = NONE, True, batch.id
    table.ready[rows] = batch.ends
    table.waiting[rows] = TARGET
    if worker.stage == DRAFT:
        table.waiting[rows[picks == 0]] = DRAFT
    else:
        rows, picks = rows[picks > 0], picks[picks > 0]
        table.bound[rows] = table.length[rows] + picks
        _route(state, batch, rows, event.at)


def _route(state: State, batch: Batch, rows: np.ndarray, now: float) -> None:
    """Choose each member's next depth, and so its next stage."""
    table = state.table
    table.depth[rows] = 0
    # A proposal needs room after this round's token and before the next round's own.
    rows = rows[table.speculate[rows] & (table.limit[rows] - table.length[rows] > 2)]
    depth = state.policy.depths(table.sampling["temperature"][rows] == 0, now)
    if not np.count_nonzero(depth):
        return
    longest = min((worker.spec.max_len for worker in state.serving(DRAFT)), default=0)
    depth = np.minimum(depth, longest - table.bound[rows])
    rows, depth = rows[depth > 0], depth[depth > 0]
    placed = place_drafts(state, batch.worker, rows)
    table.depth[rows[placed]], table.waiting[rows[placed]] = depth[placed], DRAFT


def done(state: State, batch: Batch, event: Done) -> None:
    table, worker, record = state.table, batch.worker, batch.record
    assert batch.run is not None and batch.state is Bank.COMPUTING
    batch.state, worker.computing, worker.idle_since = Bank.EXPORTING, None, event.at
    if worker.spec.stops_early:
        batch.work = batch.work._replace(steps=max(1, int(event.counts.max())))
    worker.predict.observe(batch.work, event.at - event.began)
    worker.busy_s += event.at - event.began
    record.compute, record.requests = (event.began, event.at), table.id[batch.rows]
    record.tokens, record.context = batch.work.tokens, batch.work.context
    record.depth = max(0, int(batch.run.picks.max()) - (worker.stage == TARGET))
    stats = state.stage_stats(worker.stage)
    stats.batches += 1
    stats.rows += len(batch.rows)
    stats.tokens += record.tokens
    stats.busy_s += event.at - event.began
    stats.kv_wait_s += record.kv_wait_s

    table.running[batch.rows], table.ready[batch.rows] = False, event.at
    state.touched.update(table.planned[batch.rows].tolist())
    rows = (commit if worker.stage == TARGET else take_proposals)(state, batch, batch.run, event)
    state.unwritten.append((batch, rows))


def write_back(state: State, now: float) -> None:
    """Export the batches that have ended. No worker waits for this, so it comes after RUN has gone out."""
    while state.unwritten:
        batch, rows = state.unwritten.pop(0)
        if batch.id not in state.batches:  # its worker was lost
            continue
        worker, kv = batch.worker, state.kv[batch.worker.stage]
        kv.publish(worker, rows)
        rows, ends, copies = kv.begin_writeback(worker, rows)
        if len(rows):
            batch.written = rows, ends
            batch.record.written_bytes = int(copies[2::3].sum()) * worker.spec.cost.token_bytes
            state.work.commands.append(Export(worker.id, batch.id, copies))
        else:
            free(state, batch, now)


def exported(state: State, batch: Batch, event: Exported) -> None:
    assert batch.written is not None
    state.kv[batch.worker.stage].end_writeback(batch.worker, *batch.written)
    batch.record.export = (event.began, event.at)
    free(state, batch, event.at)


def free(state: State, batch: Batch, now: float) -> None:
    worker, record = batch.worker, batch.record
    worker.banks[record.bank], record.freed = None, now
    if worker.prepared is batch:
        worker.prepared = None
    del state.batches[batch.id]
    state.unpin(worker.stage, batch.pinned)
    stats = state.stage_stats(worker.stage)
    stats.fetched_bytes += record.fetched_bytes
    stats.written_bytes += record.written_bytes
    state.work.records.append(record)
