"""The parts of `nebulasd bench kernels` for attention, copies and fusions, and what all parts share.

Each checks a kernel, then times it and its peers.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nebulasd.bench.common.report import Row
from nebulasd.bench.common.timing import seconds
from nebulasd.bench.micro import peers
from nebulasd.kernels import fused
from nebulasd.kernels.transfer import copy_kv, copy_kv_reference
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.ragged import BLOCK

MODELS = {size: ModelConfig.load(f"Qwen/Qwen3-{size}", dummy=True) for size in ("0.6B", "8B")}
MOST_POSITIONS = 2**20  # in one attention problem: 4 GiB for a layer


@dataclass(frozen=True)
class Bench:
    device: torch.device
    dtype: torch.dtype
    bytes_per_s: float
    flops_per_s: float
    quick: bool
    notes: set[str] = field(default_factory=set)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def sizes(self, *, full: list[Any], quick: list[Any], cpu: list[Any]) -> list[Any]:
        if not self.on_gpu:
            return cpu
        return quick if self.quick else full

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def us(self, call: Callable[[], object], *, graph: bool = True) -> float:
        return 1e6 * seconds(call, self.device, graph=graph)


def agree(ours: Tensor, reference: Tensor) -> bool:
    """Whether each vector's error is within 2% of its own norm. Long contexts give small values."""
    error = (ours.float() - reference.float()).norm(dim=-1)
    return bool((error <= 0.02 * reference.float().norm(dim=-1)).all())


def require(agreed: bool, what: str) -> None:
    if not agreed:
        raise RuntimeError(f"{what} disagrees with its reference implementation")


def _race(bench: Bench, problem: peers.Problem) -> Row:
    reference, ours = peers.reference(problem)(), peers.paged(problem)
    require(agree(ours(), reference), "attention")
    row: Row = dict(layers=problem.layers, us=bench.us(ours))
    if problem.layers > 1:
        row["layer_major_us"] = bench.us(peers.paged(problem, layer_major=True))
    times = {}
    for name, prepare in peers.find_peers(bench.device)[0].items():
        try:
            with warnings.catch_warnings(action="ignore"):
                run = prepare(problem)
                out = problem.restore(run())
        except Exception as error:  # each library refuses a shape in its own way
            reason = str(error).partition("\n")[0][:100]
            bench.notes.add(f"{name} is left out of some shapes: {reason}")
            continue
        if agree(out, reference):
            times[f"{name}_us"] = bench.us(run, graph=name != "twin")
        else:
            bench.notes.add(f"{name} is left out where it computed something else")
    return row | times | dict(vs_best_peer=min(times.values()) / row["us"] if times else None)


def attention(bench: Bench) -> Iterator[Row]:
    grid = itertools.product([1, 8, 32, 128, 512], [128, 1024, 8192, 32768], [False])
    shapes = bench.sizes(
        full=[*grid, (32, 1024, True), (32, 8192, True), (128, 1024, True)],
        quick=[(1, 1024, False), (32, 1024, False), (128, 1024, False), (32, 1024, True)],
        cpu=[(2, 64, False), (4, 64, True)],
    )
    for (model, config), count, (batch, context, ragged) in itertools.product(MODELS.items(), (1, 5), shapes):
        if batch * context > MOST_POSITIONS:
            continue
        # Ragged lengths have the same mean, with a long tail.
        shares = np.random.default_rng(0).exponential(size=batch) if ragged else np.ones(batch)
        lengths = np.maximum(shares / shares.mean() * context, count).astype(int)
        torch.cuda.empty_cache()
        row = _race(bench, peers.Problem(config, lengths, count, bench.device, bench.dtype))
        read = int(lengths.sum()) * config.kv_width // config.layers * bench.dtype.itemsize
        share = read / bench.bytes_per_s * 1e6 / row["us"]
        yield (
            dict(model=model, tokens=count, batch=batch, context=context, ragged=ragged, bandwidth=share)
            | row
        )


def prefill(bench: Bench) -> Iterator[Row]:
    shapes = bench.sizes(
        full=[(16, 128, 0), (4, 512, 0), (1, 2048, 0), (1, 8192, 0), (1, 512, 8192), (1, 2048, 30720)],
        quick=[(1, 2048, 0)],
        cpu=[(1, 64, 0), (1, 16, 48)],
    )
    for (model, config), (batch, count, num_computed) in itertools.product(MODELS.items(), shapes):
        torch.cuda.empty_cache()
        row = _race(
            bench,
            peers.Problem(config, np.full(batch, num_computed + count), count, bench.device, bench.dtype),
        )
        # QK and PV each take 2 FLOPs per query, key, head and dimension. The bracket is a query's mean keys.
        flops = 4 * batch * count * (num_computed + (count + 1) / 2) * config.heads * config.head_dim
        share = flops / bench.flops_per_s * 1e6 / row["us"]
        yield dict(model=model, batch=batch, tokens=count, held=num_computed, peak_flops=share) | row


def transfer(bench: Bench) -> Iterator[Row]:
    """Time copies of Qwen3-8B's KV, as suffixes of 1 to 5 tokens and as whole blocks."""
    shapes = bench.sizes(
        full=[("suffixes", 8), ("suffixes", 32), ("suffixes", 128), ("blocks", 16), ("blocks", 256)],
        quick=[("suffixes", 32), ("blocks", 16)],
        cpu=[("suffixes", 2), ("blocks", 1)],
    )
    for (kind, count), to_host in itertools.product(shapes, (False, True)):
        yield _transfer_row(bench, kind, count, to_host)


def _transfer_row(bench: Bench, kind: str, count: int, to_host: bool) -> Row:
    rng = np.random.default_rng(0)
    width = MODELS["8B"].kv_width
    tokens = rng.integers(1, 6, count) if kind == "suffixes" else np.full(count, BLOCK)
    offsets = rng.integers(0, BLOCK - tokens + 1)
    slots = [rng.permutation(count) * BLOCK + offsets for _ in range(2)]
    segments = torch.from_numpy(np.stack([*slots, tokens], 1)).int()
    pool = bench.randn(count, BLOCK, width)
    host = torch.empty(pool.shape, dtype=pool.dtype, pin_memory=bench.on_gpu).copy_(-2 * pool)
    reference_pool, reference_host = pool.to("cpu", copy=True), host.clone()
    copy_kv_reference(reference_pool, reference_host, segments, to_host=to_host)
    us = bench.us(partial(copy_kv, pool, host, segments.to(bench.device), to_host=to_host))
    require(torch.equal(pool.cpu(), reference_pool) and torch.equal(host, reference_host), "the KV copy")

    near, far = (side.view(-1)[: int(tokens.sum()) * width] for side in (pool, host))
    source, destination = (near, far) if to_host else (far, near)
    one_copy_us = bench.us(partial(destination.copy_, source, non_blocking=True))
    return dict(
        kind=kind,
        segments=count,
        to="host" if to_host else "device",
        mib=near.nbytes / 2**20,
        us=us,
        gb_per_s=near.nbytes / us / 1e3,
        twin_us=bench.us(partial(copy_kv_reference, pool, host, segments, to_host=to_host), graph=False),
        one_copy_us=one_copy_us,
        vs_one_copy=one_copy_us / us,
    )


def fusions(bench: Bench) -> Iterator[Row]:
    sizes = bench.sizes(full=[1, 160, 8192], quick=[160], cpu=[4])
    for (model, config), tokens in itertools.product(MODELS.items(), sizes):
        heads, dim = config.heads + config.kv_heads, config.head_dim
        x, gate_up = bench.randn(tokens, config.hidden), bench.randn(tokens, 2 * config.mlp)
        qkv, kv = (
            bench.randn(tokens, heads + config.kv_heads, dim),
            bench.randn(tokens, 2, config.kv_heads, dim),
        )
        cos_sin, slots = bench.randn(tokens, dim).float(), torch.randperm(tokens, device=bench.device).int()
        cases = {  # the arguments, and the bytes read and written
            "add_rms_norm": ((x, x.flip(1), bench.randn(config.hidden), 1e-6), 4 * x.nbytes),
            "rope_store": (
                (qkv, bench.randn(heads, dim), 1e-6, cos_sin, slots, kv),
                2 * qkv.nbytes + kv.nbytes // 2,
            ),
            "gate_mul": ((gate_up,), 3 * gate_up.nbytes // 2),
        }
        for name, (arguments, moved) in cases.items():
            ours, reference = getattr(fused, name), getattr(fused, f"{name}_reference")
            require(all(map(agree, _effects(ours, arguments), _effects(reference, arguments))), name)
            us, reference_us = bench.us(partial(ours, *arguments)), bench.us(partial(reference, *arguments))
            share = moved / bench.bytes_per_s * 1e6 / us
            yield dict(fusion=name, model=model, tokens=tokens, us=us, twin_us=reference_us, bandwidth=share)


def _effects(function: Callable[..., Tensor | None], arguments: tuple[Any, ...]) -> list[Tensor]:
    """Call the function on copies of its arguments. Return the result and those copies, to be compared."""
    copies = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
    return [value for value in (function(*copies), *copies) if isinstance(value, Tensor)]
