"""What a worker runs: a drafter's `propose`, the verifier's `verify`, or that and a head's draft."""

from collections.abc import Callable

import torch

from nebulasd.model.drafters.autoregressive import ModelDrafter
from nebulasd.model.drafters.base import Drafter
from nebulasd.model.drafters.heads.base import Head
from nebulasd.model.drafters.heads.runner import Drafted, HeadRunner
from nebulasd.model.drafters.parallel import ParallelDrafter
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.step.limits import BufferLimits
from nebulasd.model.step.verify import Verifier
from nebulasd.runtime.setup.layout import Setup
from nebulasd.runtime.setup.proposers import CheckedDrafter
from nebulasd.scheduler.messages import BLOCK, DRAFT, TARGET, Proposals, Run, Verified

Step = Callable[[Run], Proposals | Verified | Drafted]


def stage_limits(setup: Setup, stage: int, device: str, kv_tokens: int) -> BufferLimits:
    length = min(setup.stages[stage].max_len, kv_tokens // BLOCK * BLOCK)
    return BufferLimits(
        *setup.batch_limits(stage, device), length, setup.depth, not setup.options.enforce_eager
    )


def make_step(
    setup: Setup,
    stage: int,
    decoder: Decoder | None,
    pool: torch.Tensor,
    limits: BufferLimits,
    head: Head | None = None,
) -> Step:
    if stage == DRAFT:
        drafter = _drafter(setup, decoder)
        drafter.load(pool, limits)
        return drafter.propose
    if head:
        return HeadRunner(head, pool, limits, setup.synthetic_acceptance).step
    assert decoder is not None
    return Verifier(decoder, pool, limits, setup.synthetic_acceptance).verify


def _drafter(setup: Setup, decoder: Decoder | None) -> Drafter:
    target = setup.stages[TARGET]
    if decoder:
        return (ParallelDrafter if setup.stages[DRAFT].one_pass else ModelDrafter)(decoder, target.vocab)
    return CheckedDrafter(setup.options, target.config)
