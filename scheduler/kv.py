"""Where each request's KV is, for one stage: every block table, on devices and in host stores."""

from array import array

import numpy as np

from nebulasd.scheduler.blocks import Blocks, IntArray, blocks_for, segments
from nebulasd.scheduler.messages import BLOCK, TARGET, Ints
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
        self.clean = self.column(True, bool)  # the host has all that its last batch committed

    def peek(self, worker: Worker, rows: np.ndarray) -> None:
        """Note what `worker` has cached for the oldest new rows, so that a known prefix takes no budget."""
        rows = rows[(self.site[rows] == NONE) & (self.table.length[rows] - self.left_held[rows] > 2 * BLOCK)]
        for row in rows[first(self.table.order[rows], rows, PEEKS)].tolist() if len(rows) else ():
            if found := worker.pool.find(self.reusable_keys(row)):
                self.left[row], self.left_held[row] = worker.id, len(found) * BLOCK
                worker.pool.release(found)

    def estimate(self, worker: Worker, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For running each row's next step on `worker`: the tokens to fetch, and the most to run."""
        here, stored, bound = self.site[rows] == worker.id, self.stored[rows], self.table.bound[rows]
        replica = np.where(self.left[rows] == worker.id, self.left_held[rows], 0)
        fetch = np.where(here, 0, np.maximum(stored - replica, 0))
        todo = bound - np.minimum(np.where(here, self.reach[rows], np.maximum(stored, replica)), bound - 1)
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
        fitted, arrived, starts, moved = len(rows), [], [], 0
        growth = np.where(elsewhere, 0, np.maximum(needs - self.block_count[rows], 0))
        if not elsewhere.any() and growth.sum() <= worker.pool.available:  # the common case, all at once
            worker.pool.extend(self.blocks[rows[growth > 0]].tolist(), growth[growth > 0])
            self.block_count[rows] += growth
            growth[:] = 0
        for i in np.flatnonzero(elsewhere | (growth > 0)).tolist():
            row, need = int(rows[i]), int(needs[i])
            blocks = worker.pool.find(self._device_keys(row)) if elsewhere[i] else self.blocks[row]
            have = len(blocks)
            if need - have > worker.pool.available:
                if elsewhere[i]:
                    worker.pool.release(blocks)
                fitted = i
                break
            blocks.extend(worker.pool.take(need - have))
            if elsewhere[i]:
                moved += self._arrive(worker, row, blocks, have)
                arrived.append(row)
                starts.append(have * BLOCK)
            self.block_count[row] = need
        self.pins[rows[:fitted]] += 1
        tables = self.blocks[arrived].tolist(), self.host_blocks[arrived].tolist()
        copies = segments(*tables, np.array(starts, np.int32), self.held[arrived])
        return fitted, copies, moved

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
        """
        self.clean[rows] = self.stored[rows] >= self.held[rows]
        rows = rows[~self.clean[rows] & ~self.writing[rows]]
        store, needs = self.stores[worker.node], blocks_for(self.held[rows])
        wanted = np.cumsum(np.maximum(needs - self.host_count[rows], 0))
        granted = np.minimum(wanted, store.available)
        granted[1:] -= granted[:-1].copy()
        store.extend(self.host_blocks[rows[granted > 0]].tolist(), granted[granted > 0])
        self.host_count[rows] += granted
        ends = np.minimum(self.held[rows], self.host_count[rows] * BLOCK)
        some = ends > self.stored[rows]
        rows, ends = rows[some], ends[some]
        self.writing[rows] = True
        self.clean[rows] = ends == self.held[rows]
        tables = self.blocks[rows].tolist(), self.host_blocks[rows].tolist()
        return rows, ends, segments(*tables, self.stored[rows], ends)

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
