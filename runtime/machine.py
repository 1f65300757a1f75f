"""What this machine has, within a container's limits, found without initialising CUDA."""

import functools
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int  # 0 where NVML does not say
    index: int  # NVML's, which CUDA_VISIBLE_DEVICES does not change


def gpus() -> list[Gpu]:
    """The visible GPUs, in the order of `cuda:0`, `cuda:1` and so on."""
    import pynvml

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return []
    try:
        pynvml.nvmlInit()
        return _listed(pynvml, visible)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
            _warn_once("NVIDIA's library is installed but its driver is not loaded, so no GPU is used")
        elif error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise ValueError(
                f"NVML cannot list the GPUs: {error}. Repair the driver (see `nvidia-smi`), "
                "or set CUDA_VISIBLE_DEVICES= to run on the CPU"
            ) from None
        return []


@functools.cache
def _warn_once(message: str) -> None:
    print(f"nebulasd: warning: {message}", file=sys.stderr)


def _listed(pynvml: Any, visible: str | None) -> list[Gpu]:
    def describe(handle: object, index: int) -> Gpu:
        try:
            free = pynvml.nvmlDeviceGetMemoryInfo(handle).free
        except pynvml.NVMLError:  # under MIG, or with unified memory. A worker asks CUDA instead
            free = 0
        return Gpu(pynvml.nvmlDeviceGetName(handle), free, index)

    handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    if visible is None:
        return [describe(handle, index) for index, handle in enumerate(handles)]
    uuids, found = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles], []
    for name in visible.replace(" ", "").split(","):
        if name.startswith("MIG-"):  # a process sees one instance, and nothing after it
            instance = pynvml.nvmlDeviceGetHandleByUUID(name)
            card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)
            return [describe(instance, pynvml.nvmlDeviceGetIndex(card))]
        matches = [i for i, uuid in enumerate(uuids) if name == str(i) or (name[4:] and name in uuid)]
        if not matches:  # as in CUDA, the list ends at the first entry that names no device
            break
        found.append(describe(handles[matches[0]], matches[0]))
    return found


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
