"""Loading a group's models, and dividing the rest of its device's memory into KV pools."""

import gc
from dataclasses import dataclass, replace

import torch

from nebulasd.ragged import BLOCK
from nebulasd.runtime.fleet.shared import Arena
from nebulasd.runtime.setup.layout import Group, Setup, StageModel
from nebulasd.runtime.setup.machine import usable_memory
from nebulasd.runtime.worker.calibrate import warm_up
from nebulasd.runtime.worker.collectives import ALONE, Alone
from nebulasd.runtime.worker.movers import SideStream, kv_tensor
from nebulasd.runtime.worker.steps import Loaded, load_stage, make_step, stage_limits
from nebulasd.scheduler.messages import DRAFT, STAGES, TARGET
from nebulasd.scheduler.tables.workers import STATE_SHARE, StateSlots

MOST_TOKENS = 1 << 22  # the largest KV pool
TRIAL_BLOCKS = 64


@dataclass(frozen=True)
class Pool:
    """One worker's KV pool. The last block of `kv` is in no block table: padding rows write there."""

    tensor: torch.Tensor
    blocks: int
    spare_blocks: int = 0  # blocks after `blocks` that hold a draft's KV pool, and that its target may borrow
    arena: Arena | None = None  # the memory of a CPU's pool that a DMA process has to map
    # The slots of a model with recurrent layers. `tensor` then ends with their blocks.
    states: StateSlots | None = None

    @property
    def kv(self) -> torch.Tensor:
        return self.tensor[: self.blocks + self.spare_blocks + 1]

    @property
    def state_memory(self) -> torch.Tensor | None:
        """Float32 [slots, floats]. Since it lies in the pool, the movers of KV also move snapshots."""
        return self.states and self.tensor[len(self.kv) :].view(self.states.slots, -1).view(torch.float32)


def load_group(setup: Setup, group: Group, ranks: Alone = ALONE) -> tuple[dict[int, Loaded], list[Pool]]:
    """Load the weights of each of the group's stages, and allocate a KV pool for each of its workers."""
    device, options = torch.device(group.device.name), setup.options
    stages = sorted({role.stage for role in group.roles})
    flags = " or ".join(f"--{STAGES[stage]}-devices" for stage in stages)
    free = free_bytes(device)
    # Pools that filled their share must fit again after a restart, also if others now use some of the rest.
    restarted = group.min_len and all(role.kv_tokens for role in group.roles)
    budget = free if restarted or device.type == "cpu" else int(free * options.gpu_memory_utilization)
    weights = sum(setup.weight_bytes(stage, group.device.name) for stage in stages)
    if weights > budget:
        can_shard = TARGET in stages and device.type == "cuda"
        sharding = ", or raise --tensor-parallel-size" if can_shard else ""
        raise ValueError(
            f"the weights need {weights:,} bytes, but {device} has {budget:,} to use; "
            f"change {flags}, or --dtype{sharding}"
        )
    peers = {DRAFT: ALONE, TARGET: ranks}
    loaded = {stage: load_stage(setup, stage, device, peers[stage].shard) for stage in stages}
    working = 0
    if device.type == "cuda":
        weights = max(weights, free - free_bytes(device))
        for stage in stages:
            with peers[stage].in_step():
                per_worker = working_bytes(setup, stage, loaded[stage], device)
            working += per_worker * sum(role.stage == stage for role in group.roles)
    left = budget - weights - working
    states = _state_slots(setup, group, left)
    for role, slots in zip(group.roles, states):
        working += _state_blocks(slots) * BLOCK * setup.stages[role.stage].token_bytes
    left = budget - weights - working
    tokens = [
        peers[role.stage].least(capacity)
        for role, capacity in zip(group.roles, _kv_tokens(setup, group, left))
    ]
    needed = sum(count * setup.stages[role.stage].token_bytes for role, count in zip(group.roles, tokens))
    if needed <= left:
        return loaded, _pools(setup, group, [count // BLOCK for count in tokens], states)
    if all(role.kv_tokens for role in group.roles):
        raise ValueError(
            f"{max(tokens):,} tokens of KV per worker need {needed:,} bytes, but {device} has "
            f"{max(left, 0):,} left beside the models; lower --device-kv-tokens, or change {flags}"
        )
    raise ValueError(
        f"{device} has no room for KV: of {free:,} free bytes it may use {budget:,}, and the weights take "
        f"{weights:,} and the largest batches and any recurrent states {working:,}; "
        f"raise --gpu-memory-utilization, lower --max-num-batched-tokens, or change {flags}"
    )


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return usable_memory()
    gc.collect()  # a dropped runner is in a reference cycle
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def working_bytes(setup: Setup, stage: int, loaded: Loaded, device: torch.device) -> int:
    """Return the GPU memory that a worker needs for buffers, graphs, kernels and activations.

    This is measured on a trial worker. Graphs hold their KV pool's address, so the real worker captures its
    own.
    """
    pool = _empty(setup.stages[stage], TRIAL_BLOCKS, device)
    limits = stage_limits(setup, stage, str(device), MOST_TOKENS)
    if delta := setup.stages[stage].delta:  # the dummy sequences share one slot
        limits = replace(limits, states=torch.empty(1, delta.state_bytes(limits.records) // 4, device=device))
    free, reserved = free_bytes(device), torch.cuda.memory_reserved(device)
    with SideStream(device).awaited():
        step = make_step(setup, loaded, pool, limits)
        warm_up(step, stage, limits, pool)
    # The driver's count includes graphs and kernels, but only the allocator's is unaffected by others.
    used = max(free - torch.cuda.mem_get_info(device)[0], torch.cuda.memory_reserved(device) - reserved)
    del step, pool
    free_bytes(device)
    return used


def _state_slots(setup: Setup, group: Group, left: int) -> list[StateSlots | None]:
    """Return each worker's slots for recurrent states: enough for two full batches, if `left` bytes allow."""
    recurrent = sum(bool(setup.stages[role.stage].delta) for role in group.roles)
    given = sum((role.kv_tokens or 0) * setup.stages[role.stage].token_bytes for role in group.roles)
    room = min(left * STATE_SHARE[torch.device(group.device.name).type], left - given)
    slots: list[StateSlots | None] = []
    for role in group.roles:
        model = setup.stages[role.stage]
        if not model.delta:
            slots.append(None)
            continue
        limits = stage_limits(setup, role.stage, group.device.name, MOST_TOKENS)
        slots.append(
            StateSlots.fitting(
                room / recurrent,
                rows=limits.rows,
                token_bytes=model.token_bytes,
                slot_bytes=model.delta.state_bytes(limits.records),
                snapshot_bytes=model.delta.state_bytes(),
            )
        )
    return slots


def _state_blocks(states: StateSlots | None) -> int:
    return states.slots * states.slot_blocks if states else 0


def _kv_tokens(setup: Setup, group: Group, left: int) -> list[int]:
    """Return each worker's KV capacity. Those with none set get equal numbers of tokens from `left` bytes."""
    idle = setup.depth == 0  # the drafts will never run
    given = [role.kv_tokens or (BLOCK if idle and role.stage == DRAFT else 0) for role in group.roles]
    sizes = [setup.stages[role.stage].token_bytes for role in group.roles]
    left -= sum(count * size for count, size in zip(given, sizes))
    shared = sum(size for count, size in zip(given, sizes) if not count)
    return [count or max(BLOCK, min(left // shared, MOST_TOKENS)) for count in given]


def _pools(setup: Setup, group: Group, blocks: list[int], states: list[StateSlots | None]) -> list[Pool]:
    device, options = torch.device(group.device.name), setup.options
    lends = options.depth == "auto" and options.kv == "retain" and options.device_kv_tokens is None
    lends &= options.tensor_parallel_size == 1  # other ranks would have no such blocks
    if lends and not any(states) and [role.stage for role in group.roles] == [DRAFT, TARGET]:
        return _nested_pools(setup, blocks, device)
    pools = []
    for role, count, slots in zip(group.roles, blocks, states):
        model = setup.stages[role.stage]
        total = count + _state_blocks(slots)
        if device.type == "cpu" and setup.transfer == "process":
            arena = Arena((total + 1) * BLOCK * model.token_bytes)
            pools.append(Pool(kv_tensor(arena, model), count, arena=arena, states=slots))
        else:
            pools.append(Pool(_empty(model, total, device), count, states=slots))
    return pools


def _nested_pools(setup: Setup, blocks: list[int], device: torch.device) -> list[Pool]:
    """Put the draft's KV pool inside the target's tensor, as its spare blocks (`scheduler/loans.py`)."""
    draft, target = setup.stages[DRAFT], setup.stages[TARGET]
    size = (blocks[DRAFT] + 1) * BLOCK * draft.token_bytes
    spare = -(-size // (BLOCK * target.token_bytes))
    outer = _empty(target, blocks[TARGET] + spare, device)
    inner = outer[blocks[TARGET] :].flatten().view(torch.uint8)[:size].view(getattr(torch, draft.dtype))
    return [Pool(inner.view(-1, BLOCK, draft.kv_width), blocks[DRAFT]), Pool(outer, blocks[TARGET], spare)]


def _empty(model: StageModel, blocks: int, device: torch.device) -> torch.Tensor:
    return torch.empty(blocks + 1, BLOCK, model.kv_width, dtype=getattr(torch, model.dtype), device=device)
