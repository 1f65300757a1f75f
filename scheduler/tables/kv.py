"""Where each request's KV is, for one stage: every block table, on devices and in host stores."""

from array import array

import numpy as np

from nebulasd.ragged import BLOCK, blocks_for
from nebulasd.scheduler.messages import NO_INTS, TARGET, Ints, Ragged
from nebulasd.scheduler.tables.blocks import Blocks, IntArray, flatten, segments
from nebulasd.scheduler.tables.columns import NONE, Columns, column
from nebulasd.scheduler.tables.request_state import RequestState
from nebulasd.scheduler.tables.requests import RequestTable
from nebulasd.scheduler.tables.workers import Batch, WorkerState

PEEKS = 16


class KvColumns(Columns):
    """What a policy may read. A row has at most one device table and one host table.

    On the device, held <= written and held < length: `num_computed` positions agree with the tokens, and
    those up to `written` are being written or belong to a proposal. On the host, stored < length.
    A copy left on an earlier worker lives on only as cached blocks.
    """

    home = column(NONE)  # the worker that plans it; NONE is any on its node
    node = column(NONE)  # NONE before its first use of the stage, and in transit
    pins = column(0)  # banks and shipments that count on its tables
    resident_on = column(NONE)  # the worker of its device table
    block_count = column(0)
    held = column(0)
    written = column(0)
    cached_on = column(NONE)  # a worker, often its last ...
    cached = column(0)  # ... and the positions that are probably cached there

    host_node = column(NONE)
    host_count = column(0)
    stored = column(0)
    clean = column(True, bool)  # the host has enough for it to leave its device


class KvLedger(KvColumns):
    blocks = column(None, object)
    sealed = column(0)  # positions that no running batch can write
    published = column(0)  # blocks
    host_blocks = column(None, object)
    host_published = column(0)
    writing = column(False, bool)

    def __init__(self, stage: int, requests: RequestTable, retain: bool) -> None:
        super().__init__()
        self.view = KvColumns()
        self.stage = stage
        self.requests = requests
        self.retain = retain
        self.workers: dict[int, WorkerState] = {}
        self.stores: dict[int, Blocks] = {}  # by node
        self.head_reach = 0  # as in `WorkerSpec`

    def assign(self, rows: np.ndarray | int, worker: WorkerState | None) -> None:
        """A new home, on the rows' own node if they have one. With no worker they are in transit."""
        self.node[rows] = worker.node if worker else NONE
        if self.retain or not worker:
            self.home[rows] = worker.id if worker else NONE

    def stay(self, rows: np.ndarray) -> None:
        self.home[rows] = self.resident_on[rows]

    def estimate(self, worker: WorkerState, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For running each row's next step on `worker`: the tokens to fetch, and the most to run."""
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
        return fetch, todo + self.requests.depth[rows] if self.stage == TARGET else todo

    def peek(self, worker: WorkerState, rows: np.ndarray) -> None:
        """Note what `worker` has cached for the oldest new rows, so that a known prefix takes no budget."""
        unknown = self.requests.length[rows] - self.cached[rows]
        rows = rows[(self.resident_on[rows] == NONE) & (unknown > 2 * BLOCK) & self.retain]
        for row in rows[self.requests.order[rows].argsort()[:PEEKS]].tolist():
            if found := worker.pool.find(self.reusable_keys(row)):
                self.cached_on[row] = worker.id
                self.cached[row] = len(found) * BLOCK
                worker.pool.release(found)

    def worst_case(self, rows: np.ndarray) -> Ints:
        """The blocks that the next step may write to."""
        requests = self.requests
        proposal = requests.depth if self.stage == TARGET else requests.asked
        ends = requests.max_length[rows] + proposal[rows] + self.head_reach
        return blocks_for(np.minimum(ends, requests.limit[rows]))

    def reserve(self, worker: WorkerState, rows: np.ndarray) -> tuple[int, Ints, int]:
        """Fit of Eq. 8: give tables on `worker` to the longest prefix of `rows` that has room.

        Returns its length, the segments to fetch, and how many of its rows changed worker.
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
            blocks = pool.find(self.reusable_keys(row) if self.retain else []) if away else self.blocks[row]
            have = len(blocks)
            if need - have > pool.available:
                if away:
                    pool.release(blocks)
                fitted = i
                break
            pool.extend(blocks, need - have)
            if away:
                moved += self._arrive(worker, row, blocks, have)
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

    def _arrive(self, worker: WorkerState, row: int, blocks: IntArray, shared: int) -> bool:
        self.drop_device(row)
        if self.host_node[row] == NONE:
            found = self.stores[worker.node].find(self.reusable_keys(row))
            self.set_host(row, worker.node, found, len(found) * BLOCK)
        num_computed = max(shared * BLOCK, int(self.stored[row]))
        self.resident_on[row] = self.home[row] = worker.id
        self.blocks[row] = blocks
        self.published[row] = shared
        self.sealed[row] = shared * BLOCK
        self.held[row] = self.written[row] = num_computed
        return self.requests.state[row].arrive(self.stage, worker.id, num_computed)

    def _segments(self, rows: np.ndarray, starts: Ints, ends: Ints) -> Ints:
        return segments(self.blocks[rows].tolist(), self.host_blocks[rows].tolist(), starts, ends)

    def reusable_keys(self, row: int) -> list[bytes]:
        """The last token always runs, and so does each one that a logprob is still owed after."""
        state: RequestState = self.requests.state[row]
        scored = self.stage == TARGET and state.score_from != NONE
        return state.keys(((state.score_from if scored else int(self.requests.length[row])) - 1) // BLOCK)

    def tables(self, rows: np.ndarray) -> Ragged:
        return Ragged(self.block_count[rows], flatten(self.blocks[rows].tolist()))

    def write(self, rows: np.ndarray, ends: np.ndarray) -> None:
        """A batch may write these rows' KV up to `ends`."""
        self.written[rows] = ends

    def hold(self, rows: np.ndarray) -> None:
        """A draft has run them. What it wrote of a proposal counts once that is accepted."""
        self.held[rows] = np.minimum(self.written[rows], self.requests.length[rows] - 1)

    def settle(self, rows: np.ndarray, num_valid: np.ndarray) -> None:
        """After a commit, keep the first `num_valid` positions, as far as they precede the last token."""
        self.held[rows] = self.written[rows] = np.minimum(num_valid, self.requests.length[rows] - 1)

    def seal(self, rows: np.ndarray) -> None:
        """After a batch. An output is hashed only when its request ends or leaves: nobody else has it."""
        if self.retain:
            self.sealed[rows] = self.held[rows]
            for row in rows[self.published[rows] < self.requests.shareable[rows]].tolist():
                self._publish_device(row)

    def _publish_device(self, row: int) -> None:
        start, end = int(self.published[row]), int(self.sealed[row]) // BLOCK
        if start < end:
            keys = self.requests.state[row].keys(end)
            self.workers[int(self.resident_on[row])].pool.publish(self.blocks[row][start:], keys[start:])
            self.published[row] = end

    def _publish_host(self, row: int) -> None:
        start, end = int(self.host_published[row]), int(self.stored[row]) // BLOCK
        if start < end:
            keys = self.requests.state[row].keys(end)
            self.stores[int(self.host_node[row])].publish(self.host_blocks[row][start:], keys[start:])
            self.host_published[row] = end

    def begin_writeback(self, worker: WorkerState, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, Ints]:
        """The rows with a suffix that the host lacks and has room for, its end, and the segments.

        A row whose last suffix is still on its way sends both next time, so `stored` never has a gap.
        Under `retain`, suffixes gather until one is a block long, and a row that moves recomputes its own.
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
        self.stored[rows] = ends
        self.writing[rows] = False
        for row in rows[self.host_published[rows] < self.requests.shareable[rows]].tolist():
            self._publish_host(row)

    def abandon(self, batch: Batch) -> None:
        """Its worker has died. The rows stay resident there, for `State.vacate` to find."""
        if batch.exporting:
            self.writing[batch.exporting[0]] = False
        self.clean[batch.pinned] = False

    def pin(self, row: int) -> None:
        self.pins[row] += 1

    def unpin(self, rows: np.ndarray) -> None:
        self.pins[rows] -= 1
        if not self.retain:  # KV that the host had no room for stays, rather than being computed again
            for row in rows[(self.pins[rows] == 0) & self.clean[rows]].tolist():
                self.drop_device(row)

    def drop_device(self, row: int) -> None:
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
        """The full blocks of the new table must have been published."""
        if self.host_node[row] != NONE:
            self._publish_host(row)
            self.stores[int(self.host_node[row])].release(self.host_blocks[row])
        self.host_node[row] = node
        self.host_blocks[row] = blocks
        self.host_count[row] = len(blocks)
        self.host_published[row] = stored // BLOCK
        self.stored[row] = stored

    def forget(self, row: int) -> bool:
        """Release both tables and blank the row. While it is pinned, only publish them, and say no."""
        if self.pins[row]:
            self._publish_device(row)
            self._publish_host(row)
            return False
        self.drop_device(row)
        self.set_host(row, NONE, array("i"), 0)
        self.clear(row)
        return True
