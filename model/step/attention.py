"""Attention for a model's layers, with one plan for each distinct attention mask among them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nebulasd.kernels.attention.attend import attend
from nebulasd.kernels.attention.plan import AttentionMask, AttentionPlan
from nebulasd.kernels.attention.planner import AttentionPlanner
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.network.mixers import Attention
from nebulasd.model.step.limits import Int32s
from nebulasd.ragged import Ints
from nebulasd.scheduler.layout import BatchLayout


class LayerPlanner:
    """Like `AttentionPlanner`, but for several attention masks, whose packed plans lie end to end."""

    def __init__(
        self,
        config: ModelConfig,
        attention_masks: Sequence[AttentionMask],
        dtype: torch.dtype,
        device: torch.device,
        slack: int = 0,
        trees: bool = False,
    ) -> None:
        self._config = config
        self._attention_masks = attention_masks
        self._dtype = dtype
        shape = config.heads, config.kv_heads, config.head_dim
        self._planners = [
            AttentionPlanner(*shape, dtype, device, attention_mask=attention_mask, slack=slack, trees=trees)
            for attention_mask in dict.fromkeys(attention_masks)
        ]

    def packed_length(self, size: int) -> int:
        return sum(self._lengths(size))

    def write(
        self,
        packed: Int32s,
        size: int,
        num_computed: Ints,
        counts: Ints,
        table_starts: Ints,
        branches: Ints | None = None,
    ) -> None:
        for planner, length in zip(self._planners, self._lengths(size)):
            planner.write(packed[:length], size, num_computed, counts, table_starts, branches)
            packed = packed[length:]

    def write_layout(self, packed: Int32s, size: int, layout: BatchLayout) -> None:
        branches = layout.branches() if layout.has_trees else None
        self.write(packed, size, layout.num_computed, layout.counts, layout.table_starts, branches)

    def read(self, packed: Tensor, size: int, tables: Tensor) -> list[AttentionPlan]:
        parts = packed.split(self._lengths(size))
        return [planner.read(part, size, tables) for planner, part in zip(self._planners, parts)]

    def attentions(self, plans: Sequence[AttentionPlan]) -> list[Attention]:
        """Return each layer's attention function. All of them write to the same output buffer."""
        config = self._config
        shape = len(plans[0].sequences), config.heads, config.head_dim
        out = torch.zeros(shape, dtype=self._dtype, device=plans[0].tables.device)  # padding rows stay 0

        def attention_for(plan: AttentionPlan) -> Attention:
            def attention(qkv: Tensor, kv: Tensor) -> Tensor:
                attend(qkv[:, : config.heads], kv, plan, out, config.scales.attention)
                return out

            return attention

        by_mask = {plan.attention_mask: attention_for(plan) for plan in plans}
        return [by_mask[attention_mask] for attention_mask in self._attention_masks]

    def _lengths(self, size: int) -> list[int]:
        return [planner.packed_length(size) for planner in self._planners]
