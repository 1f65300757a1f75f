"""A node's host stores: which stages need one, and how large each is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nebulasd.ragged import BLOCK
from nebulasd.runtime.fleet.shared import Arena
from nebulasd.runtime.setup.layout import Setup
from nebulasd.scheduler.tables.workers import WorkerSpec

# A host store's size, as a multiple of the workers' KV pools. Under `retain` the store mirrors the KV pools.
# Under `evict` it holds every request's KV, while a KV pool holds only two batches.
POOLS_PER_STORE = {"retain": 1, "evict": 4}
MOST_BYTES_PER_GPU = 32 << 30  # pinning takes time
MOST_TOKENS = 1 << 22


@dataclass(frozen=True)
class Store:
    """One stage's KV in host memory.

    The store is mapped at the largest size that it may reach, but only used or pinned pages cost memory.
    """

    parts: tuple[Arena, ...]  # for each rank, the KV of that rank's attention heads
    blocks: int
    per_pool_block: int = 0  # if not 0, store blocks wanted per block of the stage's KV pools on one GPU
    settled: bool = False  # the size is final, and the scheduler relies on all `blocks`

    def wanted(self, pool_blocks: int) -> int:
        """Return how many store blocks to use, given the blocks of the stage's KV pools on one device."""
        if self.settled or not self.per_pool_block:
            return self.blocks
        return min(self.blocks, self.per_pool_block * pool_blocks)


def make_stores(
    setup: Setup, devices: Mapping[int, Sequence[str]], cpu_tokens: int, memory: int
) -> dict[int, Store]:
    """Allocate a host store for each stage that needs one.

    `devices` are those that this node offers each stage. `cpu_tokens` is a CPU worker's KV pool size.
    """
    options = setup.options
    stages = {index: stage for index, stage in setup.stages.items() if setup.has_store(index)}
    token_bytes = sum(stage.token_bytes * stage.ranks for stage in stages.values())
    if (size := (options.host_kv_tokens or 0) * token_bytes) > memory:
        raise ValueError(
            f"the host stores need {size:,} bytes, but {memory:,} are free; lower --host-kv-tokens"
        )
    stores = {}
    for index, stage in stages.items():
        gpus = len(set(devices[index]) - {"cpu"})
        per_pool_block = 0
        if options.host_kv_tokens:
            tokens = options.host_kv_tokens
        elif gpus:
            tokens = min(min(memory // 3, gpus * MOST_BYTES_PER_GPU) // token_bytes, MOST_TOKENS)
            per_pool_block = POOLS_PER_STORE[options.kv] * max(1, min(gpus, stage.workers))
        else:
            tokens = cpu_tokens // (2 if options.kv == "retain" else 1)
        blocks = max(1, tokens // BLOCK)
        parts = tuple(Arena(blocks * BLOCK * stage.token_bytes) for _ in range(stage.ranks))
        stores[index] = Store(parts, blocks, per_pool_block)
    return stores


def settle(stores: dict[int, Store], specs: Sequence[WorkerSpec]) -> None:
    """Fix each store's size at the number of blocks that all of its first workers can access."""
    for spec in specs:
        if store := stores.get(spec.stage):
            stores[spec.stage] = replace(store, blocks=min(store.blocks, spec.host_blocks), settled=True)
