"""The scheduling options, shared by the engine and the simulator."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from nebulasd import checks
from nebulasd.ragged import BLOCK
from nebulasd.scheduler.messages import MAX_DEPTH, MAX_TREE

MAX_KV_TOKENS = 2**30  # slots are numbered in 32 bits
MAX_MS = 10**9
MAX_AUTO_DEPTH = 7  # for a drafter that takes a forward for each token
MAX_ONE_PASS_DEPTH = 15  # for one-pass drafters, and for lookups


def option(
    default: Any,
    help: str,
    kind: type = str,
    *,
    choices: tuple[str, ...] = (),
    low: float = -math.inf,
    high: float = math.inf,
) -> Any:
    """A field that is both a keyword and a flag. It takes one of `choices`, or a `kind` within bounds."""
    return field(default=default, metadata=dict(help=help, kind=kind, choices=choices, low=low, high=high))


@dataclass(frozen=True, kw_only=True)
class Checked:
    """A dataclass of `option` fields, which refuses bad values by name."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value is not None or spec.default is not None:
                rule = spec.metadata
                checks.option(spec.name, value, rule["kind"], rule["choices"], rule["low"], rule["high"])


@dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    draft_workers: int | None = option(None, "M; by default one per draft device", int, low=0, high=1024)
    target_workers: int | None = option(None, "N; by default one per target device", int, low=1, high=1024)
    tensor_parallel_size: int = option(
        1, "devices that share each target worker's model", int, low=1, high=64
    )
    depth: int | str = option(
        "auto", "tokens proposed per round", int, choices=("auto",), low=0, high=MAX_DEPTH
    )
    tree_size: int | str = option(
        "auto",
        "the most tokens in a proposal with branches",
        int,
        choices=("auto", "chain"),
        low=1,
        high=MAX_TREE,
    )
    draft_ahead: str = option(
        "auto",
        "whether an idle draft continues past a proposal under verification",
        choices=("auto", "on", "off"),
    )
    topology: str = option("pooled", "placement rule", choices=("pooled", "paired", "colocated"))
    cohorts: int = option(1, "batches in flight on each pair of `paired`", int, low=1, high=64)
    kv: str = option("retain", "what becomes of KV that leaves a bank", choices=("retain", "evict"))
    policy: str | None = option(
        None, "scheduling rule: homes, pooled, fixed or package.module:Class; by default it suits the above"
    )
    max_draft_batch: int | None = option(None, "requests per draft batch", int, low=1, high=4096)
    max_target_batch: int | None = option(None, "requests per target batch", int, low=1, high=4096)
    max_num_batched_tokens: int | None = option(
        None, "tokens per forward, prefill included", int, low=2 * BLOCK, high=65536
    )
    device_kv_tokens: int | None = option(
        None, "KV capacity of each worker", int, low=BLOCK, high=MAX_KV_TOKENS
    )
    host_kv_tokens: int | None = option(
        None, "KV capacity of each host store", int, low=BLOCK, high=MAX_KV_TOKENS
    )
    enable_prefix_caching: bool = option(True, "reuse the KV of prefixes across requests", bool)
    draft_interval_ms: float | None = option(
        None, "service interval of drafts (Eq. 7)", float, low=0, high=MAX_MS
    )
    target_interval_ms: float | None = option(
        None, "service interval of targets (Eq. 7)", float, low=0, high=MAX_MS
    )
    slack_ms: float | None = option(
        None, "delay allowed for forming a batch (Eq. 7)", float, low=0, high=MAX_MS
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.depth, int) and isinstance(self.tree_size, int) and self.depth > self.tree_size:
            raise ValueError(f"depth {self.depth} does not fit in a tree_size of {self.tree_size}")

    @property
    def retains(self) -> bool:
        """Whether KV stays on its device between rounds."""
        return self.kv == "retain" or self.topology != "pooled"

    @property
    def policy_name(self) -> str:
        if self.policy is not None:
            return self.policy
        if self.topology != "pooled":
            return "fixed"
        return "homes" if self.retains else "pooled"

    @property
    def max_depth(self) -> int:
        depth = self.depth if isinstance(self.depth, int) else MAX_ONE_PASS_DEPTH
        return min(depth, self.tree_size) if isinstance(self.tree_size, int) else depth

    @property
    def max_tree(self) -> int:
        """The most tokens in a proposal with branches, or 0 if only chains are wanted."""
        if self.tree_size in ("chain", 1):
            return 0
        return self.tree_size if isinstance(self.tree_size, int) else MAX_TREE

    @property
    def grows_trees(self) -> bool:
        """Whether built-in drafters and lookups add branches. A plug-in's are verified either way."""
        return self.max_tree > 0 and (self.tree_size != "auto" or self.depth == "auto")

    def batch_limits(self, stage: int, depth: int, rows: int, tokens: int) -> tuple[int, int]:
        """The most requests and tokens in a batch, given a device's defaults and the deepest proposal."""
        asked = (self.max_draft_batch, self.max_target_batch)[stage]
        depth = min(depth, MAX_AUTO_DEPTH) if self.depth == "auto" else depth  # only small batches go deeper
        tokens = self.max_num_batched_tokens or max(tokens, (asked or 0) * (depth + 2))
        return min(asked or rows, tokens), tokens
