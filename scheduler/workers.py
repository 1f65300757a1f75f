"""Workers, their two banks, and the batches in them (appendix E.2)."""

from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from nebulasd.scheduler.blocks import Blocks
from nebulasd.scheduler.cost import BatchShape, Cost, Predictor
from nebulasd.scheduler.messages import Run
from nebulasd.scheduler.stats import Record


@dataclass(frozen=True)
class WorkerSpec:
    """What a worker reports when it joins."""

    id: int  # a restarted worker joins under its old id
    stage: int
    pair: int  # a draft and a target with the same number are partners in the fixed topologies
    node: int
    device: str  # equal on one node for workers that share hardware
    blocks: int
    host_blocks: int  # of its node's store for this stage
    max_rows: int
    max_tokens: int
    max_len: int
    cost: Cost
    stops_early: bool = False  # a draft that heeds `Run.min_confidence`
    spare_blocks: int = 0  # of a target, past `blocks`: the memory of its sibling's pool


class Bank(Enum):
    """Eq. E.2. A free bank holds no batch."""

    FILLING = 1
    READY = 2
    COMPUTING = 3
    EXPORTING = 4


class Loan(Enum):
    """Of a target's spare blocks. Its sibling drafts only while there is none."""

    NONE = 0
    ASKED = 1  # the draft is finishing its batches
    HELD = 2
    RETURNING = 3  # requests still hold some of them


@dataclass(eq=False)
class Batch:
    id: int
    worker: "Worker"
    state: Bank
    pinned: np.ndarray  # the rows frozen by PREPARE; members may leave, but stay pinned until the end
    grants: np.ndarray  # the most tokens that each may run
    record: Record
    ends: float  # predicted
    run: Run | None = None
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # the members of `run`
    work: BatchShape = field(default_factory=lambda: BatchShape(0, 0, 0))
    written: tuple[np.ndarray, np.ndarray] | None = None  # rows being written back, and up to where


class Worker:
    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.id, self.stage, self.node = spec.id, spec.stage, spec.node
        self.pool = Blocks(spec.blocks)
        self.predict = Predictor(spec.cost)
        self.banks: list[Batch | None] = [None, None]
        self.prepared: Batch | None = None
        self.computing: Batch | None = None
        self.sibling: Worker | None = None  # its partner in the other stage, if they share a device
        self.draining = False
        self.loan = Loan.NONE
        self.asleep_until = 0.0  # no use planning for it before this
        self.idle_since = 0.0
        self.busy_s = 0.0

    @property
    def idle(self) -> bool:
        return self.banks[0] is None and self.banks[1] is None

    @property
    def serving(self) -> bool:
        return not self.draining and (self.sibling is None or self.sibling.loan is Loan.NONE)

    @property
    def can_prepare(self) -> bool:
        """A planning opportunity: a free bank, and no future batch yet (appendix F.2)."""
        return self.prepared is None and None in self.banks and self.serving

    def available(self, now: float) -> float:
        """When it could start a batch that is planned now: a_w of Eq. 6."""
        last = self.prepared or self.computing
        beside = self.sibling and self.sibling.computing
        return max(now, last.ends if last else now, beside.ends if beside else now)
