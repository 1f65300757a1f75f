"""Keeps the worker pools at their sizes: it starts, restarts, drains and stops groups of workers."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from nebulasd.ragged import BLOCK
from nebulasd.runtime.fleet.fleet import TICK_S, Down, EngineError, Spawned, Starter, Up
from nebulasd.runtime.setup.layout import Group, Role, Setup, first_workers
from nebulasd.runtime.setup.lookups import lookup_maker
from nebulasd.runtime.setup.placement import Device
from nebulasd.runtime.setup.summary import summarize
from nebulasd.scheduler.core import Scheduler
from nebulasd.scheduler.messages import DRAFT, STAGES, TARGET
from nebulasd.scheduler.records.stats import WorkerInfo
from nebulasd.scheduler.tables.workers import WorkerSpec

FAILED_STARTS = 3  # the engine fails once every target has failed to start this many times in a row
NO_TARGET_TIMEOUTS = 6  # hang timeouts to wait for a node that offers a target


@dataclass(eq=False)
class SupervisedGroup:
    """The state of one group across all its restarts. The supervisor calls it a slot."""

    group: Group
    state: str = "starting"  # then ready; dead until `restart_at`; stopping until its processes are gone
    generation: int = 0
    pids: tuple[int, ...] = ()
    specs: dict[int, WorkerSpec] = field(default_factory=dict)
    unwanted: set[int] = field(default_factory=set)  # its workers that are draining, or drained
    idle_deaths: int = 0  # deaths in a row with no batch finished between them
    failed_starts: int = 0
    restart_at: float = math.inf
    reason: str = ""

    def wanted(self, stage: int | None = None) -> list[Role]:
        return [r for r in self.group.roles if r.id not in self.unwanted and stage in (None, r.stage)]

    def shown(self) -> list[WorkerSpec]:
        """Return the workers' specs for display, each naming its own devices and not the group's first."""
        return [replace(self.specs[r.id], device=self.group.device_of(r).name) for r in self.group.roles]


@dataclass
class Resize:
    """A resize in progress. It changes nothing that requests depend on until all its new workers are up."""

    sizes: dict[int, int]  # the wanted worker count of each stage that is resized
    new: list[SupervisedGroup]
    revived: list[tuple[SupervisedGroup, Role]]  # drained workers that still had their KV pools


class Supervisor:
    def __init__(self, setup: Setup, fleet: Starter) -> None:
        self._fleet = fleet
        self._devices = [fleet.devices(DRAFT), fleet.devices(TARGET)]
        self.setup, placed = first_workers(setup, self._devices)
        self._most = [setup.options.draft_workers, setup.options.target_workers]  # None means no limit
        self._slots: dict[int, SupervisedGroup] = {}
        self._ids = count()
        self._no_target_since = math.inf
        self._looked = 0.0  # when nodes were last checked
        self.scheduler: Scheduler | None = None  # made once the first workers report their KV capacity
        self._resize: Resize | None = None
        self.failure: Exception | None = None  # why a worker that `resize` asked for failed to start
        fleet.open(self.setup)
        self._add([(stage, device) for stage in (DRAFT, TARGET) for device in placed[stage]])

    def _wanted(self, stage: int) -> list[tuple[SupervisedGroup, Role]]:
        pairs = [(slot, role) for slot in self._slots.values() for role in slot.wanted(stage)]
        return sorted(pairs, key=lambda pair: pair[1].pair)

    def _add(self, workers: Sequence[tuple[int, Device]]) -> list[SupervisedGroup]:
        """Start a worker for each (stage, device). Workers that share a GPU go in one group."""
        taken = [{role.pair for _, role in self._wanted(stage)} for stage in (DRAFT, TARGET)]
        groups: dict[object, tuple[Device, list[Role]]] = {}
        targets = [device for stage, device in workers if stage == TARGET and not device.on_cpu]
        for stage, device in workers:
            shared = next((target for target in targets if device.within(target)), device)
            pair = next(pair for pair in count() if pair not in taken[stage])
            role = Role(next(self._ids), stage, pair, rank=shared.names.index(device.names[0]))
            taken[stage].add(pair)
            groups.setdefault(role if device.on_cpu else shared, (shared, []))[1].append(role)
        for device, roles in groups.values():
            group = Group(roles[0].id, device, tuple(roles), self.scheduler.max_len if self.scheduler else 0)
            self._slots[group.id] = SupervisedGroup(group)
            self._fleet.start(group)
        return [self._slots[roles[0].id] for _, roles in groups.values()]

    def handle(self, notice: Spawned | Up | Down, now: float) -> None:
        slot = self._slots.get(notice.group)
        if slot is None:
            return
        if slot.state == "stopping":
            if isinstance(notice, Down):
                del self._slots[notice.group]
        elif isinstance(notice, Spawned):
            slot.pids = notice.pids
        elif isinstance(notice, Up):
            self._up(slot, notice)
        else:
            self._down(slot, notice, now)

    def _up(self, slot: SupervisedGroup, notice: Up) -> None:
        slot.state = "ready"
        slot.failed_starts = 0
        slot.specs = {spec.id: spec for spec in notice.specs}
        joining = [slot]
        if self.scheduler is None:
            joining = list(self._slots.values())
            if any(other.state != "ready" for other in joining):
                return
            max_len = min(other.specs[role.id].max_len for other, role in self._wanted(TARGET))
            target = self.setup.stages[TARGET]
            lookup = lookup_maker(self.setup.options, target.vocab)
            self.scheduler = Scheduler(
                self.setup.options,
                max_len,
                lookup=lookup,
                switch_len=target.config.switch_len,
                recurrent_stages=[stage for stage, model in self.setup.stages.items() if model.delta],
            )
            specs = [spec for other in joining for spec in other.shown()]
            print(summarize(self.setup, specs, max_len), file=sys.stderr)
        if self._resize and slot in self._resize.new:
            self._finish_resize()
        else:
            self._sync_scheduler(joining)

    def _sync_scheduler(self, slots: Sequence[SupervisedGroup]) -> None:
        """Have the scheduler use the wanted workers of these groups, and drain the others."""
        assert self.scheduler is not None
        for slot in slots:
            for role in slot.group.roles:
                joined = role.id in self.scheduler.workers
                if joined and role.id in slot.unwanted:
                    self.scheduler.drain(role.id)
                elif not joined and role.id not in slot.unwanted and slot.state == "ready":
                    self.scheduler.join(slot.specs[role.id])

    def _down(self, slot: SupervisedGroup, notice: Down, now: float) -> None:
        stages = " and ".join(dict.fromkeys(STAGES[role.stage] for role in slot.group.roles))
        slot.reason = f"the {stages} worker on {slot.group.device.name} failed: {notice.reason.rstrip()}"
        error = EngineError(slot.reason) if notice.at_fault == "worker" else ValueError(notice.reason)
        if self.scheduler is None or (notice.at_fault == "plug-in" and slot.state == "ready"):
            raise error
        print(f"nebulasd: {slot.reason}", file=sys.stderr)
        if self._resize and slot in self._resize.new:
            self._undo_resize(error)
        if not slot.specs:  # it never worked, so trying again would not help
            del self._slots[slot.group.id]
            return
        workers = [self.scheduler.workers[id] for id in slot.specs if id in self.scheduler.workers]
        for worker in workers:
            self.scheduler.lose(worker.id, now)
        slot.idle_deaths = 0 if any(worker.busy_s for worker in workers) else slot.idle_deaths + 1
        if slot.state == "starting":
            slot.failed_starts += 1
        slot.state = "dead"
        slot.pids = ()
        # Exponential backoff: 0.25 s * 2^idle_deaths, and at most 30 s.
        slot.restart_at = now + min(0.25 * 2 ** min(slot.idle_deaths, 8), 30)

    def tick(self, now: float) -> float:
        """Follow node changes, stop unwanted groups and restart dead ones. Return the next restart time."""
        if self.scheduler is None:
            return math.inf
        if now >= self._looked + TICK_S:
            self._looked = now
            self._follow_nodes()
        for slot in list(self._slots.values()):
            if not slot.wanted() and not any(id in self.scheduler.workers for id in slot.specs):
                if slot.state == "dead":
                    del self._slots[slot.group.id]
                elif slot.state != "stopping":
                    slot.state = "stopping"
                    self._fleet.stop(slot.group.id)
            elif now >= slot.restart_at:
                roles = [
                    replace(role, kv_tokens=slot.specs[role.id].blocks * BLOCK) for role in slot.wanted()
                ]
                slot.group = replace(slot.group, roles=tuple(roles), min_len=self.scheduler.max_len)
                slot.state = "starting"
                slot.restart_at = math.inf
                slot.generation += 1
                self._fleet.start(slot.group)
        targets = [slot for slot, _ in self._wanted(TARGET)]
        self._no_target_since = math.inf if targets else min(now, self._no_target_since)
        if targets and all(slot.failed_starts >= FAILED_STARTS for slot in targets):
            raise EngineError(f"no target worker is left, and none restarts: {targets[0].reason}")
        if now - self._no_target_since > NO_TARGET_TIMEOUTS * self.setup.options.hang_timeout_s:
            raise EngineError("no target worker is left, and no node offers a device for one")
        return min((slot.restart_at for slot in self._slots.values()), default=math.inf)

    def _follow_nodes(self) -> None:
        """Give up the workers of nodes that are gone, and put workers on the devices of new ones."""
        nodes = {device.node for stage in (DRAFT, TARGET) for device in self._fleet.devices(stage)}
        for slot in self._slots.values():
            if slot.state == "dead" and slot.group.device.node not in nodes:
                slot.unwanted = {role.id for role in slot.group.roles}
        new = []
        for stage in self.setup.stages:
            known = self._devices[stage]
            self._devices[stage] = self._fleet.devices(stage)
            fresh = [device for device in self._devices[stage] if device not in known]
            if (most := self._most[stage]) is not None:
                fresh = fresh[: max(0, most - len(self._wanted(stage)))]
            new += [(stage, device) for device in fresh]
        if new:
            self._add(new)

    def resize(self, sizes: Sequence[int | None]) -> None:
        """Start resizing the worker pools. `settled` says when that is over, and `failure` if it failed."""
        options = self.setup.options
        replace(options, draft_workers=sizes[DRAFT], target_workers=sizes[TARGET])  # validates the sizes
        # Lookups and draft heads have no workers.
        if DRAFT not in self.setup.stages and options.draft != "none":
            sizes = [None, sizes[TARGET]]
        counts = [len(self._wanted(stage)) if size is None else size for stage, size in enumerate(sizes)]
        for stage, size in enumerate(counts):
            if size > len(self._wanted(stage)) and not self._devices[stage]:
                why = "the draft is `none`" if options.draft == "none" else "no node offers a device"
                raise ValueError(f"cannot add {STAGES[stage]} workers: {why}")
        if counts[TARGET] > len(self._wanted(TARGET)):
            self.setup.placement.check_room(counts[TARGET], self._devices[TARGET])
        if options.topology != "pooled" and DRAFT in self.setup.stages and counts[DRAFT] != counts[TARGET]:
            raise ValueError(f"topology {options.topology} needs as many draft_workers as target_workers")
        self.failure = None
        resize = Resize(
            {stage: counts[stage] for stage, size in enumerate(sizes) if size is not None}, [], []
        )
        added = [worker for stage in resize.sizes for worker in self._grow(stage, resize)]
        resize.new = self._add(added)
        self._resize = resize
        self._finish_resize()

    def _finish_resize(self) -> None:
        resize = self._resize
        pooled = self.setup.options.topology == "pooled"
        if resize is None or any(slot.state != "ready" for slot in resize.new):
            return
        for stage, size in resize.sizes.items():
            self._most[stage] = size
            by_health = sorted(self._wanted(stage), key=lambda pair: pooled and pair[0].state != "ready")
            for slot, role in by_health[size:]:
                slot.unwanted.add(role.id)
        self._resize = None
        self._sync_scheduler(list(self._slots.values()))

    def _undo_resize(self, error: Exception) -> None:
        assert self._resize is not None
        for slot, role in self._resize.revived + [(s, r) for s in self._resize.new for r in s.group.roles]:
            slot.unwanted.add(role.id)
        self._sync_scheduler([slot for slot, _ in self._resize.revived])
        self._resize = None
        self.failure = error

    def _grow(self, stage: int, resize: Resize) -> list[tuple[int, Device]]:
        """Revive a stage's drained workers, and return a (stage, device) for each worker still needed."""
        size = resize.sizes[stage]
        for slot in self._slots.values():  # a worker drained from a shared process still has its KV pool
            for role in slot.group.roles if slot.state == "ready" else ():
                if role.id in slot.unwanted and role.stage == stage and len(self._wanted(stage)) < size:
                    slot.unwanted.remove(role.id)
                    resize.revived.append((slot, role))
        used = Counter(slot.group.device_of(role) for slot, role in self._wanted(stage))
        added = []
        for _ in range(size - len(self._wanted(stage))):
            device = min(self._devices[stage], key=used.__getitem__)
            used[device] += 1
            added.append((stage, device))
        return added

    @property
    def settled(self) -> bool:
        assert self.scheduler is not None
        draining = any(worker.draining for worker in self.scheduler.workers.values())
        return not self._resize and not draining and all(slot.wanted() for slot in self._slots.values())

    def workers(self) -> list[WorkerInfo]:
        assert self.scheduler is not None
        listed = []
        for slot in self._slots.values():
            for role in slot.group.roles:
                worker = self.scheduler.workers.get(role.id)
                device = slot.group.device_of(role)
                if worker or role.id not in slot.unwanted:
                    state = "draining" if role.id in slot.unwanted else slot.state
                    pool = (worker.pool.size, worker.pool.size - worker.pool.available) if worker else (0, 0)
                    who = STAGES[role.stage], device.name, state, slot.pids, role.id, device.node
                    listed.append(WorkerInfo(*who, slot.generation, worker.busy_s if worker else 0.0, *pool))
        return sorted(listed, key=lambda info: (info.stage, info.id))
