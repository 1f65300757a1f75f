"""The `Fleet` of a Ray cluster. An actor on each node runs a `Node`; Ray connects and watches them."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from queue import SimpleQueue
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nebulasd.runtime.fleet.fleet import TICK_S, Down, EngineError, Notice
from nebulasd.runtime.fleet.node import Node
from nebulasd.runtime.setup.layout import Group, Setup
from nebulasd.runtime.setup.placement import Device, Placement
from nebulasd.scheduler.messages import STAGES, TARGET, Command, Ints, Ship, Shipped
from nebulasd.scheduler.plugins import PluginError

RESOURCES = tuple(f"nebulasd_{stage}" for stage in STAGES)
PLACE_S = 20  # how long to wait for Ray to schedule a node's actor

Call = tuple[str, Any]  # a method of Node, and its argument


class NodeActor:
    """The Ray actor that runs one machine's `Node`, and reads and writes its host stores."""

    def __init__(self, placement: Placement) -> None:
        self._node = Node(placement)
        self._lock = threading.Lock()

    def apply(self, calls: list[Call]) -> None:
        with self._lock:
            for method, argument in calls:
                getattr(self._node, method)(argument)

    def news(self) -> tuple[float, list[Notice]]:
        """Wait up to a tick for notices, and return this node's clock time with them."""
        wait([self._node.fileno()], TICK_S)
        with self._lock:
            notices = self._node.poll()
        return time.monotonic(), notices

    def _slots(self, stage: int) -> list[np.ndarray]:
        """Return each rank's part of a stage's host store, as a [token slots, bytes per token] array."""
        width = self._node.setup.stages[stage].token_bytes
        parts = self._node.stores[stage].parts
        return [np.frombuffer(part.bytes, np.uint8).reshape(-1, width) for part in parts]

    def read(self, stage: int, segments: Ints) -> list[np.ndarray]:
        spans = [slice(at, at + count) for _, at, count in segments.reshape(-1, 3).tolist()]
        return [np.concatenate([slots[span] for span in spans]) for slots in self._slots(stage)]

    def write(self, stage: int, segments: Ints, parts: list[np.ndarray]) -> None:
        for slots, kv in zip(self._slots(stage), parts):
            for at, _, count in segments.reshape(-1, 3).tolist():
                slots[at : at + count] = kv[:count]
                kv = kv[count:]


class Member:
    """The engine's handle on one node of the cluster."""

    def __init__(self, number: int, info: dict[str, Any], devices: list[list[str]]) -> None:
        self.number = number
        self.info = info
        self.devices = devices  # by stage
        self.calls: SimpleQueue[Call | None] = SimpleQueue()
        self.groups: set[int] = set()
        self.actor: Any = None


class Cluster:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._doorbell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        # Notices, and changes of membership: (member, None) when a node joins, (member, reason) when it left.
        self._news: SimpleQueue[Notice | tuple[Member, str | None]] = SimpleQueue()
        self._known: set[str] = set()
        self._closing = threading.Event()
        self._node_of: dict[int, int] = {}  # by worker
        # If no node declares a `nebulasd_*` resource, every node serves both stages.
        self._roles = any(
            name in node["Resources"] for node in ray.nodes() if node["Alive"] for name in RESOURCES
        )
        self._members = {member.number: member for member in self._new_members()}
        if any(RESOURCES[TARGET] in node["Resources"] for node in ray.nodes()) or not self._roles:
            placement.check_room(1, self.devices(TARGET))
        for stage in (TARGET,) if placement.options.draft_workers == 0 else placement.stages:
            if not self.devices(stage):
                raise ValueError(
                    f"no node of the Ray cluster has the resource {RESOURCES[stage]}; "
                    f"start one with: ray start --resources '{{\"{RESOURCES[stage]}\": 1}}'"
                )

    def _new_members(self) -> list[Member]:
        members = []
        for info in ray.nodes():
            if info["Alive"] and info["NodeID"] not in self._known:
                self._known.add(info["NodeID"])
                gpus = int(info["Resources"].get("GPU", 0))
                roles = [name in info["Resources"] or not self._roles for name in RESOURCES]
                placement = self._placement
                if not roles[TARGET]:  # a draft-only node need not keep GPUs for targets
                    placement = replace(
                        placement, stages=tuple(stage for stage in placement.stages if stage != TARGET)
                    )
                devices = [placement.offered(stage, gpus) if role else [] for stage, role in enumerate(roles)]
                if any(devices):
                    members.append(Member(len(self._known) - 1, info, devices))
        return members

    def devices(self, stage: int) -> list[Device]:
        return [
            Device(member.number, name) for member in self._members.values() for name in member.devices[stage]
        ]

    def open(self, setup: Setup) -> None:
        self._setup = setup
        for member in self._members.values():
            self._place(member)
        for member in self._members.values():
            self._attach(member)
        threading.Thread(target=self._watch_for_nodes, daemon=True).start()

    def _place(self, member: Member) -> None:
        offered = member.info["Resources"]
        on_gpu = any(not Device(0, name).on_cpu for names in member.devices for name in names)
        member.actor = (
            ray.remote(NodeActor)
            .options(
                num_cpus=0,
                num_gpus=offered["GPU"] if on_gpu else 0,
                resources={name: min(1, offered[name]) for name in RESOURCES if name in offered},
                scheduling_strategy=NodeAffinitySchedulingStrategy(member.info["NodeID"], soft=False),
                max_concurrency=8,
            )
            .remote(self._placement)
        )

    def _attach(self, member: Member) -> None:
        where = member.info["NodeManagerAddress"]
        try:
            ray.get(member.actor.apply.remote([]), timeout=PLACE_S)
            ray.get(member.actor.apply.remote([("open", self._setup)]))
        except ray.exceptions.GetTimeoutError:
            raise ValueError(
                f"the GPUs or the nebulasd resources of the Ray node at {where} are in use"
            ) from None
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if type(cause) in (ValueError, PluginError):
                raise ValueError(f"on the Ray node at {where}: {cause}") from None
            raise EngineError(f"the Ray node at {where} failed to start: {error}") from None
        for task in (self._send_calls, self._receive_news):
            threading.Thread(target=self._guard, args=(task, member), daemon=True).start()

    def _watch_for_nodes(self) -> None:
        while not self._closing.wait(2 * TICK_S):
            try:
                for member in self._new_members():
                    self._place(member)
                    self._attach(member)
                    self._post((member, None))
            except (ValueError, EngineError, ray.exceptions.RayError) as error:
                if not self._closing.is_set():
                    logging.warning("nebulasd: a new node cannot be used: %s", error)

    def _guard(self, task: Any, member: Member) -> None:
        try:
            task(member)
        except ray.exceptions.RayError as error:
            self._post((member, f"its node was lost: {error}"))

    def _send_calls(self, member: Member) -> None:
        """Forward queued calls to a node, in batches. Only one batch is in flight, which keeps the order."""
        while first := member.calls.get():
            calls = [first, *(member.calls.get() for _ in range(member.calls.qsize()))]
            if None in calls:
                return
            ray.get(member.actor.apply.remote(calls))

    def _receive_news(self, member: Member) -> None:
        """Pass a node's notices on to the engine, with their times converted to the engine's clock."""
        # offset = our clock - the node's. The smallest difference seen includes the least network delay.
        # The estimate may rise a little with each reply, so that it follows clock drift.
        offset = float("inf")
        while True:
            sent, notices = ray.get(member.actor.news.remote())
            offset = min(offset + 1e-5, time.monotonic() - sent)
            for notice in notices:
                times = {
                    name: getattr(notice, name) + offset for name in ("began", "at") if hasattr(notice, name)
                }
                self._post(replace(notice, **times))

    def _post(self, news: Notice | tuple[Member, str | None]) -> None:
        self._news.put(news)
        os.eventfd_write(self._doorbell, 1)

    def start(self, group: Group) -> None:
        self._node_of |= {role.id: group.device.node for role in group.roles}
        if member := self._members.get(group.device.node):
            member.groups.add(group.id)
            member.calls.put(("start", group))
        else:
            self._post(Down(group.id, "its node was lost"))

    def stop(self, group: int) -> None:
        for member in self._members.values():
            if group in member.groups:
                member.calls.put(("stop", group))

    def send(self, commands: Sequence[Command]) -> None:
        by_node: dict[int, list[Command]] = {}
        for command in commands:
            if isinstance(command, Ship):
                self._ship(command)
            else:
                by_node.setdefault(self._node_of[command.worker], []).append(command)
        for node in by_node.keys() & self._members.keys():
            self._members[node].calls.put(("send", by_node[node]))

    def _ship(self, ship: Ship) -> None:
        """Copy KV between two nodes' host stores through Ray's object store, bypassing the engine."""
        if not {ship.source, ship.destination} <= self._members.keys():
            self._post(Shipped(ship.shipment, False))
            return
        kv = self._members[ship.source].actor.read.remote(ship.stage, ship.segments)
        written = self._members[ship.destination].actor.write.remote(ship.stage, ship.segments, kv)
        written.future().add_done_callback(
            lambda done: self._post(Shipped(ship.shipment, not done.exception()))
        )

    def fileno(self) -> int:
        return self._doorbell

    def poll(self) -> list[Notice]:
        if wait([self._doorbell], 0):
            os.eventfd_read(self._doorbell)
        notices: list[Notice] = []
        for news in [self._news.get() for _ in range(self._news.qsize())]:
            if not isinstance(news, tuple):
                notices.append(news)
                if isinstance(news, Down):
                    for member in self._members.values():
                        member.groups.discard(news.group)
            elif news[1] is None:
                self._members[news[0].number] = news[0]
            elif self._members.pop(news[0].number, None):
                notices += [Down(group, news[1]) for group in news[0].groups]
                self._release(news[0])
        return notices

    def _release(self, member: Member) -> None:
        member.calls.put(None)
        ray.kill(member.actor)  # its workers exit when their pipes close

    def close(self) -> None:
        self._closing.set()
        ray.shutdown()
