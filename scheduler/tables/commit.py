"""Applying a target's answer to the request table, and turning it into the clients' updates."""

import numpy as np

from nebulasd.scheduler.messages import MAX_DEPTH, Ints, Ragged, Updates, Verified
from nebulasd.scheduler.tables.request_state import RequestState
from nebulasd.scheduler.tables.requests import RequestTable


def agreement(
    requests: RequestTable, rows: np.ndarray, num_logits: np.ndarray, answer: Ragged
) -> tuple[np.ndarray, ...]:
    """For each request with draft tokens, return (row, tokens compared, tokens accepted).

    Call it before `commit`. If a proposal was cut, the bonus token is also compared with the first token left
    out, at no cost.
    """
    sequences = (requests.live[rows] & (requests.proposed[rows] > 0) & (answer.counts > 0)).nonzero()[0]
    rows = rows[sequences]
    counts = answer.counts[sequences]
    tried = np.minimum(counts, requests.proposed[rows])
    accepted = counts - 1
    if len(cut := (tried == num_logits[sequences]).nonzero()[0]):
        bonus = answer.values[answer.counts.clip(min=0).cumsum()[sequences[cut]] - 1]
        places = (requests.length[rows] + accepted)[cut].tolist()
        accepted[cut] += bonus == [
            state.tokens[place] for state, place in zip(requests.state[rows[cut]], places)
        ]
    return rows, tried, accepted


def commit(requests: RequestTable, rows: np.ndarray, num_logits: np.ndarray, verified: Verified) -> Updates:
    """Put the target's tokens in place of each proposal, up to the first that ends the request."""
    updates = Updates()
    scores = _split_scores(verified)
    tokens = verified.tokens.values.tolist()
    lengths = requests.length[rows].tolist()
    stop_after = verified.stop_after.tolist() or [0] * len(rows)
    end = 0
    if np.count_nonzero(explained := requests.explained[rows]):
        explained &= requests.live[rows] & (verified.tokens.counts > 0)
        _explain(requests, rows[explained], num_logits[explained] - 1)
    sources = requests.source[rows].view(f"S{MAX_DEPTH}").ravel()
    columns = requests.state[rows], rows, num_logits, verified.tokens.counts, sources
    for i, (state, row, sampled, size, source) in enumerate(zip(*[each.tolist() for each in columns])):
        new = tokens[end : end + size] if size > 0 else []
        end += len(new)
        if state.row != row or not (new or i in scores):
            continue
        drafted = accepted = 0
        if new:
            drafted = sampled - 1
            accepted = size - 1
            if stop_after[i] or not state.stop_ids.isdisjoint(new):
                state.unreported["finish"] = "stop"
                ends = (length for length, token in enumerate(new, 1) if token in state.stop_ids)
                del new[stop_after[i] or next(ends) :]
                if len(new) < size:  # what lies past the end was never asked for
                    drafted = accepted = len(new)
            elif lengths[i] + size >= state.limit:
                assert lengths[i] + size == state.limit
                state.unreported["finish"] = "length"
            del state.tokens[lengths[i] :]
            state.tokens.fromlist(new)
            state.target_deaths = 0
            lengths[i] += len(new)
        if i in scores:
            _score(requests, state, *scores[i], dropped=size - len(new))
        updates.ids.append(state.id)
        updates.counts.append(len(new))
        updates.tokens += new
        updates.drafted.append(drafted)
        updates.accepted.append(accepted)
        updates.sources.append(source)
        if state.unreported:
            updates.sources[-1] = state.unreported.pop("sources", source)  # a tree has its own order
            updates.rare[state.id] = state.unreported
            state.unreported = {}
    requests.set_lengths(rows, lengths)
    return updates


def _explain(requests: RequestTable, rows: np.ndarray, counts: np.ndarray) -> None:
    """Add the verified draft tokens and their confidences to each request's next update."""
    for row, length, size in zip(rows.tolist(), requests.length[rows].tolist(), counts.tolist()):
        state: RequestState = requests.state[row]
        # For a tree, `branching.judge` has already set both fields.
        state.unreported.setdefault("proposed", state.tokens[length : length + size].tolist())
        state.unreported.setdefault("confidence", requests.confidence[row, :size].tolist())


def _score(requests: RequestTable, state: RequestState, ids: Ints, values: np.ndarray, dropped: int) -> None:
    """Add logprobs to a request's next update, except those of the `dropped` tokens past its end."""
    part = np.s_[: len(ids) - dropped, : 1 + (state.request.logprobs or 0)]
    state.unreported |= dict(logprob_ids=ids[part], logprobs=values[part])
    requests.note_scored(state, len(ids) - dropped)


def _split_scores(verified: Verified) -> dict[int, tuple[Ints, np.ndarray]]:
    """Return the token ids and logprobs of each sequence that has some, by its index in the batch."""
    if not len(verified.scores):
        return {}
    ends = verified.score_counts.cumsum()
    ids = np.split(verified.score_ids.reshape(ends[-1], -1), ends)
    values = np.split(verified.scores.reshape(ends[-1], -1), ends)
    return {i: (ids[i], values[i]) for i in verified.score_counts.nonzero()[0].tolist()}
