"""The KV cache manager of one stage: each request's block tables, on a device and in a host store.

A stage is draft or target. A bank is a worker's place for one batch, and a shipment is a copy of KV between
nodes. To publish a block is to enter it in a prefix cache.
"""

from array import array

import numpy as np

from nebulasd.ragged import BLOCK, blocks_for
from nebulasd.scheduler.messages import NO_INTS, TARGET, Ints, Ragged
from nebulasd.scheduler.tables.blocks import Blocks, IntArray, flatten, segments
from nebulasd.scheduler.tables.columns import NONE, Columns, column
from nebulasd.scheduler.tables.request_state import RequestState
from nebulasd.scheduler.tables.requests import RequestTable
from nebulasd.scheduler.tables.workers import Batch, WorkerState

MAX_PEEKS = 16  # the most requests whose cached prefix one call of `peek` looks up


class KvColumns(Columns):
    """The columns that a policy may read. A row has at most one device block table and one host block table.

    On the device, held <= written and held < length. On the host, stored < length. KV that a request left on
    an earlier worker lives on only in that worker's prefix cache.
    """

    home = column(NONE)  # the worker that plans its batches; with NONE, any worker of its node may
    node = column(NONE)  # the node that serves it; NONE before its first use of the stage, and in transit
    pins = column(0)  # the banks and shipments that use its block tables, which cannot be freed until 0
    resident_on = column(NONE)  # the worker whose KV pool has its device table, or NONE
    block_count = column(0)  # the length of its device table
    held = column(0)  # computed tokens: the leading positions whose device KV agrees with its tokens
    written = column(0)  # `held`, plus the positions that are being written or belong to a proposal
    cached_on = column(NONE)  # a worker that has a prefix of it cached, often the last that ran it
    cached = column(0)  # the length of that prefix, unless it has been evicted since

    host_node = column(NONE)  # the node whose host store has its host table, or NONE
    host_count = column(0)  # the length of its host table
    stored = column(0)  # the leading positions whose KV has landed in the host store
    clean = column(True, bool)  # the host has, or is being sent, enough of its KV for it to leave its device


class KvLedger(KvColumns):
    """Allocates, shares, writes back and frees one stage's KV blocks. Its rows are those of `RequestTable`.

    With `retain`, KV stays on a device between batches. Otherwise it is dropped once it is written back.
    """

    blocks = column(None, object)  # its device block table
    sealed = column(0)  # the leading positions that no running batch can write, which may be published
    published = column(0)  # the leading device blocks that have been offered to the prefix cache
    host_blocks = column(None, object)  # its host block table
    host_published = column(0)  # the leading host blocks that have been offered to the prefix cache
    writing = column(False, bool)  # a write-back of its KV is in flight

    def __init__(self, stage: int, requests: RequestTable, retain: bool) -> None:
        super().__init__()
        self.view = KvColumns()
        self.stage = stage
        self.requests = requests
        self.retain = retain
        self.workers: dict[int, WorkerState] = {}
        self.stores: dict[int, Blocks] = {}  # by node
        self.reach = 0  # extra KV slots reserved for each request: the stage's largest `WorkerSpec.reach`

    def assign(self, rows: np.ndarray | int, worker: WorkerState | None) -> None:
        """Place rows on `worker`'s node, and under `retain` make it their home. None puts them in transit.

        Rows that already have a node must stay on it: only `shipping.py` moves them between nodes.
        """
        self.node[rows] = worker.node if worker else NONE
        if self.retain or not worker:
            self.home[rows] = worker.id if worker else NONE

    def stay(self, rows: np.ndarray) -> None:
        """Cancel a move: each row's home is again the worker that has its KV."""
        self.home[rows] = self.resident_on[rows]

    def estimate(self, worker: WorkerState, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row's next step on `worker`, return (tokens of KV to fetch, the most tokens to run)."""
        away = (self.resident_on[rows] != worker.id).nonzero()[0]
        fetch = np.zeros(len(rows), np.int32)
        num_computed = self.written[rows]
        if len(away):
            absent = rows[away]
            stored = self.stored[absent]
            replica = self.cached[absent] * (self.cached_on[absent] == worker.id)
            fetch[away] = np.maximum(stored - replica, 0)
            num_computed[away] = np.maximum(stored, replica)
        todo = np.maximum(self.requests.max_length[rows] - num_computed, 1)
        return fetch, todo + self.requests.room(rows) if self.stage == TARGET else todo

    def peek(self, worker: WorkerState, rows: np.ndarray) -> None:
        """Record the prefix cache hits on `worker` of the oldest new rows, without keeping their blocks.

        `estimate` then leaves a cached prefix out of the tokens to run, so it takes no token budget.
        """
        unknown = self.requests.length[rows] - self.cached[rows]
        rows = rows[(self.resident_on[rows] == NONE) & (unknown > 2 * BLOCK) & self.retain]
        for row in rows[self.requests.order[rows].argsort()[:MAX_PEEKS]].tolist():
            if found := worker.pool.find(self.reusable_keys(row)[: self.reuse_limit(worker, row) // BLOCK]):
                self.cached_on[row] = worker.id
                self.cached[row] = len(found) * BLOCK
                worker.pool.release(found)

    def worst_case(self, rows: np.ndarray) -> Ints:
        """Return the number of blocks that each row needs if its next step writes as much as it can."""
        requests = self.requests
        proposal = requests.room(rows) if self.stage == TARGET else requests.asked[rows]
        ends = requests.max_length[rows] + proposal + self.reach
        return blocks_for(np.minimum(ends, requests.limit[rows]))

    def reserve(self, worker: WorkerState, rows: np.ndarray) -> tuple[int, Ints, int]:
        """Allocate blocks on `worker` for the longest prefix of `rows` that fits, and pin it (Fit of Eq. 8).

        Return (how many rows fit, the copies to fetch as in `Prepare.segments`, how many changed worker).
        """
        needs = self.worst_case(rows)
        elsewhere = self.resident_on[rows] != worker.id
        short = (elsewhere | (needs > self.block_count[rows])).nonzero()[0]
        pool = worker.pool
        fitted = len(rows)
        arrived, starts = [], []
        moved = 0
        for i, row, need, away in zip(
            *[a.tolist() for a in (short, rows[short], needs[short], elsewhere[short])]
        ):
            blocks = self.blocks[row]
            if away:
                limit = self.reuse_limit(worker, row)
                blocks = pool.find(self.reusable_keys(row)[: limit // BLOCK] if self.retain else [])
            have = len(blocks)
            if need - have > pool.available:
                if away:
                    pool.release(blocks)
                fitted = i
                break
            pool.extend(blocks, need - have)
            if away:
                moved += self._arrive(worker, row, blocks, have, limit)
                arrived.append(row)
                starts.append(have * BLOCK)
            self.block_count[row] = need
        self.pins[rows[:fitted]] += 1
        if not arrived:
            return fitted, NO_INTS, 0
        return (
            fitted,
            self._segments(np.array(arrived), np.array(starts, np.int32), self.held[arrived]),
            moved,
        )

    def _arrive(self, worker: WorkerState, row: int, blocks: IntArray, shared: int, limit: int) -> bool:
        """Make `blocks` the row's device table, and return whether the row has migrated from another worker.

        The first `shared` blocks are prefix cache hits. What the host has beyond them counts as computed,
        since the caller fetches it, but nothing past `limit` does.
        """
        self.drop_device(row)
        if self.host_node[row] == NONE:
            found = self.stores[worker.node].find(self.reusable_keys(row))
            self.set_host(row, worker.node, found, len(found) * BLOCK)
        num_computed = min(max(shared * BLOCK, int(self.stored[row])), limit)
        self.resident_on[row] = self.home[row] = worker.id
        self.blocks[row] = blocks
        self.published[row] = shared
        self.sealed[row] = shared * BLOCK
        self.held[row] = self.written[row] = num_computed
        return self.requests.state[row].arrive(self.stage, worker.id, num_computed)

    def _segments(self, rows: np.ndarray, starts: Ints, ends: Ints) -> Ints:
        return segments(self.blocks[rows].tolist(), self.host_blocks[rows].tolist(), starts, ends)

    def reusable_keys(self, row: int) -> list[bytes]:
        """Return the hashes of the blocks that the row may take from a prefix cache.

        They leave out the last token, and any token whose logits are needed for a logprob, since those must
        run.
        """
        state: RequestState = self.requests.state[row]
        scored = self.stage == TARGET and state.score_from != NONE
        first_needed = state.score_from if scored else int(self.requests.length[row])
        return state.keys((first_needed - 1) // BLOCK)

    def reuse_limit(self, worker: WorkerState, row: int) -> int:
        """Return the most positions that the row may take from caches as it arrives on `worker`."""
        return self.requests.length.item(row)

    def resumable(self, rows: np.ndarray) -> np.ndarray:
        """Return the position from which each row could resume, using only what the host store has."""
        return self.stored[rows]

    def tables(self, rows: np.ndarray) -> Ragged:
        """Return the rows' device block tables."""
        return Ragged(self.block_count[rows], flatten(self.blocks[rows].tolist()))

    def write(self, rows: np.ndarray, ends: np.ndarray) -> None:
        """Record that a batch has written, or may write, these rows' KV up to `ends`."""
        self.written[rows] = ends

    def mark_computed(self, rows: np.ndarray) -> None:
        """After a draft batch, count the committed tokens that it ran as computed, except the last.

        The KV of a proposal counts only once `settle` finds it accepted.
        """
        self.held[rows] = np.minimum(self.written[rows], self.requests.length[rows] - 1)

    def settle(self, rows: np.ndarray, num_valid: np.ndarray) -> None:
        """After a commit, roll KV back to the first `num_valid` positions, and to before the last token."""
        self.held[rows] = self.written[rows] = np.minimum(num_valid, self.requests.length[rows] - 1)

    def seal(self, rows: np.ndarray) -> None:
        """After a batch, mark the rows' computed KV as final, and publish their prompts' full blocks.

        Once a prompt is published, later blocks are hashed only when their request ends or leaves, since no
        other request has that text yet.
        """
        if self.retain:
            self.sealed[rows] = self.held[rows]
            for row in rows[self.published[rows] < self.requests.shareable[rows]].tolist():
                self._publish_device(row)

    def _publish_device(self, row: int) -> None:
        start = int(self.published[row])
        end = int(self.sealed[row]) // BLOCK
        if start < end:
            keys = self.requests.state[row].keys(end)
            self.workers[int(self.resident_on[row])].pool.publish(self.blocks[row][start:], keys[start:])
            self.published[row] = end

    def _publish_host(self, row: int) -> None:
        start = int(self.host_published[row])
        end = int(self.stored[row]) // BLOCK
        if start < end:
            keys = self.requests.state[row].keys(end)
            self.stores[int(self.host_node[row])].publish(self.host_blocks[row][start:], keys[start:])
            self.host_published[row] = end

    def begin_writeback(self, worker: WorkerState, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, Ints]:
        """Allocate host blocks for the KV that the host lacks, as far as the store has room.

        Return (rows to write back, the position up to which each is written, segments to copy).

        A row with a write-back in flight is skipped until next time, so that `stored` never has a gap. Under
        `retain`, nothing is written until some row is a whole block ahead of the host. A row that moves
        before then recomputes the difference.
        """
        num_computed = self.held[rows]
        stored = self.stored[rows]
        self.clean[rows] = clean = num_computed - stored < (BLOCK if self.retain else 1)
        if np.count_nonzero(clean) == len(rows):
            return rows[:0], NO_INTS, NO_INTS
        behind = (stored < num_computed) & ~self.writing[rows]
        rows, num_computed, stored = rows[behind], num_computed[behind], stored[behind]
        have = self.host_count[rows]
        store = self.stores[worker.node]
        if room := store.available:
            lacking = np.maximum(blocks_for(num_computed) - have, 0)
            # In order, each row gets min(what it lacks, room - what the rows before it lack).
            lacking = np.minimum(lacking, np.maximum(room - lacking.cumsum() + lacking, 0), dtype=np.int32)
            for blocks, count in zip(self.host_blocks[rows].tolist(), lacking.tolist()):
                if count:
                    store.extend(blocks, count)
            self.host_count[rows] = have = have + lacking
        ends = np.minimum(num_computed, have * BLOCK)
        self.clean[rows] = ends == num_computed
        some = ends > stored
        rows, ends = rows[some], ends[some]
        self.writing[rows] = True
        return rows, ends, self._segments(rows, stored[some], ends) if len(rows) else NO_INTS

    def end_writeback(self, rows: np.ndarray, ends: np.ndarray) -> None:
        """Record that the write-back which `begin_writeback` returned has landed."""
        self.stored[rows] = ends
        self.writing[rows] = False
        for row in rows[self.host_published[rows] < self.requests.shareable[rows]].tolist():
            self._publish_host(row)

    def abandon(self, batch: Batch) -> None:
        """Give up the write-back of a batch whose worker died. Its rows stay resident, for `State.vacate`."""
        if batch.exporting:
            self.writing[batch.exporting[0]] = False
        self.clean[batch.pinned] = False

    def pin(self, row: int) -> None:
        self.pins[row] += 1

    def unpin(self, rows: np.ndarray) -> None:
        """Drop one pin from each row. Without `retain`, free the device KV of clean, unpinned rows."""
        self.pins[rows] -= 1
        if not self.retain:  # KV that the host had no room for stays, rather than being computed again
            for row in rows[(self.pins[rows] == 0) & self.clean[rows]].tolist():
                self.drop_device(row)

    def drop_device(self, row: int) -> None:
        """Release the row's device table, if any. Under `retain`, its sealed blocks stay cached."""
        worker = int(self.resident_on[row])
        if worker == NONE:
            return
        assert not self.pins[row], "a bank still counts on this table"
        if self.retain:
            self._publish_device(row)
            self.cached_on[row] = worker
            self.cached[row] = self.published[row] * BLOCK
        else:
            self.home[row] = NONE
        self.workers[worker].pool.release(self.blocks[row])
        self.resident_on[row] = NONE
        self.blocks[row] = None
        self.clean[row] = True
        self.block_count[row] = self.held[row] = self.written[row] = self.sealed[row] = 0

    def set_host(self, row: int, node: int, blocks: IntArray, stored: int) -> None:
        """Replace the row's host table with `blocks`, whose full blocks must already be published."""
        if self.host_node[row] != NONE:
            self._publish_host(row)
            self.stores[int(self.host_node[row])].release(self.host_blocks[row])
        self.host_node[row] = node
        self.host_blocks[row] = blocks
        self.host_count[row] = len(blocks)
        self.host_published[row] = stored // BLOCK
        self.stored[row] = stored

    def forget(self, row: int) -> bool:
        """Release both tables and blank the row. If it is pinned, only publish them and return False."""
        if self.pins[row]:
            self._publish_device(row)
            self._publish_host(row)
            return False
        self.drop_device(row)
        self.set_host(row, NONE, array("i"), 0)
        self.clear(row)
        return True
