"""A node's host stores: which stages need one, and how large each is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nebulasd.ragged import BLOCK
from nebulasd.runtime.fleet.shared import Arena
from nebulasd.runtime.setup.layout import Setup
from nebulasd.scheduler.tables.workers import WorkerSpec

# Under `retain` a store copies the pools. Under `evict` it holds every request, and they only two batches.
POOLS_PER_STORE = {"retain": 1, "evict": 4}
MOST_BYTES_PER_GPU = 32 << 30  # pinning takes time
MOST_TOKENS = 1 << 22


@dataclass(frozen=True)
class Store:
    """It is as large as it may become, and costs memory only as far as it is used or pinned."""

    parts: tuple[Arena, ...]  # for each rank, the KV of its heads
    blocks: int
    per_pool_block: int = 0  # if not 0, it needs only this many for each block of one GPU's pools
    settled: bool = False  # the scheduler counts on all `blocks`

    def wanted(self, pool_blocks: int) -> int:
        if self.settled or not self.per_pool_block:
            return self.blocks
        return min(self.blocks, self.per_pool_block * pool_blocks)


def make_stores(
    setup: Setup, devices: Mapping[int, Sequence[str]], cpu_tokens: int, memory: int
) -> dict[int, Store]:
    """`devices` are those that this node offers each stage, and `cpu_tokens` is a CPU worker's pool."""
    options = setup.options
    stages = {index: stage for index, stage in setup.stages.items() if setup.has_store(index)}
    token_bytes = sum(stage.token_bytes * stage.ranks for stage in stages.values())
    if (size := (options.host_kv_tokens or 0) * token_bytes) > memory:
        raise ValueError(
            f"the host stores need {size:,} bytes, but {memory:,} are free; lower --host-kv-tokens"
        )
    stores = {}
    for index, stage in stages.items():
        gpus, per_pool_block = len(set(devices[index]) - {"cpu"}), 0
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
    """Fix each store at what all of its first workers reach."""
    for spec in specs:
        if store := stores.get(spec.stage):
            stores[spec.stage] = replace(store, blocks=min(store.blocks, spec.host_blocks), settled=True)
