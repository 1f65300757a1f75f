"""Find the best split of some GPUs for a workload, beside co-location and plain decoding."""

import argparse
import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product

from tqdm import tqdm

from nebulasd.bench.common import report
from nebulasd.bench.common.report import Row
from nebulasd.bench.sim.forecast import forecast
from nebulasd.bench.sim.scenarios import (
    add_machine_flags,
    assumed,
    in_flight,
    merit,
    read_load,
    read_machines,
)
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.scheduler.messages import DRAFT, STAGES, TARGET
from nebulasd.scheduler.policies.operating_point import Load, operating_point
from nebulasd.scheduler.settings import MAX_AUTO_DEPTH, MAX_MS, Checked, Settings, option
from nebulasd.scheduler.sim.profile import PAPER
from nebulasd.scheduler.sim.scenario import Conditions, Scenario, Traffic, measured_size
from nebulasd.scheduler.tables.workers import WorkerSpec, WorkerState

SHARED, DEDICATED = "both stages on every GPU", "dedicated pools"
COLOCATED, PLAIN = "co-location", "plain decoding"
HEAD = "a head on every target"  # replaces SHARED, DEDICATED and COLOCATED if the drafter is a draft head
# How many of each kind are simulated. A tie goes to the earlier kind, and the first is the engine's default.
SHORTLIST = {SHARED: 2, HEAD: 2, PLAIN: 1, COLOCATED: 2, DEDICATED: 4}
IN_JSON_ONLY = ("tokens_per_proposal", "acceptance", "acceptance_by_position", "acceptance_by_source")
STEP = 0.85  # the ratio between successive concurrencies that are tried


@dataclass(frozen=True, kw_only=True)
class LatencyLimits(Checked):
    max_tpot_ms: float | None = option(
        None,
        "mean time per output token; it is met by capping the requests in flight",
        float,
        low=1e-3,
        high=MAX_MS,
    )


@dataclass(frozen=True)
class Candidate:
    kind: str
    scenario: Scenario
    nodes: tuple[int, ...]  # the user's number for each of the scenario's nodes
    promise: tuple[float, ...] = ()  # estimated; higher is better


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_machine_flags(parser, gpus_required=True, profile="h100")
    add_flags(parser, LatencyLimits, "latency limit")
    add_flags(parser, Settings, "scheduling, except of co-location", only=["policy"])
    add_flags(parser, Settings, "every layout", only=["tensor_parallel_size", "tree_size"])
    add_flags(parser, Traffic, "traffic")
    add_flags(parser, Conditions, "conditions")


def run(args: argparse.Namespace) -> None:
    profiles, gpus = read_machines(args)
    traffic, conditions, replay = read_load(args, prefill=True)
    limits = from_args(args, LatencyLimits)
    limit_ms = limits.max_tpot_ms or math.inf
    settings = from_args(args, Settings, tensor_parallel_size=measured_size(profiles[0]))
    given = Scenario(settings, profiles, traffic, conditions, gpus, replay)
    rows = plan(given, limit_ms)
    setup = asdict(traffic) | asdict(conditions) | asdict(limits)
    setup |= dict(profiles=[profile.name for profile in profiles], gpus=gpus, replay=args.replay)
    setup |= dict(tensor_parallel_size=settings.tensor_parallel_size, assumption=given.assumption)
    setup |= dict(assumed=assumed(given), tree_size=settings.tree_size)
    report.save(args.out, "plan", setup, rows)
    if args.json:
        print(json.dumps(dict(settings=setup, plans=rows)))
        return
    if not args.profile or PAPER in profiles:
        print(
            "--target, --draft and --gpu estimate other models and cards. To measure yours, run\n"
            "`nebulasd bench stages --out DIR`, and pass `--profile DIR/profile.json`."
        )
    hidden = {"flags", "placement", *IN_JSON_ONLY} | (set() if limit_ms < math.inf else {"within_limit"})
    shown = [
        {"rank": i + 1} | {k: v for k, v in row.items() if k not in hidden} for i, row in enumerate(rows)
    ]
    title = "Simulated: {requests} requests, {input_len} tokens in and {output_len} out".format(**setup)
    notes = [title, f"GPUs: {args.gpus}", given.assumption]
    report.table(shown, "; ".join(filter(None, notes)) + f"\nAssumed: {assumed(given)}")
    print()
    for i, row in enumerate(rows):
        print(f"{i + 1}. {row['flags']}" + (f"\n   {row['placement']}" if len(gpus) > 1 else ""))
    print("\n" + _verdict(rows[0], traffic, limit_ms))


def _verdict(best: Row, traffic: Traffic, limit_ms: float) -> str:
    if not best["within_limit"]:
        return f"Nothing meets {limit_ms:g} ms a token. The nearest is {best['layout']}: {best['flags']}"
    most = best["in_flight"]
    capped = f", with at most {most} requests in flight" if most < in_flight(traffic) else ""
    return f"Recommended: {best['layout']}{capped}: {best['flags']}"


def plan(given: Scenario, limit_ms: float = math.inf) -> list[Row]:
    """Estimate every layout, depth and batch limit, and simulate the most promising. The best is first."""
    replace(given, settings=replace(given.settings, target_workers=1)).places()  # refuses too large a size
    candidates = [tuned for layout in _layouts(given) for tuned in _tunings(layout, limit_ms)]
    if not candidates:
        length = given.traffic.input_len + given.traffic.output_len
        cure = "a larger --tensor-parallel-size spreads them over several"
        if TARGET in given.recurrent_stages:
            cure = "a target with recurrent layers cannot be spread over several"
        raise ValueError(
            f"input_len and output_len: no GPU's device_bytes holds the target and {length} tokens; {cure}"
        )
    rows = [_row(c, limit_ms) for c in tqdm(_shortlist(candidates), leave=False, disable=None)]

    def rank(row: Row) -> tuple[bool, float]:
        # Rounded, so that rounding errors break no tie.
        score = float(f"{merit(row, given.traffic):.4g}") if row["within_limit"] else -row["tpot_ms"]
        return row["within_limit"], score

    return sorted(rows, key=rank, reverse=True)


def _possible(given: Scenario) -> tuple[str, ...]:
    if not given.profiles[0].stages[DRAFT].weight_bytes and given.profiles[0].settings.get("depth") == 0:
        return (PLAIN,)
    return (HEAD, PLAIN) if given.profiles[0].head else (DEDICATED, SHARED, COLOCATED, PLAIN)


def _layouts(given: Scenario) -> Iterator[Candidate]:
    """Yield every layout. Targets fill the nodes in order, so if nodes differ, each is tried as the first."""
    count = len(given.gpus)
    for first in range(len(given.profiles)):
        nodes = tuple((first + i) % count for i in range(count))
        if DEDICATED in _possible(given):
            yield from _dedicated(given, nodes)
        yield from _undivided(given, nodes)


def _dedicated(given: Scenario, nodes: tuple[int, ...]) -> Iterator[Candidate]:
    size, total = given.settings.tensor_parallel_size, sum(given.gpus)
    gpus = tuple(given.gpus[node] for node in nodes)
    profiles = tuple(map(given.profile, nodes))
    for targets in range((total - 1) // size, 0, -1):
        settings = replace(given.settings, draft_workers=total - targets * size, target_workers=targets)
        yield Candidate(DEDICATED, replace(given, settings=settings, profiles=profiles, gpus=gpus), nodes)


def _undivided(given: Scenario, nodes: tuple[int, ...]) -> Iterator[Candidate]:
    """Layouts in which every GPU that is used has a target. A node that cannot hold one is left out."""
    size = given.settings.tensor_parallel_size
    nodes = tuple(node for node in nodes if given.gpus[node] >= size)
    counts = [given.gpus[node] // size for node in nodes]
    profiles = tuple(map(given.profile, nodes))
    targets = sum(
        n for n, p in zip(counts, profiles) if size * p.device_bytes > p.stages[TARGET].weight_bytes
    )
    if not targets:
        return
    gpus = tuple(count * size for count in counts)
    for kind in (kind for kind in _possible(given) if kind != DEDICATED):
        settings = given.settings
        if kind == COLOCATED:
            settings = Settings(topology="colocated", tensor_parallel_size=size, tree_size=settings.tree_size)
        settings = replace(
            settings, draft_workers=0 if kind in (HEAD, PLAIN) else targets, target_workers=targets
        )
        settings = replace(settings, depth=0) if kind == PLAIN else settings
        yield Candidate(kind, replace(given, settings=settings, profiles=profiles, gpus=gpus), nodes)


def _tunings(layout: Candidate, limit_ms: float) -> Iterator[Candidate]:
    """Yield the layout at each depth, with the engine's batch limits and, if dedicated, with smaller ones."""
    scenario, traffic = layout.scenario, layout.scenario.traffic
    try:
        specs = scenario.specs()
    except ValueError:  # a GPU cannot hold the weights
        return
    length = traffic.input_len + traffic.output_len
    context = traffic.input_len + traffic.output_len // 2
    if min(spec.max_len for spec in specs) < length:
        return
    pools = [[WorkerState(spec) for spec in specs if spec.stage == stage] for stage in (DRAFT, TARGET)]
    room = min(sum(_resident(worker.spec, length) for worker in pool) for pool in pools if pool)
    most = min(room, in_flight(traffic))
    concurrencies = sorted({math.ceil(most * STEP**i) for i in range(100)}, reverse=True)
    share = traffic.input_len / traffic.output_len if scenario.conditions.prefill else 0.0
    depths = [0] if layout.kind == PLAIN else range(1, min(MAX_AUTO_DEPTH, scenario.settings.max_depth) + 1)
    for depth, split in product(depths, (1, 3) if layout.kind == DEDICATED else (1,)):
        # Dedicated pools need two batches in flight to keep both busy, and the engine cuts them itself.
        cuts = (1, 2) if layout.kind == DEDICATED and split == 1 else (split,)

        def speed(concurrency: int, depth: int = depth, cuts: tuple[int, ...] = cuts) -> float:
            load = Load(concurrency, context, share)
            acceptance = scenario.conditions.acceptance
            return max(_tokens_per_s(pools, load, depth, cut, acceptance) for cut in cuts)

        if traffic.request_rate:  # requests pile up until they are served as fast as they come
            demand = traffic.request_rate * traffic.output_len
            concurrency = next((n for n in reversed(concurrencies) if speed(n) >= demand), most)
            promise = (min(demand, speed(concurrency)), speed(concurrency) / concurrency)
            tuned = traffic
        else:
            concurrency = next((n for n in concurrencies if 1e3 * n / speed(n) <= limit_ms), 1)
            promise = (min(1, limit_ms * speed(concurrency) / 1e3 / concurrency), speed(concurrency))
            tuned = replace(traffic, concurrency=concurrency) if concurrency < most else traffic
        settings = replace(scenario.settings, depth=depth)
        if split > 1:
            rows = [min(math.ceil(concurrency / len(pool) / split), pool[0].spec.max_rows) for pool in pools]
            settings = replace(settings, max_draft_batch=rows[DRAFT], max_target_batch=rows[TARGET])
        yield replace(layout, scenario=replace(scenario, settings=settings, traffic=tuned), promise=promise)


def _resident(spec: WorkerSpec, length: int) -> int:
    """Return how many requests of this length a worker has the KV and the recurrent states for."""
    by_kv = spec.max_len // length
    return min(by_kv, spec.states.requests) if spec.states else by_kv


def _tokens_per_s(
    pools: list[list[WorkerState]], load: Load, depth: int, split: int, acceptance: float
) -> float:
    """Estimate the throughput of pools whose workers may differ, including the targets' prefill.

    `operating_point` takes a pool's first worker for all of them, so this averages over which one is first.
    """
    total = 0.0
    for (draft, drafts), (target, targets) in product(*map(_kinds, pools)):
        led = [pool[first:] + pool[:first] for pool, first in zip(pools, (draft, target))]
        decoding_s = 1 / operating_point(led, load, depth, split, acceptance).tokens_per_s
        spec = led[TARGET][0].spec  # `operating_point` leaves out the targets' prefill
        prompt_token_s = spec.cost.forward_s(spec.max_tokens) / spec.max_tokens / len(led[TARGET])
        total += drafts * targets / (decoding_s + load.prompt_share * prompt_token_s)
    return total


def _kinds(pool: list[WorkerState]) -> list[tuple[int, float]]:
    """The index of the first worker with each cost, and that cost's share of the pool."""
    costs = [worker.spec.cost for worker in pool]
    return [(costs.index(cost), count / len(pool)) for cost, count in Counter(costs).items()] or [(0, 1.0)]


def _shortlist(candidates: list[Candidate]) -> list[Candidate]:
    """Return the most promising candidates of each kind, with at most two tunings of one layout."""
    chosen: dict[str, list[Candidate]] = {kind: [] for kind in SHORTLIST}
    for candidate in sorted(candidates, key=lambda c: c.promise, reverse=True):
        kept = chosen[candidate.kind]
        targets = candidate.scenario.settings.target_workers
        if candidate.kind != DEDICATED and kept and kept[0].nodes != candidate.nodes:
            continue  # the same workers, numbered from another node
        alike = [
            c for c in kept if (c.nodes, c.scenario.settings.target_workers) == (candidate.nodes, targets)
        ]
        if len(kept) < SHORTLIST[candidate.kind] and len(alike) < 2:
            kept.append(candidate)
    return [candidate for kept in chosen.values() for candidate in kept]


def _row(candidate: Candidate, limit_ms: float) -> Row:
    """Simulate a candidate. If it misses the latency limit, try once more with fewer requests in flight."""
    scenario, settings = candidate.scenario, candidate.scenario.settings
    result = forecast(scenario)
    if result["tpot_ms"] > limit_ms and not scenario.traffic.request_rate:
        fewer = max(1, int(in_flight(scenario.traffic) * STEP * limit_ms / result["tpot_ms"]))
        scenario = replace(scenario, traffic=replace(scenario.traffic, concurrency=fewer))
        result = forecast(scenario)
    row: Row = dict(layout=candidate.kind, drafts=settings.draft_workers, targets=settings.target_workers)
    row |= dict(depth=settings.depth, in_flight=in_flight(scenario.traffic)) | result
    row["within_limit"] = result["tpot_ms"] <= limit_ms
    return row | dict(flags=_flags(candidate), placement=_placement(candidate))


def _flags(candidate: Candidate) -> str:
    scenario, settings = candidate.scenario, candidate.scenario.settings
    flags: Row = dict(draft="none") if candidate.kind == PLAIN else dict(depth=settings.depth)
    if candidate.kind != PLAIN and (scenario.tree_size or settings.tree_size == "chain"):
        flags["tree_size"] = settings.tree_size
    if candidate.kind == COLOCATED:
        flags["topology"] = "colocated"
    if candidate.kind != PLAIN and scenario.conditions.lookup != "none":
        flags["lookup"] = scenario.conditions.lookup
    flags["policy"] = settings.policy
    if spread := settings.tensor_parallel_size > 1:
        flags["tensor_parallel_size"] = settings.tensor_parallel_size
    flags |= dict(max_draft_batch=settings.max_draft_batch, max_target_batch=settings.max_target_batch)
    if len(scenario.gpus) > 1:
        flags |= dict(executor="ray", draft_workers=settings.draft_workers)
        flags |= dict(target_workers=settings.target_workers)
    elif candidate.kind == DEDICATED or spread:
        for stage, name in enumerate(STAGES):
            flags[f"{name}_devices"] = ",".join(f"cuda:{gpu}" for gpu in scenario.gpus_of(stage))
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in flags.items() if value)


def _placement(candidate: Candidate) -> str:
    counts = Counter((candidate.nodes[node], stage) for stage, _, node, _ in candidate.scenario.places())
    return "; ".join(
        f"node {node}: {counts[node, DRAFT]} draft and {counts[node, TARGET]} target workers"
        for node in sorted(candidate.nodes)
    )
