"""Where each request's KV is, for one stage: every block table, on devices and in host stores."""

from array import array

import numpy as np

from nebulasd.scheduler.blocks import Blocks, IntArray, blocks_for, segments
from nebulasd.scheduler.messages import BLOCK, NO_INTS, TARGET, Ints
from nebulasd.scheduler.reconstruct import first
from nebulasd.scheduler.table import NONE, Columns, Job, Table
from nebulasd.scheduler.workers import Worker

PEEKS = 16


class Ledger(Columns):
    """A row has at most one device table, at its `site`, and one host table.

    On the device, held <= reach and held < length: `held` positions agree with the tokens, and
    those up to `reach` are being written or belong to a proposal. On the host, `stored` < length.
    A copy left on an earlier worker lives on only as cached blocks.
    """

    def __init__(self, stage: int, table: Table, retain: bool) -> None:
        super().__init__()
        self.stage, self.table, self.retain = stage, table, retain
        self.workers: dict[int, Worker] = {}
        self.stores: dict[int, Blocks] = {}  # by node

        self.home = self.column(NONE)  # the worker that plans it; NONE is any on its node
        self.node = self.column(NONE)  # NONE before its first use of the stage, and in transit
        self.pins = self.column(0)  # banks and shipments that count on its tables
        self.site = self.column(NONE)
        self.blocks = self.column(None, object)
        self.block_count = self.column(0)
        self.published = self.column(0)
        self.held = self.column(0)
        self.reach = self.column(0)
        self.left = self.column(NONE)  # a worker, often its last, and what is probably cached there
        self.left_held = self.column(0)

        self.host_node = self.column(NONE)
        self.host_blocks = self.column(None, object)
        self.host_count = self.column(0)
        self.stored = self.column(0)
        self.writing = self.column(False, bool)
        self.clean = self.column(True, bool)  # the host has enough for it to leave its device

    def peek(self, worker: Worker, rows: np.ndarray) -> None:
        """Note what `worker` has cached for the oldest new rows, so that a known prefix takes no budget."""
        rows = rows[self.site[rows] == NONE]
        if not len(rows):
            return
        rows = rows[self.table.length[rows] - self.left_held[rows] > 2 * BLOCK]
        for row in rows[first(self.table.order[rows], rows, PEEKS)].tolist():
            if found := worker.pool.find(self.reusable_keys(row)):
                self.left[row], self.left_held[row] = worker.id, len(found) * BLOCK
                worker.pool.release(found)

    def estimate(self, worker: Worker, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For running each row's next step on `worker`: the tokens to fetch, and the most to run."""
        away, bound = (self.site[rows] != worker.id).nonzero()[0], self.table.bound[rows]
        fetch, held = np.zeros(len(rows), np.int32), self.reach[rows]
        if len(away):
            stored = self.stored[rows[away]]
            replica = self.left_held[rows[away]] * (self.left[rows[away]] == worker.id)
            fetch[away], held[away] = np.maximum(stored - replica, 0), np.maximum(stored, replica)
        todo = np.maximum(bound - held, 1)
        return fetch, todo + self.table.depth[rows] if self.stage == TARGET else todo

    def worst_case(self, rows: np.ndarray) -> Ints:
        """The blocks that the next step may write to."""
        table = self.table
        return blocks_for(np.minimum(table.bound[rows] + table.depth[rows], table.limit[rows]))

    def reserve(self, worker: Worker, rows: np.ndarray) -> tuple[int, Ints, int]:
        """Fit of Eq. 8: give tables on `worker` to the longest prefix of `rows` that has room.

        Returns its length, the segments to fetch, and how many of its rows changed worker.
        """
        needs, elsewhere = self.worst_case(rows), self.site[rows] != worker.id
        short = (elsewhere | (needs > self.block_count[rows])).nonzero()[0]
        fitted, arrived, starts, moved, pool = len(rows), [], [], 0, worker.pool
        for i, row, need, away in zip(
            *(a.tolist() for a in (short, rows[short], needs[short], elsewhere[short]))
        ):
            blocks = pool.find(self._device_keys(row)) if away else self.blocks[row]
            have = len(blocks)
            if need - have > pool.available:
                if away:
                    pool.release(blocks)
                fitted = i
                break
            blocks.fromlist(pool.take(need - have))
            if away:
                moved += self._arrive(worker, row, blocks, have)
                arrived.append(row)
                starts.append(have * BLOCK)
            self.block_count[row] = need
        self.pins[rows[:fitted]] += 1
        if not arrived:
            return fitted, NO_INTS, 0
        tables = self.blocks[arrived].tolist(), self.host_blocks[arrived].tolist()
        return fitted, segments(*tables, np.array(starts, np.int32), self.held[arrived]), moved

    def _arrive(self, worker: Worker, row: int, blocks: IntArray, shared: int) -> bool:
        job: Job = self.table.job[row]
        self.drop_device(row)
        if self.host_node[row] == NONE:
            found = self.stores[worker.node].find(self.reusable_keys(row))
            self.set_host(row, worker.node, found, len(found) * BLOCK)
        held = max(shared * BLOCK, int(self.stored[row]))
        self.site[row] = self.home[row] = worker.id
        self.blocks[row], self.published[row] = blocks, shared
        self.held[row] = self.reach[row] = held
        last, job.last_worker[self.stage] = job.last_worker[self.stage], worker.id
        if last == NONE and self.stage == TARGET:
            job.cached_tokens = held
        moved = last not in (NONE, worker.id)
        job.migrations += moved
        return moved

    def reusable_keys(self, row: int) -> list[bytes]:
        """The last token always runs, and so does each one that a logprob is still owed after."""
        job: Job = self.table.job[row]
        end = job.score_from if self.stage == TARGET and job.score_from != NONE else self.table.length[row]
        return job.keys(int(end) - 1)

    def _device_keys(self, row: int) -> list[bytes]:
        return self.reusable_keys(row) if self.retain else []

    def settle(self, rows: np.ndarray, agreed: np.ndarray) -> None:
        """Of the positions written, only the first `agreed` turned out to be those of committed tokens."""
        held = np.minimum(np.minimum(self.reach[rows], agreed), self.table.length[rows] - 1)
        self.held[rows] = self.reach[rows] = held

    def publish(self, worker: Worker, rows: np.ndarray) -> None:
        if self.retain:
            self._publish(worker.pool, self.blocks, rows, self.published[rows], self.held[rows])
            self.published[rows] = self.held[rows] // BLOCK

    def _publish(
        self, pool: Blocks, tables: np.ndarray, rows: np.ndarray, done: np.ndarray, ends: np.ndarray
    ) -> None:
        """Publish each row's full blocks within `ends` positions, past the first `done`."""
        more = ends // BLOCK > done
        rows = rows[more]
        for job, table, start, end in zip(
            self.table.job[rows], tables[rows], done[more].tolist(), ends[more].tolist()
        ):
            pool.publish(table[start:], job.keys(end, start))

    def begin_writeback(self, worker: Worker, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, Ints]:
        """The rows with a suffix that the host lacks and has room for, its end, and the segments.

        A row whose last suffix is still on its way sends both next time, so `stored` never has a gap.
        Under `retain`, suffixes gather until one is a block long, and a row that moves recomputes its own.
        """
        held, stored = self.held[rows], self.stored[rows]
        self.clean[rows] = clean = held - stored < (BLOCK if self.retain else 1)
        if np.count_nonzero(clean) == len(rows):
            return rows[:0], NO_INTS, NO_INTS
        behind = (stored < held) & ~self.writing[rows]
        rows, held, stored, store = rows[behind], held[behind], stored[behind], self.stores[worker.node]
        lacking = blocks_for(held) - self.host_count[rows]
        for row, count in zip(rows[lacking > 0].tolist(), lacking[lacking > 0].tolist()):
            blocks = self.host_blocks[row]
            blocks.fromlist(store.take(min(count, store.available)))
            self.host_count[row] = len(blocks)
        ends = np.minimum(held, self.host_count[rows] * BLOCK)
        self.clean[rows] = ends == held
        some = ends > stored
        rows, ends = rows[some], ends[some]
        self.writing[rows] = True
        tables = self.blocks[rows].tolist(), self.host_blocks[rows].tolist()
        return rows, ends, segments(*tables, stored[some], ends)

    def end_writeback(self, worker: Worker, rows: np.ndarray, ends: np.ndarray) -> None:
        self._publish(self.stores[worker.node], self.host_blocks, rows, self.stored[rows] // BLOCK, ends)
        self.stored[rows], self.writing[rows] = ends, False

    def unpin(self, rows: np.ndarray) -> None:
        self.pins[rows] -= 1
        if not self.retain:  # KV that the host had no room for stays, rather than being computed again
            for row in rows[(self.pins[rows] == 0) & self.clean[rows]].tolist():
                self.drop_device(row)

    def drop_device(self, row: int) -> None:
        site = int(self.site[row])
        if site == NONE:
            return
        assert not self.pins[row], "a bank still counts on this table"
        self.workers[site].pool.release(self.blocks[row])
        if self.retain:
            self.left[row], self.left_held[row] = site, self.published[row] * BLOCK
        else:
            self.home[row] = NONE
        self.site[row], self.blocks[row], self.clean[row] = NONE, None, True
        self.block_count[row] = self.held[row] = self.reach[row] = 0

    def set_host(self, row: int, node: int, blocks: IntArray, stored: int) -> None:
        if self.host_node[row] != NONE:
            self.stores[int(self.host_node[row])].release(self.host_blocks[row])
        self.host_node[row], self.host_blocks[row] = node, blocks
        self.host_count[row], self.stored[row] = len(blocks), stored

    def forget(self, row: int) -> None:
        """Release both tables, as if the row had never used this stage."""
        self.drop_device(row)
        self.set_host(row, NONE, array("i"), 0)
        self.clear(row)
