"""The real scheduler on a virtual clock, with workers that only take the profiled time.

Workers on one device take turns on it unless its profile says that overlap pays, and share its link in each
direction.
"""

import heapq
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

import numpy as np

from nebulasd.ragged import owners, ranges
from nebulasd.scheduler import messages as m
from nebulasd.scheduler import trees
from nebulasd.scheduler.core import Scheduler
from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import DRAFT, TARGET, Request, add_branches
from nebulasd.scheduler.proposing.lookup import Lookup, built_in_lookup
from nebulasd.scheduler.records.metrics import Timing
from nebulasd.scheduler.records.stats import Record, Stats
from nebulasd.scheduler.sim.answers import Answers, Drawn, Replayed, running_sum
from nebulasd.scheduler.sim.scenario import Scenario
from nebulasd.scheduler.state import Actions
from nebulasd.scheduler.tables.workers import WorkerSpec


@dataclass
class Outcome:
    records: list[Record]
    timings: list[Timing]  # by request id
    stats: Stats
    seconds: float


@dataclass
class _Running:
    """A batch that is computing on a simulated device."""

    run: m.Run
    began: float
    left_s: float  # the time that it still needs, if it had the device to itself
    proposals: m.Proposals  # a draft's are known from the start, since they decide when it stops
    drafting_share: float  # the share of its time that a draft head takes


@dataclass
class _Gpu:
    runs: list[m.Run] = field(default_factory=list)  # batches that wait to start
    running: dict[int, _Running] = field(default_factory=dict)  # by worker
    speed: float = 1.0  # the rate at which each running batch advances, where 1 is its rate alone
    since: float = 0.0  # when `running` last changed
    changes: int = 0  # counts changes of `running`; each makes the scheduled `_finish` stale


def simulate(scenario: Scenario, until: float = math.inf) -> Outcome:
    return Simulation(scenario).run(until)


class Simulation:
    def __init__(self, scenario: Scenario, lookup: Callable[[], Lookup] | None = None) -> None:
        self._scenario = scenario
        self._conditions = scenario.conditions
        self._specs = scenario.specs()
        arrivals, self._inputs, self._outputs = scenario.draw()
        max_len = min(spec.max_len for spec in self._specs if spec.stage == TARGET)
        if self._inputs.max() >= max_len:
            raise ValueError(
                f"input_len: a prompt of {self._inputs.max()} tokens does not fit a pool of {max_len}"
            )
        if self._conditions.lookup != "none":
            shared = scenario.settings.enable_prefix_caching
            lookup = partial(built_in_lookup, self._conditions.lookup, shared, scenario.tree_size > 0)
        # Dummy prompts are all zeros, so prefix caching must be off.
        settings = replace(scenario.settings, enable_prefix_caching=False)
        self.scheduler = Scheduler(
            settings, max_len, self._conditions.network, lookup, recurrent_stages=scenario.recurrent_stages
        )
        for spec in self._specs:
            self.scheduler.join(spec)
        self._rng = np.random.default_rng([scenario.traffic.seed, 1])
        self._answers = _answers(scenario, self._rng)
        self._arrivals = arrivals.tolist()
        self._timings: list[Timing] = []
        self._now = 0.0
        self._in_flight = 0
        self._wake = 0.0  # like the engine, the scheduler sleeps until it has news or asked to be woken
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._gpus: dict[str, _Gpu] = defaultdict(_Gpu)
        self._link_free: dict[object, float] = defaultdict(float)
        self._fetching: set[int] = set()
        self._prefilled = Counter[int]()  # by worker: tokens not charged for, and not yet written back
        self._records: list[Record] = []

    def run(self, until: float = math.inf) -> Outcome:
        while self._now <= until:
            while self._events and self._events[0][0] <= self._now + 1e-9:
                heapq.heappop(self._events)[2]()
            self._submit()
            if self._wake <= self._now:
                self._wake = self._schedule()
            arrival = self._submit()
            soonest = min(self._events[0][0] if self._events else math.inf, self._wake, arrival)
            if soonest == math.inf:
                assert not self._in_flight, "the scheduler has stalled"
                break
            self._now = max(self._now, soonest)
        return Outcome(self._records, self._timings, self.scheduler.stats(), min(self._now, until))

    def _schedule(self) -> float:
        self._do(self.scheduler.advance(self._now))
        actions = self.scheduler.plan(self._now)
        self._do(actions)
        return actions.wake

    def _deliver(self, event: m.Event) -> None:
        self.scheduler.handle(event)
        self._wake = self._now

    def _submit(self) -> float:
        """Let in the requests that are due. Returns when the next one will be."""
        most = self._scenario.traffic.concurrency or math.inf
        while (id := len(self._timings)) < len(self._arrivals) and self._in_flight < most:
            if self._arrivals[id] > self._now:
                return self._arrivals[id]
            prompt = array("i", self._answers.prompt(id, int(self._inputs[id])).tobytes())
            self.scheduler.submit(Request(id, prompt, int(self._outputs[id])))
            self._timings.append(Timing(self._now))
            self._in_flight += 1
            self._wake = self._now
        return math.inf

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), action))

    def _latency_s(self, spec: WorkerSpec) -> float:
        """Return the time that a message takes between a worker and the engine, which is on node 0."""
        network_s = self._conditions.network.latency_s if spec.node else 0.0
        return self._scenario.profile(spec.node).latency_s + network_s

    def _tell(self, spec: WorkerSpec, event: m.Event) -> None:
        self._at(self._now + self._latency_s(spec), partial(self._deliver, event))

    def _do(self, actions: Actions) -> None:
        self._records += actions.records
        for updates in actions.updates:
            for id, tokens in zip(updates.ids, updates.counts):
                self._timings[id].note(self._now, tokens)
            self._in_flight -= sum("finish" in fields for fields in updates.rare.values())
        for command in actions.commands:
            if isinstance(command, m.Ship):
                self._ship(command)
            else:
                spec = self._specs[command.worker]
                self._at(self._now + self._latency_s(spec), partial(self._receive, spec, command))

    def _occupy(self, link: object, seconds: float) -> tuple[float, float]:
        """Queue a copy on a link, and return when it begins and ends."""
        began = max(self._now, self._link_free[link])
        self._link_free[link] = began + seconds
        return began, began + seconds

    def _ship(self, ship: m.Ship) -> None:
        network = self._conditions.network
        cost = next(spec.cost for spec in self._specs if spec.stage == ship.stage)
        size = ship.segments[2::3].sum() * cost.token_bytes
        _, end = self._occupy(
            ship.destination, 0 if self._conditions.free_migration else size / network.bytes_per_s
        )
        self._at(end + 2 * network.latency_s, partial(self._deliver, m.Shipped(ship.shipment, True)))

    def _receive(self, spec: WorkerSpec, command: m.Prepare | m.Run | m.Export) -> None:
        if isinstance(command, m.Run):
            self._gpus[spec.device].runs.append(command)
            self._start(spec)
            return
        tokens = int(command.segments[2::3].sum())
        if isinstance(command, m.Prepare):
            times = self._occupy((spec.device, "in"), spec.cost.fetch_s(tokens))
            self._fetching.add(command.batch)
            self._at(times[1], partial(self._fetched, spec, m.Fetched(command.batch, *times)))
        else:
            free = min(tokens, self._prefilled[spec.id])
            self._prefilled[spec.id] -= free
            times = self._occupy((spec.device, "out"), spec.cost.write_s(tokens - free))
            self._at(times[1], partial(self._tell, spec, m.Exported(command.batch, *times)))

    def _fetched(self, spec: WorkerSpec, event: m.Fetched) -> None:
        self._fetching.remove(event.batch)
        self._tell(spec, event)
        self._start(spec)

    def _start(self, spec: WorkerSpec) -> None:
        """Start what can start on this worker's device."""
        gpu = self._gpus[spec.device]
        overlaps = self._scenario.profile(spec.node).overlap > 1
        for run in gpu.runs:
            busy = run.worker in gpu.running if overlaps else gpu.running
            if not busy and run.batch not in self._fetching:
                gpu.runs = [other for other in gpu.runs if other is not run]
                starter = self._specs[run.worker]
                self._tell(starter, m.Started(run.batch, self._now))
                self._change(starter, self._begin(starter, run))

    def _change(self, spec: WorkerSpec, started: _Running | None) -> None:
        """Record that a worker has started a batch (or ended one, with None), and schedule the next end."""
        gpu = self._gpus[spec.device]
        for running in gpu.running.values():
            running.left_s -= (self._now - gpu.since) * gpu.speed
        if started:
            gpu.running[spec.id] = started
        else:
            del gpu.running[spec.id]
        gpu.since = self._now
        gpu.changes += 1
        if gpu.running:
            gpu.speed = min(1.0, self._scenario.profile(spec.node).overlap / len(gpu.running))
            first = min(gpu.running.values(), key=lambda running: running.left_s)
            self._at(self._now + first.left_s / gpu.speed, partial(self._finish, first, gpu.changes))

    def _begin(self, spec: WorkerSpec, run: m.Run) -> _Running:
        """Work out how long a batch will take and, on a draft, what it will propose."""
        proposals = m.NO_PROPOSALS
        if spec.stage == DRAFT:
            proposals = self._propose(spec, run, run.layout.lengths)
        counts = run.tokens.counts
        if not self._conditions.prefill:
            counts = np.where(run.held < run.sampling["prompt_len"], run.depth > 0, counts)
            self._prefilled[spec.id] += int((run.tokens.counts - counts).sum())
        if not counts.any():
            return _Running(run, self._now, 0.0, proposals, 0.0)
        steps = max(1, *trees.trunk_lengths(proposals)) if spec.stage == DRAFT else 0
        work = BatchShape(int(np.count_nonzero(counts)), int(counts.sum()), int(run.held.sum()), steps)
        head_s = 0.0
        if spec.head and (deepest := int(self._depths(spec, run).max())):
            head_s = spec.head.batch_s(spec.head.head_shape(work._replace(steps=deepest)))
        seconds = spec.cost.batch_s(work) + head_s
        noise = max(0.01, self._rng.normal(1, self._conditions.jitter))
        return _Running(run, self._now, seconds * noise, proposals, head_s / seconds)

    def _depths(self, spec: WorkerSpec, run: m.Run) -> m.Ints:
        return np.minimum(run.depth, self._scenario.profile(spec.node).max_depth)

    def _propose(self, spec: WorkerSpec, run: m.Run, firsts: np.ndarray) -> m.Proposals:
        counts = self._depths(spec, run)
        sequence = owners(counts)
        positions = ranges(firsts, counts).astype(np.int32)
        tokens, confidence = self._answers.guess(run.ids[sequence], positions)
        if spec.stops_early and run.min_confidence:
            # Token j is proposed if j == 0 or prod(confidence[:j]) >= min_confidence.
            logs = np.log(confidence.clip(1e-30), dtype=float)
            made = running_sum(logs, sequence) - logs >= math.log(run.min_confidence)
            made |= positions == firsts[sequence]
            counts = np.bincount(sequence[made], minlength=len(counts)).astype(np.int32)
            tokens, confidence = tokens[made], confidence[made]
        kept = np.zeros_like(counts) if spec.cost.one_pass else np.maximum(counts - 1, 0)
        chains = m.Proposals(m.Ragged(counts, tokens), confidence, kept)
        if not run.runners_up:
            return chains
        return add_branches(chains, [*map(self._answers.leaves, run.ids, firsts, counts)])

    def _finish(self, running: _Running, changes: int) -> None:
        run = running.run
        spec = self._specs[run.worker]
        if changes != self._gpus[spec.device].changes:
            return
        verified = m.NO_VERIFIED
        proposals = running.proposals
        if spec.stage == TARGET:
            tokens = self._answers.verify(run)
            verified = m.Verified(tokens, num_valid=run.layout.anchors + tokens.counts)
        if spec.head:
            proposals = self._propose(spec, run, verified.num_valid + 1)
        done = m.Done(
            batch=run.batch,
            began=running.began,
            at=self._now,
            verified=verified,
            proposals=proposals,
            drafting_s=running.drafting_share * (self._now - running.began),
        )
        self._tell(spec, done)
        self._change(spec, None)
        self._start(spec)


def _answers(scenario: Scenario, rng: np.random.Generator) -> Answers:
    if scenario.replay:
        return Replayed(scenario.replay, scenario.order())
    given = scenario.conditions
    acceptance = rng.normal(given.acceptance, given.acceptance_spread, scenario.traffic.requests).clip(0, 1)
    return Drawn(acceptance, scenario.settings.depth == "auto", rng)
