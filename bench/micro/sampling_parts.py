"""The parts of `nebulasd bench kernels` that time sampling, with and without a grammar's masks."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nebulasd.bench.common.report import Row
from nebulasd.bench.common.roofline import Machine, Roofline
from nebulasd.bench.micro.kernel_parts import MODELS, Bench, require
from nebulasd.kernels.accept import accept
from nebulasd.kernels.sampling import sample, sample_reference
from nebulasd.kernels.sampling_metadata import END, MASK_COLUMN, make_metadata
from nebulasd.kernels.transfer import copy_int32
from nebulasd.scheduler.messages import SAMPLING

SAMPLINGS = {  # temperature, top-k, top-p
    "greedy": (0, 0, 1),
    "temperature": (0.7, 0, 1),
    "top-p": (0.7, 0, 0.9),
    "top-k, top-p": (0.7, 50, 0.9),
}


def sampling(bench: Bench) -> Iterator[Row]:
    """Time sampling and acceptance at depth 4 on random logits, against a verification at context 1,024."""
    for batch, name in itertools.product(bench.sizes(full=[1, 32, 128], quick=[32], cpu=[1]), SAMPLINGS):
        yield _sampling_row(bench, batch, name)


def _sampling_row(bench: Bench, batch: int, name: str) -> Row:
    logits, metadata = _sampling_inputs(bench, batch, name)
    rows = len(logits)
    sampled, expected, emitted, proposed = (metadata.new_full((rows,), END) for _ in range(4))

    def ours() -> None:
        sample(logits, metadata, sampled)
        accept(sampled, proposed, emitted)

    row: Row = dict(sampling=name, batch=batch, us=bench.us(ours))
    row["twin_us"] = bench.us(partial(sample_reference, logits, metadata, expected), graph=False)
    # Rounding may move a token across the edge of a nucleus.
    require(int((sampled != expected).sum()) <= rows // 100, "sampling")
    if name == "greedy":
        require(torch.equal(sampled.long(), logits.argmax(1)), "greedy sampling")
        row["argmax_us"] = bench.us(partial(logits.argmax, 1))
    row["bandwidth"] = logits.nbytes / bench.bytes_per_s * 1e6 / row["us"]
    return row | dict(of_verification_floor=row["us"] / _verification_us(bench, batch))


def masks(bench: Bench) -> Iterator[Row]:
    """Time copying a random mask for each of 5 positions and sampling with it, beside unmasked sampling.

    The host makes the masks while the forward runs, so that time is not counted.
    """
    batches = bench.sizes(full=[1, 32, 128], quick=[32], cpu=[1])
    for batch, name in itertools.product(batches, ("greedy", "top-k, top-p")):
        yield _mask_row(bench, batch, name)


def _mask_row(bench: Bench, batch: int, name: str) -> Row:
    logits, plain = _sampling_inputs(bench, batch, name)
    rows, vocab = logits.shape
    metadata = plain.clone()
    metadata[:, MASK_COLUMN] = torch.arange(1, rows + 1, device=bench.device)
    bitmasks = plain.new_zeros(rows, -(-vocab // 32))
    on_host = torch.empty(bitmasks.numel(), dtype=torch.int32, pin_memory=bench.on_gpu).random_(
        -(2**31), 2**31
    )
    sampled, expected, untouched = plain.new_empty(rows), plain.new_empty(rows), logits.clone()

    def masked() -> None:
        copy_int32(bitmasks.view(-1), on_host, to_host=False)
        sample(logits, metadata, sampled, None, bitmasks)

    plain_us = bench.us(partial(sample, logits, plain, sampled, None, bitmasks))
    us = bench.us(masked)
    sample_reference(untouched, metadata, expected, None, bitmasks)
    require(int((sampled != expected).sum()) <= rows // 100, "masked sampling")
    added = (us - plain_us) / _verification_us(bench, batch)
    return dict(sampling=name, batch=batch, us=us, plain_us=plain_us, of_verification_floor=added)


def _sampling_inputs(bench: Bench, batch: int, name: str) -> tuple[Tensor, Tensor]:
    """Return random logits and their sampling metadata, for 5 positions of each sequence."""
    records = np.zeros(5 * batch, SAMPLING)
    records["temperature"], records["top_k"], records["top_p"] = SAMPLINGS[name]
    metadata = torch.from_numpy(make_metadata(records, np.arange(len(records)))).to(bench.device)
    return 3 * bench.randn(len(records), MODELS["8B"].vocab_size), metadata


def _verification_us(bench: Bench, batch: int) -> float:
    roofline = Roofline(MODELS["8B"], bench.dtype.itemsize, Machine(bench.bytes_per_s, bench.flops_per_s))
    return 1e6 * roofline.forward(5 * batch, 5 * batch, 1024 * batch, batch).seconds
