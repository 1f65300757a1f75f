"""The execution process of a group: it loads the models, sizes the pools, and runs the workers."""

import fcntl
import os
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection

import torch

from nebulasd.model.batch import Limits, workspace_bytes
from nebulasd.model.decoder import Decoder, load_decoder
from nebulasd.model.draft import Drafter, ModelDrafter, NgramDrafter
from nebulasd.model.verify import Verifier
from nebulasd.runtime.calibrate import calibrate, link_rate
from nebulasd.runtime.layout import LARGE_FROM, Group, Setup, Stage
from nebulasd.runtime.links import Child, Link
from nebulasd.runtime.machine import usable_cores, usable_memory
from nebulasd.runtime.movers import SideStream, connect, kv_tensor
from nebulasd.runtime.shared import Arena
from nebulasd.runtime.worker import Step, Worker
from nebulasd.scheduler.messages import BLOCK, DRAFT, STAGES, TARGET
from nebulasd.scheduler.workers import Spec

# A debugging aid: with this set, pools start as NaN, so that reading an unwritten slot fails loudly.
POISON = "NEBULASD_POISON_KV"


def execution_main(
    control: Connection, status: Arena, row: int, setup: Setup, links: Sequence[Link], group: Group
) -> None:
    child = Child(control, status, row)
    # On a thread that ends, and its OpenMP team with it: with more threads than cores, OpenMP stops
    # spinning between operators, which slows a CPU worker's batches by a tenth.
    child.spawn(lambda: _start(child, status, setup, links, group))
    threading.Event().wait()


def _start(child: Child, status: Arena, setup: Setup, links: Sequence[Link], group: Group) -> None:
    sys.setswitchinterval(2e-4)  # a lane that has work to launch gets the interpreter soon
    threaded = group.device.name == "cpu" and setup.stages[group.roles[0].stage].parameters > LARGE_FROM
    torch.set_num_threads(usable_cores() if threaded or group.device.name != "cpu" else 1)
    device = torch.device(group.device.name)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(
                f"torch {torch.__version__} cannot use {device}; install a CUDA build, or name `cpu` devices"
            )
        torch.cuda.set_device(device)
    decoders, kv_tokens = _load(setup, group, device)
    workers, specs = [], []
    for link, tokens in zip(links, kv_tokens):
        role, stage = link.role, setup.stages[link.role.stage]
        limits = stage_limits(setup, role.stage, group.device.name, tokens)
        if role.stage == TARGET and limits.length < group.min_len:
            raise ValueError(
                f"{device} has room for {tokens} tokens of KV, but a request may have {group.min_len}"
            )
        stream = SideStream(device)
        with stream.awaited():
            pool, arena = _pool(stage, tokens // BLOCK, device, shared=bool(link.dma))
            step = make_step(setup, role.stage, decoders.get(role.stage), pool, limits)
        movers = connect(link, stage, pool, arena) if link.host else ()
        if device.type == "cpu":  # one at a time, or they would time each other
            fcntl.lockf(status.fd.number, fcntl.LOCK_EX)
        rate = link_rate(movers[0], pool, link.host_blocks) if movers else float("inf")
        with stream.awaited():
            cost = calibrate(step, role.stage, limits, pool, rate)
            if os.environ.get(POISON) and pool.is_floating_point():
                pool.fill_(float("nan"))
        fcntl.lockf(status.fd.number, fcntl.LOCK_UN)
        hardware = "none" if stage.model == "ngram" else group.device.name
        place = role.id, role.stage, role.pair, group.device.node, hardware
        specs.append(
            Spec(
                *place,
                len(pool) - 1,
                link.host_blocks,
                limits.rows,
                limits.tokens,
                limits.length,
                cost,
                role.stage == DRAFT and hardware == "cpu",
            )
        )
        workers.append(Worker(child, link, step, stream, movers, threaded))
        if threaded:  # it is then alone in this process
            decoders[role.stage].before_layer = workers[-1].share_cores
    for worker in workers:
        worker.start()
    child.report(specs)


def stage_limits(setup: Setup, stage: int, device: str, kv_tokens: int) -> Limits:
    length = min(setup.stages[stage].max_len, kv_tokens // BLOCK * BLOCK)
    return Limits(*setup.batch_limits(stage, device), length, setup.depth, not setup.options.enforce_eager)


def make_step(setup: Setup, stage: int, decoder: Decoder | None, pool: torch.Tensor, limits: Limits) -> Step:
    if stage == DRAFT:
        return make_drafter(setup, decoder, pool, limits).propose
    assert decoder is not None
    return Verifier(decoder, pool, limits, setup.synthetic_acceptance).verify


def make_drafter(setup: Setup, decoder: Decoder | None, pool: torch.Tensor, limits: Limits) -> Drafter:
    """The proposer that `--draft` names. A draft worker knows nothing else of it."""
    if decoder is None:
        return NgramDrafter(pool)
    return ModelDrafter(decoder, pool, limits, setup.stages[TARGET].vocab)


def _load(setup: Setup, group: Group, device: torch.device) -> tuple[dict[int, Decoder], list[int]]:
    """One decoder per stage, and each role's KV capacity: on a GPU, equal shares of what is left."""
    options, on_gpu = setup.options, device.type == "cuda"
    stages = {r.stage: setup.stages[r.stage] for r in group.roles if setup.stages[r.stage].model != "ngram"}
    # Pools that filled their share must fit again after a restart, also if others now use some of the rest.
    restarted = group.min_len and all(role.kv_tokens for role in group.roles)
    share = 1 if restarted else options.gpu_memory_utilization
    budget = int(torch.cuda.mem_get_info()[0] * share) if on_gpu else usable_memory()
    weights = sum(s.parameters * setup.weight_itemsize(i, group.device.name) for i, s in stages.items())
    flags = " or ".join(f"--{STAGES[stage]}-devices" for stage in stages)
    if weights > budget:
        raise ValueError(
            f"the weights need {weights:,} bytes, but {device} has {budget:,} to use; "
            f"change {flags}, or --dtype"
        )
    dummy = options.load_format == "dummy"
    decoders = {
        i: load_decoder(
            s.model, device, getattr(torch, s.dtype), dummy=dummy, int8=setup.int8(i, group.device.name)
        )
        for i, s in stages.items()
    }
    left = budget - weights
    for role in group.roles if on_gpu else ():
        limits = stage_limits(setup, role.stage, group.device.name, 1 << 30)
        left -= workspace_bytes(decoders[role.stage].config, limits, getattr(torch, stages[role.stage].dtype))
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    sizes = [setup.stages[role.stage].token_bytes for role in group.roles]
    tokens = [role.kv_tokens or max(BLOCK, min(left // sum(sizes), 1 << 22)) for role in group.roles]
    needed = sum(count * size for count, size in zip(tokens, sizes))
    if needed > left:
        raise ValueError(
            f"{max(tokens):,} tokens of KV per worker need {needed:,} bytes, but {device} has "
            f"{max(left, 0):,} left beside the weights; lower --device-kv-tokens, or change {flags}"
        )
    return decoders, tokens


def _pool(stage: Stage, blocks: int, device: torch.device, shared: bool) -> tuple[torch.Tensor, Arena | None]:
    """Its last block is in no table: padding writes there."""
    if shared and device.type == "cpu":
        arena = Arena((blocks + 1) * BLOCK * stage.token_bytes)
        return kv_tensor(arena, stage), arena
    return torch.empty(
        blocks + 1, BLOCK, stage.kv_width, dtype=getattr(torch, stage.dtype), device=device
    ), None
