"""Loads a stage's weights on one device, and builds each worker's step function from them."""

from typing import NamedTuple

import torch

from nebulasd.model.drafters.base import Drafter
from nebulasd.model.drafters.steps import Step, draft_step, tapped_step, target_step
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.loading import load_decoder
from nebulasd.model.network.shard import WHOLE, Shard
from nebulasd.model.step.acceptance import EXACT, Exact, Plugged, Synthetic
from nebulasd.model.step.limits import BufferLimits
from nebulasd.model.step.verify import Verifier
from nebulasd.ragged import BLOCK
from nebulasd.runtime.setup.layout import LARGE_FROM, Setup
from nebulasd.scheduler.messages import DRAFT, TARGET

# On a CPU, batch sizes up to these are taped at start-up. Speculation pays there only for a few requests,
# whose batches come in all of these sizes.
TAPED_AHEAD = {DRAFT: 10, TARGET: 20}


class Loaded(NamedTuple):
    target: Decoder | None
    drafter: Drafter | None = None


def load_stage(setup: Setup, stage: int, device: torch.device, shard: Shard = WHOLE) -> Loaded:
    model = setup.stages[stage]
    dtype = getattr(torch, model.dtype)
    target = drafter = None
    if stage == TARGET:
        with model.loading() as name:
            target = load_decoder(name, device, dtype, dummy=model.dummy, config=model.config, shard=shard)
    if spec := setup.drafter_on(stage, str(device)):
        drafter = spec.build(setup.stages[TARGET].config)
        drafter.load_weights(device, dtype, target)
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # workers read the weights on streams of their own
    return Loaded(target, drafter)


def stage_limits(setup: Setup, stage: int, device: str, kv_tokens: int) -> BufferLimits:
    length = min(setup.stages[stage].max_len, kv_tokens // BLOCK * BLOCK)
    drafter = setup.stages[stage].drafter
    runners_up = setup.tree_size > 0 and setup.options.grows_trees
    can_expand = bool(drafter and drafter.can_expand)
    large = setup.stages[stage].config.parameters > LARGE_FROM
    return BufferLimits(
        *setup.batch_limits(stage, device),
        length,
        setup.depth,
        not setup.options.enforce_eager,
        tree=setup.tree_size,
        runners_up=runners_up,
        expands=runners_up and can_expand and setup.options.tree_size != "auto",
        taped_ahead=TAPED_AHEAD[stage] if large and setup.depth else 0,
    )


def make_step(setup: Setup, loaded: Loaded, pool: torch.Tensor, limits: BufferLimits) -> Step:
    target, drafter = loaded
    if target is None:
        assert drafter is not None
        return draft_step(drafter, pool, limits)
    rule = _rule(setup)
    if drafter is None:
        return target_step(Verifier(target, pool, limits, rule))
    spec = setup.stages[TARGET].drafter
    assert spec is not None
    columns = pool.narrow(2, target.config.kv_width, spec.kv_width)
    return tapped_step(Verifier(target, pool, limits, rule, spec.taps), drafter, columns, limits)


def _rule(setup: Setup) -> Exact:
    if setup.synthetic_acceptance is not None:
        return Synthetic(setup.synthetic_acceptance)
    return Plugged(setup.options.verifier) if setup.options.custom_verifier else EXACT
