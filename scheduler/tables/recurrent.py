"""The KV cache manager of a stage whose model has recurrent layers.

A recurrent state is valid at exactly one position. While a request is resident on a worker, its state lives
in its request slot. At a few block boundaries, the forward also writes a *snapshot* of the state to a spare
slot, from which it is exported. In the host store a snapshot is an ordinary run of cached blocks, under keys
that derive from the hash of its prefix. So it is bounded, evicted and kept within a tenant as KV is.

A request that arrives on a worker, whether new, migrated or preempted, resumes from the latest snapshot whose
KV is there too, and prefills the rest.
"""

import numpy as np

from nebulasd.ragged import BLOCK
from nebulasd.scheduler.messages import NO_INTS, TARGET, Ints, Recurrence
from nebulasd.scheduler.tables.blocks import IntArray
from nebulasd.scheduler.tables.columns import NONE, column
from nebulasd.scheduler.tables.kv import KvLedger
from nebulasd.scheduler.tables.workers import Batch, Snapshot, StateSlots, WorkerState

MIN_GAP = 2 * BLOCK  # tokens between a request's snapshots; recomputing fewer costs less than a snapshot
# A request gets a snapshot at each *landmark*, a position up to which later prompts are likely to match its
# prompt. It also gets a *periodic* one whenever a fifth of its text, or MAX_GAP tokens, are new.
MAX_GAP = 256
KEPT_PERIODIC = 2  # periodic snapshots kept, since the latest one's KV may not be in the host store yet


class RecurrentLedger(KvLedger):
    state_at = column(0)  # the tokens that the state in its slot includes, once its last batch has run
    snapshot_at = column(0)  # the position of its latest snapshot that is known to be in the host store
    attempted_at = column(0)  # the same, counting those that are still on their way
    landmarks = column(None, object)  # the positions up to which later prompts are likely to match its prompt
    periodic = column(None, object)  # the keys of its latest snapshots that are at no landmark
    restoring = column(None, object)  # the host store and blocks of the snapshot that is being fetched

    def resumable(self, rows: np.ndarray) -> np.ndarray:
        return np.minimum(self.stored[rows], self.snapshot_at[rows])

    def estimate(self, worker: WorkerState, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fetch, to_run = super().estimate(worker, rows)
        away = (self.resident_on[rows] != worker.id).nonzero()[0]
        if len(away):
            absent = rows[away]
            resumed = self.snapshot_at[absent]
            fetch[away] = np.where(resumed, np.minimum(fetch[away], resumed) + _states(worker).tokens, 0)
            proposal = self.requests.depth[absent] if self.stage == TARGET else 0
            to_run[away] = np.maximum(to_run[away], self.requests.max_length[absent] - resumed + proposal)
        return fetch, to_run

    def reuse_limit(self, worker: WorkerState, row: int) -> int:
        """Return the position of the latest snapshot that the row could resume from on `worker`, or 0."""
        keys = self.reusable_keys(row)[: self._cached_blocks(worker, row)]
        blocks = len(keys)
        while blocks and not self._is_stored(worker, keys[blocks - 1]):
            blocks -= 1
        self.snapshot_at[row] = blocks * BLOCK
        return blocks * BLOCK

    def _cached_blocks(self, worker: WorkerState, row: int) -> int:
        """Return how many of the row's leading KV blocks are on `worker` or in its host store."""
        keys = self.reusable_keys(row)
        on_host = self.stored[row] // BLOCK
        if self.host_node[row] == NONE:
            on_host = self.stores[worker.node].cached_length(keys)
        return max(worker.pool.cached_length(keys), int(on_host))

    def _is_stored(self, worker: WorkerState, prefix: bytes) -> bool:
        store = self.stores[worker.node]
        if not store.cached_length([prefix + _suffix(0)]):  # most prefixes have no snapshot
            return False
        return store.cached_length(_snapshot_keys(prefix, worker)) == _states(worker).snapshot_blocks

    def reserve(self, worker: WorkerState, rows: np.ndarray) -> tuple[int, Ints, int]:
        """Also give a slot to each row that arrives, and fetch the snapshot from which it resumes."""
        slots = worker.slots
        vacancies = min(slots.available, _states(worker).requests - len(slots.by_id))
        cached_lengths: dict[int, int] = {}  # for each arriving row, the length of its cached KV prefix
        for index in (self.resident_on[rows] != worker.id).nonzero()[0].tolist():
            row = int(rows[index])
            # A preempted request may be back while a batch still uses the slot that it had.
            if len(cached_lengths) == vacancies or self.requests.id[row] in slots.by_id:
                rows = rows[:index]
                break
            cached_lengths[row] = self._cached_blocks(worker, row) * BLOCK
        if not len(rows):
            return 0, NO_INTS, 0
        fitted, copies, moved = super().reserve(worker, rows)
        restores = [
            self._resume(worker, row, cached_lengths[row])
            for row in rows[:fitted].tolist()
            if row in cached_lengths
        ]
        return fitted, np.concatenate([copies, *restores]), moved

    def _resume(self, worker: WorkerState, row: int, cached_length: int) -> Ints:
        """Give an arrived row its slot, and return the copies that restore its state."""
        slot = worker.slots.take(int(self.requests.id[row])).number
        position = self.state_at[row] = self.attempted_at[row] = int(self.held[row])
        self.landmarks[row] = self._landmarks(row, cached_length) if self.requests.share_prefixes else []
        self.periodic[row] = self.periodic[row] or []
        if not position:
            return NO_INTS
        store = self.stores[worker.node]
        blocks = store.find(self._keys_at(worker, row, position))
        assert len(blocks) == _states(worker).snapshot_blocks
        self.restoring[row] = store, blocks
        return _segments(worker, slot, blocks)

    def _landmarks(self, row: int, cached_length: int) -> list[int]:
        """Return the block boundaries in a prompt from which later requests are likely to go on.

        In a chat, a stop token closes each turn. A new question follows the first turn, the system prompt.
        The next turn follows the last, since templates may rewrite what comes after it. A plain text has no
        such marks, so there we guess that three quarters may be shared.
        """
        state = self.requests.state[row]
        length = int(self.requests.prompt_len[row])
        turn_ends = np.flatnonzero(np.isin(state.text(length), list(state.stop_ids))).tolist()
        first = turn_ends[0] if turn_ends else 3 * length // 4
        last = turn_ends[-1] if turn_ends and length - turn_ends[-1] <= MIN_GAP else length - 1
        return sorted(
            {position // BLOCK * BLOCK for position in (first, cached_length, last) if position < length}
        )

    def _keys_at(self, worker: WorkerState, row: int, position: int) -> list[bytes]:
        return _snapshot_keys(self.requests.state[row].keys(position // BLOCK)[-1], worker)

    def advance_states(self, batch: Batch, rows: np.ndarray, finals: np.ndarray) -> Recurrence:
        """Note that a batch moves each row's state on to `finals`, and choose the snapshots on the way."""
        starts = self.state_at[rows]
        finals = np.maximum(finals, starts)
        self.state_at[rows] = finals
        triples = []
        crossing = (finals // BLOCK > starts // BLOCK).nonzero()[0]
        # Spare slots may run out, and a prompt's landmarks are worth more than a decoding request's progress.
        for index in crossing[np.argsort(starts[crossing] - finals[crossing], kind="stable")].tolist():
            row = int(rows[index])
            for position in self._due(row, int(starts[index]), int(finals[index])):
                if snapshot := self._begin_snapshot(batch.worker, row, position):
                    batch.snapshots.append(snapshot)
                    triples += [index, position, snapshot.slot]
        return Recurrence(starts, finals.astype(np.int32), np.array(triples, np.int32))

    def _due(self, row: int, start: int, final: int) -> list[int]:
        """Return the positions in (start, final] at which the row should get a snapshot."""
        due = [position for position in self.landmarks[row] if max(start, MIN_GAP - 1) < position <= final]
        boundary = final // BLOCK * BLOCK
        if boundary - max([self.attempted_at[row], *due]) >= min(max(boundary // 5, MIN_GAP), MAX_GAP):
            due.append(boundary)
        return due

    def _begin_snapshot(self, worker: WorkerState, row: int, position: int) -> Snapshot | None:
        store = self.stores[worker.node]
        keys = self._keys_at(worker, row, position)
        if store.cached_length(keys) == len(keys):
            self.attempted_at[row] = self.snapshot_at[row] = position
            return None
        if not worker.slots.available or store.available < len(keys):
            return None
        self.attempted_at[row] = position
        snapshot = Snapshot(row=row, position=position, slot=worker.slots.borrow(), keys=keys)
        store.extend(snapshot.blocks, len(keys))
        return snapshot

    def snapshot_copies(self, batch: Batch) -> list[Ints]:
        return [_segments(batch.worker, snapshot.slot, snapshot.blocks) for snapshot in batch.snapshots]

    def end_snapshots(self, batch: Batch, landed: bool) -> None:
        store = self.stores[batch.worker.node]
        for snapshot in batch.snapshots:
            batch.worker.slots.give_back(snapshot.slot)
            if landed:
                store.publish(snapshot.blocks, snapshot.keys)
                self._note_landed(snapshot, batch.worker)
            store.release(snapshot.blocks)
        batch.snapshots.clear()

    def _note_landed(self, snapshot: Snapshot, worker: WorkerState) -> None:
        """Drop the periodic snapshots that this one supersedes, so that they evict nothing from the cache."""
        row = snapshot.row
        self.snapshot_at[row] = max(self.snapshot_at[row], snapshot.position)
        if snapshot.position not in self.landmarks[row]:
            self.periodic[row].append(snapshot.keys)
            if len(self.periodic[row]) > KEPT_PERIODIC:
                self.stores[worker.node].discard(self.periodic[row].pop(0))

    def abandon(self, batch: Batch) -> None:
        super().abandon(batch)
        self.end_snapshots(batch, landed=False)

    def unpin(self, rows: np.ndarray) -> None:
        for row in rows.tolist():
            if self.restoring[row]:
                store, blocks = self.restoring[row]
                store.release(blocks)
                self.restoring[row] = None
        super().unpin(rows)

    def drop_device(self, row: int) -> None:
        """Also release the row's slot. No batch uses it any more, so a fetch may now overwrite it."""
        if self.resident_on[row] != NONE:
            self.workers[int(self.resident_on[row])].slots.release(int(self.requests.id[row]))
        super().drop_device(row)


def _states(worker: WorkerState) -> StateSlots:
    assert worker.spec.states
    return worker.spec.states


def _suffix(block: int) -> bytes:
    return block.to_bytes(4)


def _snapshot_keys(prefix: bytes, worker: WorkerState) -> list[bytes]:
    return [prefix + _suffix(block) for block in range(_states(worker).snapshot_blocks)]


def _segments(worker: WorkerState, slot: int, host_blocks: IntArray) -> Ints:
    """Return the copies between a slot's state and a snapshot. Slots follow the KV pool's padding block."""
    first = worker.spec.blocks + 1 + slot * _states(worker).slot_blocks
    triples = np.full((len(host_blocks), 3), BLOCK, np.int32)
    triples[:, 0] *= np.arange(first, first + len(host_blocks), dtype=np.int32)
    triples[:, 1] *= np.array(host_blocks, np.int32)
    return triples.ravel()
