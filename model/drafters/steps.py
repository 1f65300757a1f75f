"""The function that a worker runs on each batch: drafting, verifying, or verifying and then drafting."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from nebulasd.model.drafters.base import Drafter, DraftRun
from nebulasd.model.step.limits import BufferLimits
from nebulasd.model.step.runner import Runner
from nebulasd.model.step.slots import RequestSlots
from nebulasd.model.step.verify import Verifier
from nebulasd.scheduler.messages import NO_PROPOSALS, NO_VERIFIED, Proposals, Run, Verified


class StepResult(NamedTuple):
    verified: Verified = NO_VERIFIED
    proposals: Proposals = NO_PROPOSALS
    drafting_s: float = 0.0  # the part of a target's step that its drafter took


Step = Callable[[Run], StepResult]


@dataclass(frozen=True)
class TappedLimits(BufferLimits):
    """Limits for a drafter with taps, and the target's runner, whose buffers the drafter's graphs read."""

    target: Runner


def draft_step(drafter: Drafter, pool: Tensor, limits: BufferLimits) -> Step:
    worker_drafter = copy.copy(drafter)
    worker_drafter.load(pool, limits)
    slots = RequestSlots()
    return lambda run: StepResult(proposals=worker_drafter.propose(DraftRun.of(run, slots.open(run))))


def target_step(verifier: Verifier) -> Step:
    return lambda run: StepResult(verifier.verify(run))


def tapped_step(verifier: Verifier, drafter: Drafter, columns: Tensor, limits: BufferLimits) -> Step:
    """Return the step of a target whose drafter reads its hidden states.

    The drafter is called while the device is still verifying, so that the two need only one wait. `columns`
    is the drafter's part of the target's KV pool.
    """
    worker_drafter = copy.copy(drafter)
    worker_drafter.load(columns, TappedLimits(**vars(limits), target=verifier.runner))
    watch = Stopwatch(columns.device)

    def step(run: Run) -> StepResult:
        slots = verifier.slots.open(run)
        run, launched = verifier.launch(run, slots)
        finish = cache(launched)
        states = verifier.runner.features[: len(run.tokens.values)]
        watch.start()
        proposals = worker_drafter.propose(
            DraftRun.of(run, slots, states=states, verified=lambda: finish().tokens)
        )
        seconds = watch.stop() if run.depth.any() else 0.0
        return StepResult(finish(), proposals, seconds)

    return step


class Stopwatch:
    """Times the work that is queued on a device from `start` on. Only `stop` waits."""

    def __init__(self, device: torch.device) -> None:
        num_events = 2 if device.type == "cuda" else 0
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(num_events)]
        self._began = 0.0

    def start(self) -> None:
        self._began = time.perf_counter()
        if self._events:
            self._events[0].record()

    def stop(self) -> float:
        if not self._events:
            return time.perf_counter() - self._began
        self._events[1].record()
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1e3
