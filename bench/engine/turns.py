"""Our own engines under the loads of `bench throughput`: one alone, or several in turns."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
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

S = TypeVar("S")


class Measurement(NamedTuple):
    figures: Row
    outputs: Sequence[Sequence[Any]]  # token ids or, over HTTP, texts
    timings: Sequence[Timing] = ()


def turns(systems: Sequence[S], requests: int, concurrency: int) -> Iterator[tuple[S, slice]]:
    """A turn is one wave of `concurrency` requests. Each wave starts with another system."""
    firsts = range(0, requests, concurrency)
    for number, first in enumerate(firsts):
        print(f"nebulasd: concurrency {concurrency}, wave {number + 1} of {len(firsts)}", file=sys.stderr)
        for place in range(len(systems)):
            yield systems[(number + place) % len(systems)], slice(first, first + concurrency)


def service(timings: Sequence[Timing], seconds: float) -> Row:
    """What a client sees."""
    overall = sum(timing.tokens for timing in timings) / seconds
    rates = dict(seconds=seconds, overall_tokens_per_s=overall, decode_tokens_per_s=decode_rate(timings))
    return rates | latencies(timings)


def alone(options: Options, loads: Sequence[RequestSet], synthetic: float | None) -> list[Measurement]:
    with ExitStack() as running:
        rig, start_s = _start(running, options, loads[0], synthetic)
        return [
            _measure([rig.run(load.traffic, load.prompts, load.stop_ids, None, load.grammars)], load, start_s)
            for load in loads
        ]


def in_turns(
    systems: Mapping[str, Options], loads: Sequence[RequestSet], synthetic: float | None
) -> dict[str, list[Measurement]]:
    """All engines are up throughout, and one works at a time."""
    results: dict[str, list[Measurement]] = {name: [] for name in systems}
    with ExitStack() as running:
        rigs, start_s = dict[str, EngineRig](), dict[str, float]()
        for name, options in systems.items():
            print(f"nebulasd: starting {name}", file=sys.stderr)
            rigs[name], start_s[name] = _start(running, options, loads[0], synthetic)
        for load in loads:
            waves: dict[str, list[Served]] = {name: [] for name in systems}
            for name, wave in turns(list(systems), len(load.prompts), load.concurrency):
                traffic = replace(load.traffic, requests=len(load.prompts[wave]))
                waves[name].append(
                    rigs[name].run(
                        traffic, load.prompts[wave], load.stop_ids, load.lengths[wave], load.grammars[wave]
                    )
                )
            for name in systems:
                results[name].append(_measure(waves[name], load, start_s[name]))
    return results


def _start(
    running: ExitStack, options: Options, load: RequestSet, synthetic: float | None
) -> tuple[EngineRig, float]:
    """A warm engine, and the seconds that it took to be ready."""
    began = time.monotonic()
    rig = running.enter_context(EngineRig(options, synthetic))
    start_s = time.monotonic() - began
    traffic = Traffic(requests=2, output_len=min(8, *load.lengths))
    rig.run(traffic, load.prompts[:1] * 2, load.stop_ids, None, [*load.grammars[:1]] * 2)
    return rig, start_s


def _measure(waves: Sequence[Served], load: RequestSet, start_s: float) -> Measurement:
    """The figures of each wave's steady window count by the wave's time."""
    figures: Row = {}
    each = [served.metrics(load.concurrency) for served in waves]
    for name in each[0]:
        known = [(own[name], served.seconds) for own, served in zip(each, waves) if own[name] is not None]
        values, weights = np.array(known, float).reshape(-1, 2).T
        figures[name] = float(values @ weights / weights.sum()) if known else None
    timings = [timing for served in waves for timing in served.timings]
    counts = speculation.total(served.speculation for served in waves)
    figures |= service(timings, sum(served.seconds for served in waves)) | _movement(waves)
    figures |= speculation.figures(counts)
    figures |= dict(start_s=start_s, speculated=counts.drafted > 0)
    return Measurement(figures, [output for served in waves for output in served.outputs], timings)


def _movement(waves: Sequence[Served]) -> Row:
    """Over the whole run. The wait (Eq. G.1) is that of the stage which it costs more."""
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
