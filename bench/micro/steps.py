"""A CPU's steps for one request, each beside one read of its bytes. All take turns in one process."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch

from nebulasd.bench.common import report
from nebulasd.bench.common.flags import describe, resolve_pair, stage_roofline, with_quantization
from nebulasd.bench.common.isolated import isolated
from nebulasd.bench.common.report import Row, at_most
from nebulasd.bench.common.roofline import Machine
from nebulasd.bench.common.spread import LEAST_SAMPLES, resampled, with_intervals
from nebulasd.bench.common.streaming import reader
from nebulasd.bench.common.timing import Call, medians, timed_laps
from nebulasd.kernels.cpu.dots import BYTE_DOT
from nebulasd.model.checkpoint.quantization import LOAD_QUANTIZATIONS, Quantization
from nebulasd.model.drafters.steps import Step
from nebulasd.ragged import BLOCK
from nebulasd.runtime.fleet.forks import start_forkserver
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.layout import Setup
from nebulasd.runtime.setup.machine import cpu_threads
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.worker.calibrate import synthetic_run
from nebulasd.runtime.worker.steps import load_stage, make_step, stage_limits
from nebulasd.scheduler.messages import DRAFT, TARGET, Ragged, Recurrence, Run, Slots

CPU = torch.device("cpu")
SHORT, LONG = 32, 2000  # contexts
DRAFT_STEPS = 4
TREE = (-1, 0, 1, 2, -1, 0, 1, 2)  # each token's parent: a trunk of 4, and a leaf beside each of its tokens
STORED = "as stored"
LAYOUTS = {  # published quantization formats, which are timed on random weights
    "awq": Quantization(storage="awq", bits=4, symmetric=False, group=128),
    "gptq8": Quantization(storage="gptq", bits=8, group=128),
    "fp8": Quantization(storage="plain", bits=8, floating=True, group=128, block=128),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Options, only=("target", "draft", "load_format", "dtype", "threads"))
    help = "also time the target with these weights"
    parser.add_argument(
        "--weights", nargs="+", default=[], choices=[*LOAD_QUANTIZATIONS, *LAYOUTS], help=help
    )


def run(args: argparse.Namespace) -> None:
    setup, _ = resolve_pair(from_args(args, Options, target_devices="cpu", draft_devices="cpu"), heads=True)
    rows, targets = isolated(
        start_forkserver(), measure, setup, [*dict.fromkeys(args.weights)], 1 if args.quick else 25
    )
    random = [name for name in args.weights if name in LAYOUTS]
    title = describe(setup, ["cpu"])
    if random:
        title += f"; random weights in {', '.join(random)}"
    report.table(rows, title)
    report.table(targets, report.TARGETS_TITLE)
    report.save(args.out, "steps", asdict(setup.options) | dict(targets=targets), rows)


def _with_weights(setup: Setup, name: str) -> Setup:
    if name in LOAD_QUANTIZATIONS:
        return with_quantization(setup, name, "cpu")
    model = setup.stages[TARGET]
    model = replace(model, config=replace(model.config, quantization=LAYOUTS[name]), dummy=True)
    return replace(setup, stages=setup.stages | {TARGET: model})


def _steps(setup: Setup, stage: int, shapes: list[tuple[int, int]]) -> Iterator[tuple[Row, Call, int]]:
    """For each shape, yield its description, a step, and the bytes that one forward must read.

    A target that verifies trees also gets `TREE`, after a chain of as many tokens.
    """
    has_tree = stage == TARGET and setup.tree_size >= len(TREE)
    shapes = [*shapes, (1 + len(TREE), SHORT)] if has_tree else shapes
    model = setup.stages[stage]
    shapes = [(tokens, min(context, model.max_len - 2 * BLOCK)) for tokens, context in shapes]
    blocks = max(context for _, context in shapes) // BLOCK + 2
    pool = torch.randn(BLOCK, model.kv_width, dtype=getattr(torch, model.dtype)).repeat(blocks + 1, 1, 1)
    limits = stage_limits(setup, stage, "cpu", blocks * BLOCK)
    loaded = load_stage(setup, stage, CPU)
    step = make_step(setup, loaded._replace(drafter=None) if stage == TARGET else loaded, pool, limits)
    roofline = stage_roofline(setup, stage, "cpu", Machine(1, 1))  # only its bytes are used
    for tokens, context in shapes:
        batch = synthetic_run(stage, 1, tokens, context, DRAFT_STEPS if stage == DRAFT else tokens, blocks)
        if model.delta and stage == TARGET and 1 < tokens <= limits.records:
            # Replay as many records as a round does after a fully accepted proposal.
            recurrence = Recurrence(starts=batch.held - tokens + 1, finals=batch.held + 1)
            batch = replace(batch, recurrence=recurrence, slots=Slots(0 * batch.held))
        bound = roofline.forward(tokens, tokens, context, rows=1)
        size = int(bound.weight_bytes + bound.kv_read_bytes)
        yield dict(tokens=tokens, tree=False, context=context), partial(step, batch), size
    if has_tree:
        yield dict(tokens=tokens, tree=True, context=context), partial(step, _as_tree(step, batch)), size


def _as_tree(step: Step, chain: Run) -> Run:
    """Return the batch as a `TREE` whose first leaf is accepted, so that its KV has to be moved."""
    sampled = step(chain).verified.tokens.values[0]
    proposal = np.full(len(TREE), not sampled, np.int32)  # token 0 or 1, whichever differs from `sampled`
    proposal[TREE.index(-1, 1)] = sampled
    tokens = Ragged.of([[chain.tokens.values[0], *proposal]])
    return replace(chain, tokens=tokens, parents=np.array(TREE, np.int32))


def measure(setup: Setup, weights: list[str], laps: int) -> tuple[list[Row], list[Row]]:
    """Return a row for each step, and a row for each target that the steps meet or miss."""
    torch.set_num_threads(cpu_threads(setup.options.threads))
    recurrent = setup.stages[TARGET].delta is not None
    usual = [(1, SHORT), (4 if recurrent else 5, SHORT), (1, LONG)]
    models = {STORED: _steps(setup, TARGET, usual)}
    if DRAFT in setup.stages:
        models["draft"] = _steps(setup, DRAFT, usual[:1])
    models |= {name: _steps(_with_weights(setup, name), TARGET, usual) for name in weights}
    cases = [(name, *case) for name, steps in models.items() for case in steps]
    most = max(size for *_, size in cases)
    calls: dict[object, Call] = {index: case[2] for index, case in enumerate(cases)}
    times = timed_laps(calls | {"read": reader(most)}, laps)

    def rows_of(seconds: dict[object, float]) -> list[Row]:
        rows = []
        for index, (name, case, _, size) in enumerate(cases):
            ms = 1e3 * seconds[index] / (DRAFT_STEPS if name == "draft" else 1)
            read_ms = 1e3 * seconds["read"] * size / most
            rows.append(dict(weights=name) | case | dict(ms=ms, read_ms=read_ms, over_read=ms / read_ms))
        return rows

    rows = rows_of(medians(times))
    targets = list(judge(rows, recurrent))
    if laps >= LEAST_SAMPLES:
        targets = with_intervals(
            targets, lambda random: [*judge(rows_of(medians(resampled(times, random))), recurrent)]
        )
    return rows, targets


def judge(rows: list[Row], recurrent: bool = False) -> Iterator[Row]:
    by_weights: dict[str, list[Row]] = {}
    for row in rows:
        by_weights.setdefault(row["weights"], []).append(row)
    if draft := by_weights.pop("draft", None):
        yield at_most("a draft step over its read", draft[0]["over_read"], 1.5)
    for name, (plain, verify, long, *wide) in by_weights.items():
        bound = 1.8 if name == "int4" and "VNNI" not in BYTE_DOT.name else 1.25
        yield at_most(f"{name}: a plain step over a read", plain["over_read"], 1.25 if recurrent else 1.2)
        yield at_most(
            f"{name}: verifying {verify['tokens']} tokens over a plain step",
            verify["ms"] / plain["ms"],
            bound,
        )
        yield at_most(
            f"{name}: a plain step at a context of {long['context']} over a read", long["over_read"], 1.25
        )
        if wide:
            chain, tree = wide
            what = f"{name}: verifying a tree over a chain, of {tree['tokens']} tokens each"
            yield at_most(what, tree["ms"] / chain["ms"], 1.05)
