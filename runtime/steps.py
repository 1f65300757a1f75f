"""What a worker runs for each batch: a drafter's `propose`, or the verifier's `verify`."""

from collections.abc import Callable

import torch

from nebulasd.model.batch import BufferLimits, Output
from nebulasd.model.decoder import Decoder
from nebulasd.model.draft import Drafter, ModelDrafter, NgramDrafter
from nebulasd.model.verify import Verifier
from nebulasd.runtime.layout import Setup
from nebulasd.scheduler.messages import BLOCK, DRAFT, TARGET, Run

Step = Callable[[Run], Output]


def stage_limits(setup: Setup, stage: int, device: str, kv_tokens: int) -> BufferLimits:
    length = min(setup.stages[stage].max_len, kv_tokens // BLOCK * BLOCK)
    return BufferLimits(
        *setup.batch_limits(stage, device), length, setup.depth, not setup.options.enforce_eager
    )


def make_step(
    setup: Setup, stage: int, decoder: Decoder | None, pool: torch.Tensor, limits: BufferLimits
) -> Step:
    if stage == DRAFT:
        return make_drafter(setup, decoder, pool, limits).propose
    assert decoder is not None
    return Verifier(decoder, pool, limits, setup.synthetic_acceptance).verify


def make_drafter(setup: Setup, decoder: Decoder | None, pool: torch.Tensor, limits: BufferLimits) -> Drafter:
    """The proposer that `--draft` names. A draft worker knows nothing else of it."""
    if decoder is None:
        return NgramDrafter(pool)
    return ModelDrafter(decoder, pool, limits, setup.stages[TARGET].vocab)
