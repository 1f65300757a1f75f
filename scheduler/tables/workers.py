"""Workers, their two banks, and the batches in them (appendix E.2)."""

from array import array
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np

from nebulasd.ragged import BLOCK
from nebulasd.scheduler.cost import BatchShape, Cost
from nebulasd.scheduler.learning import Learner
from nebulasd.scheduler.messages import Done, Run
from nebulasd.scheduler.records.stats import Record
from nebulasd.scheduler.tables.blocks import Blocks, IntArray
from nebulasd.scheduler.tables.slots import SlotTable

SPARE_SLOTS = 4  # slots that no request may have, so that snapshots can be taken on a full worker
# The largest share of the memory left by the models that recurrent states may take. It is lower on a CPU,
# where every worker counts the same free memory.
STATE_SHARE = {"cuda": 0.5, "cpu": 0.25}


class StateSlots(NamedTuple):
    """A worker's memory for recurrent states. It follows the KV pool, and is measured in its blocks."""

    requests: int  # how many may be resident
    slot_blocks: int
    snapshot_blocks: int  # the first blocks of a slot, which hold the state and no records

    @classmethod
    def fitting(
        cls, room: float, *, rows: int, token_bytes: int, slot_bytes: int, snapshot_bytes: int
    ) -> "StateSlots":
        """Return enough slots for two batches of `rows`, or as many as fit in `room` bytes."""
        block_bytes = BLOCK * token_bytes
        slot_blocks = -(-slot_bytes // block_bytes)
        requests = min(int(room / (slot_blocks * block_bytes)) - SPARE_SLOTS, 2 * rows)
        return cls(max(1, requests), slot_blocks, snapshot_blocks=-(-snapshot_bytes // block_bytes))

    @property
    def slots(self) -> int:
        return self.requests + SPARE_SLOTS

    @property
    def tokens(self) -> int:
        """The tokens whose KV has the size of one snapshot."""
        return self.snapshot_blocks * BLOCK


@dataclass(kw_only=True)
class Snapshot:
    """A copy of a recurrent state, on its way from a spare slot to the host store."""

    row: int
    position: int
    slot: int
    keys: list[bytes]
    blocks: IntArray = field(default_factory=lambda: array("i"))  # in the host store


@dataclass(frozen=True)
class WorkerSpec:
    """What a worker reports when it joins."""

    id: int  # a restarted worker joins under its old id
    stage: int  # DRAFT or TARGET
    pair: int  # a draft and a target with the same number are partners in the fixed topologies
    node: int
    device: str  # equal on one node for workers that share hardware
    blocks: int  # the size of its KV pool
    host_blocks: int  # the size of its node's host store for this stage
    max_rows: int  # the most requests in a batch
    max_tokens: int  # the most tokens in a batch
    max_len: int  # the longest sequence that it can run
    cost: Cost  # its predicted times, before any are learned
    stops_early: bool = False  # its drafter heeds `Run.min_confidence`
    spare_blocks: int = 0  # blocks past `blocks` that a target can borrow: its sibling's KV pool
    head: Cost | None = None  # the cost of a draft head that runs on this target after each verification
    tree_size: int = 0  # the most tokens of a tree that a target verifies; with 0, it gets only trunks
    states: StateSlots | None = None  # if its model has recurrent layers
    keeps_state: bool = False  # whether every request needs a slot, and not only those with a grammar
    # The KV slots to reserve for what a draft head or a growing tree writes, from the latest token's on.
    reach: int = 0

    @property
    def prefill_s(self) -> float:
        """Seconds per token in a forward of `max_tokens` tokens."""
        return self.cost.forward_s(self.max_tokens) / self.max_tokens


class Bank(Enum):
    """The state of a bank that has a batch (Eq. E.2). A free bank has none."""

    FILLING = 1
    READY = 2
    COMPUTING = 3
    EXPORTING = 4


class Loan(Enum):
    """The state of a target's loan of its sibling's KV pool. The sibling drafts only while there is none."""

    NONE = 0
    ASKED = 1  # the draft is finishing its batches
    LENT = 2
    RETURNING = 3  # requests still use some of the borrowed blocks


@dataclass(eq=False, kw_only=True)
class Batch:
    """A batch, from PREPARE until its bank is freed."""

    id: int
    worker: "WorkerState"
    state: Bank
    # The rows at PREPARE; one may leave the batch, but stays pinned until the bank is freed.
    pinned: np.ndarray
    rows: np.ndarray  # the rows that were still in the batch at RUN
    scheduled_tokens: np.ndarray  # the most tokens that each pinned row may run
    shape: BatchShape
    ends: float  # the predicted end of its computation
    record: Record
    ahead: bool = False  # a draft batch that runs while its requests are still being verified
    snapshots: list[Snapshot] = field(default_factory=list)
    run: Run | None = None  # None until RUN is issued
    exporting: tuple[np.ndarray, np.ndarray] | None = None  # rows being written back, and up to where


class WorkerState:
    """The scheduler's view of one worker: its KV pool, its banks and its learned times.

    Only this class changes a bank's state. `planning.py` and `progress.py` also fill in a batch's record.
    """

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.id = spec.id
        self.stage = spec.stage
        self.node = spec.node
        self.pool = Blocks(spec.blocks)
        self.slots = SlotTable(spec.states.slots if spec.states else 4 * spec.max_rows)
        self._rounds = Learner(spec.cost)
        self._prefills = Learner(spec.cost)  # learned apart: a prefill token costs less than a round's
        self._head = Learner(spec.head) if spec.head else None
        self.banks: list[Batch | None] = [None, None]
        self.prepared: Batch | None = None  # the batch that has a bank and has not started
        self.computing: Batch | None = None
        self.sibling: WorkerState | None = None  # its partner in the other stage, if they share a device
        self.draining = False
        self.loan = Loan.NONE
        self.idle_since = 0.0
        self.busy_s = 0.0

    @property
    def idle(self) -> bool:
        return self.banks[0] is None and self.banks[1] is None

    @property
    def serving(self) -> bool:
        """Whether it takes new batches: it is not draining, and its KV pool is not on loan."""
        return not self.draining and (self.sibling is None or self.sibling.loan is Loan.NONE)

    @property
    def cost(self) -> Cost:
        """The cost model of its rounds, as learned so far."""
        return self._rounds.cost

    @property
    def draft_prefill_s(self) -> float:
        """A draft's prefill time for each token of a prompt."""
        return self._prefills.cost.catch_up_s

    @property
    def head_cost(self) -> Cost | None:
        return self._head.cost if self._head else None

    def predict(self, shape: BatchShape) -> float:
        """Return a batch's predicted seconds. On a target, `shape.steps` is the depth of its draft head."""
        cost = (self._prefills if shape.prefill else self._rounds).cost
        if self._head and shape.steps:
            head = self._head.cost
            return cost.batch_s(shape._replace(steps=0)) + head.batch_s(head.head_shape(shape))
        return cost.batch_s(shape)

    def _observe(self, shape: BatchShape, seconds: float, drafting_s: float) -> None:
        """Learn from a batch's time. If the draft head's part was not measured, split it as predicted."""
        if self._head and shape.steps:
            drafting = self._head.cost.head_shape(shape)
            drafting_s = drafting_s or seconds * self._head.cost.batch_s(drafting) / self.predict(shape)
            self._head.observe(drafting, drafting_s)
            shape = shape._replace(steps=0)
            seconds -= drafting_s
        (self._prefills if shape.prefill else self._rounds).observe(shape, seconds)

    def available(self, now: float) -> float:
        """Return when the worker could start a batch that is planned now: a_w of Eq. 6."""
        last = self.prepared or self.computing
        beside = self.sibling and self.sibling.computing
        return max(now, last.ends if last else now, beside.ends if beside else now)

    def prepare(self, batch: Batch) -> None:
        assert self.prepared is None and self.banks[batch.record.bank] is None
        self.banks[batch.record.bank] = self.prepared = batch

    def fill(self, batch: Batch, began: float, at: float) -> None:
        batch.state = Bank.READY
        batch.record.fetch = (began, at)

    def issue(self, batch: Batch, run: Run, rows: np.ndarray, shape: BatchShape) -> None:
        batch.run = run
        batch.rows = rows
        batch.shape = shape

    def start(self, batch: Batch, at: float) -> None:
        assert batch.state is Bank.READY and self.computing is None
        self.prepared = None
        self.computing = batch
        batch.state = Bank.COMPUTING
        batch.ends = at + self.predict(batch.shape)
        record = batch.record
        if record.fetch:  # Eq. G.1
            record.kv_wait_s = max(0.0, record.fetch[1] - max(record.input_ready, self.idle_since))

    def finish(self, batch: Batch, shape: BatchShape, event: Done) -> None:
        assert batch.state is Bank.COMPUTING
        self.computing = None
        self.idle_since = event.at
        self.busy_s += event.at - event.began
        self._observe(shape, event.at - event.began, event.drafting_s)
        batch.state = Bank.EXPORTING
        batch.record.compute = (event.began, event.at)

    def export(self, batch: Batch, rows: np.ndarray, ends: np.ndarray) -> None:
        batch.exporting = (rows, ends)

    def free(self, batch: Batch, now: float) -> None:
        self.banks[batch.record.bank] = None
        batch.record.freed = now
        if self.prepared is batch:
            self.prepared = None
