"""Draft and verification times over batch size, context and depth, beside their rooflines.

A draft head is timed inside its target's step, and listed as the draft. So is a lookup, for which a target
waits too. A user's class and a lookup have no roofline.
With --out the command also writes profile.json, which `simulate` and `plan` read.
"""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from nebulasd.bench.common import report
from nebulasd.bench.common.flags import MODEL_FLAGS, describe, resolve, sizes, with_states
from nebulasd.bench.common.isolated import isolated
from nebulasd.bench.common.roofline import LowerBound, Machine, Roofline, as_drafted
from nebulasd.bench.common.stage_rig import StageRig
from nebulasd.bench.common.timing import in_turns, measure_machine, timed
from nebulasd.bench.micro.fit import fit_cost
from nebulasd.bench.micro.ping import message_s
from nebulasd.bench.micro.stage_plots import plot_stages, usual_depth
from nebulasd.model.drafters.steps import Step
from nebulasd.ragged import BLOCK
from nebulasd.runtime.fleet.forks import start_forkserver
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.layout import Setup
from nebulasd.runtime.setup.lookups import lookup_maker
from nebulasd.runtime.setup.machine import cpu_threads
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.worker.calibrate import synthetic_run
from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import DRAFT, MAX_DEPTH, STAGES, TARGET, Run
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
    """A batch of identical requests, each with `context` computed tokens and `intake` new ones.

    The field names are columns of the stored results.
    """

    kind: str
    batch: int
    context: int
    depth: int
    intake: int = 1

    def tokens_and_logits(self, stage: int) -> tuple[int, int]:
        """Return how many tokens each request runs, and how many it samples."""
        return (self.intake, self.depth) if stage == DRAFT else (self.intake + self.depth, self.depth + 1)

    def length(self, stage: int) -> int:
        return self.context + sum(self.tokens_and_logits(stage))

    def blocks(self, stage: int) -> int:
        return self.batch * -(-self.length(stage) // BLOCK)

    def run(self, rig: StageRig, blocks: int, then: int = 0) -> Run:
        count, num_logits = self.tokens_and_logits(rig.stage)
        vocab = rig.model.config.vocab_size
        return synthetic_run(rig.stage, self.batch, count, self.context, num_logits, blocks, then, vocab)

    def workload(self, stage: int) -> BatchShape:
        tokens = self.batch * self.tokens_and_logits(stage)[0]
        steps = self.depth if stage == DRAFT else 0
        return BatchShape(self.batch, tokens, self.batch * self.context, steps)

    def lower_bound(self, stage: int, roofline: Roofline) -> LowerBound:
        if stage == DRAFT and roofline.config.pard_token is not None:
            tokens = self.batch * (self.intake + self.depth - 1)
            return roofline.forward(tokens, self.batch * self.depth, self.batch * self.context, self.batch)
        if stage == DRAFT:
            return roofline.draft_round(self.batch, self.intake, self.context, self.depth)
        count, num_logits = self.tokens_and_logits(stage)
        return roofline.forward(
            self.batch * count, self.batch * num_logits, self.batch * self.context, self.batch
        )


@dataclass(frozen=True)
class Measured:
    rows: list[report.Row]
    left_out: int
    machine: Machine
    profile: StageProfile
    device_bytes: int  # for weights, KV and recurrent states, if this stage were alone
    workspace_bytes: int
    overlap: float
    rounds: list[report.Row] = field(default_factory=list)  # for a draft head: see `_whole_round`


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, what in dict(batches="requests", contexts="computed tokens", depths="tokens proposed").items():
        gpu, cpu = (",".join(map(str, getattr(grid, name))) for grid in (GPU, CPU))
        parser.add_argument(f"--{name}", metavar="N,N", help=f"{what} (default: {gpu}; on a CPU {cpu})")
    add_flags(
        parser, Options, "models", only=(*MODEL_FLAGS, "draft_config", "device_kv_tokens", "enforce_eager")
    )


def run(args: argparse.Namespace) -> None:
    setup, placed = resolve(from_args(args, Options))
    if setup.options.draft == "none":
        raise ValueError("--draft must name a model, a head, a lookup or a class here, not 'none'")
    devices = [(names or placed[TARGET])[0] for names in placed]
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
        measured
        for stage in sorted(setup.stages)
        for measured in isolated(context, _measure, replace(setup, options=wide), stage, devices[stage], grid)
    ]
    rows = [row for stage in stages for row in stage.rows]
    models = describe(setup, devices)
    report.table(rows, f"Stages: {models}. Rooflines are at {stages[TARGET].machine}.")
    for name, stage in zip(STAGES, stages):
        errors = [abs(row["model_ms"] / row["ms"] - 1) for row in stage.rows]
        note = f"{name}: the fitted model is off by {statistics.median(errors):.0%} at the median"
        note += f" and {max(errors):.0%} at worst"
        if stage.left_out:
            note += f"; {stage.left_out} shapes did not fit the KV pool"
        print(f"\n{note}")
    rounds = stages[DRAFT].rounds or _whole_rounds(rows)
    report.table(rounds, "A whole round of one request beside a plain step, without the engine's messages.")
    targets = _targets([] if "cpu" in devices else rows, head=DRAFT not in setup.stages)
    if setup.drafter and setup.drafter.one_pass:
        targets.append(_one_pass_target([] if "cpu" in devices else rounds))
    report.table(targets, report.TARGETS_TITLE)
    if args.out:
        machines = {name: stage.machine._asdict() for name, stage in zip(STAGES, stages)}
        settings = (
            asdict(setup.options) | asdict(grid) | dict(machine=machines, rounds=rounds, targets=targets)
        )
        report.save(args.out, "stages", settings, rows)
        profile = _profile(setup, devices, stages, message_s(context))
        report.write_json(args.out / "profile.json", profile.to_dict())
        label = ", random weights" if setup.options.load_format == "dummy" else ""
        plot_stages(args.out, rows, grid.contexts[0], label)


def _shapes(stage: int, grid: Grid) -> list[Shape]:
    # A draft has no round at depth 0. One forward, the paper's figure 6a, takes its place.
    least_depth = 1 if stage == DRAFT else 0
    depths = sorted({max(depth, least_depth) for depth in grid.depths})
    shapes = [Shape("round", b, c, d) for d, c, b in product(depths, grid.contexts, grid.batches)]
    for chunk in grid.chunks:
        shapes.append(Shape("prefill", -(-chunk // PROMPT), 0, least_depth, min(chunk, PROMPT)))
    if stage == DRAFT:  # after a proposal that was accepted whole, the draft is two tokens behind
        shapes += [Shape("catch-up", batch, grid.contexts[0], depths[-1], 2) for batch in grid.batches]
    return shapes


def _measure(setup: Setup, stage: int, device: str, grid: Grid) -> list[Measured]:
    """Time one stage. A target with a draft head gives two results, and the head's comes first."""
    rig = StageRig(setup, stage, device)
    asked = _shapes(stage, grid)
    model = rig.model
    machine = Machine(*measure_machine(rig.device, rig.dtype))
    room = (setup.options.device_kv_tokens or rig.kv_bytes // model.token_bytes) // BLOCK
    shapes = [s for s in asked if s.blocks(stage) <= room and s.length(stage) <= model.max_len]
    if not any(shape.kind == "round" for shape in shapes):
        raise ValueError(
            f"no {STAGES[stage]} round fits a KV pool of {max(room, 0) * BLOCK} tokens and a model of "
            f"{model.max_len}; lower --batches or --contexts, or raise --device-kv-tokens"
        )
    print(f"nebulasd: timing {len(shapes)} shapes of the {STAGES[stage]}", file=sys.stderr)
    pool, _ = rig.make_pool(max(shape.blocks(stage) for shape in shapes))
    step = rig.make_step(pool, graphs=not setup.options.enforce_eager)
    seconds, active = _time(rig, step, len(pool) - 1, shapes, grid)
    head = _time_head(rig, step, pool, shapes, grid.passes) if rig.head else None
    overlap = _overlap(rig, pool, shapes, grid.passes) if device == "cpu" else 1.0
    runs = (shape.run(rig, len(pool) - 1) for shape in shapes)
    has_shape = stage == TARGET or not setup.options.draft_is_class
    is_sparse = has_shape and model.config.experts
    touched = dict(zip(shapes, rig.experts_touched(pool, runs))) if is_sparse else {}
    works = [shape.workload(stage) for shape in shapes]
    rates = rig.link_rates(pool)
    itemsize = setup.weight_itemsize(stage, device)
    cost = fit_cost(works, seconds, model.token_bytes, rates, rig.one_pass, recurrent=bool(model.delta))
    config = model.config
    if has_shape:
        config = as_drafted(rig.decoder.config, None if rig.head else model.drafter)
    roofline = Roofline(config, model.itemsize, machine, itemsize, on_cpu=not rig.on_gpu)
    rows = [
        _row(
            stage,
            shape,
            s,
            shape.lower_bound(stage, replace(roofline, touched=touched.get(shape))) if has_shape else None,
            cost.batch_s(work),
        )
        | (dict(experts_read=touched[shape]) if touched else {})
        | (dict(sm_active=active[shape]) if shape in active else {})
        for shape, work, s in zip(shapes, works, seconds)
    ]
    activity = tuple((shape.batch, share) for shape, share in active.items())
    profile = StageProfile(cost, rig.weight_bytes, activity)
    if has_shape:
        profile = with_states(StageProfile(cost, model.config.weight_bytes(itemsize), activity), config)
    memory = rig.weight_bytes + rig.kv_bytes + rig.state_bytes
    measured = Measured(
        rows, len(asked) - len(shapes), machine, profile, memory, rig.workspace_bytes, overlap
    )
    if setup.options.draft_is_lookup:
        return [_measured_lookup(setup, shapes, grid.passes, measured, rates), measured]
    return [_measured_head(rig, *head, measured, roofline, rates), measured] if head else [measured]


def _time(
    rig: StageRig, step: Step, blocks: int, shapes: list[Shape], grid: Grid
) -> tuple[list[float], dict[Shape, float]]:
    """Return each shape's median time, and the SM activity of some shapes.

    Each pass times every shape once, so that a slow spell spoils no shape entirely.
    """
    tasks = [partial(step, shape.run(rig, blocks)) for shape in shapes]
    sampled = "round", grid.contexts[0], usual_depth(shape.depth for shape in shapes if shape.kind == "round")
    with rig.stream.awaited():
        tasks[0]()  # the first call pays for lazy set-up
        times = [[timed(task) for task in tasks] for _ in range(grid.passes)]
        active = {
            shape: share
            for shape, task in zip(shapes, tasks)
            if (shape.kind, shape.context, shape.depth) == sampled and (share := rig.sm_active(task))
        }
    return [statistics.median(column) for column in zip(*times)], active


def _time_head(
    rig: StageRig, step: Step, pool: torch.Tensor, shapes: list[Shape], passes: int
) -> tuple[dict[Shape, float], list[report.Row]]:
    """Return the draft head's time after each verification, and rows that compare whole rounds.

    A whole round of one request is timed in turns with a plain step of a target without the head.
    """
    rounds = {shape._replace(depth=max(shape.depth, 1)): None for shape in shapes if shape.kind == "round"}
    runs = {shape: shape.run(rig, len(pool) - 1, then=shape.depth) for shape in rounds}
    plain = rig.make_step(pool, graphs=not rig.setup.options.enforce_eager, plain=True)
    whole = []
    with rig.stream.awaited():
        times = [[step(run).drafting_s for run in runs.values()] for _ in range(passes)]
        for shape in (shape for shape in runs if shape.batch == 1):
            plain_run = shape._replace(depth=0).run(rig, len(pool) - 1)
            seconds = in_turns(
                dict(round=partial(step, runs[shape]), plain=partial(plain, plain_run)), passes
            )
            whole.append(
                _whole_round(shape.context, shape.depth, 1e3 * seconds["round"], 1e3 * seconds["plain"])
            )
    return dict(zip(runs, map(statistics.median, zip(*times)))), whole


def _measured_head(
    rig: StageRig,
    seconds: dict[Shape, float],
    rounds: list[report.Row],
    target: Measured,
    roofline: Roofline,
    rates: list[float],
) -> Measured:
    """Fit and report the draft head's times, as if it were the draft stage.

    Its cost is a function of the number of requests. A one-pass head takes as long at every depth.
    """
    head = rig.head
    assert head
    width = head.block
    if head.shape:
        roofline = replace(roofline, config=as_drafted(head.shape, head))
    works = [
        BatchShape(s.batch, s.batch, s.batch * s.context, 1 if head.one_pass else s.depth) for s in seconds
    ]
    cost = fit_cost(works, [*seconds.values()], head.kv_width * roofline.itemsize, rates, head.one_pass)
    rows = []
    for (shape, s), work in zip(seconds.items(), works):
        bound = shape.lower_bound(DRAFT, roofline)
        if head.one_pass:
            num_logits = shape.batch * min(width, shape.depth)
            bound = roofline.forward(shape.batch * width, num_logits, work.context, shape.batch)
        rows.append(_row(DRAFT, shape, s, bound if head.shape else None, cost.batch_s(work)))
    target_bytes = (
        target.profile.weight_bytes if head.shape else rig.setup.weight_bytes(TARGET, str(rig.device))
    )
    profile = StageProfile(cost, rig.weight_bytes - target_bytes)
    return replace(target, rows=rows, profile=profile, workspace_bytes=0, rounds=rounds)


def _measured_lookup(
    setup: Setup, shapes: list[Shape], passes: int, target: Measured, rates: list[float]
) -> Measured:
    """Time a lookup on random texts, and fit it as a one-pass head with no weights."""
    vocab = setup.stages[TARGET].vocab
    make_lookup = lookup_maker(setup.options, vocab)
    assert make_lookup
    seconds = {}
    for shape in (shape._replace(depth=max(shape.depth, 1)) for shape in shapes if shape.kind == "round"):
        lookup = make_lookup()
        ids = np.arange(shape.batch, dtype=np.int32)
        depths = np.full_like(ids, shape.depth)
        texts = np.random.default_rng(0).integers(
            vocab, size=(shape.batch, shape.context + passes + 1), dtype=np.int32
        )
        times = [
            timed(partial(lookup.propose, ids, list(texts[:, :length]), depths))
            for length in range(shape.context + 1, texts.shape[1] + 1)
        ]
        seconds[shape] = statistics.median(times[1:])  # the first call reads the whole prompt
    works = [BatchShape(shape.batch, shape.batch, shape.batch * shape.context, 1) for shape in seconds]
    cost = fit_cost(works, [*seconds.values()], token_bytes=1, rates=rates, one_pass=True)
    rows = [
        _row(DRAFT, shape, s, None, cost.batch_s(work)) for (shape, s), work in zip(seconds.items(), works)
    ]
    return replace(target, rows=rows, profile=StageProfile(cost, 0), workspace_bytes=0)


def _whole_rounds(rows: list[report.Row]) -> list[report.Row]:
    """Compare one request's rounds with plain steps. A round is the draft's time plus the target's."""
    ms = {
        (r["stage"], r["context"], r["depth"]): r["ms"]
        for r in rows
        if (r["kind"], r["batch"]) == ("round", 1)
    }
    return [
        _whole_round(context, depth, drafting + ms["target", context, depth], ms["target", context, 0])
        for (stage, context, depth), drafting in ms.items()
        if stage == "draft" and {("target", context, depth), ("target", context, 0)} <= ms.keys()
    ]


def _whole_round(context: int, depth: int, round_ms: float, plain_ms: float) -> report.Row:
    return dict(
        context=context, depth=depth, round_ms=round_ms, plain_ms=plain_ms, over_plain=round_ms / plain_ms
    )


def _overlap(rig: StageRig, pool: torch.Tensor, shapes: list[Shape], passes: int) -> float:
    """Return the speed-up of two small rounds run side by side, on half the cores each, over in sequence."""
    shape = min(shapes, key=lambda s: (s.kind != "round", abs(s.batch - 4), abs(s.depth - 4), s.context))
    batch = shape.run(rig, len(pool) - 1)
    steps = [rig.make_step(pool, graphs=False) for _ in range(2)]
    half = max(1, cpu_threads(rig.setup.options.threads) // 2)
    with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(half,)) as threads:
        ratios = [
            timed(lambda: [step(batch) for step in steps])
            / timed(lambda: list(threads.map(lambda step: step(batch), steps)))
            for _ in range(2 * passes + 1)
        ]
    return max(1.0, statistics.median(ratios))


def _row(stage: int, shape: Shape, seconds: float, bound: LowerBound | None, model_s: float) -> report.Row:
    return dict(
        stage=STAGES[stage],
        **shape._asdict(),
        ms=1e3 * seconds,
        floor_ms=bound and 1e3 * bound.seconds,
        over_floor=bound and seconds / bound.seconds,
        weights_read_mib=bound and bound.weight_bytes / 2**20,
        kv_read_mib=bound and bound.kv_read_bytes / 2**20,
        written_mib=bound and bound.written_bytes / 2**20,
        model_ms=1e3 * model_s,
    )


def _profile(setup: Setup, devices: list[str], stages: list[Measured], latency_s: float) -> Profile:
    draft, target = stages
    machine = report.hardware()
    device = devices[TARGET]
    drafter = setup.drafter
    head = DRAFT not in setup.stages
    if device == "cpu":
        name = f"{machine['cores']} cores"
        memory = target.device_bytes
        if not head:  # a CPU's KV pools do not shrink to make room for the draft's weights
            memory += draft.profile.weight_bytes
    else:
        name = machine["gpus"][int(device.removeprefix("cuda:"))]
        memory = target.device_bytes - draft.workspace_bytes
    limits = setup.batch_limits(TARGET, device)
    name = f"{name}: {describe(setup, devices)}"
    overlap = (draft.overlap + target.overlap) / 2
    return Profile(
        name,
        (draft.profile, target.profile),
        memory,
        *limits,
        latency_s,
        overlap=overlap,
        head=head,
        stops_early=devices[DRAFT] == "cpu" and bool(drafter and drafter.stops_early and not head),
        max_depth=drafter.max_depth if drafter else MAX_DEPTH,
    )


def _one_pass_target(rounds: list[report.Row]) -> report.Row:
    ratios = {(row["depth"], row["context"]): row["over_plain"] for row in rounds}
    what = "round with a one-pass drafter over a plain step: batch 1, depth 7, context 1,024"
    return report.at_most(what, ratios.get((7, 1024)), 1.35)


def _targets(rows: list[report.Row], head: bool) -> list[report.Row]:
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
        for what, stage, n, bound in (wanted[:1] if head else wanted)
    ]
