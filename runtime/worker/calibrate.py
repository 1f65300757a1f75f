"""Dummy batches that warm a worker up and time it, so that nobody has to profile first."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.drafters.spec import DrafterSpec
from nebulasd.model.drafters.steps import Step, StepResult
from nebulasd.model.step.limits import BufferLimits
from nebulasd.ragged import BLOCK, blocks_for
from nebulasd.runtime.worker.movers import Mover
from nebulasd.scheduler.cost import Cost
from nebulasd.scheduler.messages import DRAFT, MAX_LOGPROBS, SAMPLING, TARGET, Extras, Ragged, Run

GPU_SIZES = (1, 8, 32, 64, 128, 256, 512, 1024, 2048)
# In this range a forward goes from memory-bound to compute-bound. A matmul needs a second tile of rows from 6
# or 7 tokens on, depending on the CPU, and one request's largest tree under `auto` has 17.
CPU_SIZES = (1, 3, 5, 6, 7, 12, 17, 32)
# A sparse model's curve bends here, as more tokens first touch more experts and then share them.
SPARSE_SIZES = (2, 4, 16, 32)
MAX_LAPS = 4  # a lap times every size once
LAPS_S = 3.5  # no lap begins after this long
# The numbers of sequences at which a draft head is timed.
GPU_HEAD_ROWS = (1, 8, 32, 128, 512)
CPU_HEAD_ROWS = (1, 4, 16)

# Maps this rank's seconds to the slowest rank's. Ranks must agree on how many steps they time.
Slowest = Callable[[float], float]


def synthetic_run(
    stage: int,
    rows: int,
    count: int,
    num_computed: int,
    num_logits: int,
    blocks: int,
    then: int = 0,
    vocab: int = 1,
) -> Run:
    """Return a dummy batch of `rows` greedy sequences, each with `count` tokens drawn from `vocab`.

    The sequences use the first `blocks` of the KV pool, and share blocks if those are too few. For a draft,
    `num_logits` is the depth. For a target with a draft head, `then` is the head's depth.
    """
    blocks_per_sequence = blocks_for(num_computed + count + num_logits + then)
    sampling = np.zeros(rows, SAMPLING)
    sampling["top_p"] = sampling["repetition_penalty"] = 1
    sampling["score_from"] = -1
    full = partial(np.full, rows, dtype=np.int32)
    return Run(
        worker=0,
        batch=0,
        ids=full(-1),
        held=full(num_computed),
        tokens=Ragged(
            full(count), np.random.default_rng(0).integers(vocab, size=rows * count, dtype=np.int32)
        ),
        tables=Ragged(
            full(blocks_per_sequence), np.arange(rows * blocks_per_sequence, dtype=np.int32) % blocks
        ),
        sampling=sampling,
        picks=full(0 if stage == DRAFT else num_logits),
        depth=full(num_logits if stage == DRAFT else then),
    )


def warm_up(step: Step, stage: int, limits: BufferLimits, pool: torch.Tensor) -> None:
    """Run the longest and the widest batch, plain and with every feature.

    A request then never waits for a kernel to compile, and the allocator has seen its peak.
    """
    blocks = min(len(pool) - 1, 64)
    pool[:blocks] = 0
    num_logits = min(limits.depth + 1, limits.length // 2)
    shapes = [
        (min(limits.tokens, limits.length - 1), 1),
        (num_logits, num_logits),
        (1, num_logits if stage == DRAFT else 1),
    ]
    for count, num_logits in shapes:
        rows = min(limits.rows, limits.tokens // count)
        run = synthetic_run(
            stage, rows, count, 0, min(num_logits, limits.length - count + 1), blocks, limits.depth
        )
        step(run)
        step(_with_every_feature(run))


def _with_every_feature(run: Run) -> Run:
    sampling, ones = run.sampling.copy(), np.ones_like(run.held)
    features = dict(temperature=1, top_k=50, top_p=0.9, repetition_penalty=1.1)
    for name, value in (features | dict(score_from=1, logprobs=MAX_LOGPROBS)).items():
        sampling[name] = value
    none = Ragged(0 * ones)
    extras = Extras(history=none, bias_ids=Ragged(ones, 0 * ones), bias=ones.astype(np.float32), banned=none)
    return replace(run, sampling=sampling, extras=extras)


def fastest(
    task: Callable[[], object], budget_s: float = 0.15, most: int = 4, slowest: Slowest = float
) -> float:
    times: list[float] = []
    while len(times) < most and sum(times) < budget_s:
        began = time.perf_counter()
        task()
        times.append(slowest(time.perf_counter() - began))
    return min(times)


def _time_interleaved(tasks: Sequence[Callable[[], object]], slowest: Slowest) -> list[float]:
    """Return each task's best time. The tasks alternate, so that a slow spell cannot bend the curve."""
    laps: list[list[float]] = []
    while len(laps) < MAX_LAPS and sum(map(sum, laps)) < LAPS_S:
        laps.append([fastest(task, most=1, slowest=slowest) for task in tasks])
    return list(map(min, zip(*laps)))


def calibrate(
    step: Step,
    stage: int,
    limits: BufferLimits,
    pool: torch.Tensor,
    rate: float,
    one_pass: bool = False,
    slowest: Slowest = float,
    config: ModelConfig | None = None,
) -> Cost:
    """Time dummy batches for a first cost model, which the scheduler corrects as real batches run.

    `rate` is the speed of KV copies between the host store and the device, in bytes per second.
    """
    sizes: Sequence[int] = GPU_SIZES if pool.is_cuda else CPU_SIZES
    vocab = 1
    if config and config.experts:  # identical tokens would all be routed to the same experts
        sizes, vocab = sorted({*sizes, *SPARSE_SIZES}), config.vocab_size
    blocks, longest = _clear_blocks(limits, pool)
    stepwise = stage == DRAFT and not one_pass
    steps = 2 if stepwise and pool.is_cuda and limits.depth > 1 else 1

    def batch(shape: tuple[int, int, int]) -> Run:
        rows, count, num_computed = shape
        num_logits = steps if stepwise else min(count, limits.depth + 1, 3)
        fed = count if stepwise or stage != DRAFT else count - num_logits + 1  # PARD adds mask tokens
        return synthetic_run(stage, rows, fed, num_computed, num_logits, blocks, vocab=vocab)

    # For each total of tokens, the batch's shape: (sequences, tokens of each, computed tokens of each).
    curve: dict[int, tuple[int, int, int]] = {}
    for size in sizes:
        rows = min(size, limits.rows)
        count = 1 if stepwise else max(1, min(size // rows, longest))
        if rows * count <= limits.tokens:
            curve[rows * count] = rows, count, 0
    rows, context = _long_batch(limits, pool, longest)
    short, long = (rows, 1, 0), (rows, 1, context - 1)
    chunk = max(1, min(limits.tokens, longest, 1024 if pool.is_cuda else 32)) if stepwise else 1

    step(batch((1, 1, 0)))  # first calls pay for lazy set-up
    shapes = list(dict.fromkeys([*curve.values(), short, long, (1, chunk, 0)]))
    times = _time_interleaved([partial(step, batch(shape)) for shape in shapes], slowest)
    forward_s = {shape: seconds / steps for shape, seconds in zip(shapes, times)}
    tokens, seconds = _monotonic({size: forward_s[shape] for size, shape in curve.items()})
    context_s = max(0.0, forward_s[long] - forward_s[short]) / (rows * context)
    catch_up_s = max(0.0, forward_s[1, chunk, 0] - seconds[0]) * steps / chunk
    return Cost(tokens, seconds, context_s, catch_up_s, pool[0, 0].nbytes, rate, rate, one_pass)


def smallest_batch_s(step: Step, stage: int, pool: torch.Tensor) -> float:
    pool[:1] = 0
    return fastest(partial(step, synthetic_run(stage, 1, 1, 0, 1, 1)), budget_s=math.inf, most=2)


def calibrate_head(
    step: Step,
    head: DrafterSpec,
    limits: BufferLimits,
    pool: torch.Tensor,
    rate: float,
    slowest: Slowest = float,
) -> Cost:
    """Time what a draft head adds to a target's step. The curve gives one pass's time by sequences."""
    blocks, longest = _clear_blocks(limits, pool)
    passes = 1 if head.one_pass else min(limits.depth, 2)

    def pass_s(rows: int, num_computed: int = 0) -> float:
        run = synthetic_run(TARGET, rows, 1, num_computed, 1, blocks, passes)
        results: list[StepResult] = []
        fastest(lambda: results.append(step(run)), slowest=slowest)
        return min(result.drafting_s for result in results) / passes

    pass_s(1)  # first calls pay for lazy set-up
    head_rows = GPU_HEAD_ROWS if pool.is_cuda else CPU_HEAD_ROWS
    sizes = sorted({min(size, limits.rows, limits.tokens) for size in head_rows})
    tokens, seconds = _monotonic({rows: pass_s(rows) for rows in sizes})
    rows, context = _long_batch(limits, pool, longest)
    context_s = max(0.0, pass_s(rows, context - 1) - pass_s(rows)) / (rows * context)
    return Cost(tokens, seconds, context_s, 0.0, head.kv_width * pool.itemsize, rate, rate, head.one_pass)


def _clear_blocks(limits: BufferLimits, pool: torch.Tensor) -> tuple[int, int]:
    """Zero the blocks that timed batches use. Returns their number, and the longest sequence that fits."""
    blocks = min(len(pool) - 1, 2048 if pool.is_cuda else 64)
    pool[:blocks] = 0
    return blocks, min(limits.length, blocks * BLOCK) - 4


def _long_batch(limits: BufferLimits, pool: torch.Tensor, longest: int) -> tuple[int, int]:
    """Return the number of sequences and the context length at which reading KV is timed."""
    rows, context = (32, 1024) if pool.is_cuda else (4, 1024)
    return min(rows, limits.rows), max(1, min(context, longest))


def _monotonic(curve: dict[int, float]) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Return the curve's sizes and times, with at least two points and with times that never decrease."""
    if len(curve) == 1:
        curve = curve | {size + 1: seconds for size, seconds in curve.items()}
    return tuple(curve), tuple(np.maximum.accumulate(list(curve.values())).tolist())


def link_rate(fetch: Mover, pool: torch.Tensor, host_blocks: int) -> float:
    """Measure KV copies in bytes per second.

    Only fetches are timed, since after a restart the host store holds live KV.
    """
    blocks = max(
        1, min(len(pool) - 1, host_blocks, (32 << 20 if pool.is_cuda else 4 << 20) // pool[0].nbytes)
    )
    slots = np.arange(min(blocks, 64), dtype=np.int32) * BLOCK
    segments = np.stack([slots, slots, np.full_like(slots, BLOCK)], 1).ravel()
    fetch(segments)
    return len(slots) * pool[0].nbytes / fastest(lambda: fetch(segments))
