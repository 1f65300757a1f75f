"""Profiles that are estimated from the models' shapes and a card's data sheet, not measured.

A forward takes its roofline time (the longer of reading its weights and doing its arithmetic), plus a little
for each layer. The constants give 7.2 ms for a plain step of Qwen3-8B on an H100, where other engines publish
7.2 to 7.7.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from nebulasd.bench.common.flags import with_states
from nebulasd.bench.common.roofline import Machine, Roofline, as_drafted
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.source import Source
from nebulasd.model.drafters.spec import MTP, DrafterSpec, checkpoint_spec
from nebulasd.runtime.setup.layout import LARGE_PAIR
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.cost import Cost
from nebulasd.scheduler.messages import MAX_DEPTH
from nebulasd.scheduler.sim.profile import Profile, StageProfile


class Card(NamedTuple):
    name: str
    memory_gib: int
    tb_per_s: float
    tflops: float  # dense, in bfloat16 with float32 sums
    link_gb_per_s: float  # the PCIe bandwidth in one direction


CARDS = {
    "h100": Card("H100", 80, 3.35, 989, 64),
    "h100-pcie": Card("H100 PCIe", 80, 2.0, 756, 64),
    "h200": Card("H200", 141, 4.8, 989, 64),
    "b200": Card("B200", 180, 7.7, 2250, 64),
    "a100": Card("A100 80GB", 80, 2.039, 312, 32),
    "a100-40gb": Card("A100 40GB", 40, 1.555, 312, 32),
    "l40s": Card("L40S", 48, 0.864, 362, 32),
    "l4": Card("L4", 24, 0.3, 121, 32),
    "a10": Card("A10", 24, 0.6, 125, 32),
    "rtx-3090": Card("RTX 3090", 24, 0.936, 71, 32),
    "rtx-4090": Card("RTX 4090", 24, 1.008, 165, 32),
    "rtx-5090": Card("RTX 5090", 32, 1.792, 209, 64),
}
BANDWIDTH_SHARE, PEAK_SHARE, LINK_SHARE = 0.72, 0.57, 0.78  # what kernels reach of the data sheet
MEMORY_SHARE, WORKSPACE_BYTES = 0.87, 3 * 10**9  # the engine's 90% of what a driver leaves, less its buffers
LAYER_S = 25e-6
ITEMSIZE = 2


def find_card(name: str) -> Card:
    """Find a card by its key in CARDS or by the driver's name, such as `NVIDIA A100-SXM4-40GB`."""

    def plain(text: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|rtx|sxm\d?|hbm3e?|80gb|[\W_]", "", text.lower())

    if card := next((card for key, card in CARDS.items() if plain(key) == plain(name)), None):
        return card
    raise ValueError(f"--gpu {name!r} is none of {', '.join(CARDS)}; `bench stages` measures any other")


def estimate(target: str | None, draft: str | None, card: Card) -> Profile:
    """Estimate a profile from the models' config.json alone. With no target, use the default pair."""
    options = Options(target=target or LARGE_PAIR[1], load_format="dummy")
    config = options.target_config()
    if draft == MTP and not config.family.hybrid:
        raise ValueError(f"--draft mtp needs a Qwen3.5 or Qwen3-Next target, and {options.target} is neither")
    draft = draft or (MTP if config.family.hybrid else "none" if target else LARGE_PAIR[0])
    options = replace(options, draft=draft)
    if options.draft_is_class or options.draft_is_lookup:
        raise ValueError(
            f"--draft must be a checkpoint or `none` here, since {draft} has no shape to estimate from; "
            "measure it with `bench stages --out DIR`, and give --profile DIR/profile.json"
        )
    drafter = None
    if options.has_drafter:
        drafter = checkpoint_spec(Source(model=draft, dummy=True), config)
        drafter = drafter.with_vocabulary(options.draft_vocab_size)
    return _profile(f"{options.target} with {draft if drafter else 'no draft'}", config, drafter, card)


def _profile(models: str, target: ModelConfig, drafter: DrafterSpec | None, card: Card) -> Profile:
    cost = _cost(target, card)
    draft = StageProfile(cost, 0)
    if drafter:
        assert drafter.shape
        draft_cost = _cost(as_drafted(drafter.shape, drafter), card, drafter.block or 1)
        draft_cost = replace(draft_cost, token_bytes=drafter.kv_width * ITEMSIZE, one_pass=drafter.one_pass)
        draft = with_states(StageProfile(draft_cost, drafter.weight_bytes(ITEMSIZE)), drafter.shape)
        if drafter.taps:  # each forward of the target also maps its states to the drafter's KV
            maps = drafter.shape.hidden * (len(drafter.taps) * target.hidden + drafter.shape.kv_width)
            slower = 1 + maps / target.parameters
            seconds = tuple(slower * each for each in cost.seconds)
            cost = replace(cost, seconds=seconds, token_bytes=cost.token_bytes + draft_cost.token_bytes)
    return Profile(
        name=f"{card.name}, estimated: {models}",
        stages=(draft, with_states(StageProfile(cost, target.weight_bytes(ITEMSIZE)), target)),
        device_bytes=int(MEMORY_SHARE * card.memory_gib * 2**30) - WORKSPACE_BYTES,
        max_rows=512,
        max_tokens=2048,
        latency_s=1e-4,
        settings={} if drafter else dict(depth=0, draft_workers=0),
        head=bool(drafter and drafter.taps),
        max_depth=drafter.max_depth if drafter else MAX_DEPTH,
    )


def _cost(config: ModelConfig, card: Card, width: int = 1) -> Cost:
    """Estimate the cost of a model that runs `width` rows for each token, as a block drafter does."""
    machine = Machine(BANDWIDTH_SHARE * card.tb_per_s * 1e12, PEAK_SHARE * card.tflops * 1e12)
    roofline = Roofline(config, ITEMSIZE, machine)
    knee = max(1, round(machine.flops_per_s / machine.bytes_per_s / width))
    tokens = tuple(sorted({knee, *(2**power for power in range(14))}))
    many = tokens[-1]
    return Cost(
        tokens=tokens,
        seconds=tuple(
            config.layers * LAYER_S + roofline.forward(n * width, n * width, 0).seconds for n in tokens
        ),
        context_s=config.kv_width * ITEMSIZE / machine.bytes_per_s,
        catch_up_s=roofline.forward(many, 0, 0).seconds / many,
        token_bytes=config.kv_width * ITEMSIZE,
        fetch_bytes_per_s=LINK_SHARE * card.link_gb_per_s * 1e9,
        write_bytes_per_s=LINK_SHARE * card.link_gb_per_s * 1e9,
        sequence_s=2 * config.delta.state_bytes() / machine.bytes_per_s if config.delta else 0.0,
    )


NAMED = {  # Qwen3-8B on an H100: the drafter, and the longest proposal that it was trained for
    "h100": (LARGE_PAIR[0], MAX_DEPTH),
    "h100-pard": ("amd/PARD-Qwen3-0.6B", 8),
    "h100-eagle3": ("AngelSlim/Qwen3-8B_eagle3", MAX_DEPTH),
    "h100-dflash": ("deepseek-ai/dspark_qwen3_8b_block7", 7),
}


def named_profile(name: str) -> Profile:
    draft, depth = NAMED[name]
    return replace(estimate(None, draft, CARDS["h100"]), max_depth=depth)
