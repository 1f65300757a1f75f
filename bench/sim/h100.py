"""Estimated profiles of Qwen3-8B and its drafters on an H100, in bfloat16. No GPU has timed them.

A forward reads its weights or does its arithmetic, whichever takes longer, and pays a little for each layer.
The three constants give 7.2 ms for a plain step, where other engines publish 7.2 to 7.7.
"""

from dataclasses import replace
from typing import Any

from nebulasd.scheduler.cost import Cost
from nebulasd.scheduler.messages import MAX_DEPTH
from nebulasd.scheduler.sim.profile import Profile, StageProfile

BYTES_PER_S = 0.8 * 3.0e12
FLOPS_PER_S = 0.7 * 800e12
LAYER_S = 25e-6
LINK_BYTES_PER_S = 50e9
KV_BYTES = 4096  # of one token in one layer

# In parameters: the output table and a layer of Qwen3-8B, the same of 0.6B, and a head's map of 5 features.
TABLE, LAYER = 622e6, 193e6
SMALL_TABLE, SMALL_LAYER = 156e6, 15.7e6
FEATURES = 84e6
KV_MAPS = 8.4e6  # a layer's key and value projections
BLOCK_SIZE = 7  # of DeepSpec's DFlash and DSpark
PARD_POSITIONS = 8  # that its example recipe trains


def _stage(layers: int, body: float, table: float, width: int = 1, **changes: Any) -> StageProfile:
    """`body` and `table` count the parameters that a forward reads. It runs `width` rows for each token."""
    read_s = 2 * (body + table) / BYTES_PER_S
    knee = round(FLOPS_PER_S / BYTES_PER_S / width)
    fixed_s = layers * LAYER_S
    cost = Cost(
        tokens=(1, knee, 2 * knee),
        seconds=(fixed_s + read_s, fixed_s + read_s, fixed_s + 2 * read_s),
        context_s=layers * KV_BYTES / BYTES_PER_S,
        catch_up_s=2 * body / FLOPS_PER_S,
        token_bytes=layers * KV_BYTES,
        fetch_bytes_per_s=LINK_BYTES_PER_S,
        write_bytes_per_s=LINK_BYTES_PER_S,
    )
    return StageProfile(replace(cost, **changes), int(2 * (body + table)))


def _profile(
    drafter: str, draft: StageProfile, head_writes: float = 0, max_depth: int = MAX_DEPTH
) -> Profile:
    """`head_writes` counts the parameters by which a head writes its KV, in each forward of the target."""
    token_bytes = 36 * KV_BYTES + (draft.cost.token_bytes if head_writes else 0)
    return Profile(
        name=f"H100, estimated: Qwen3-8B with {drafter}",
        stages=(draft, _stage(36, 36 * LAYER + head_writes, TABLE, token_bytes=token_bytes)),
        device_bytes=70 * 10**9,  # less the target's embedding and the workspaces
        max_rows=512,
        max_tokens=2048,
        latency_s=1e-4,
        head=head_writes > 0,
        max_depth=max_depth,
    )


_SMALL = (28, 28 * SMALL_LAYER, SMALL_TABLE)
_BLOCK_HEAD = _stage(5, 5 * LAYER, TABLE, width=BLOCK_SIZE, one_pass=True)
H100 = {
    "h100": _profile("Qwen3-0.6B", _stage(*_SMALL)),
    "h100-pard": _profile("PARD", _stage(*_SMALL, one_pass=True), max_depth=PARD_POSITIONS),
    "h100-eagle3": _profile("EAGLE-3", _stage(1, LAYER, TABLE), FEATURES + 2 * KV_MAPS),
    "h100-dflash": _profile("DFlash or DSpark", _BLOCK_HEAD, FEATURES + 5 * KV_MAPS, BLOCK_SIZE),
}
