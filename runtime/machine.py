"""What this machine has, within a container's limits, found without initialising CUDA."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int
    index: int  # NVML's, which CUDA_VISIBLE_DEVICES does not change


def gpus() -> list[Gpu]:
    """The visible GPUs, in the order of `cuda:0`, `cuda:1` and so on."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        uuids = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
        found = [
            Gpu(pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle).free, i)
            for i, handle in enumerate(handles)
        ]
    except pynvml.NVMLError:
        return []
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return found
    visible = []
    for name in os.environ["CUDA_VISIBLE_DEVICES"].replace(" ", "").split(","):
        matches = [
            gpu for gpu, uuid in zip(found, uuids) if name == str(gpu.index) or (name[4:] and name in uuid)
        ]
        if not matches:  # as in CUDA, the list ends at the first entry that names no device
            break
        visible.append(matches[0])
    return visible


def _cgroup(*names: str) -> list[int]:
    """The numbers in the first of these files that exists; none if it says `max`."""
    for name in names:
        try:
            words = (CGROUP / name).read_text().split()
        except OSError:
            continue
        return [int(word) for word in words] if words and all(map(str.isdigit, words)) else []
    return []


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    quota = _cgroup("cpu.max") or _cgroup("cpu/cpu.cfs_quota_us") + _cgroup("cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else cores


def usable_memory() -> int:
    """Bytes that can still be allocated."""
    limit = _cgroup("memory.max", "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limit])
