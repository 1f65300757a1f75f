# mypy: allow-untyped-defs
"""Matmul of float32 rows by a matrix stored in panels (see `panels.py`), with float32 sums.

A weight is widened once for up to ROWS rows, so a few rows take about as long as one: the time of reading
the matrix. Every tile adds the same terms in the same order, so a row's bits never depend on the others.
"""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from nebulasd.kernels.cpu.access import load, load_rows, load_up_to, store, store_rows, store_up_to
from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.host import LANES, REGISTERS
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.panels import FORMS, PANEL, STREAMS, Panels
from nebulasd.kernels.cpu.pointers import Bytes, Constant, Floats, Ints, prefetch, scratch
from nebulasd.kernels.cpu.tiles import fma, full, sum_of

ROWS = 6
MAX_RUN = 256  # inputs that are summed before they are scaled and added to the total
MAX_SHIFTED_RUN = 128  # with zero points, whose terms are far larger than what they cancel to
# The outputs of a strip, for 1 row, for 2, and for more. Its sums fill most of the registers.
WIDE, MIDDLE, NARROW = (LANES * count for count in ((8, 4, 2) if REGISTERS == 16 else (8, 8, 4)))
BLOCK = 4096  # bytes of codes that the strips take in turn
LEAD = BLOCK // STREAMS + 256  # bytes of each stream by which prefetches run ahead
JOB = 3  # int32s in a job of a grouped matmul: the matrix's index, the first row, the number of rows


@device
def _strips(zero, x, stride, count, codes, apart, sums, ahead, passes, WIDEN, BITS):
    """Write to `sums` [rows, PANEL] the matmul of `count` inputs and their codes, one strip at a time.

    A strip is the part of a panel's outputs whose sums fit in registers, and has the shape of `zero`. The
    first strip brings a block of codes into L1 for the others. Memory would idle during the others, so all
    strips prefetch from `ahead` on, at an even pace. With a single strip, the hardware prefetcher is faster.
    """
    rows, columns = zero.rows, zero.columns
    step = PANEL * BITS // 8
    span = columns * BITS // 8
    pace = (span + passes - 1) // passes
    block = BLOCK // step if passes == 1 and columns < PANEL else count
    begin = 0
    while begin < count:
        end = min(begin + block, count)
        for first in range(0, PANEL, columns):
            tile = load_rows(sums + first, PANEL, rows, columns) if begin else zero
            at, cursor = begin, codes + begin // STREAMS * step
            while at < end:
                for stream in range(STREAMS if columns < PANEL else 0):
                    prefetch(ahead + stream * apart, span)
                tile = fma(load_rows(x + at, stride, rows, 1), WIDEN(cursor, first, columns), tile)
                tile = fma(
                    load_rows(x + at + 1, stride, rows, 1), WIDEN(cursor + apart, first, columns), tile
                )
                tile = fma(
                    load_rows(x + at + 2, stride, rows, 1), WIDEN(cursor + 2 * apart, first, columns), tile
                )
                tile = fma(
                    load_rows(x + at + 3, stride, rows, 1), WIDEN(cursor + 3 * apart, first, columns), tile
                )
                ahead += pace
                cursor += step
                at += STREAMS
            store_rows(sums + first, PANEL, tile)
        begin = end


@device
def _sum(x, count):
    total = full(1, 16, 0.0)
    for at in range(0, count, 16):
        total += load_up_to(x + at, 16, count - at, 0.0)
    return sum_of(total)


@Kernel
def _multiply(
    program: int,
    x: Floats,  # [rows, inputs]
    bias: Floats,  # [outputs], or null
    out: Floats,  # [rows, outputs]
    jobs: Ints,  # [any, JOB], or null for all rows times the first matrix
    rows: int,
    outputs: int,  # the rest is as in `Panels`
    inputs: int,
    group: int,
    codes: Bytes,
    apart: int,  # bytes between its streams
    scales: Floats,
    zeros: Bytes,
    WIDEN: Constant,
    BITS: Constant,
) -> None:
    """A program owns one panel of one job, for all its rows."""
    panels = (outputs + PANEL - 1) // PANEL
    panel, column = program % panels, program % panels * PANEL
    if jobs:
        job = jobs + program // panels * JOB
        panel += job[0] * panels
        x += job[1] * inputs
        out += job[1] * outputs
        rows = job[2]
    step = PANEL * BITS // 8
    size, groups = inputs // STREAMS * step, inputs // group
    codes += panel * size
    if scales:
        scales += panel * groups * PANEL
    if zeros:
        zeros += panel * groups * step

    sums, totals = scratch(ROWS, PANEL, np.float32), scratch(ROWS, PANEL, np.float32)
    passes = (rows + ROWS - 1) // ROWS
    for index in range(passes):
        first = index * rows // passes
        height = (index + 1) * rows // passes - first
        pass_x = x + first * inputs
        ahead = codes + (
            LEAD if passes == 1 else size + index * size // passes
        )  # passes share the next panel
        for row in range(height):
            start = load_up_to(bias + column, PANEL, outputs - column, 0.0) if bias else full(1, PANEL, 0.0)
            store(totals + row * PANEL, start)
        begin = part = 0
        while begin < inputs:
            count = min(MAX_SHIFTED_RUN if zeros else MAX_RUN, (part + 1) * group - begin)
            rest = (
                pass_x + begin,
                inputs,
                count,
                codes + begin // STREAMS * step,
                apart,
                sums,
                ahead,
                passes,
                WIDEN,
                BITS,
            )
            if height == 1:
                _strips(full(1, WIDE, 0.0), *rest)
            elif height == 2:
                _strips(full(2, MIDDLE, 0.0), *rest)
            elif height == 3:
                _strips(full(3, NARROW, 0.0), *rest)
            elif height == 4:
                _strips(full(4, NARROW, 0.0), *rest)
            elif height == 5:
                _strips(full(5, NARROW, 0.0), *rest)
            else:
                _strips(full(6, NARROW, 0.0), *rest)
            for row in range(height):
                run = load(sums + row * PANEL, PANEL)
                if zeros:  # sum(x * (w - zero)) = sum(x * w) - zero * sum(x)
                    shift = -_sum(pass_x + row * inputs + begin, count)
                    run = fma(shift, WIDEN(zeros + part * step, 0, PANEL), run)
                scale = load(scales + part * PANEL, PANEL) if scales else full(1, PANEL, 1.0)
                store(totals + row * PANEL, fma(run, scale, load(totals + row * PANEL, PANEL)))
            ahead += count // STREAMS * step // passes
            begin += count
            part += begin == (part + 1) * group
        for row in range(height):
            store_up_to(
                out + (first + row) * outputs + column, load(totals + row * PANEL, PANEL), outputs - column
            )


def multiply(x: Tensor, matrix: Panels, bias: Tensor | None = None, jobs: Tensor | None = None) -> Tensor:
    """Return `x @ matrix.T + bias` for a float32 `x`. With `jobs`, rows in no job are left unwritten."""
    rows, inputs = x.shape
    form = FORMS[matrix.kind]
    x = F.pad(x, (0, matrix.inputs - inputs)) if inputs < matrix.inputs else x.contiguous()
    assert x.shape[1] == matrix.inputs
    out = x.new_empty(rows, matrix.outputs)
    _multiply[-(-matrix.outputs // PANEL) * (1 if jobs is None else len(jobs))](
        x, bias, out, jobs, rows, matrix.outputs, matrix.inputs, matrix.group,
        matrix.codes, matrix.codes.nbytes // STREAMS, matrix.scales, matrix.zeros, form.widen, form.bits,
    )  # fmt: skip
    return out
