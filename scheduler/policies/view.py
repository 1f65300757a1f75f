"""A policy's input, `View`, and the batch that it returns, `Choice`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nebulasd.scheduler.cost import MAX_ROUND_TOKENS, Network
from nebulasd.scheduler.messages import DRAFT, MAX_DEPTH, TARGET
from nebulasd.scheduler.policies.tuner import DepthTuner
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.kv import KvLedger
from nebulasd.scheduler.tables.workers import WorkerState


class Choice(NamedTuple):
    """A worker's next batch."""

    members: np.ndarray  # the rows of the batch's requests, the most urgent first
    grants: np.ndarray  # scheduled tokens of each; a prefill that gets fewer than it needs is chunked
    start: float = 0.0  # when the batch is expected to start (Eq. 6)
    freeze_at: float = 0.0  # before this time the batch is not prepared, and the policy is asked again
    full: bool = False


class View:
    """Requests are rows of the read-only arrays in `requests` and in each stage's `kv`."""

    def __init__(
        self, settings: Settings, network: Network, tuner: DepthTuner, kv: Sequence[KvLedger]
    ) -> None:
        self.now = 0.0
        self.settings = settings
        self.network = network
        self.tuner = tuner
        self.requests = kv[TARGET].requests.view
        self.kv = [ledger.view for ledger in kv]
        self.workers: dict[int, WorkerState] = {}
        self.pools = [ledger.workers for ledger in kv]  # the workers of each stage, by id
        self.stores = [ledger.stores for ledger in kv]
        self._ledgers = kv
        self.refresh()

    def refresh(self) -> None:
        self.serving = [[worker for worker in pool.values() if worker.serving] for pool in self.pools]
        self.keeps_state = any(worker.spec.keeps_state for worker in self.workers.values())
        self.draft_max_len = min((worker.spec.max_len for worker in self.serving[DRAFT]), default=0)
        # Whether each draft shares a device with a target, and takes that target's requests.
        self.all_colocated = self.settings.retains and all(worker.sibling for worker in self.workers.values())

    def estimate(self, worker: WorkerState, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row's next step on `worker`, return the tokens of KV to fetch and the most to run."""
        return self._ledgers[worker.stage].estimate(worker, rows)

    def round_tokens(self, worker: WorkerState) -> int:
        """The most tokens that one request's round can need on `worker`. A longer step is a prefill."""
        requests = self._ledgers[TARGET].requests
        if worker.stage == DRAFT or not requests.most_branches:
            return MAX_ROUND_TOKENS
        tree = min(requests.tree_room, MAX_DEPTH + requests.most_branches)
        return max(MAX_ROUND_TOKENS, min(tree + 2, worker.spec.max_tokens))

    def resumable(self, stage: int, rows: np.ndarray) -> np.ndarray:
        """Return the position from which each row could go on after a move, without recomputing."""
        return self._ledgers[stage].resumable(rows)

    def worst_case(self, stage: int, rows: np.ndarray) -> np.ndarray:
        """The blocks that each row's next step may write to."""
        return self._ledgers[stage].worst_case(rows)

    def reachable(self, worker: WorkerState, rows: np.ndarray) -> np.ndarray:
        """Return the rows whose KV is on the worker's node, and in no other worker's bank."""
        kv = self.kv[worker.stage]
        return rows[
            (kv.node[rows] == worker.node) & ((kv.resident_on[rows] == worker.id) | (kv.pins[rows] == 0))
        ]

    def own(self, worker: WorkerState, rows: np.ndarray) -> np.ndarray:
        """Line 1 of Algorithm 1: the reachable rows whose home is this worker or, under `evict`, unset."""
        home = self.kv[worker.stage].home[rows]
        at_home = home == worker.id
        return self.reachable(worker, rows[at_home if self.settings.retains else at_home | (home == NONE)])

    def isolate(self, worker: WorkerState, rows: np.ndarray) -> np.ndarray:
        """Drop the rows suspected of crashing targets, or return one alone if it has waited longest."""
        if worker.stage == TARGET and np.count_nonzero(suspect := self.requests.suspect[rows]):
            oldest = int(np.argmin(self.requests.ready_at[rows]))
            return rows[[oldest]] if suspect[oldest] else rows[~suspect]
        return rows
