"""Made-up batches that warm a worker up and time it, so that nobody has to profile first."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from nebulasd.model.limits import BufferLimits
from nebulasd.runtime.movers import Mover
from nebulasd.runtime.steps import Step
from nebulasd.scheduler.cost import Cost
from nebulasd.scheduler.messages import BLOCK, DRAFT, MAX_LOGPROBS, SAMPLING, Extras, Ragged, Run

GPU_SIZES = (1, 8, 32, 64, 128, 256, 512, 1024, 2048)
# A CPU's product reads the weights once for every 6 rows under AVX2, and for every 14 under AVX-512.
CPU_SIZES = (1, 6, 7, 14, 15, 64)


def synthetic_run(stage: int, rows: int, count: int, held: int, picks: int, blocks: int) -> Run:
    """Greedy members of one shape. Where the first `blocks` of a pool are too few, they overlap.

    For a draft, `picks` is the depth.
    """
    each = -(-(held + count + picks) // BLOCK)
    sampling = np.zeros(rows, SAMPLING)
    sampling["top_p"] = sampling["repetition_penalty"] = 1
    sampling["score_from"] = -1
    full = partial(np.full, rows, dtype=np.int32)
    return Run(
        worker=0,
        batch=0,
        ids=full(-1),
        held=full(held),
        tokens=Ragged(full(count), np.arange(rows * count, dtype=np.int32) % 61),
        tables=Ragged(full(each), np.arange(rows * each, dtype=np.int32) % blocks),
        sampling=sampling,
        picks=full(0 if stage == DRAFT else picks),
        depth=full(picks if stage == DRAFT else 0),
    )


def warm_up(step: Step, stage: int, limits: BufferLimits, pool: torch.Tensor) -> None:
    """Run the longest and the widest batch, plain and with every feature.

    A request then never waits for a kernel to compile, and the allocator has seen its peak.
    """
    blocks = min(len(pool) - 1, 64)
    pool[:blocks] = 0
    picks = min(limits.depth + 1, limits.length // 2)
    shapes = [(min(limits.tokens, limits.length - 1), 1), (1, 1) if stage == DRAFT else (picks, picks)]
    for count, picks in shapes:
        run = synthetic_run(stage, min(limits.rows, limits.tokens // count), count, 0, picks, blocks)
        step(run)
        step(_with_every_feature(run))


def _with_every_feature(run: Run) -> Run:
    sampling, ones = run.sampling.copy(), np.ones_like(run.held)
    features = dict(temperature=1, top_k=50, top_p=0.9, repetition_penalty=1.1)
    for name, value in (features | dict(score_from=1, logprobs=MAX_LOGPROBS)).items():
        sampling[name] = value
    none = Ragged(0 * ones)
    extras = Extras(history=none, bias_ids=Ragged(ones, ones), bias=ones.astype(np.float32), banned=none)
    return replace(run, sampling=sampling, extras=extras)


def fastest(task: Callable[[], object], budget_s: float = 0.15, most: int = 4) -> float:
    times: list[float] = []
    while len(times) < most and sum(times) < budget_s:
        began = time.perf_counter()
        task()
        times.append(time.perf_counter() - began)
    return min(times)


def calibrate(
    step: Step, stage: int, limits: BufferLimits, pool: torch.Tensor, link_bytes_per_s: float
) -> Cost:
    blocks = min(len(pool) - 1, 2048 if pool.is_cuda else 64)
    pool[:blocks] = 0
    longest = min(limits.length, blocks * BLOCK) - 4
    steps = 2 if stage == DRAFT and pool.is_cuda and limits.depth > 1 else 1

    def forward_s(rows: int, count: int, held: int = 0) -> float:
        picks = steps if stage == DRAFT else min(count, limits.depth + 1, 3)
        run = synthetic_run(stage, rows, count, held, picks, blocks)
        return fastest(lambda: step(run), 0.15 if pool.is_cuda else 0.35) / steps

    forward_s(1, 1)  # first calls pay for lazy set-up
    tokens, seconds = [], []
    for size in GPU_SIZES if pool.is_cuda else CPU_SIZES:
        rows = min(size, limits.rows)
        count = 1 if stage == DRAFT else max(1, min(size // rows, longest))
        if rows * count <= limits.tokens and rows * count not in tokens:
            tokens.append(rows * count)
            seconds.append(forward_s(rows, count))
    if len(tokens) == 1:
        tokens, seconds = [1, 2], [seconds[0], seconds[0]]
    seconds = np.maximum.accumulate(seconds).tolist()

    rows, context = (
        min(32 if pool.is_cuda else 4, limits.rows),
        max(1, min(1024 if pool.is_cuda else 256, longest)),
    )
    context_s = max(0.0, forward_s(rows, 1, context - 1) - forward_s(rows, 1)) / (rows * context)
    chunk = max(1, min(limits.tokens, longest, 1024 if pool.is_cuda else 32))
    catch_up_s = max(0.0, forward_s(1, chunk) - seconds[0]) * steps / chunk if stage == DRAFT else 0.0
    token_bytes, rate = pool[0, 0].nbytes, link_bytes_per_s
    return Cost(tuple(tokens), tuple(seconds), context_s, catch_up_s, token_bytes, rate, rate)


def link_rate(fetch: Mover, pool: torch.Tensor, host_blocks: int) -> float:
    """Bytes per second. Only reading is timed: after a restart, the host store holds live KV."""
    blocks = max(
        1, min(len(pool) - 1, host_blocks, (32 << 20 if pool.is_cuda else 4 << 20) // pool[0].nbytes)
    )
    slots = np.arange(min(blocks, 64), dtype=np.int32) * BLOCK
    segments = np.stack([slots, slots, np.full_like(slots, BLOCK)], 1).ravel()
    fetch(segments)
    return len(slots) * pool[0].nbytes / fastest(lambda: fetch(segments))
