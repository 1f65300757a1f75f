"""How background KV copies slow a draft round and a verification (the paper's appendix D)."""

import argparse
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from nebulasd.bench.common import report
from nebulasd.bench.common.flags import MODEL_FLAGS, describe, resolve_pair, sizes
from nebulasd.bench.common.isolated import isolated
from nebulasd.bench.common.spread import LEAST_SAMPLES, resampled, with_intervals
from nebulasd.bench.common.stage_rig import StageRig
from nebulasd.bench.common.timing import timed
from nebulasd.bench.micro import copies
from nebulasd.bench.micro.copies import MIB, Way
from nebulasd.ragged import BLOCK, blocks_for
from nebulasd.runtime.fleet.forks import start_forkserver
from nebulasd.runtime.fleet.shared import Arena
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.layout import Setup
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.worker.calibrate import fastest, synthetic_run
from nebulasd.runtime.worker.movers import CHUNK_BYTES, kv_tensor
from nebulasd.runtime.worker.ranges import annotate
from nebulasd.scheduler.messages import DRAFT, STAGES


@dataclass(frozen=True)
class Plan:
    sizes_mib: list[int]
    chunks_mib: list[int]
    batches: tuple[int, int]  # the draft's batch size, and the target's
    context: int
    samples: int


GPU = Plan([2, 8, 32, 128, 512, 1024], [8, 32, 128], (128, 32), context=128, samples=9)
CPU = Plan([2, 64], [32], (4, 2), context=32, samples=7)
QUICK = Plan([2], [1], (2, 2), context=16, samples=1)
DEPTH = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, what in dict(sizes_mib="MiB copied beside a batch", chunks_mib="most MiB in flight").items():
        gpu, cpu = (",".join(map(str, getattr(plan, name))) for plan in (GPU, CPU))
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, metavar="N,N", help=f"{what} (default: {gpu}; on a CPU {cpu})")
    add_flags(parser, Options, "models", only=MODEL_FLAGS)


def run(args: argparse.Namespace) -> None:
    setup, devices = resolve_pair(from_args(args, Options, depth=DEPTH))
    on_gpu = "cpu" not in devices
    plan = QUICK if args.quick else GPU if on_gpu else CPU
    plan = replace(
        plan,
        sizes_mib=sizes("--sizes-mib", args.sizes_mib, plan.sizes_mib, 1, 4096),
        chunks_mib=sizes("--chunks-mib", args.chunks_mib, plan.chunks_mib, 1, 4096),
    )
    draft, target = plan.batches
    tokens = max(32, draft, target * (DEPTH + 1))  # no larger graph would be replayed
    options = replace(
        setup.options, max_draft_batch=draft, max_target_batch=target, max_num_batched_tokens=tokens
    )
    setup = replace(setup, options=options)
    context = start_forkserver()  # workers get their environment from it
    rows, rates = list[report.Row](), list[report.Row]()
    for stage, device in enumerate(devices):
        slowdowns, copied = _with_dma(context, setup, stage, device, plan)
        rows += slowdowns
        rates += copied

    what = describe(setup, devices)
    if not on_gpu:
        what += ". A CPU's copies compete for its cores, and say nothing of a GPU"
    report.table(_wide(rows, "slowdown", 100), f"Slowdown in percent (Eq. D.1), by MiB copied: {what}")
    report.table(
        _wide(rates, "of_one_copy", 1), "Rate as a share of one contiguous pinned copy, by MiB copied"
    )
    targets = judge(rows, rates) if on_gpu else judge([], [])
    if on_gpu and plan.samples >= LEAST_SAMPLES:
        targets = with_intervals(targets, lambda random: judge(_resampled(rows, random), []))
    report.table(targets, report.TARGETS_TITLE)
    transfer, chunk = favoured(rows)
    where = "this GPU" if on_gpu else "this CPU"
    if transfer:
        print(f"\nOn {where}, these results favour --transfer {transfer}.")
    else:
        print(
            f"\nOn {where}, these results favour neither --transfer: any difference is within their spread."
        )
    if on_gpu and chunk is not None:
        print(f"The DMA process's fetches do best with {f'chunks of {chunk} MiB' if chunk else 'no chunks'}.")
    best = dict(transfer=transfer, chunk_mib=chunk if on_gpu else None)
    settings = asdict(setup.options) | asdict(plan) | dict(favoured=best)
    report.save(args.out, "interference", settings | dict(targets=targets), rows)
    report.save(args.out, "interference-rates", settings, rates)
    for stage_name, mode in dict.fromkeys((row["stage"], row["mode"]) for row in rows):
        lines = [
            row | dict(way=f"{row['direction']}, {row['way']}")
            for row in rows
            if (row["stage"], row["mode"]) == (stage_name, mode) and row["chunk_mib"] in (None, 32)
        ]
        title = f"{stage_name}, {mode}"
        if not on_gpu:
            title += ", on a CPU"
        if setup.options.load_format == "dummy":
            title += ", random weights"
        report.plot(
            args.out, f"interference-{stage_name}-{mode}", lines, "mib", "slowdown", "way", True, title
        )


def _with_dma(
    context: Any, setup: Setup, stage: int, device: str, plan: Plan
) -> tuple[list[report.Row], list[report.Row]]:
    model = setup.stages[stage]
    ways = copies.all_ways(plan.chunks_mib)
    block_bytes = BLOCK * model.token_bytes
    store = Arena(-(-plan.sizes_mib[-1] * MIB // block_bytes) * block_bytes)
    pipes = {way: context.Pipe() for way in ways if way.mover == "process"}
    ours, theirs = ({way: pair[end] for way, pair in pipes.items()} for end in (0, 1))
    dma = context.Process(target=copies.dma_main, args=(theirs, model, store), daemon=True)
    dma.start()
    try:
        for pipe in theirs.values():
            pipe.close()
        return isolated(context, _measure, setup, stage, device, plan, store, ours)
    finally:
        for pipe in ours.values():
            pipe.close()
        dma.join(5)
        dma.kill()


def _measure(
    setup: Setup, stage: int, device: str, plan: Plan, store: Arena, pipes: dict[Way, Connection]
) -> tuple[list[report.Row], list[report.Row]]:
    """Return one stage's slowdowns, and the copy rates.

    The batch uses the first blocks of the KV pool, and the copies use the rest.
    """
    rig = StageRig(setup, stage, device)
    ways = copies.all_ways(plan.chunks_mib)
    name = STAGES[stage]
    host = kv_tensor(store, rig.model)
    token_bytes = rig.model.token_bytes
    count, num_logits = (1, DEPTH) if stage == DRAFT else (DEPTH + 1, DEPTH + 1)
    used = plan.batches[stage] * blocks_for(plan.context + count + num_logits)
    if (used + len(host)) * BLOCK * token_bytes > rig.kv_bytes:
        raise ValueError(
            f"{device} has room for only {max(rig.kv_bytes, 0) // MIB} MiB of KV; lower --sizes-mib"
        )
    pool, arena = rig.make_pool(used + len(host), shared=True)
    movers = copies.connect(ways, pipes, pool, arena, host)
    batch = synthetic_run(stage, plan.batches[stage], count, plan.context, num_logits, used)
    modes = ("graphs", "eager") if rig.on_gpu else ("eager",)
    steps = {mode: partial(rig.make_step(pool, mode == "graphs"), batch) for mode in modes}
    rows, rates = [], []
    copier = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))  # as in a worker
    for mib in plan.sizes_mib:
        print(f"nebulasd: copying {mib} MiB beside the {name}", file=sys.stderr)
        tokens = max(1, mib * MIB // token_bytes)
        segments = copies.scattered(tokens, used, len(host))
        size = tokens * token_bytes
        for way in [way for way in ways if (way.chunk_mib or 0) < mib]:  # one chunk is the whole copy
            copy = partial(movers[way], segments)
            cell = dict(stage=name, way=way.label, **way._asdict(), mib=mib)
            with annotate(f"rate: {way.direction}, {way.label}, {mib} MiB"):
                seconds = copier.submit(_fastest, copy).result()
                least = _one_copy_s(rig, pool[used:], host, tokens, way)
            rates.append(cell | dict(gb_per_s=size / seconds / 1e9, of_one_copy=least / seconds))
            for mode, step in steps.items():
                with (
                    annotate(f"{name}, {mode}: {way.direction}, {way.label}, {mib} MiB"),
                    rig.stream.awaited(),
                ):
                    rows.append(cell | dict(mode=mode) | _slowdown(step, copy, copier, plan.samples))
    if rig.on_gpu:
        torch.cuda.profiler.stop()  # has nsys flush its trace, since a forked child runs no exit handlers
    return rows, rates


def _fastest(copy: Callable[[], object]) -> float:
    copy()  # compiles the kernel, or faults the pages in
    return fastest(copy, budget_s=0.1, most=10)


def _one_copy_s(rig: StageRig, pool: torch.Tensor, host: torch.Tensor, tokens: int, way: Way) -> float:
    near, far = pool.flatten(0, 1)[:tokens], host.flatten(0, 1)[:tokens]
    source, destination = (near, far) if way.direction == "d2h" else (far, near)

    def copy() -> None:
        with rig.stream.awaited():
            destination.copy_(source, non_blocking=True)

    return _fastest(copy)


def _slowdown(
    step: Callable[[], object], copy: Callable[[], object], copier: ThreadPoolExecutor, samples: int
) -> report.Row:
    """Measure the slowdown of Eq. D.1. Steps with and without a copy alternate, so drift affects both."""

    def background() -> None:
        with annotate("copy"):
            copy()

    alone, overlapped = [], []
    step()
    for _ in range(samples):
        with annotate("alone"):
            alone.append(timed(step))
        with annotate("overlapped"):
            copying = copier.submit(background)
            overlapped.append(timed(step))
            copying.result()
    slowdowns = [slowed / base - 1 for base, slowed in zip(alone, overlapped)]
    times = dict(alone_ms=1e3 * statistics.median(alone), overlapped_ms=1e3 * statistics.median(overlapped))
    return times | dict(slowdown=statistics.median(slowdowns), slowdowns=slowdowns)


def _resampled(rows: list[report.Row], random: np.random.Generator) -> list[report.Row]:
    return [row | dict(slowdown=statistics.median(resampled(row["slowdowns"], random))) for row in rows]


def _wide(rows: list[report.Row], figure: str, scale: float) -> list[report.Row]:
    """Pivot the rows into a line for each way of copying, and a column for each size."""
    names = [name for name in ("stage", "mode", "direction", "way") if name in rows[0]]
    lines: dict[tuple[str, ...], report.Row] = {}
    for row in rows:
        key = tuple(row[name] for name in names)
        lines.setdefault(key, dict(zip(names, key)))[str(row["mib"])] = round(scale * row[figure], 2)
    columns = [*names, *dict.fromkeys(str(row["mib"]) for row in rows)]
    return [{column: lines[key].get(column) for column in columns} for key in sorted(lines)]


def _as_served(rows: list[report.Row]) -> list[report.Row]:
    """Keep the rows that ran with CUDA graphs, as an engine does, if there are any."""
    return [row for row in rows if row["mode"] == "graphs"] or rows


def judge(rows: list[report.Row], rates: list[report.Row]) -> list[report.Row]:
    """Judge each of the engine's movers by its worst stage and direction."""
    found = []
    for mover in ("stream", "process"):
        slow, fast = (
            [r for r in part if r["mover"] == mover and _engine_uses(r)] for part in (_as_served(rows), rates)
        )
        slowdown = max((row["slowdown"] for row in slow if row["mib"] == 1024), default=None)
        share = min((row["of_one_copy"] for row in fast if row["mib"] >= 32), default=None)
        found.append(report.at_most(f"--transfer {mover}: slowdown under 1 GiB of copies", slowdown, 0.03))
        found.append(report.at_least(f"--transfer {mover}: rate from 32 MiB, over one copy's", share, 0.9))
    return found


def _engine_uses(row: report.Row) -> bool:
    """Whether the engine, under one `--transfer` or the other, would make this copy in this way."""
    chunked = (row["mover"], row["direction"]) == ("process", "h2d") and row["mib"] * MIB > CHUNK_BYTES
    return row["chunk_mib"] == (CHUNK_BYTES // MIB if chunked else None)


def favoured(rows: list[report.Row]) -> tuple[str | None, int | None]:
    """Return the `--transfer`, and the DMA process's chunk size (0 for none), that slow a stage least.

    Each is None unless it wins clearly at the largest size: all its samples must be below all the samples
    of each rival's worst case.
    """
    largest = max(row["mib"] for row in rows)
    rows = [row for row in _as_served(rows) if row["mib"] == largest]

    def clear_winner(choices: dict[Any, list[report.Row]]) -> Any:
        if len(choices) < 2 or len(rows[0]["slowdowns"]) < LEAST_SAMPLES:
            return None
        high = {name: max(max(row["slowdowns"]) for row in cases) for name, cases in choices.items()}
        low = {name: max(min(row["slowdowns"]) for row in cases) for name, cases in choices.items()}
        best = min(high, key=high.__getitem__)
        return best if all(high[best] < low[name] for name in choices if name != best) else None

    movers = {
        name: [row for row in rows if row["mover"] == name and _engine_uses(row)]
        for name in ("stream", "process")
    }
    chunks: dict[int, list[report.Row]] = {}
    for row in rows:
        if (row["mover"], row["direction"]) == ("process", "h2d"):
            chunks.setdefault(row["chunk_mib"] or 0, []).append(row)
    return clear_winner(movers), clear_winner(chunks)
