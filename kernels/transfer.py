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
INT32_TILE = 1024


def copy_programs(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # the interpreter
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    return max(1, min(MOST_COPY_PROGRAMS, sms // SMS_PER_COPY_PROGRAM))


def copy_kv_reference(pool: Tensor, host: Tensor, segments: Tensor, *, to_host: bool) -> None:
    pool, host = pool.flatten(0, 1), host.flatten(0, 1)
    for device_slot, host_slot, tokens in segments.tolist():
        on_device, on_host = pool[device_slot : device_slot + tokens], host[host_slot : host_slot + tokens]
        if to_host:
            on_host.copy_(on_device, non_blocking=True)
        else:
            on_device.copy_(on_host, non_blocking=True)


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
    """Programs take tiles round-robin across all segments, so ragged suffixes load them evenly."""
    programs = tl.num_programs(0)
    first_tile = tl.program_id(0)
    for segment in range(count):
        on_device = pool + tl.load(segments + 3 * segment).to(tl.int64) * WIDTH
        on_host = host + tl.load(segments + 3 * segment + 1).to(tl.int64) * WIDTH
        size = tl.load(segments + 3 * segment + 2) * WIDTH
        tiles = (size + TILE - 1) // TILE
        for tile in range(first_tile, tiles, programs):
            at = tile * TILE + tl.arange(0, TILE)
            if TO_HOST:
                tl.store(on_host + at, tl.load(on_device + at, mask=at < size), mask=at < size)
            else:
                tl.store(on_device + at, tl.load(on_host + at, mask=at < size), mask=at < size)
        first_tile = (first_tile + programs - tiles % programs) % programs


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


def copy_int32_reference(on_device: Tensor, on_host: Tensor, *, to_host: bool) -> None:
    if to_host:
        on_host.copy_(on_device[: len(on_host)])
    else:
        on_device[: len(on_host)].copy_(on_host)


@triton.jit(do_not_specialize=["count"])
def _copy_int32(source, destination, count, TILE: tl.constexpr):
    """Both pointers are int32 [count]. A program owns one tile."""
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(destination + at, tl.load(source + at, mask=at < count), mask=at < count)


@with_twin(copy_int32_reference)
def copy_int32(on_device: Tensor, on_host: Tensor, *, to_host: bool) -> None:
    """Copy between all of the pinned vector `on_host` and the front of `on_device`.

    This is a kernel because a memcpy of a batch's small inputs or results would queue on the copy engine,
    behind whole chunks of KV.
    """
    assert len(on_host) <= len(on_device)
    source, destination = (on_device, on_host) if to_host else (on_host, on_device)
    _copy_int32[(triton.cdiv(len(on_host), INT32_TILE),)](source, destination, len(on_host), INT32_TILE)
