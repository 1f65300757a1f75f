"""Threads that play the ranks of a sharded decoder."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from nebulasd.model.network.shard import Shard


def on_ranks(size, task):
    """`task(shard)` on every rank at once. Returns each rank's result."""
    barrier, sent = threading.Barrier(size, timeout=60), [None] * size

    def play(rank):
        def all_gather(x):
            assert x.is_contiguous()
            sent[rank] = x
            barrier.wait()
            gathered = torch.stack(sent)
            barrier.wait()
            return gathered

        try:
            return task(Shard(rank, size, lambda x: x.copy_(all_gather(x).sum(0)), all_gather))
        except threading.BrokenBarrierError:
            return None  # the rank that broke it raises the cause
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as threads:
        results = list(threads.map(play, range(size)))
    assert not barrier.broken, "the ranks made different calls"
    return results
