"""One attention problem, and the ways to compute it.

Peers that cannot read 16-token blocks get their own dense copy of the KV, made outside the timing.
"""

import importlib
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nebulasd.kernels.attention.attend import attend, attend_reference
from nebulasd.kernels.attention.planner import AttentionPlanner
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.ragged import BLOCK, Ints, blocks_for, ranges, slots_of, starts

Run = Callable[[], Tensor]  # its result has the shape of q, or one that `Problem.restore` undoes


class Problem:
    """A batch of sequences with `count` query tokens each, whose KV lies in shuffled blocks of a pool."""

    def __init__(
        self, config: ModelConfig, lengths: Ints, count: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.lengths, self.count = lengths, count
        self.blocks = blocks_for(lengths)
        self.host_tables = np.random.default_rng(0).permutation(self.blocks.sum())
        self.q = torch.randn(len(lengths) * count, config.heads, config.head_dim, device=device, dtype=dtype)
        self.tables = self.ints(self.host_tables)

        # The engine interleaves all layers in a block. A large problem gets as many as there is room for.
        slots, shape = len(self.tables) * BLOCK, (2, config.kv_heads, config.head_dim)
        room = torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else 0
        self.layers = int(np.clip(room // (slots * np.prod(shape) * dtype.itemsize), 1, config.layers))
        self.kv = self.q.new_empty(slots, self.layers, *shape)[:, 0].normal_()
        planner = AttentionPlanner(config.heads, config.kv_heads, config.head_dim, dtype, device)
        self.plan = planner.plan(
            lengths - count, np.full_like(lengths, count), starts(self.blocks), self.tables
        )

    def ints(self, values: Ints) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.q.device)

    def bounds(self, counts: Ints) -> Tensor:
        return self.ints(np.append(0, counts.cumsum()))

    @cached_property
    def packed(self) -> Tensor:
        """The keys and values without paging, as [2, positions of all sequences, KV heads, dim]."""
        positions = ranges(np.zeros_like(self.lengths), self.lengths)
        slots = slots_of(self.host_tables, starts(self.blocks).repeat(self.lengths), positions)
        return self.kv.transpose(0, 1).index_select(1, self.ints(slots))

    def restore(self, out: Tensor) -> Tensor:
        """Give a peer's output the shape of q.

        SDPA returns [sequences, heads, tokens, dim], perhaps with each GQA group folded into the tokens.
        """
        if out.ndim == 3:
            return out
        return out.reshape(len(out), -1, self.count, out.shape[3]).transpose(1, 2).flatten(0, 1)


def paged(problem: Problem, function: Callable[..., None] = attend, *, layer_major: bool = False) -> Run:
    kv, out = problem.kv.contiguous() if layer_major else problem.kv, torch.empty_like(problem.q)

    def run() -> Tensor:
        function(problem.q, kv, problem.plan, out)
        return out

    return run


def reference(problem: Problem) -> Run:
    return paged(problem, attend_reference)


def _sdpa(backend: SDPBackend, problem: Problem) -> Run:
    sequences, count, length = len(problem.lengths), problem.count, int(problem.lengths[0])
    if (problem.lengths != length).any():
        raise NotImplementedError("it takes no ragged batch")
    keys, values = problem.packed.unflatten(1, (sequences, length)).transpose(2, 3)
    q = problem.q.unflatten(0, (sequences, count)).transpose(1, 2)
    prefill = count == length
    mask = None
    if not prefill:
        # With each GQA group folded into the query tokens, SDPA reads KV only once, as our kernel does.
        q = q.reshape(sequences, keys.shape[1], -1, q.shape[3])
        if count > 1:
            mask = (
                q.new_full((count, length), -torch.inf)
                .triu(length - count + 1)
                .repeat(q.shape[2] // count, 1)
            )

    def run() -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                q, keys, values, mask, is_causal=prefill, enable_gqa=prefill
            )

    return run


def _torch_varlen(problem: Problem) -> Run:
    """The FlashAttention-2 inside PyTorch, through the entry that takes ragged batches."""
    bounds = problem.bounds(np.full_like(problem.lengths, problem.count)), problem.bounds(problem.lengths)
    arguments = problem.q, *problem.packed, *bounds, problem.count, int(problem.lengths.max())
    return lambda: torch.ops.aten._flash_attention_forward(*arguments, 0.0, True, False)[0]


def _flash_attn(problem: Problem) -> Run:
    from flash_attn import flash_attn_with_kvcache

    keys, values = (
        torch.nn.utils.rnn.pad_sequence(list(half.split(problem.lengths.tolist())), batch_first=True)
        for half in problem.packed
    )
    q, lengths = problem.q.unflatten(0, (-1, problem.count)), problem.ints(problem.lengths)
    return lambda: flash_attn_with_kvcache(q, keys, values, cache_seqlens=lengths, causal=True).flatten(0, 1)


def _flashinfer(problem: Problem) -> Run:
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    q, pages = problem.q, problem.kv.unflatten(0, (-1, BLOCK)).unbind(2)
    wrapper = BatchPrefillWithPagedKVCacheWrapper(q.new_zeros(2**28, dtype=torch.uint8), "NHD")
    wrapper.plan(
        problem.bounds(np.full_like(problem.lengths, problem.count)),
        problem.bounds(problem.blocks),
        problem.tables,
        problem.ints((problem.lengths - 1) % BLOCK + 1),
        q.shape[1],
        problem.kv.shape[2],
        q.shape[2],
        BLOCK,
        causal=True,
        q_data_type=q.dtype,
    )
    return lambda: wrapper.run(q, pages)


def find_peers(device: torch.device) -> tuple[dict[str, Callable[[Problem], Run]], list[str]]:
    """Return the peers that can run here, and the names of the optional ones that cannot."""
    if device.type != "cuda":
        return {"sdpa": partial(_sdpa, SDPBackend.MATH)}, ["flash-attn", "FlashInfer"]
    peers: dict[str, Callable[[Problem], Run]] = {
        "twin": reference,
        "sdpa_flash": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
        "sdpa_cudnn": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
        "sdpa_efficient": partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
        "torch_varlen": _torch_varlen,
    }
    optional = ("flash-attn", "flash_attn", _flash_attn), ("FlashInfer", "flashinfer", _flashinfer)
    missing = []
    for name, module, peer in optional:
        try:
            importlib.import_module(module)
            peers[module] = peer
        except ImportError:
            missing.append(name)
    return peers, missing
