# mypy: allow-untyped-defs
"""The CPU kernels' thread pool, which runs a list of launches with no Python between them.

The calling thread is the leader. It posts each launch on a board in memory, from which it and its helpers
claim programs. It waits only for programs that were claimed, so a helper that the system is not running holds
nobody up. OpenMP would wait for every thread at the end of each parallel region.
"""

import ctypes
import functools
import mmap
import threading
import weakref

import numpy as np
import torch
from numba import types
from numpy.typing import NDArray

from nebulasd.kernels.cpu.compiler import address_of, device
from nebulasd.kernels.cpu.pointers import (
    address,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    pause,
    pointer_to,
)

LAUNCH = 24  # words: a kernel's address, its programs, then its arguments
STRETCH = 16  # launches, or about two layers, after which the cores are divided anew
MAX_THREADS = 256
# Pauses of about 20 ns, after which a waiting thread sleeps. A helper outlasts the gap between forwards.
LEADER_PATIENCE, HELPER_PATIENCE = 8_000, 50_000

# The board has two rows for the team, and then two for each thread. A row is two cache lines.
ROW = 16
POSTED, CURRENT, THREADS = range(3)  # the launches so far, the latest one, and its threads
RESTING, CLOSED = 3, 4  # whether helpers should sleep at once, or exit
UNFINISHED = ROW  # programs of the current launch, plus LEADER_ASLEEP
LEADER_ASLEEP = 1 << 40
# A thread's rows hold its share of the programs (`next << 32 | end`), whether it sleeps, and a semaphore.
SHARE, ASLEEP, SEMAPHORE = 0, ROW, ROW + 8

_local = threading.local()


@device
def _seat(board, thread):
    """Return the address of a thread's two rows of the board."""
    return board + 2 * ROW * (thread + 1)


@device
def _run_programs(board, thread, sem_post):
    """Run the thread's share of the programs, which read neighbouring memory, then steal others' work.

    A claimed program keeps its launch from ending, so CURRENT is read only after the claim.
    """
    threads, done = atomic_load(board + THREADS), 0
    for offset in range(threads):
        share = _seat(board, (thread + offset) % threads) + SHARE
        while True:
            claim = atomic_load(share)  # looking first spares the owner its cache line
            if claim >> 32 < claim & 0xFFFFFFFF:
                claim = atomic_add(share, 1 << 32)
            if claim >> 32 >= claim & 0xFFFFFFFF:
                break
            launch = pointer_to(atomic_load(board + CURRENT))
            call(launch[0], (launch + 2, claim >> 32))
            done += 1
    if done and atomic_add(board + UNFINISHED, -done) - done == LEADER_ASLEEP:
        call(sem_post, (_seat(board, 0) + SEMAPHORE,))


@device
def _help(thread, board, sem_wait, sem_post):
    seen = waited = 0
    while not atomic_load(board + CLOSED):
        posted = atomic_load(board + POSTED)
        if posted != seen and thread < atomic_load(board + THREADS):
            _run_programs(board, thread, sem_post)
            seen, waited = posted, 0
        elif waited < HELPER_PATIENCE and not atomic_load(board + RESTING):
            pause()
            waited += 1
        else:
            atomic_store(_seat(board, thread) + ASLEEP, 1)
            call(sem_wait, (_seat(board, thread) + SEMAPHORE,))
            waited = 0


@device
def _post(board, launch, threads, sem_post):
    programs = launch[1]
    atomic_store(board + CURRENT, address(launch))
    atomic_store(board + THREADS, threads)
    atomic_store(board + RESTING, 0)
    atomic_store(board + UNFINISHED, programs)
    for thread in range(threads):
        first = (programs * thread + threads - 1) // threads
        end = (programs * (thread + 1) + threads - 1) // threads
        atomic_store(_seat(board, thread) + SHARE, first << 32 | end)
    atomic_store(board + POSTED, board[POSTED] + 1)
    for thread in range(1, threads):
        if atomic_load(_seat(board, thread) + ASLEEP):
            atomic_store(_seat(board, thread) + ASLEEP, 0)
            call(sem_post, (_seat(board, thread) + SEMAPHORE,))


@device
def _await_helpers(board, sem_wait):
    for _ in range(LEADER_PATIENCE):
        if not atomic_load(board + UNFINISHED):
            return
        pause()
    atomic_add(board + UNFINISHED, LEADER_ASLEEP)
    while atomic_load(board + UNFINISHED) != LEADER_ASLEEP:
        call(sem_wait, (_seat(board, 0) + SEMAPHORE,))


@device
def _lead(_, board, sem_wait, sem_post, launches, count, cores, busy, workers):
    threads = 1
    for index in range(count):
        if index % STRETCH == 0:
            computing = 0
            for worker in range(workers):
                computing += busy[worker] != 0
            threads = max(cores // max(computing, 1), 1)
        launch = launches + index * LAUNCH
        if min(threads, launch[1]) > 1:
            _post(board, launch, threads, sem_post)
            _run_programs(board, 0, sem_post)
            _await_helpers(board, sem_wait)
        else:
            for program in range(launch[1]):
                call(launch[0], (launch + 2, program))


_libc = ctypes.CDLL(None)
_SEMAPHORE_CALLS = [
    ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (_libc.sem_wait, _libc.sem_post)
]


@functools.cache
def _entries():
    """Return `_lead` and `_help` as C functions. ctypes releases the GIL while they run."""
    word, words = types.int64, types.CPointer(types.int64)
    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    lead = address_of(_lead, (words, word, word, words, word, word, words, word))
    return entry(lead), entry(address_of(_help, (words, word, word)))


def _semaphore(board: NDArray[np.int64], thread: int) -> ctypes.c_void_p:
    return ctypes.c_void_p(board[1 + thread, SEMAPHORE:].ctypes.data)


class _Team:
    """The helper threads of one thread that launches kernels. They exit when that thread does."""

    def __init__(self) -> None:
        memory = mmap.mmap(-1, (1 + MAX_THREADS) * 2 * ROW * 8, mmap.MAP_PRIVATE)  # zeroed, and aligned
        self._board = np.frombuffer(memory, np.int64).reshape(-1, 2 * ROW)
        for thread in range(MAX_THREADS):
            _libc.sem_init(_semaphore(self._board, thread), 0, 0)
        self._threads = 1
        self.arguments = self._board.ctypes.data, *_SEMAPHORE_CALLS
        weakref.finalize(self, _close, self._board).atexit = False

    def rest(self) -> None:
        self._board[0, RESTING] = 1

    def grow(self, threads: int) -> None:
        while self._threads < threads:
            arguments = self._board, self._threads
            threading.Thread(target=_helper_main, args=arguments, name="kernel helper", daemon=True).start()
            self._threads += 1


def _helper_main(board: NDArray[np.int64], thread: int) -> None:
    _entries()[1]((ctypes.c_int64 * 3)(board.ctypes.data, *_SEMAPHORE_CALLS), thread)


def _close(board: NDArray[np.int64]) -> None:
    board[0, CLOSED] = 1
    for thread in range(MAX_THREADS):
        _libc.sem_post(_semaphore(board, thread))


def share(cores: int, busy: NDArray[np.float64]) -> None:
    """Make this thread's kernels divide `cores` equally with the other workers that are computing.

    `busy` is shared memory with a word for each worker, which is not 0 while that worker computes.
    """
    assert busy.flags.c_contiguous
    _local.busy = busy
    _local.sharing = cores, busy.ctypes.data, len(busy)


def rest() -> None:
    """Put this thread's helpers to sleep at once, to free their cores when no launch follows soon."""
    if hasattr(_local, "team"):
        _local.team.rest()


def run(launches: NDArray[np.int64]) -> None:
    """Run `launches` [any, LAUNCH] in order. Each starts once the one before it has ended.

    Unless `share` was called, they get as many threads as PyTorch's operators do.
    """
    cores, *busy = getattr(_local, "sharing", None) or (torch.get_num_threads(), 0, 0)
    cores = min(cores, MAX_THREADS)
    if not hasattr(_local, "team"):
        _local.team = _Team()
    _local.team.grow(cores)
    arguments = *_local.team.arguments, launches.ctypes.data, len(launches), cores, *busy
    _entries()[0]((ctypes.c_int64 * 8)(*arguments), 0)
