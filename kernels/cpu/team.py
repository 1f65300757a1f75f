# mypy: allow-untyped-defs
"""Runs a list of launches on PyTorch's own OpenMP threads, with no Python between them.

So a process has one team, whether a kernel or an operator is running, and Numba's is never started.
"""

import ctypes
import functools
import threading

import numpy as np
import torch
from numba import types
from numpy.typing import NDArray

from nebulasd.kernels.cpu.compiler import address_of, device
from nebulasd.kernels.cpu.pointers import address, atomic_add, atomic_load, call, scratch

LAUNCH = 24  # words: a kernel's address, its programs, then its arguments
STRETCH = 16  # launches, or about two layers, after which the cores are divided anew
MAX_THREADS = 256
COUNTERS = 2 + MAX_THREADS
PATIENCE = 2000  # looks at a counter, after which a waiting thread offers its core to others

_sharing = threading.local()


@device
def _work(_, launches, count, threads, counters, give_way):
    """One thread's part. `counters` is [2 + threads, STRETCH], and starts as zeros.

    Row 0 numbers the threads, and row 1 has each launch's finished programs. A thread owns a run of programs,
    which then read neighbouring memory, and its row counts those taken. It helps with the others' runs once
    its own is done, so a slow or absent thread holds nobody up.
    """
    own = atomic_add(counters, 1)
    for index in range(count):
        launch = launches + index * LAUNCH
        programs = launch[1]
        finished = counters + STRETCH + index
        for turn in range(threads):
            if atomic_load(finished) == programs:
                break
            owner = (own + turn) % threads
            first = (programs * owner + threads - 1) // threads
            last = (programs * (owner + 1) + threads - 1) // threads
            taken = counters + (2 + owner) * STRETCH + index
            done = 0
            while first + atomic_load(taken) < last:  # looking first spares the owner its cache line
                program = first + atomic_add(taken, 1)
                if program < last:
                    call(launch[0], (launch + 2, program))
                    done += 1
            if done:
                atomic_add(finished, done)
        looks = 0
        while atomic_load(finished) < programs:
            looks += 1
            if looks > PATIENCE:
                call(give_way, ())


@device
def _lead(_, launches, count, cores, busy, workers, parallel, work, give_way):
    counters = scratch(COUNTERS, STRETCH, np.int64)
    arguments = scratch(1, 5, np.int64)
    for first in range(0, count, STRETCH):
        computing = 0
        for worker in range(workers):
            computing += busy[worker] != 0
        threads = min(max(cores // max(computing, 1), 1), MAX_THREADS)
        for index in range((2 + threads) * STRETCH):
            counters[index] = 0
        arguments[0] = address(launches + first * LAUNCH)
        arguments[1] = min(STRETCH, count - first)
        arguments[2] = threads
        arguments[3] = address(counters)
        arguments[4] = give_way
        call(parallel, (work, arguments, np.int32(threads), np.int32(0)))


@functools.cache
def _native():
    def symbol(library, name):
        return ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p).value

    word, words = types.int64, types.CPointer(types.int64)
    work = address_of(_work, (words, word, word, words, word))
    lead = address_of(_lead, (words, word, word, words, word, word, word, word))
    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(lead)
    return entry, (symbol(torch._C.__file__, "GOMP_parallel"), work, symbol(None, "sched_yield"))


def share(cores: int, busy: NDArray[np.float64]) -> None:
    """From now on, this thread's kernels take an equal part of `cores` with the workers that are computing.

    `busy` is memory that they all map, with a word for each that is not 0 meanwhile.
    """
    assert busy.flags.c_contiguous
    _sharing.busy = busy
    _sharing.words = cores, busy.ctypes.data, len(busy)


def run(launches: NDArray[np.int64]) -> None:
    """`launches` is [any, LAUNCH]. Each starts once the one before it has ended."""
    entry, functions = _native()
    cores = getattr(_sharing, "words", None) or (torch.get_num_threads(), 0, 0)
    entry((ctypes.c_int64 * 8)(launches.ctypes.data, len(launches), *cores, *functions), 0)
