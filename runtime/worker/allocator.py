"""Settings of glibc's malloc, from which a CPU worker's tensors come."""

import ctypes

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4
HEAP_BYTES = 64 * 2**20  # the size of each heap in a thread's malloc arena


def return_freed_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Stop malloc from returning freed memory to the system.

    A prefill frees its activations after each layer, and faulting them in again can take a third of its time.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TOP_PAD, HEAP_BYTES)
    mallopt(M_TRIM_THRESHOLD, 8 * HEAP_BYTES)
