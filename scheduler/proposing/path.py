"""The one path by which a proposal reaches a request, whatever its source.

As a target batch starts, `plan` decides where each request's next proposal will come from, and reserves room
for it: token budget and KV blocks in the next verification. As any batch ends, `collect` asks the sources: a
draft model or head, n-gram lookup, or a grammar. They only make offers, and `collect` alone takes them.
"""

from collections.abc import Iterator

import numpy as np

from nebulasd.scheduler.messages import DRAFT, DRAFTED, TARGET, Done
from nebulasd.scheduler.proposing import ahead, guiding
from nebulasd.scheduler.state import State
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.offers import Offer
from nebulasd.scheduler.tables.workers import Batch, WorkerState


def depths_in_place(
    state: State, worker: WorkerState, rows: np.ndarray, num_logits: np.ndarray
) -> np.ndarray:
    """Return how many tokens a target's draft head is to propose for each row, right after this batch."""
    depth = np.zeros(len(rows), np.int32)
    if worker.spec.head:
        proposing = (num_logits > 0) & state.requests.may_propose(rows)
        depth[proposing] = state.policy.depths(state.view, rows[proposing])
    return depth


def plan(state: State, batch: Batch, is_sampling: np.ndarray, now: float) -> None:
    """Route the requests of a target batch that has just started to the sources of their next proposals.

    `is_sampling` marks the live rows that will get tokens from the batch, as opposed to prefill chunks.
    """
    requests = state.requests
    run = batch.run
    assert run is not None
    proposing = is_sampling & requests.may_propose(batch.rows)
    rows = batch.rows[proposing]
    if batch.worker.spec.head:
        depth = run.depth[proposing]
        requests.make_room(rows, depth)
    else:
        depth = state.policy.depths(state.view, rows)
    if state.lookup:
        requests.route_to_lookup(rows, state.lookup.depths(rows, depth, batch.ends - now))
    if len(guided := batch.rows[run.guided.sequences]):
        requests.make_room(guided, run.guided.forced * requests.live[guided])
    if np.count_nonzero(depth):
        _route_to_drafts(state, rows, depth)


def _route_to_drafts(state: State, rows: np.ndarray, depth: np.ndarray) -> None:
    """Send to a draft the rows that fit in its context length and that the policy can place."""
    view = state.view
    kv = state.kv[DRAFT]
    depth = np.minimum(depth, view.draft_max_len - state.requests.max_length[rows])
    drafted = depth > 0
    rows = rows[drafted]
    if not len(rows):
        return
    homes = state.policy.place(view, DRAFT, rows)
    for id in {*homes.tolist()} - {NONE}:
        kv.assign(rows[homes == id], view.workers[id])
    placed = kv.node[rows] != NONE
    state.requests.route_to_draft(rows[placed], depth[drafted][placed])


def drafts_ahead(state: State, worker: WorkerState, rows: np.ndarray) -> bool:
    """Whether this worker is to draft for `rows` now, while a target still verifies them (`ahead.py`)."""
    if not state.tuner.drafts_ahead or worker.stage != DRAFT or worker.computing or not len(rows):
        return False
    if worker.spec.states:  # its slots have records for one proposal, not for two
        return False
    if worker.sibling and worker.sibling.computing and state.view.settings.draft_ahead != "on":
        return False
    requests = state.requests
    if requests.any_tree(rows):  # there is no one path to go on from
        return False
    longest = requests.max_length[rows]
    verifying = longest > requests.length[rows]
    return bool((verifying & ~requests.went_ahead[rows] & (requests.limit[rows] - longest > 1)).all())


def collect(state: State, batch: Batch, event: Done, rows: np.ndarray) -> None:
    """Take the proposals that are available now that `batch` has ended.

    `rows` are the batch's live rows; for a target batch, only those that have gained tokens.
    """
    requests = state.requests
    for offer in _offers(state, batch, event, rows):
        if not np.count_nonzero(offer.wanted):
            continue
        if np.count_nonzero(waiting := offer.wanted & requests.for_draft(offer.rows)):
            state.skip_draft(offer.rows[waiting])  # the draft's KV catches up later
        requests.propose(offer)


def _offers(state: State, batch: Batch, event: Done, rows: np.ndarray) -> Iterator[Offer]:
    """Yield the offers of the drafter, the lookup, the grammar and drafting ahead, in that order.

    Each is taken before the next source is asked, which replaces it only with something better.
    """
    requests = state.requests
    run = batch.run
    assert run is not None
    committed = batch.worker.stage == TARGET
    guided = batch.rows[run.guided.sequences]
    room = requests.depth[guided]
    if committed:
        requests.release_room(rows)
    if not batch.ahead and np.count_nonzero(run.depth):
        wanted = np.logical_and(requests.live[batch.rows], run.depth)
        yield Offer(batch.rows, event.proposals, wanted, DRAFTED)
    if committed and state.lookup:
        yield state.lookup.ask(rows)
    if len(event.verified.forced.values):
        yield guiding.offer_forced(requests, guided, event.verified.forced, room)
    if np.count_nonzero(requests.went_ahead[rows]) and (guesses := ahead.judge(state, rows)):
        yield guesses
