"""Every request's queue place, phase, lengths, tokens and proposal, which only this file and `commit.py` change.

A phase describes a request's next step, so it can be running in one batch and planned in the next:

    QUEUED -admit-> TARGET        stage -plan-> PLANNED + stage -start-> the next stage, and running
    skip_draft: DRAFT or PLANNED + DRAFT -> TARGET        retire: any -> ENDED
    run_ahead: PLANNED + DRAFT -> DRAFT
"""

import heapq
from array import array
from itertools import count
from typing import NamedTuple

import numpy as np

from nebulasd.ragged import BLOCK, starts
from nebulasd.scheduler.messages import (
    DRAFT,
    DRAFTED,
    FORCED,
    MAX_DEPTH,
    NO_EXTRAS,
    SAMPLING,
    TARGET,
    Extras,
    Ints,
    Proposals,
    Ragged,
    Request,
)
from nebulasd.scheduler.tables.accounts import Accounts
from nebulasd.scheduler.tables.blocks import flatten
from nebulasd.scheduler.tables.columns import NONE, Columns, column
from nebulasd.scheduler.tables.request_state import Guess, RequestState

PLANNED, QUEUED, ENDED = 2, 4, 5  # the phases DRAFT and TARGET wait for a batch of that stage
SUSPECT_AT = 2  # deaths in a row, which cost a request its speculation, or on a target its company


class Offer(NamedTuple):
    """A source's proposals, one for each of `rows`."""

    rows: np.ndarray
    proposals: Proposals
    wanted: np.ndarray  # which of them are to be taken
    source: int


class RequestColumns(Columns):
    """What a policy may read. For a live row, 1 <= prompt_len <= length <= max_length <= limit."""

    live = column(False, bool)  # an ended row lingers until no bank pins it
    id = column(NONE)
    order = column(0, np.int64)  # of arrival, except that accounts take turns
    account = column(0)
    prompt_len = column(0)
    length = column(0)  # committed tokens
    max_length = column(0)  # the most there can be once the running batch has ended
    limit = column(0)
    # The room that its next verification reserves for a proposal. It shrinks to fit once that is known.
    depth = column(0)
    asked = column(0)  # the tokens that its next draft batch is to propose
    proposed = column(0)  # the length of its proposal, however much of that is verified
    confidence = column(np.nan, (np.float32, MAX_DEPTH))  # raw, of each proposed token; NaN if unknown
    source = column(DRAFTED, (np.int8, MAX_DEPTH))  # of each proposed token
    uses_draft = column(False, bool)  # its latest verification sent it on to a draft
    phase = column(ENDED, np.int8)
    batch = column(NONE, np.int64)  # that it is planned in
    running = column(False, bool)
    ready_at = column(0.0, np.float64)  # its predecessor's end: predicted (Eq. 4), then observed
    previous = column(NONE, np.int64)  # the batch that it last ran in
    greedy = column(False, bool)
    speculate = column(False, bool)
    suspect = column(False, bool)  # of killing targets, so it runs alone


class RequestTable(RequestColumns):
    state = column(None, object)
    sampling = column(0, SAMPLING)
    lookup_depth = column(0)  # the most to look up after the running verification
    lookup_gain_s = column(0.0, np.float64)  # the time that its latest lookup was expected to save
    running_ahead = column(False, bool)  # in a draft batch, whatever else it is running in
    went_ahead = column(False, bool)  # from that batch's RUN until its `guess` is judged
    guess = column(None, object)
    has_extras = column(False, bool)
    guided = column(False, bool)  # by a grammar
    explained = column(False, bool)
    shareable = column(0)  # blocks that others may want: its prompt's, and all of them once it has ended

    def __init__(self, max_len: int, share_prefixes: bool, switch_len: int | None = None) -> None:
        """The KV of a text of up to `switch_len` tokens is of no use to a longer one."""
        super().__init__()
        self.view = RequestColumns()
        self.by_id: dict[int, RequestState] = {}  # queued or admitted
        self.queue: list[tuple[int, int, RequestState]] = []  # a heap; cancelled requests are skipped
        self.accounts = Accounts()
        self.count = 0  # live rows
        self.unused: list[int] = []
        self._max_len = max_len
        self._switch_len = switch_len or max_len
        self._share_prefixes = share_prefixes
        self._arrivals = count()

    def submit(self, request: Request) -> None:
        arrival = next(self._arrivals)
        prompt = len(request.prompt)
        assert 0 < prompt < self._max_len and request.max_tokens > 0
        state = RequestState(
            request=request,
            id=request.id,
            stop_ids=request.stop_ids,
            order=self.accounts.arrive(request.account, request.id, arrival),
            limit=min(prompt + request.max_tokens, self._max_len),
            tokens=array("i", request.prompt),
            salt=request.tenant if self._share_prefixes else arrival.to_bytes(16),
            score_from=NONE if request.logprobs is None else 1 if request.prompt_logprobs else prompt,
        )
        self.enqueue(state.as_long() if prompt > self._switch_len else state)

    def enqueue(self, state: RequestState) -> None:
        self.by_id[state.id] = state
        heapq.heappush(self.queue, (state.order, state.id, state))

    def offer(self, most: int) -> np.ndarray:
        """Rows for the head of the queue, so that a policy can see it. `admit` settles each one."""
        rows: list[int] = []
        while self.queue and len(rows) < most:
            *_, state = heapq.heappop(self.queue)
            if self.by_id.get(state.id) is state:
                rows.append(self._seat(state))
        return np.array(rows, int)

    def _seat(self, state: RequestState) -> int:
        if not self.unused:
            size = len(self.live)
            self.grow(max(16, 2 * size), self.view)
            self.unused = list(range(len(self.live) - 1, size - 1, -1))
        row = self.unused.pop()
        self.state[row] = state
        self.phase[row] = QUEUED
        self.id[row] = state.id
        self.order[row] = state.order
        self.account[row] = state.request.account
        self.prompt_len[row] = len(state.request.prompt)
        self.length[row] = self.max_length[row] = len(state.tokens)
        is_short = len(state.tokens) <= self._switch_len
        self.limit[row] = min(state.limit, self._switch_len + 1) if is_short else state.limit
        return row

    def admit(self, rows: np.ndarray, admitted: int, now: float) -> None:
        """The first offered rows become live, and the others go back to the queue."""
        for row in rows[admitted:][::-1].tolist():
            self.enqueue(self.state[row])
            self.recycle(row)
        for row in rows[:admitted].tolist():
            state: RequestState = self.state[row]
            request = state.request
            s = request.sampling
            prompt = len(request.prompt)
            state.row = row
            self.live[row] = True
            self.phase[row] = TARGET
            self.ready_at[row] = now
            self.shareable[row] = prompt // BLOCK
            self.greedy[row] = s.temperature == 0
            self.speculate[row] = request.speculate and state.draft_deaths < SUSPECT_AT
            self.suspect[row] = state.target_deaths >= SUSPECT_AT
            self.explained[row] = request.explain
            self.guided[row] = bool(request.grammar)
            self.has_extras[row] = bool(
                s.penalized or s.logit_bias or s.min_tokens or request.prompt_logprobs
            )
            self.sampling[row] = (
                *(s.seed, s.temperature, s.top_k, s.top_p, s.min_p),
                *(s.repetition_penalty, s.presence_penalty, s.frequency_penalty),
                *(prompt, min(prompt + s.min_tokens, state.limit), state.score_from, request.logprobs or 0),
                len(state.tokens),
            )
        self.count += admitted

    def plan(self, rows: np.ndarray, stage: int, batch: int) -> None:
        self._move(rows, stage, PLANNED + stage)
        self.batch[rows] = batch

    def start(self, rows: np.ndarray, stage: int, batch: int, ends: float) -> None:
        """They wait for a target from here on, unless `route_to_draft` sends them to a draft."""
        self._move(rows, PLANNED + stage, TARGET)
        self.batch[rows] = NONE
        self.running[rows] = True
        self.previous[rows] = batch
        self.ready_at[rows] = ends

    def _move(self, rows: np.ndarray, before: int, after: int) -> None:
        assert self.phase[rows].tobytes().count(before) == len(rows), "a request is in the wrong phase"
        self.phase[rows] = after

    def expect(self, rows: np.ndarray, num_logits: np.ndarray) -> None:
        """These rows are being verified."""
        self.max_length[rows] = self.length[rows] + num_logits
        self._close_room(rows)
        self.uses_draft[rows] = False

    def may_propose(self, rows: np.ndarray) -> np.ndarray:
        """After their next verification. A proposal needs room between its token and the next round's own."""
        return self.speculate[rows] & (self.limit[rows] - self.length[rows] > 2)

    def route_to_draft(self, rows: np.ndarray, asked: np.ndarray) -> None:
        """For rows that have just started."""
        self._move(rows, TARGET, DRAFT)
        self.depth[rows] = asked
        self.asked[rows] = asked
        self.uses_draft[rows] = True

    def route_to_lookup(self, rows: np.ndarray, depth: np.ndarray) -> None:
        self.lookup_depth[rows] = depth
        self.make_room(rows, depth)

    def make_room(self, rows: np.ndarray, depth: np.ndarray) -> None:
        """In their next target batch, for a proposal that needs no draft batch."""
        self.depth[rows] = np.maximum(self.depth[rows], depth)

    def note_lookup(self, rows: np.ndarray, gain_s: np.ndarray) -> None:
        self.lookup_gain_s[rows] = gain_s

    def release_room(self, rows: np.ndarray) -> None:
        """Those that wait for no draft have no proposal, until one is offered."""
        self.depth[rows] *= self.for_draft(rows)

    def stop(self, rows: np.ndarray, at: float) -> None:
        self.running[rows] = False
        self.ready_at[rows] = at

    def run_ahead(self, rows: np.ndarray) -> None:
        self._move(rows, PLANNED + DRAFT, DRAFT)
        self.batch[rows] = NONE
        self.running_ahead[rows] = self.went_ahead[rows] = True

    def stop_ahead(self, rows: np.ndarray, guesses: list[Guess | None]) -> None:
        self.running_ahead[rows] = False
        for row, guess in zip(rows.tolist(), guesses):
            self.guess[row] = guess

    def take_guesses(self, rows: np.ndarray) -> dict[int, Guess]:
        """By row, those that were right and that come in time. The others are dropped."""
        right = {
            row: guess
            for row in rows[self.for_draft(rows)].tolist()
            if (guess := self.guess[row]) and self.state[row].tokens[guess.start :].tolist() == guess.premise
        }
        self.went_ahead[rows] = False
        self.guess[rows] = None
        return right

    def for_draft(self, rows: np.ndarray) -> np.ndarray:
        return (self.phase[rows] == DRAFT) | (self.phase[rows] == PLANNED + DRAFT)

    def skip_draft(self, rows: np.ndarray) -> None:
        assert self.for_draft(rows).all()
        self.phase[rows] = TARGET
        self.batch[rows] = NONE
        self._close_room(rows)

    def _close_room(self, rows: np.ndarray) -> None:
        self.depth[rows] = 0
        self.asked[rows] = 0
        self.lookup_depth[rows] = 0

    def abandon(self, rows: np.ndarray, stage: int, now: float) -> None:
        """The worker that ran them has died. Those that it drafted for are verified with no proposal."""
        self.stop(rows, now)
        self.count_death(rows, stage)
        if stage == DRAFT:
            self.depth[rows] = 0

    def count_death(self, rows: np.ndarray, stage: int) -> None:
        for state in self.state[rows]:
            state.draft_deaths += stage == DRAFT
            state.target_deaths += stage == TARGET
            self.speculate[state.row] &= state.draft_deaths < SUSPECT_AT

    def propose(self, offer: Offer) -> None:
        """Put the wanted proposals after the committed tokens, as far as there is room."""
        rows, proposals, wanted, source = offer
        counts, values = proposals.tokens
        tokens = array("i", values.tobytes())
        proposed = rows[wanted]
        lengths = self.length[proposed]
        sizes = np.minimum(counts[wanted], self.limit[proposed] - lengths - 1)
        firsts = starts(counts)[wanted]
        for state, length, start, size in zip(
            *[a.tolist() for a in (self.state[proposed], lengths, firsts, sizes)]
        ):
            state.tokens[length:] = tokens[start : start + size]
            if source == DRAFTED:
                state.draft_deaths = 0
        self.depth[proposed] = sizes
        self.proposed[proposed] = sizes
        self.source[proposed] = _sources(proposals, source)[wanted] if len(proposals.forced) else source
        self.confidence[proposed] = by_place(proposals)[wanted]

    def next_round(self, rows: np.ndarray) -> np.ndarray:
        """Their lengths are known now, so a proposal may shrink. Returns rows that can no longer have one."""
        length = self.length[rows]
        self.max_length[rows] = length
        self.proposed[rows] = 0
        self.suspect[rows] = False
        room = self.limit[rows] - length
        cramped = room <= self.depth[rows]
        if not np.count_nonzero(cramped):
            return rows[:0]
        most = np.maximum(room - 1, 0)
        self.depth[rows] = np.minimum(self.depth[rows], most)
        self.asked[rows] = np.minimum(self.asked[rows], most)
        return rows[cramped & (room <= 1)]

    def retire(self, row: int) -> RequestState:
        state: RequestState = self.state[row]
        del state.tokens[self.length[row] :]
        state.row = NONE
        self.count -= 1
        self.live[row] = False
        self.phase[row] = ENDED
        self.batch[row] = NONE
        self.shareable[row] = state.limit
        return state

    def recycle(self, row: int) -> None:
        self.clear(row)
        self.unused.append(row)

    def forget(self, state: RequestState) -> None:
        del self.by_id[state.id]
        self.accounts.leave(state.request.account, state.id)

    def tokens(self, rows: np.ndarray, firsts: Ints, counts: Ints) -> Ragged:
        spans = zip(self.state[rows].tolist(), firsts.tolist(), counts.tolist())
        return Ragged(counts, flatten([state.tokens[start : start + size] for state, start, size in spans]))

    def texts(self, rows: np.ndarray) -> list[Ints]:
        return [state.text(n) for state, n in zip(self.state[rows].tolist(), self.length[rows].tolist())]

    def extras(self, rows: np.ndarray) -> Extras:
        if not np.count_nonzero(self.has_extras[rows]):
            return NO_EXTRAS
        history, biases, banned = [], [], []
        for state, length in zip(self.state[rows], self.length[rows].tolist()):
            request: Request = state.request
            outputs = length - len(request.prompt)
            needs_history = request.sampling.penalized or (request.prompt_logprobs and not outputs)
            history.append(state.tokens[: length if needs_history else 0])
            biases.append(dict(request.sampling.logit_bias))
            banned.append(request.stop_ids if outputs < request.sampling.min_tokens else frozenset())
        return Extras(
            history=Ragged(np.array([len(tokens) for tokens in history], np.int32), flatten(history)),
            bias_ids=Ragged.of(biases),
            bias=np.array([value for bias in biases for value in bias.values()], np.float32),
            banned=Ragged.of(banned),
        )


def by_place(proposals: Proposals) -> np.ndarray:
    """Their confidences, with a row for each proposal."""
    counts = proposals.tokens.counts
    confidence = np.full((len(counts), MAX_DEPTH), np.nan, np.float32)
    if len(proposals.confidence):
        confidence[np.arange(MAX_DEPTH) < counts[:, None]] = proposals.confidence
    return confidence


def _sources(proposals: Proposals, source: int) -> np.ndarray:
    """With a row for each proposal."""
    counts = proposals.tokens.counts
    sources = np.full((len(counts), MAX_DEPTH), source, np.int8)
    sequences, places = (np.arange(MAX_DEPTH) < counts[:, None]).nonzero()
    sources[sequences[proposals.forced], places[proposals.forced]] = FORCED
    return sources
