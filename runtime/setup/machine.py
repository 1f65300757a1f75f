"""Finding this machine's GPUs, cores and memory, within a container's limits, without initialising CUDA."""

import functools
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

CGROUP = Path("/sys/fs/cgroup")
CPUS = Path("/sys/devices/system/cpu")
OWN_CGROUPS = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int  # 0 where NVML does not say
    index: int  # NVML's, which CUDA_VISIBLE_DEVICES does not change
    capability: tuple[int, int] | None = None  # None where NVML does not say


def gpus() -> list[Gpu]:
    """Return the visible GPUs, in the order of `cuda:0`, `cuda:1` and so on."""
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
        try:
            capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        except pynvml.NVMLError:  # under MIG, which only cards that are new enough have
            capability = None
        return Gpu(pynvml.nvmlDeviceGetName(handle), free, index, capability)

    handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    if visible is None:
        return [describe(handle, index) for index, handle in enumerate(handles)]
    uuids = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
    found = []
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


def _cgroups(controller: str) -> list[Path]:
    """Return the folders of this process's cgroup and its ancestors, in v1 and v2. Each may set a limit."""
    folders = [CGROUP, CGROUP / controller]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            root = CGROUP / controller if controllers else CGROUP  # a v2 line names no controllers
            folders += [root / each for each in (group, *group.parents)]
    return [*dict.fromkeys(folders)]


def _read_fields(folder: Path, *names: str) -> list[str]:
    return [
        field for name in names if (folder / name).is_file() for field in (folder / name).read_text().split()
    ]


def _physical_cores() -> int:
    """Count the physical cores that this process may use. Hyperthreads add no bandwidth or arithmetic."""
    siblings = {
        cpu: _read_fields(CPUS / f"cpu{cpu}" / "topology", "thread_siblings_list")
        for cpu in os.sched_getaffinity(0)
    }
    return len({fields[0] if fields else cpu for cpu, fields in siblings.items()})


def cpu_threads(asked: int | None = None) -> int:
    """Return how many threads CPU workers share: `asked`, else OMP_NUM_THREADS, else the usable cores."""
    if asked:
        return asked
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if not outermost:
        return usable_cores()
    if not outermost.isdecimal() or int(outermost) < 1:
        raise ValueError(f"OMP_NUM_THREADS must be a positive whole number, not {outermost!r}")
    return int(outermost)


def usable_cores() -> int:
    cores = _physical_cores()
    for folder in _cgroups("cpu"):
        quota = _read_fields(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def usable_memory() -> int:
    """Return the bytes that can still be allocated. A cgroup's page cache is reclaimable, so it is free."""
    room = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        if (limit := "".join(_read_fields(folder, "memory.max", "memory.limit_in_bytes"))).isdigit():
            used = sum(map(int, _read_fields(folder, "memory.current", "memory.usage_in_bytes")))
            fields = _read_fields(folder, "memory.stat")
            counts = dict(zip(fields[::2], map(int, fields[1::2])))
            cached = sum(
                counts.get(f"total_{kind}", counts.get(kind, 0)) for kind in ("active_file", "inactive_file")
            )
            room = min(room, max(int(limit) - max(used - cached, 0), 0))
    return room
