"""Wraps a user's policy, and refuses by name any answer that could corrupt a request's KV."""

import math
from reprlib import repr as brief

import numpy as np

from nebulasd.scheduler.cost import MAX_ROUND_TOKENS
from nebulasd.scheduler.messages import DRAFT
from nebulasd.scheduler.plugins import Illegal, blaming, integers, load_class
from nebulasd.scheduler.policies.view import Choice, View
from nebulasd.scheduler.tables.columns import NONE
from nebulasd.scheduler.tables.workers import WorkerState


class CheckedPolicy:
    def __init__(self, name: str) -> None:
        self._name = name
        kind = load_class("policy", name, ["place", "rebalance", "batch", "depths", "cut"])
        with blaming("policy", name):
            self._policy = kind()

    def place(self, view: View, stage: int, rows: np.ndarray) -> np.ndarray:
        with blaming("policy", self._name):
            homes = integers("the homes of place", self._policy.place(view, stage, rows.copy()), len(rows))
            _serving("place", view, stage, homes[homes != NONE])
        if stage == DRAFT:  # only `rebalance` takes KV to another node
            kv = view.kv[DRAFT]
            nodes = np.array([view.workers[home].node if home != NONE else NONE for home in homes.tolist()])
            new = (kv.node[rows] == NONE) & (kv.host_node[rows] == NONE)
            homes[~new & (kv.node[rows] != nodes)] = NONE
        return homes

    def rebalance(self, view: View, stage: int) -> tuple[np.ndarray, np.ndarray]:
        with blaming("policy", self._name):
            rows, homes = self._policy.rebalance(view, stage)
            rows = integers("the rows of rebalance", rows)
            homes = integers("the homes of rebalance", homes, len(rows))
            if len(rows):
                placed = np.flatnonzero(view.requests.live & (view.kv[stage].node != NONE))
                _among("rebalance must move rows that have a place", rows, placed)
                _serving("rebalance", view, stage, homes)
        return rows, homes

    def batch(self, view: View, worker: WorkerState, rows: np.ndarray) -> Choice | None:
        rows = view.isolate(worker, view.reachable(worker, rows))
        if not len(rows):
            return None
        with blaming("policy", self._name):
            choice = self._policy.batch(view, worker, rows.copy())
            if choice is None:
                return None
            if (
                not isinstance(choice, Choice)
                or math.isnan(choice.freeze_at)
                or not math.isfinite(choice.start)
            ):
                raise Illegal(f"batch must return None or a Choice with times, not {brief(choice)}")
            chosen = integers("members", choice.members)
            scheduled_tokens = integers("grants", choice.grants, len(chosen))
            _among("members must be rows that batch was given", chosen, rows)
            spec = worker.spec
            if len(chosen) > spec.max_rows or sum(scheduled_tokens.tolist()) > spec.max_tokens:
                raise Illegal(
                    f"a batch has at most {spec.max_rows} members and {spec.max_tokens} tokens of grants"
                )
            if (scheduled_tokens < np.minimum(view.estimate(worker, chosen)[1], MAX_ROUND_TOKENS)).any():
                raise Illegal(f"a grant is what its row needs, or for a chunk at least {MAX_ROUND_TOKENS}")
        if not len(chosen) and choice.freeze_at <= view.now:
            return None
        return Choice(
            chosen,
            scheduled_tokens,
            max(choice.start, worker.available(view.now)),
            float(choice.freeze_at),
        )

    def depths(self, view: View, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return rows
        with blaming("policy", self._name):
            depths = integers("depths", self._policy.depths(view, rows.copy()), len(rows))
            if depths.min() < 0 or depths.max() > view.settings.max_depth:
                raise Illegal(
                    f"depths must be from 0 to {view.settings.max_depth} (--depth), not {brief(depths)}"
                )
        return depths.astype(np.int32)

    def cut(self, view: View, rows: np.ndarray, budget: int) -> np.ndarray:
        with blaming("policy", self._name):
            kept = integers("cut", self._policy.cut(view, rows.copy(), budget), len(rows))
            if kept.min() < 0 or (kept > view.requests.proposed[rows]).any():
                raise Illegal(f"cut must be from 0 to each proposal's length, not {brief(kept)}")
        return kept.astype(np.int32)


def _among(rule: str, rows: np.ndarray, allowed: np.ndarray) -> None:
    if len(set(rows.tolist()).intersection(allowed.tolist())) < len(rows):
        raise Illegal(f"{rule}, each once, not {brief(rows.tolist())}")


def _serving(method: str, view: View, stage: int, homes: np.ndarray) -> None:
    ids = [worker.id for worker in view.serving[stage]]
    if strangers := set(homes.tolist()).difference(ids):
        raise Illegal(
            f"{method} named worker {min(strangers)}, but those that serve the stage are {brief(ids)}"
        )
