"""cuBLAS's state: a handle for each thread and GPU, and in it a workspace for each stream."""

import threading
import weakref

from tests.standin.cuda import memory

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
WORKSPACE_BYTES = 8 << 20


class Workspace:
    pass


class _Handles(threading.local):
    def __init__(self):
        self.of_gpu = {}


_handles = _Handles()


def use_workspace(stream):
    """Called for each matrix product. A graph keeps the workspace's address, but does not keep it alive."""
    gpu = stream.device.index
    if gpu not in _handles.of_gpu:
        stream.forbid_capture("creating a thread's cuBLAS handle")
    workspaces = _handles.of_gpu.setdefault(gpu, weakref.WeakKeyDictionary())
    if stream not in workspaces:
        workspaces[stream] = Workspace()
        memory.ALLOCATORS[gpu].hold(workspaces[stream], WORKSPACE_BYTES)
    if stream.capture:
        stream.capture.borrowed.append(weakref.ref(workspaces[stream]))
