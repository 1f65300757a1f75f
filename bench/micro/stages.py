"""Draft and verification times over batch size, context and depth, beside their rooflines.

A draft head is timed inside its target's step, and listed as the draft. A lookup is timed alone, and is also
listed as the draft, since a target waits for it too. A user's class and a lookup have no roofline.
With --out the command also writes profile.json, which `simulate` and `plan` read.
"""

import argparse
import statistics
from dataclasses import asdict, replace

from nebulasd.bench.common import report
from nebulasd.bench.common.flags import MODEL_FLAGS, describe, resolve, sizes
from nebulasd.bench.common.isolated import isolated
from nebulasd.bench.micro.ping import message_s
from nebulasd.bench.micro.stage_plots import plot_stages
from nebulasd.bench.micro.stage_shapes import CPU, GPU, QUICK, shapes_of
from nebulasd.bench.micro.stage_times import Measured, measure, whole_round
from nebulasd.runtime.fleet.forks import start_forkserver
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.layout import Setup
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import DRAFT, MAX_DEPTH, STAGES, TARGET
from nebulasd.scheduler.sim.profile import Profile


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
    most = max(shape.batch for shape in shapes_of(TARGET, grid))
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
        for measured in isolated(context, measure, replace(setup, options=wide), stage, devices[stage], grid)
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


def _whole_rounds(rows: list[report.Row]) -> list[report.Row]:
    """Compare one request's rounds with plain steps. A round is the draft's time plus the target's."""
    ms = {
        (r["stage"], r["context"], r["depth"]): r["ms"]
        for r in rows
        if (r["kind"], r["batch"]) == ("round", 1)
    }
    return [
        whole_round(context, depth, drafting + ms["target", context, depth], ms["target", context, 0])
        for (stage, context, depth), drafting in ms.items()
        if stage == "draft" and {("target", context, depth), ("target", context, 0)} <= ms.keys()
    ]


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
