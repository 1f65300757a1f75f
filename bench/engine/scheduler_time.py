"""The scheduler's own time, and how many workers one scheduler can feed.

The real scheduler runs on this CPU against simulated workers, and only its own calls are timed.
"""

import argparse
import pickle
import time
from collections.abc import Callable
from typing import Any

from nebulasd.bench.common.report import Row, save, table
from nebulasd.runtime.fleet.ring import decode, encode
from nebulasd.scheduler.cost import Cost
from nebulasd.scheduler.messages import Event
from nebulasd.scheduler.proposing.lookup import Lookup, NgramLookup
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.profile import Profile, StageProfile
from nebulasd.scheduler.sim.scenario import Conditions, Scenario, Traffic
from nebulasd.scheduler.sim.simulator import Simulation
from nebulasd.scheduler.state import Actions

BATCH, DEPTH = 32, 4
TARGETS = {512: 0.05, 20_000: 0.25}  # planning one batch, as a share of a verification, by live requests


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verify-ms",
        type=float,
        default=8.0,
        help="assumed time to verify 32 requests, and to draft 128 (default: 8)",
    )


class Timed(Simulation):
    """Adds up the CPU time of the scheduler's calls, and of serializing their messages for the rings."""

    def __init__(self, scenario: Scenario, lookup: Callable[[], Lookup] | None) -> None:
        super().__init__(scenario, lookup)
        self.seconds = dict(plan=0.0, progress=0.0)

    def _schedule(self) -> float:
        self._do(self._timed("progress", self.scheduler.advance, self._now))
        self._timed("progress", self.scheduler.write_back, self._now)  # or `plan` would be charged
        actions = self._timed("plan", self.scheduler.plan, self._now)
        self._do(actions)
        return actions.wake

    def _deliver(self, event: Event) -> None:
        record = bytearray(encode(event))
        self._timed("progress", lambda _: Simulation._deliver(self, decode(record)), None)

    def _do(self, actions: Actions) -> None:
        if actions.commands:
            self._timed("progress", list, map(encode, actions.commands))
        if actions.updates:
            self._timed("progress", pickle.dumps, actions.updates)
        super()._do(actions)

    def _timed(self, path: str, call: Callable[[Any], Any], argument: object) -> Any:
        began = time.thread_time()
        result = call(argument)
        self.seconds[path] += time.thread_time() - began
        return result


def measure(requests: int, drafts: int, targets: int, verify_s: float, batches: int) -> Row:
    stages = [
        Cost((1, 2), (seconds, seconds), 0, 0, 1, 5e10, 5e10) for seconds in (verify_s / DEPTH, verify_s)
    ]
    profile = Profile(
        "flat", (StageProfile(stages[0], 0), StageProfile(stages[1], 0)), 1 << 28, 512, 65536, 1e-4
    )
    settings = Settings(
        depth=DEPTH,
        draft_workers=drafts,
        target_workers=targets,
        max_draft_batch=4 * BATCH,
        max_target_batch=BATCH,
    )
    traffic = Traffic(requests=requests, input_len=128, output_len=100_000)
    scenario = Scenario(settings, (profile,), traffic, Conditions(prefill=False, jitter=0.02))
    simulation = Timed(scenario, None if drafts else NgramLookup)
    warm = verify_s * (4 + 2 * requests / BATCH / targets)  # every request has been through both stages
    before = simulation.run(warm).stats.target.batches, simulation.scheduler.stats().draft.batches
    simulation.seconds.update(plan=0.0, progress=0.0)
    stats = simulation.run(warm + verify_s * batches / targets).stats
    verified, drafted = stats.target.batches - before[0], stats.draft.batches - before[1]
    plan_s = simulation.seconds["plan"] / (verified + drafted)
    engine_s = sum(simulation.seconds.values()) / verified
    return dict(
        live_requests=stats.running,
        workers=f"{drafts or 'lookup'}+{targets}",
        plan_ms_per_batch=1e3 * plan_s,
        share_of_verification=plan_s / verify_s,
        target_share=TARGETS.get(requests) if (drafts, targets) == (1, 4) else None,
        engine_ms_per_verification=1e3 * engine_s,
        target_workers_fed=verify_s / engine_s,
    )


def run(args: argparse.Namespace) -> None:
    if not 0.01 <= args.verify_ms <= 1e4:
        raise ValueError(f"--verify-ms must be from 0.01 to 10000, not {args.verify_ms}")
    cases = (
        [(512, 1, 4)]
        if args.quick
        else [(512, 1, 4), (20_000, 1, 4), (1024, 2, 8), (2048, 4, 16), (512, 0, 4)]
    )
    rows = [measure(*case, args.verify_ms / 1e3, 40 if args.quick else 1500) for case in cases]
    table(
        rows,
        f"Scheduler CPU time; simulated workers verify {BATCH} requests in {args.verify_ms:g} ms",
    )
    save(args.out, "planning", dict(verify_ms=args.verify_ms, batch=BATCH, depth=DEPTH), rows)
