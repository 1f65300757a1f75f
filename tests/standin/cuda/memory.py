"""Which GPU holds a tensor, how much of each GPU this process has taken, and what is pinned."""

import math
import threading
import weakref

import torch

from tests.standin import settings
from tests.standin.cuda import streams

MOST_POISONED = 1 << 22  # bytes; a larger tensor is left untouched, and so costs no real memory

# cudaError_t
SUCCESS, NO_MEMORY, ALREADY_REGISTERED, NOT_REGISTERED = 0, 2, 712, 713


class Allocator:
    """Like torch's, it keeps what has been freed until `empty_cache`."""

    def __init__(self):
        self.allocated = 0
        self.reserved = 0
        self.peak_allocated = 0
        self.peak_reserved = 0
        self._lock = threading.RLock()

    def hold(self, owner, size):
        """Take `size` bytes for as long as `owner` lives."""
        with self._lock:
            if self.allocated + size > settings.gpu_bytes():
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes")
            self.allocated += size
            self.reserved = max(self.reserved, self.allocated)
            self.peak_allocated = max(self.peak_allocated, self.allocated)
            self.peak_reserved = max(self.peak_reserved, self.reserved)
        weakref.finalize(owner, self._release, size)

    def _release(self, size):
        with self._lock:
            self.allocated -= size

    def reset_peaks(self):
        self.peak_allocated = self.allocated
        self.peak_reserved = self.reserved


ALLOCATORS = [Allocator() for _ in range(settings.GPUS)]


def allocator(device=None):
    return ALLOCATORS[streams.gpu_index(device)]


def empty_cache():
    streams.synchronize()  # as cudaFree does
    for each in ALLOCATORS:
        each.reserved = each.allocated


def free_and_total(device=None):
    return settings.gpu_bytes() - allocator(device).reserved, settings.gpu_bytes()


def gpu_of(tensor):
    """None for a tensor of the host. Views share their storage, and so its tag."""
    return getattr(tensor.untyped_storage(), "gpu", None) if tensor.layout is torch.strided else None


def poison(tensor):
    """Make a read of memory that nothing has written yet give a wrong answer."""
    if tensor.nbytes <= MOST_POISONED:
        tensor.fill_(math.nan if tensor.is_floating_point() else 101)
    return tensor


def place(tensor, gpu):
    """Make a new CPU tensor one that the GPU has just allocated."""
    storage = tensor.untyped_storage()
    if graph := streams.current_stream(gpu).capture:
        graph.allocate(storage.nbytes())
    else:
        ALLOCATORS[gpu].hold(storage, storage.nbytes())
    storage.gpu = gpu
    return poison(tensor)


_registered = {}  # the size of the range at each address


def pin(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def is_pinned(tensor):
    if hasattr(tensor.untyped_storage(), "pinned"):
        return True
    first = tensor.data_ptr()
    last = (
        first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride())) * tensor.itemsize
    )
    return any(start <= first and last < start + size for start, size in list(_registered.items()))


def host_register(address, size, flags):
    if any(start < address + size and address < start + length for start, length in _registered.items()):
        return ALREADY_REGISTERED
    if sum(_registered.values()) + size > settings.pin_bytes():
        return NO_MEMORY
    _registered[address] = size
    return SUCCESS


def host_unregister(address):
    return SUCCESS if _registered.pop(address, None) else NOT_REGISTERED
