"""Times one stage for `bench stages`, and fits a cost model to its times."""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from nebulasd.bench.common import report
from nebulasd.bench.common.flags import with_states
from nebulasd.bench.common.roofline import LowerBound, Machine, Roofline, as_drafted
from nebulasd.bench.common.stage_rig import StageRig
from nebulasd.bench.common.timing import in_turns, measure_machine, timed
from nebulasd.bench.micro.fit import fit_cost
from nebulasd.bench.micro.stage_plots import usual_depth
from nebulasd.bench.micro.stage_shapes import Grid, Shape, shapes_of
from nebulasd.model.drafters.steps import Step
from nebulasd.ragged import BLOCK
from nebulasd.runtime.setup.layout import Setup
from nebulasd.runtime.setup.lookups import lookup_maker
from nebulasd.runtime.setup.machine import cpu_threads
from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import DRAFT, STAGES, TARGET
from nebulasd.scheduler.sim.profile import StageProfile


@dataclass(frozen=True)
class Measured:
    rows: list[report.Row]
    left_out: int
    machine: Machine
    profile: StageProfile
    device_bytes: int  # for weights, KV and recurrent states, if this stage were alone
    workspace_bytes: int
    overlap: float
    rounds: list[report.Row] = field(default_factory=list)  # for a draft head: see `whole_round`


def measure(setup: Setup, stage: int, device: str, grid: Grid) -> list[Measured]:
    """Time one stage. A target with a draft head gives two results, and the head's comes first."""
    rig = StageRig(setup, stage, device)
    asked = shapes_of(stage, grid)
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
    is_moe = has_shape and model.config.experts
    touched = dict(zip(shapes, rig.experts_touched(pool, runs))) if is_moe else {}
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
                whole_round(shape.context, shape.depth, 1e3 * seconds["round"], 1e3 * seconds["plain"])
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
        seconds[shape] = statistics.median(times[1:])  # the first call indexes the whole prompt
    works = [BatchShape(shape.batch, shape.batch, shape.batch * shape.context, 1) for shape in seconds]
    cost = fit_cost(works, [*seconds.values()], token_bytes=1, rates=rates, one_pass=True)
    rows = [
        _row(DRAFT, shape, s, None, cost.batch_s(work)) for (shape, s), work in zip(seconds.items(), works)
    ]
    return replace(target, rows=rows, profile=StageProfile(cost, 0), workspace_bytes=0)


def whole_round(context: int, depth: int, round_ms: float, plain_ms: float) -> report.Row:
    return dict(
        context=context, depth=depth, round_ms=round_ms, plain_ms=plain_ms, over_plain=round_ms / plain_ms
    )


def _overlap(rig: StageRig, pool: torch.Tensor, shapes: list[Shape], passes: int) -> float:
    """Return how much faster two small rounds run side by side, on half the cores each, than in sequence."""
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
