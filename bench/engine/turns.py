"""The driver that lets systems take turns over waves of requests, and its use on engines in this process.

A CPU's speed drifts, so systems that are compared stay up together and alternate. `race.py` and
`bench spec-bench` use the same driver.
"""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nebulasd.bench.common.engine_rig import EngineRig, Served
from nebulasd.bench.common.report import Row
from nebulasd.bench.engine.workloads import RequestSet
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import STAGES
from nebulasd.scheduler.records import speculation
from nebulasd.scheduler.records.metrics import Timing, decode_rate, latencies
from nebulasd.scheduler.sim.scenario import Traffic

S = TypeVar("S")  # a running system
R = TypeVar("R")  # its result for one wave


class Measurement(NamedTuple):
    figures: Row
    outputs: Sequence[Sequence[Any]]  # token ids or, over HTTP, texts
    timings: Sequence[Timing] = ()


@contextmanager
def started(
    systems: Mapping[str, Options], start: Callable[[str, Options], AbstractContextManager[S]], note: str = ""
) -> Iterator[dict[str, S]]:
    """Start each system with `start(name, options)`, and keep all of them up until the block ends."""
    with ExitStack() as stack:
        running = {}
        for name, options in systems.items():
            print(f"nebulasd: starting {name}{note}", file=sys.stderr)
            running[name] = stack.enter_context(start(name, options))
        yield running


def take_turns(
    systems: Mapping[str, S], requests: int, concurrency: int, serve: Callable[[S, slice], R]
) -> dict[str, list[R]]:
    """Give each wave of `concurrency` requests to one system after another, and return each one's results.

    `serve(system, wave)` runs the requests that the slice selects. The order rotates with every wave.
    """
    names = list(systems)
    results: dict[str, list[R]] = {name: [] for name in names}
    firsts = range(0, requests, concurrency)
    for number, first in enumerate(firsts):
        print(f"nebulasd: concurrency {concurrency}, wave {number + 1} of {len(firsts)}", file=sys.stderr)
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            results[name].append(serve(systems[name], slice(first, first + concurrency)))
    return results


def service(timings: Sequence[Timing], seconds: float) -> Row:
    """Return the throughput and latencies that a client sees."""
    overall = sum(timing.tokens for timing in timings) / seconds
    rates = dict(seconds=seconds, overall_tokens_per_s=overall, decode_tokens_per_s=decode_rate(timings))
    return rates | latencies(timings)


def alone(options: Options, loads: Sequence[RequestSet], synthetic: float | None) -> list[Measurement]:
    """Run each load whole on one engine, with no other engine up."""
    with _warm_engine(options, loads[0], synthetic) as (rig, start_s):
        return [
            _measure([rig.run(load.traffic, load.prompts, load.stop_ids, None, load.grammars)], load, start_s)
            for load in loads
        ]


def in_turns(
    systems: Mapping[str, Options], loads: Sequence[RequestSet], synthetic: float | None
) -> dict[str, list[Measurement]]:
    """Run each load on all the engines, which take turns. Return each engine's measurement of each load."""
    results: dict[str, list[Measurement]] = {name: [] for name in systems}
    with started(systems, lambda _, options: _warm_engine(options, loads[0], synthetic)) as engines:
        for load in loads:
            waves = take_turns(engines, len(load.prompts), load.concurrency, partial(_serve, load))
            for name, (_, start_s) in engines.items():
                results[name].append(_measure(waves[name], load, start_s))
    return results


def _serve(load: RequestSet, engine: tuple[EngineRig, float], wave: slice) -> Served:
    rig, _ = engine
    traffic = replace(load.traffic, requests=len(load.prompts[wave]))
    return rig.run(traffic, load.prompts[wave], load.stop_ids, load.lengths[wave], load.grammars[wave])


@contextmanager
def _warm_engine(
    options: Options, load: RequestSet, synthetic: float | None
) -> Iterator[tuple[EngineRig, float]]:
    """Yield an engine that has served a warm-up, and the seconds that it took to start."""
    began = time.monotonic()
    with EngineRig(options, synthetic) as rig:
        start_s = time.monotonic() - began
        traffic = Traffic(requests=2, output_len=min(8, *load.lengths))
        rig.run(traffic, load.prompts[:1] * 2, load.stop_ids, None, [*load.grammars[:1]] * 2)
        yield rig, start_s


def _measure(waves: Sequence[Served], load: RequestSet, start_s: float) -> Measurement:
    """Combine an engine's waves on one load. Steady-window figures are weighted by each wave's duration."""
    figures: Row = {}
    steady = [served.metrics(load.concurrency) for served in waves]
    for name in steady[0]:
        known = [(row[name], served.seconds) for row, served in zip(steady, waves) if row[name] is not None]
        values, weights = np.array(known, float).reshape(-1, 2).T
        figures[name] = float(values @ weights / weights.sum()) if known else None
    timings = [timing for served in waves for timing in served.timings]
    counts = speculation.total(served.speculation for served in waves)
    figures |= service(timings, sum(served.seconds for served in waves)) | _kv_traffic(waves)
    figures |= speculation.figures(counts)
    figures |= dict(start_s=start_s, speculated=counts.drafted > 0)
    return Measurement(figures, [output for served in waves for output in served.outputs], timings)


def _kv_traffic(waves: Sequence[Served]) -> Row:
    """Return the MiB of KV moved, and the exposed KV wait (Eq. G.1) over compute time in the worse stage."""
    records = [record for served in waves for record in served.records]
    shares = []
    for stage in range(len(STAGES)):
        ran = [(r.kv_wait_s, r.compute) for r in records if r.stage == stage and r.compute]
        if ran:
            shares.append(sum(wait for wait, _ in ran) / sum(end - start for _, (start, end) in ran))
    return dict(
        kv_wait_share=max(shares),
        fetched_mib=sum(record.fetched_bytes for record in records) / 2**20,
        written_mib=sum(record.written_bytes for record in records) / 2**20,
    )
