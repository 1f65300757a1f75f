# mypy: allow-untyped-defs
"""Copies between device memory and pinned host memory, which the GPU addresses directly."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nebulasd.kernels.dispatch import with_twin

# A program keeps its SM's registers for the whole copy, and two workers on a GPU may each fetch and write
# back at once. So a launch takes a sixteenth of the SMs at most, and no more than fill the link: 8 programs
# have 256 KiB in flight, twice what 64 GB/s carries in a latency of 2 microseconds.
SMS_PER_COPY_PROGRAM = 16
MOST_COPY_PROGRAMS = 8
COPY_BYTES = 32768
WORDS = 1024


def copy_programs(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # the interpreter
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    return max(1, min(MOST_COPY_PROGRAMS, sms // SMS_PER_COPY_PROGRAM))


def copy_kv_reference(pool: Tensor, host: Tensor, segments: Tensor, *, to_host: bool) -> None:
    pool, host = pool.flatten(0, 1), host.flatten(0, 1)
    for device_slot, host_slot, tokens in segments.tolist():
        near, far = pool[device_slot : device_slot + tokens], host[host_slot : host_slot + tokens]
        if to_host:
            far.copy_(near, non_blocking=True)
        else:
            near.copy_(far, non_blocking=True)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["segments"])
def _copy_kv(
    pool,  # [slots, WIDTH]
    host,  # [slots, WIDTH]
    segments,  # [count, 3]: device slot, host slot, tokens
    count,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    TO_HOST: tl.constexpr,
):
    """Tiles are dealt to the programs in turn across all segments, so ragged suffixes load them evenly."""
    programs = tl.num_programs(0)
    turn = tl.program_id(0)
    for segment in range(count):
        near = pool + tl.load(segments + 3 * segment).to(tl.int64) * WIDTH
        far = host + tl.load(segments + 3 * segment + 1).to(tl.int64) * WIDTH
        size = tl.load(segments + 3 * segment + 2) * WIDTH
        tiles = (size + TILE - 1) // TILE
        for tile in range(turn, tiles, programs):
            at = tile * TILE + tl.arange(0, TILE)
            if TO_HOST:
                tl.store(far + at, tl.load(near + at, mask=at < size), mask=at < size)
            else:
                tl.store(near + at, tl.load(far + at, mask=at < size), mask=at < size)
        turn = (turn + programs - tiles % programs) % programs


@with_twin(copy_kv_reference)
def copy_kv(pool: Tensor, host: Tensor, segments: Tensor, *, to_host: bool) -> None:
    """Gather or scatter KV in one launch on the current stream.

    `pool` and `host` are contiguous [blocks, 16, width]. `segments` is int32 [n, 3] on the pool's device:
    (device slot, host slot, tokens), none crossing a block.
    """
    if len(segments):
        tile = COPY_BYTES // pool.element_size()
        _copy_kv[(copy_programs(pool.device),)](
            pool, host, segments.contiguous(), len(segments), pool.shape[2], tile, to_host, num_warps=8
        )


def copy_int32_reference(near: Tensor, far: Tensor, *, to_host: bool) -> None:
    if to_host:
        far.copy_(near[: len(far)])
    else:
        near[: len(far)].copy_(far)


@triton.jit(do_not_specialize=["count"])
def _copy_int32(source, destination, count, TILE: tl.constexpr):
    """Both are int32 [count]. A program owns one tile."""
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(destination + at, tl.load(source + at, mask=at < count), mask=at < count)


@with_twin(copy_int32_reference)
def copy_int32(near: Tensor, far: Tensor, *, to_host: bool) -> None:
    """Copy between all of the pinned vector `far` and the front of `near`.

    A memcpy of a batch's few words would queue on the copy engine, behind whole chunks of KV.
    """
    assert len(far) <= len(near)
    source, destination = (near, far) if to_host else (far, near)
    _copy_int32[(triton.cdiv(len(far), WORDS),)](source, destination, len(far), WORDS)
