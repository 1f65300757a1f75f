"""Draft and verification times over batch size, context and depth, beside their floors.

With --out it also writes profile.json, which `simulate` and `plan` read.
"""

import argparse
import statistics
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from nebulasd.bench.common import report
from nebulasd.bench.common.flags import MODEL_FLAGS, describe, resolve_pair, sizes
from nebulasd.bench.common.floor import Floor, Machine, Need
from nebulasd.bench.common.isolated import isolated
from nebulasd.bench.common.stage_rig import StageRig, timed
from nebulasd.bench.common.timing import measure_machine
from nebulasd.bench.micro.fit import fit_cost
from nebulasd.bench.micro.ping import message_s
from nebulasd.runtime.calibrate import synthetic_run
from nebulasd.runtime.flags import add_flags, from_args
from nebulasd.runtime.forks import start_forkserver
from nebulasd.runtime.layout import Setup
from nebulasd.runtime.machine import usable_cores
from nebulasd.runtime.options import Options
from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import BLOCK, DRAFT, MAX_DEPTH, STAGES, TARGET
from nebulasd.scheduler.sim.profile import Profile, StageProfile


@dataclass(frozen=True)
class Grid:
    batches: list[int]
    contexts: list[int]
    depths: list[int]
    chunks: list[int]  # tokens in a prefill
    passes: int


GPU = Grid([1 << i for i in range(10)], [128, 1024, 8192], [0, 1, 4, 7], [128, 512, 2048], passes=15)
CPU = Grid([1, 2, 4, 8, 16, 32, 64], [64, 512], [0, 4], [32, 128, 512], passes=3)
QUICK = Grid([1, 4], [16, 64], [0, 4], [32], passes=1)
PROMPT = 128  # a longer chunk is made of several prompts


class Shape(NamedTuple):
    """A batch of like members. Each holds `context` positions and takes in `intake` committed tokens."""

    kind: str
    batch: int
    context: int
    depth: int
    intake: int = 1

    def count_and_picks(self, stage: int) -> tuple[int, int]:
        return (self.intake, self.depth) if stage == DRAFT else (self.intake + self.depth, self.depth + 1)

    def length(self, stage: int) -> int:
        return self.context + sum(self.count_and_picks(stage))

    def blocks(self, stage: int) -> int:
        return self.batch * -(-self.length(stage) // BLOCK)

    def workload(self, stage: int) -> BatchShape:
        tokens = self.batch * self.count_and_picks(stage)[0]
        return BatchShape(self.batch, tokens, self.batch * self.context, self.depth * (stage == DRAFT))

    def need(self, stage: int, floor: Floor) -> Need:
        if stage == DRAFT:
            return floor.draft_round(self.batch, self.intake, self.context, self.depth)
        count, picks = self.count_and_picks(stage)
        return floor.forward(self.batch * count, self.batch * picks, self.batch * self.context)


@dataclass(frozen=True)
class Measured:
    rows: list[report.Row]
    left_out: int
    machine: Machine
    profile: StageProfile
    device_bytes: int  # for weights and KV, if this stage were alone
    workspace_bytes: int
    overlap: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, what in dict(batches="requests", contexts="tokens held", depths="tokens proposed").items():
        gpu, cpu = (",".join(map(str, getattr(grid, name))) for grid in (GPU, CPU))
        parser.add_argument(f"--{name}", metavar="N,N", help=f"{what} (default: {gpu}; on a CPU {cpu})")
    add_flags(parser, Options, "models", only=(*MODEL_FLAGS, "device_kv_tokens", "enforce_eager"))


def run(args: argparse.Namespace) -> None:
    setup, devices = resolve_pair(from_args(args, Options))
    grid = QUICK if args.quick else CPU if "cpu" in devices else GPU
    grid = replace(
        grid,
        batches=sizes("--batches", args.batches, grid.batches, 1, 4096),
        contexts=sizes("--contexts", args.contexts, grid.contexts, 0, 1 << 20),
        depths=sizes("--depths", args.depths, grid.depths, 0, MAX_DEPTH),
    )
    most = max(shape.batch for shape in _shapes(TARGET, grid))
    depth = max(1, *grid.depths)
    tokens = max(grid.chunks[-1], most * (depth + 2))  # a quick run captures no graphs beyond these
    wide = replace(
        setup.options,
        depth=depth,
        max_draft_batch=most,
        max_target_batch=most,
        max_num_batched_tokens=tokens if args.quick else None,
    )
    context = start_forkserver()  # workers get their environment from it
    stages = [
        isolated(context, _measure, replace(setup, options=wide), stage, device, grid)
        for stage, device in enumerate(devices)
    ]
    rows, models = [row for stage in stages for row in stage.rows], describe(setup, devices)
    report.table(rows, f"Stages: {models}. Floors are at {stages[TARGET].machine}.")
    for name, stage in zip(STAGES, stages):
        errors = [abs(row["model_ms"] / row["ms"] - 1) for row in stage.rows]
        note = f"{name}: the fitted model is off by {statistics.median(errors):.0%} at the median"
        note += f" and {max(errors):.0%} at worst"
        print(f"\n{note}" + f"; {stage.left_out} shapes did not fit the pool" * bool(stage.left_out))
    targets = _targets([] if "cpu" in devices else rows)
    report.table(targets, report.TARGETS_TITLE)
    if args.out:
        machines = {name: stage.machine._asdict() for name, stage in zip(STAGES, stages)}
        settings = asdict(setup.options) | asdict(grid) | dict(machine=machines, targets=targets)
        report.save(args.out, "stages", settings, rows)
        profile = _profile(setup, devices, stages, message_s(context))
        report.write_json(args.out / "profile.json", profile.to_dict())
        _plots(args.out, rows, grid, ", random weights" * (setup.options.load_format == "dummy"))


def _shapes(stage: int, grid: Grid) -> list[Shape]:
    # A draft has no round at depth 0. One forward, the paper's figure 6a, takes its place.
    depths = sorted({max(depth, int(stage == DRAFT)) for depth in grid.depths})
    shapes = [Shape("round", b, c, d) for d, c, b in product(depths, grid.contexts, grid.batches)]
    for chunk in grid.chunks:
        shapes.append(Shape("prefill", -(-chunk // PROMPT), 0, int(stage == DRAFT), min(chunk, PROMPT)))
    if stage == DRAFT:  # after a proposal that stood whole, the draft is two tokens behind
        shapes += [Shape("catch-up", batch, grid.contexts[0], depths[-1], 2) for batch in grid.batches]
    return shapes


def _measure(setup: Setup, stage: int, device: str, grid: Grid) -> Measured:
    rig, asked = StageRig(setup, stage, device), _shapes(stage, grid)
    model, machine = rig.model, Machine(*measure_machine(rig.device, rig.dtype))
    room = (setup.options.device_kv_tokens or rig.kv_bytes // model.token_bytes) // BLOCK
    shapes = [s for s in asked if s.blocks(stage) <= room and s.length(stage) <= model.max_len]
    if not any(shape.kind == "round" for shape in shapes):
        raise ValueError(
            f"no {STAGES[stage]} round fits a pool of {max(room, 0) * BLOCK} tokens and a model of "
            f"{model.max_len}; lower --batches or --contexts, or raise --device-kv-tokens"
        )
    print(f"nebulasd: timing {len(shapes)} shapes of the {STAGES[stage]}", file=sys.stderr)
    pool, _ = rig.make_pool(max(shape.blocks(stage) for shape in shapes))
    seconds, active = _time(rig, pool, shapes, grid)
    overlap = _overlap(rig, pool, shapes, grid.passes) if device == "cpu" else 1.0
    works = [shape.workload(stage) for shape in shapes]
    cost = fit_cost(works, seconds, model.token_bytes, rig.link_rates(pool))
    floor = Floor(rig.decoder.config, model.itemsize, machine, rig.weight_bytes // model.parameters)
    rows = [
        dict(stage=STAGES[stage], **shape._asdict(), **_figures(s, shape.need(stage, floor)))
        | dict(model_ms=1e3 * cost.batch_s(work))
        | (dict(sm_active=active[shape]) if shape in active else {})
        for shape, work, s in zip(shapes, works, seconds)
    ]
    profile = StageProfile(cost, rig.weight_bytes, tuple((s.batch, a) for s, a in active.items()))
    memory = rig.weight_bytes + rig.kv_bytes
    return Measured(rows, len(asked) - len(shapes), machine, profile, memory, rig.workspace_bytes, overlap)


def _time(
    rig: StageRig, pool: torch.Tensor, shapes: list[Shape], grid: Grid
) -> tuple[list[float], dict[Shape, float]]:
    """Medians over whole passes, so that a slow spell spoils no shape entirely; then some SM activities."""
    step, tasks = rig.make_step(pool, graphs=not rig.setup.options.enforce_eager), []
    for shape in shapes:
        count, picks = shape.count_and_picks(rig.stage)
        tasks.append(
            partial(step, synthetic_run(rig.stage, shape.batch, count, shape.context, picks, len(pool) - 1))
        )
    sampled = "round", grid.contexts[0], _usual(shape.depth for shape in shapes if shape.kind == "round")
    with rig.stream.awaited():
        tasks[0]()  # the first call pays for lazy set-up
        times = [[timed(task) for task in tasks] for _ in range(grid.passes)]
        active = {
            shape: share
            for shape, task in zip(shapes, tasks)
            if (shape.kind, shape.context, shape.depth) == sampled and (share := rig.sm_active(task))
        }
    return [statistics.median(column) for column in zip(*times)], active


def _overlap(rig: StageRig, pool: torch.Tensor, shapes: list[Shape], passes: int) -> float:
    """How much faster two small rounds go side by side on half the cores each than one after the other."""
    shape = min(shapes, key=lambda s: (s.kind != "round", abs(s.batch - 4), abs(s.depth - 4), s.context))
    count, picks = shape.count_and_picks(rig.stage)
    batch = synthetic_run(rig.stage, shape.batch, count, shape.context, picks, len(pool) - 1)
    steps, half = [rig.make_step(pool, graphs=False) for _ in range(2)], max(1, usable_cores() // 2)
    with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(half,)) as lanes:
        ratios = [
            timed(lambda: [step(batch) for step in steps])
            / timed(lambda: list(lanes.map(lambda step: step(batch), steps)))
            for _ in range(2 * passes + 1)
        ]
    return max(1.0, statistics.median(ratios))


def _usual(depths: Iterable[int]) -> int:
    return min(depths, key=lambda depth: abs(depth - 4))


def _figures(seconds: float, need: Need) -> report.Row:
    return dict(
        ms=1e3 * seconds,
        floor_ms=1e3 * need.seconds,
        over_floor=seconds / need.seconds,
        weights_read_mib=need.weight_bytes / 2**20,
        kv_read_mib=need.kv_read_bytes / 2**20,
        written_mib=need.written_bytes / 2**20,
    )


def _profile(setup: Setup, devices: list[str], stages: list[Measured], latency_s: float) -> Profile:
    draft, target = stages
    machine = report.hardware()
    device = devices[TARGET]
    if device == "cpu":  # pools are sized apart from the weights there
        name, memory = f"{machine['cores']} cores", target.device_bytes + draft.profile.weight_bytes
    else:
        name, memory = machine["gpus"][int(device[5:])], target.device_bytes - draft.workspace_bytes
    limits = setup.batch_limits(TARGET, device)
    name = f"{name}: {describe(setup, devices)}"
    overlap = (draft.overlap + target.overlap) / 2
    return Profile(name, (draft.profile, target.profile), memory, *limits, latency_s, overlap=overlap)


def _targets(rows: list[report.Row]) -> list[report.Row]:
    ratios = {
        (row["stage"], row["batch"]): row["over_floor"]
        for row in rows
        if (row["kind"], row["depth"], row["context"]) == ("round", 4, 1024)
    }
    wanted = (
        ("verification", "target", 32, 1.3),
        ("draft round", "draft", 128, 1.35),
        ("draft round", "draft", 1, 3),
    )
    return [
        report.at_most(
            f"{what} over its floor: batch {n}, depth 4, context 1,024", ratios.get((stage, n)), bound
        )
        for what, stage, n, bound in wanted
    ]


def _plots(out: Path, rows: list[report.Row], grid: Grid, label: str) -> None:
    """The paper's figures 1a and 6 (time and SM activity over batch size) and 1b (memory traffic)."""
    rounds = [row for row in rows if row["kind"] == "round"]
    plot = partial(report.plot, out, x="batch", by="series", logx=True)

    def lines(chosen: list[report.Row], y: str, by: str, **series: str) -> list[report.Row]:
        return [
            {"batch": row["batch"], y: row[key], "series": f"{by} {row[by]}, {name}"}
            for name, key in series.items()
            for row in chosen
        ]

    for stage in STAGES:
        own = [row for row in rounds if row["stage"] == stage]
        depth = _usual(row["depth"] for row in own)
        deep = [
            row | dict(read=row["weights_read_mib"] + row["kv_read_mib"])
            for row in own
            if row["depth"] == depth
        ]
        short = [row for row in own if row["context"] == grid.contexts[0]]
        times, title = dict(measured="ms", floor="floor_ms"), f"{stage}, depth {depth}{label}"
        plot(f"stages-{stage}", lines(deep, "ms", "context", **times), y="ms", title=title)
        traffic = lines(deep, "MiB", "context", read="read", written="written_mib")
        plot(f"stages-{stage}-bytes", traffic, y="MiB", title=title)
        plot(f"stages-{stage}-sm", deep, y="sm_active", by=None, title=title)
        title = f"{stage}, context {grid.contexts[0]}{label}"
        plot(f"stages-{stage}-depth", lines(short, "ms", "depth", **times), y="ms", title=title)
