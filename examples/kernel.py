# mypy: allow-untyped-defs
"""A kernel beside its reference, checked with no GPU: TRITON_INTERPRET=1 python -m examples.kernel"""

import torch
import triton
import triton.language as tl

from nebulasd.kernels.dispatch import with_twin

TILE = 1024


def soft_cap_reference(logits: torch.Tensor, cap: float) -> None:
    logits.copy_(cap * torch.tanh(logits.float() / cap))


@triton.jit(do_not_specialize=["count"])
def _soft_cap(logits, cap, count, TILE: tl.constexpr):
    """`logits` is contiguous, with `count` elements. A program owns TILE of them."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    x = tl.load(logits + at, mask=at < count).to(tl.float32)
    tl.store(logits + at, cap * (2 * tl.sigmoid(2 * x / cap) - 1), mask=at < count)


@with_twin(soft_cap_reference)
def soft_cap(logits: torch.Tensor, cap: float) -> None:
    _soft_cap[(triton.cdiv(logits.numel(), TILE),)](logits, cap, logits.numel(), TILE)


if __name__ == "__main__":
    for size in (TILE - 1, TILE, TILE + 1):
        actual = 50 * torch.randn(size, device="cuda" if torch.cuda.is_available() else "cpu")
        expected = actual.clone()
        soft_cap(actual, 30.0)
        soft_cap_reference(expected, 30.0)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    print("the kernel matches its reference")
