"""A node's side of tensor parallelism: it shows the ranks of a target to the scheduler as one worker.

Every rank gets every command, and has the same block tables. Nothing here imports torch.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nebulasd.runtime.setup.layout import Group
from nebulasd.runtime.setup.placement import Device
from nebulasd.scheduler.messages import TARGET, Done, Event, Started
from nebulasd.scheduler.tables.workers import WorkerSpec


def split_group(group: Group) -> Iterator[tuple[int, Group]]:
    """Yield (rank, group) for each execution process: a rank of the target, and the drafts on its device."""
    for rank, name in enumerate(group.device.names):
        roles = tuple(role for role in group.roles if role.stage == TARGET or role.rank == rank)
        if roles:
            yield rank, replace(group, device=Device(group.device.node, name), roles=roles)


def merge_specs(group: Group, specs: Sequence[WorkerSpec]) -> Iterator[WorkerSpec]:
    """Merge the ranks' specs into one for each worker. The group's first device names the shared hardware."""
    for role in group.roles:
        rank_specs = [spec for spec in specs if spec.id == role.id]
        cost = rank_specs[0].cost
        size = len(rank_specs)
        cost = replace(
            cost,
            token_bytes=size * cost.token_bytes,
            fetch_bytes_per_s=size * min(spec.cost.fetch_bytes_per_s for spec in rank_specs),
            write_bytes_per_s=size * min(spec.cost.write_bytes_per_s for spec in rank_specs),
        )
        yield replace(rank_specs[0], device=group.device.names[0], cost=cost)


class Quorum:
    """Buffers a worker's events until every rank has sent them. Ranks send each kind in the same order."""

    def __init__(self, size: int) -> None:
        self._heard: dict[type, list[deque[Any]]] = defaultdict(lambda: [deque() for _ in range(size)])
        self.fault: str | None = None  # how the ranks disagreed; once it is set, all events are dropped

    def hear(self, rank: int, events: list[Any]) -> Iterator[Event]:
        for event in events:
            queues = self._heard[type(event)]
            queues[rank].append(event)
            if all(queues):
                same = [queue.popleft() for queue in queues]
                self.fault = self.fault or _disagreement(same)
                if not self.fault:
                    yield _merged(same)


def _disagreement(events: list[Any]) -> str | None:
    """Return a message if the ranks sampled different tokens.

    They sample from the same logits, so a difference means that one has computed wrong numbers.
    """
    first = events[0]
    for rank, event in enumerate(events[1:], 1):
        assert event.batch == first.batch
        if isinstance(event, Done) and not all(
            map(np.array_equal, event.verified.tokens, first.verified.tokens)
        ):
            return f"its ranks 0 and {rank} picked different tokens"
    return None


def _merged(events: list[Any]) -> Event:
    """Return rank 0's event, with times that cover all ranks.

    A forward begins when its last rank does, and a copy when its first rank does. Both end with the last.
    """
    first = events[0]
    at = max(event.at for event in events)
    if isinstance(first, Started):
        return replace(first, at=at)
    began = [event.began for event in events]
    return replace(first, began=max(began) if isinstance(first, Done) else min(began), at=at)
