"""The request table: the queue, and each request's phase, lengths, tokens and proposal.

Only this file writes its columns.

A phase describes a request's next step, so it can be running in one batch and planned in the next:

    admit: QUEUED -> TARGET
    plan: DRAFT or TARGET (a stage) -> PLANNED + stage
    start: PLANNED + stage -> TARGET, and the request is running
    route_to_draft: TARGET -> DRAFT, right after `start`
    skip_draft: DRAFT or PLANNED + DRAFT -> TARGET
    run_ahead: PLANNED + DRAFT -> DRAFT, when it drafts during its own verification
    retire: any -> ENDED
"""

import heapq
from array import array
from itertools import compress, count

import numpy as np

from nebulasd.ragged import BLOCK, starts
from nebulasd.scheduler import trees
from nebulasd.scheduler.messages import (
    DRAFT,
    DRAFTED,
    MAX_DEPTH,
    SAMPLING,
    TARGET,
    Ints,
    Ragged,
    Request,
)
from nebulasd.scheduler.tables.accounts import Accounts
from nebulasd.scheduler.tables.blocks import flatten
from nebulasd.scheduler.tables.columns import NONE, Columns, column
from nebulasd.scheduler.tables.offers import Offer, confidence_matrix, source_matrix
from nebulasd.scheduler.tables.request_state import Guess, RequestState

# The phases. In DRAFT (0) or TARGET (1), a request waits for a batch of that stage. In PLANNED + stage, it is
# in a prepared batch that has not started.
PLANNED, QUEUED, ENDED = 2, 4, 5
# After this many worker deaths in a row, a request stops speculating (drafts), or runs alone (targets).
SUSPECT_AT = 2


class RequestColumns(Columns):
    """The columns that a policy may read, with a row for each admitted request.

    For a live row, 1 <= prompt_len <= length <= max_length <= limit.
    """

    live = column(False, bool)  # admitted and not ended; an ended row lingers until no bank pins it
    id = column(NONE)
    order = column(0, np.int64)  # its priority, lowest first: arrival order, but accounts take turns
    account = column(0)  # as in `Request`
    prompt_len = column(0)
    length = column(0)  # committed tokens: the prompt and the output so far
    max_length = column(0)  # the most that `length` can be once the running verification has ended
    limit = column(0)  # the length at which it ends, or is prefilled again at LongRoPE's switch
    # The draft tokens that its next verification reserves room for. Once there is a proposal, its length.
    depth = column(0)
    asked = column(0)  # the tokens that its next draft batch is to propose
    proposed = column(0)  # the length of its pending proposal, of which a policy may verify only a part
    # The uncalibrated confidence in each proposed token, or NaN if it is unknown.
    confidence = column(np.nan, (np.float32, MAX_DEPTH))
    source = column(DRAFTED, (np.int8, MAX_DEPTH))  # of each proposed token
    uses_draft = column(False, bool)  # its latest verification sent it on to a draft
    phase = column(ENDED, np.int8)  # see the top of this file
    batch = column(NONE, np.int64)  # the prepared batch that it is in, until that starts
    running = column(False, bool)  # in a batch that is computing, other than one that drafts ahead
    ready_at = column(0.0, np.float64)  # when its last batch ends: predicted (Eq. 4), then observed
    previous = column(NONE, np.int64)  # the batch that it last started in
    greedy = column(False, bool)  # its temperature is 0
    speculate = column(False, bool)  # it may have proposals
    suspect = column(False, bool)  # it may be what killed target workers, so it runs alone


class RequestTable(RequestColumns):
    state = column(None, object)  # its `RequestState`
    sampling = column(0, SAMPLING)  # its sampling parameters, as `Run` carries them
    lookup_depth = column(0)  # the most tokens that a lookup may propose after the running verification
    lookup_gain_s = column(0.0, np.float64)  # the time that its latest lookup was expected to save
    running_ahead = column(False, bool)  # in a batch that drafts ahead (`proposing/ahead.py`)
    went_ahead = column(False, bool)  # True from that batch's RUN until its `guess` is taken or dropped
    guess = column(None, object)  # the `Guess` that that batch made, if any
    tree = column(None, object)  # its proposal, if that has branches. The other columns describe the trunk
    has_extras = column(False, bool)  # its sampling needs `Extras`
    guided = column(False, bool)  # it has a grammar
    explained = column(False, bool)  # its updates report each proposal (`Request.explain`)
    # The leading blocks that are worth entering in the prefix cache: its prompt's, or all once it has ended.
    shareable = column(0)

    def __init__(self, max_len: int, share_prefixes: bool, switch_len: int | None = None) -> None:
        """`switch_len` is LongRoPE's switch: KV computed up to that length is no use to a longer text."""
        super().__init__()
        self.view = RequestColumns()
        self.by_id: dict[int, RequestState] = {}  # queued or admitted
        self.queue: list[tuple[int, int, RequestState]] = []  # a heap; cancelled requests are skipped
        self.accounts = Accounts()
        self.count = 0  # live rows
        self.tree_room = 0  # the most tokens that a proposal with branches may have now; the tuner decides it
        self.most_branches = 0  # the most that any proposal has had; while it is 0, no room is kept for them
        self.unused: list[int] = []  # free rows
        self._max_len = max_len
        self._switch_len = switch_len or max_len
        self.share_prefixes = share_prefixes
        self._arrivals = count()

    def submit(self, request: Request) -> None:
        """Queue a new request."""
        arrival = next(self._arrivals)
        prompt = len(request.prompt)
        assert 0 < prompt < self._max_len and request.max_tokens > 0
        first_scored = 1 if request.prompt_logprobs else prompt
        state = RequestState(
            request=request,
            id=request.id,
            stop_ids=request.stop_ids,
            order=self.accounts.arrive(request.account, request.id, arrival),
            limit=min(prompt + request.max_tokens, self._max_len),
            tokens=array("i", request.prompt),
            salt=request.tenant if self.share_prefixes else arrival.to_bytes(16),
            score_from=NONE if request.logprobs is None else first_scored,
        )
        self.enqueue(state.as_long() if prompt > self._switch_len else state)

    def enqueue(self, state: RequestState) -> None:
        """Queue a new or preempted request at the place that its `order` gives it."""
        self.by_id[state.id] = state
        heapq.heappush(self.queue, (state.order, state.id, state))

    def offer(self, most: int) -> np.ndarray:
        """Give rows to the first `most` queued requests, for a policy to see. `admit` must follow."""
        rows: list[int] = []
        while self.queue and len(rows) < most:
            *_, state = heapq.heappop(self.queue)
            if self.by_id.get(state.id) is state:
                rows.append(self._assign_row(state))
        return np.array(rows, int)

    def _assign_row(self, state: RequestState) -> int:
        """Take a free row, growing the table if need be, and fill in what a policy needs to place it."""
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
        """Make the first `admitted` of the offered rows live, and put the others back in the queue."""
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
                prompt - request.earlier_output,
                *(min(prompt + s.min_tokens, state.limit), state.score_from, request.logprobs or 0),
                len(state.tokens),
            )
        self.count += admitted

    def plan(self, rows: np.ndarray, stage: int, batch: int) -> None:
        """Record that rows which waited for `stage` are now in a prepared batch."""
        self._move(rows, stage, PLANNED + stage)
        self.batch[rows] = batch

    def start(self, rows: np.ndarray, stage: int, batch: int, ends: float) -> None:
        """Record that the rows' batch has started, and is predicted to end at `ends`.

        From here on they wait for a target, unless `route_to_draft` sends them to a draft.
        """
        self._move(rows, PLANNED + stage, TARGET)
        self.batch[rows] = NONE
        self.running[rows] = True
        self.previous[rows] = batch
        self.ready_at[rows] = ends

    def _move(self, rows: np.ndarray, before: int, after: int) -> None:
        assert self.phase[rows].tobytes().count(before) == len(rows), "a request is in the wrong phase"
        self.phase[rows] = after

    def expect(self, rows: np.ndarray, most_new: np.ndarray) -> None:
        """Record that a verification has started, which adds at most `most_new` tokens to each row.

        The room for the next proposal starts at 0. `route_to_draft`, `route_to_lookup` and `make_room` raise
        it.
        """
        self.max_length[rows] = self.length[rows] + most_new
        self._clear_depths(rows)
        self.uses_draft[rows] = False

    def may_propose(self, rows: np.ndarray) -> np.ndarray:
        """For each row, whether a proposal may follow its next verification.

        That takes room for three more tokens: that verification's, a draft token, and a bonus token.
        """
        return self.speculate[rows] & (self.limit[rows] - self.length[rows] > 2)

    def route_to_draft(self, rows: np.ndarray, asked: np.ndarray) -> None:
        """Send rows whose batch has just started to a draft next, which is to propose `asked` tokens."""
        self._move(rows, TARGET, DRAFT)
        self.depth[rows] = asked
        self.asked[rows] = asked
        self.uses_draft[rows] = True

    def route_to_lookup(self, rows: np.ndarray, depth: np.ndarray) -> None:
        """Have a lookup propose up to `depth` tokens for each row after the running verification."""
        self.lookup_depth[rows] = depth
        self.make_room(rows, depth)

    def make_room(self, rows: np.ndarray, depth: np.ndarray) -> None:
        """Reserve at least `depth` tokens in the rows' next verification, without a draft batch."""
        self.depth[rows] = np.maximum(self.depth[rows], depth)

    def note_lookup(self, rows: np.ndarray, gain_s: np.ndarray) -> None:
        """Record the seconds that each row's latest lookup is expected to save."""
        self.lookup_gain_s[rows] = gain_s

    def release_room(self, rows: np.ndarray) -> None:
        """After a commit, set `depth` to 0 in the rows that wait for no draft. `propose` may set it again."""
        self.depth[rows] *= self.for_draft(rows)

    def stop(self, rows: np.ndarray, at: float) -> None:
        """Record that the rows' running batch ended at `at`."""
        self.running[rows] = False
        self.ready_at[rows] = at

    def run_ahead(self, rows: np.ndarray) -> None:
        """Record that the rows' draft batch runs ahead. They still wait for a draft, should it be wrong."""
        self._move(rows, PLANNED + DRAFT, DRAFT)
        self.batch[rows] = NONE
        self.running_ahead[rows] = self.went_ahead[rows] = True

    def stop_ahead(self, rows: np.ndarray, guesses: list[Guess | None]) -> None:
        """Record that the batch that ran ahead has ended, with a guess or None for each row."""
        self.running_ahead[rows] = False
        for row, guess in zip(rows.tolist(), guesses):
            self.guess[row] = guess

    def take_guesses(self, rows: np.ndarray) -> dict[int, Guess]:
        """Clear the rows' guesses, and return by row the right ones whose request still waits for a draft."""
        right = {
            row: guess
            for row in rows[self.for_draft(rows)].tolist()
            if (guess := self.guess[row]) and self.state[row].tokens[guess.start :].tolist() == guess.premise
        }
        self.went_ahead[rows] = False
        self.guess[rows] = None
        return right

    def for_draft(self, rows: np.ndarray) -> np.ndarray:
        """For each row, whether its next step is a draft batch that has not started."""
        return (self.phase[rows] == DRAFT) | (self.phase[rows] == PLANNED + DRAFT)

    def skip_draft(self, rows: np.ndarray) -> None:
        """Send rows straight to a target instead of a draft, with no room for a proposal."""
        assert self.for_draft(rows).all()
        self.phase[rows] = TARGET
        self.batch[rows] = NONE
        self._clear_depths(rows)

    def _clear_depths(self, rows: np.ndarray) -> None:
        self.depth[rows] = 0
        self.asked[rows] = 0
        self.lookup_depth[rows] = 0

    def abandon(self, rows: np.ndarray, stage: int, now: float) -> None:
        """Record that the worker running these rows died. If it was a draft, they go on with no proposal."""
        self.stop(rows, now)
        self.count_death(rows, stage)
        if stage == DRAFT:
            self.depth[rows] = 0

    def count_death(self, rows: np.ndarray, stage: int) -> None:
        """Count a worker's death against each request. One that keeps killing drafts stops speculating."""
        for state in self.state[rows]:
            if stage == DRAFT:
                state.draft_deaths += 1
            else:
                state.target_deaths += 1
            self.speculate[state.row] &= state.draft_deaths < SUSPECT_AT

    def propose(self, offer: Offer) -> None:
        """Put each wanted proposal after its request's committed tokens, in place of any earlier proposal.

        A proposal is cut so that it and a bonus token fit within `limit`.
        """
        rows, proposals, wanted, source = offer
        if len(proposals.parents.counts):
            proposals, found = trees.split(proposals)
            self._keep_trees(rows[wanted], list(compress(found, wanted)))
        elif self.most_branches:
            self.tree[rows[wanted]] = None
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
        self.source[proposed] = source_matrix(proposals, source)[wanted] if len(proposals.forced) else source
        self.confidence[proposed] = confidence_matrix(proposals)[wanted]

    def _keep_trees(self, rows: np.ndarray, found: list[trees.Tree | None]) -> None:
        for row, tree in zip(rows.tolist(), found):
            self.tree[row] = tree
            if tree:
                self.most_branches = max(self.most_branches, len(tree.tokens) - tree.trunk)

    def any_tree(self, rows: np.ndarray) -> bool:
        """Whether any of these rows has a proposal with branches."""
        return self.most_branches > 0 and any(self.tree[rows].tolist())

    def room(self, rows: np.ndarray) -> np.ndarray:
        """Return the draft tokens to reserve for each row's next verification, branches included."""
        depth = self.depth[rows]
        if not (self.most_branches and self.tree_room):
            return depth
        return np.where(depth, np.maximum(np.minimum(depth + self.most_branches, self.tree_room), depth), 0)

    def set_lengths(self, rows: np.ndarray, lengths: list[int]) -> None:
        """Record how many committed tokens each request has, after `commit` has added to them."""
        self.length[rows] = lengths

    def note_scored(self, state: RequestState, positions: int) -> None:
        """Record that so many more of a request's positions have their logprobs."""
        state.score_from += positions
        self.sampling["score_from"][state.row] = state.score_from

    def next_round(self, rows: np.ndarray) -> np.ndarray:
        """After a commit, reset the rows for their next round, and cut their depths to what `limit` allows.

        Return the rows whose reserved depth reached the limit and that now have no room for any draft token.
        """
        length = self.length[rows]
        self.max_length[rows] = length
        self.proposed[rows] = 0
        if self.most_branches:
            self.tree[rows] = None
        self.suspect[rows] = False
        room = self.limit[rows] - length
        near_limit = room <= self.depth[rows]
        if not np.count_nonzero(near_limit):
            return rows[:0]
        most = np.maximum(room - 1, 0)
        self.depth[rows] = np.minimum(self.depth[rows], most)
        self.asked[rows] = np.minimum(self.asked[rows], most)
        return rows[near_limit & (room <= 1)]

    def retire(self, row: int) -> RequestState:
        """End a row and drop its proposal. Return its request, which the caller may queue again."""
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
        """Blank a row and make it free. No bank or shipment may still pin it."""
        self.clear(row)
        self.unused.append(row)

    def forget(self, state: RequestState) -> None:
        """Remove a finished request from `by_id` and its account. Any entry in the queue becomes stale."""
        del self.by_id[state.id]
        self.accounts.leave(state.request.account, state.id)

    def tokens(self, rows: np.ndarray, firsts: Ints, counts: Ints) -> Ragged:
        """Return `counts` tokens of each row from position `firsts` on. They may reach into its proposal."""
        spans = zip(self.state[rows].tolist(), firsts.tolist(), counts.tolist())
        return Ragged(counts, flatten([state.tokens[start : start + size] for state, start, size in spans]))

    def texts(self, rows: np.ndarray) -> list[Ints]:
        """Return each row's committed tokens."""
        return [state.text(n) for state, n in zip(self.state[rows].tolist(), self.length[rows].tolist())]
