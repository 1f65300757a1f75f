"""`nebulasd bench kernels`: each kernel beside its peers, the machine's limit and its target."""

import argparse
import statistics
from collections.abc import Callable, Iterator

import torch

from nebulasd.bench.common import report
from nebulasd.bench.common.report import Row
from nebulasd.bench.common.timing import measure_machine
from nebulasd.bench.micro import (
    cpu_matmul_part,
    kernel_parts,
    matmul_part,
    moe_part,
    recurrent_part,
    sampling_parts,
)
from nebulasd.bench.micro.peers import find_peers

# Each part, and its plot: x, y, and the columns that name a series.
PARTS = {
    "attention": (kernel_parts.attention, "batch", "bandwidth", ("model", "tokens", "context", "ragged")),
    "prefill": (kernel_parts.prefill, "tokens", "peak_flops", ("model", "held")),
    "sampling": (sampling_parts.sampling, "batch", "us", ("sampling",)),
    "masks": (sampling_parts.masks, "batch", "us", ("sampling",)),
    "transfer": (kernel_parts.transfer, "mib", "vs_one_copy", ("kind", "to")),
    "fusions": (kernel_parts.fusions, "tokens", "bandwidth", ("fusion", "model")),
    "quantized": (matmul_part.matmuls, "rows", "vs_cublas", ("weights", "matrix")),
    "moe": (moe_part.moe, "tokens", "bandwidth", ("weights",)),
    "recurrent": (recurrent_part.recurrent, "tokens", "bandwidth", ("kernel", "batch")),
    "cpu-products": (cpu_matmul_part.matmuls, "rows", "over_read", ("weights", "matrix")),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=PARTS, nargs="+", help="run only these parts")


def run(args: argparse.Namespace) -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype = (torch.device("cuda"), torch.bfloat16) if on_gpu else (torch.device("cpu"), torch.float32)
    torch.manual_seed(0)
    bytes_per_s, flops_per_s = measure_machine(device, dtype)
    label = torch.cuda.get_device_name(device) if on_gpu else "CPU: no Triton kernel is timed"
    print(f"{label}; measured {bytes_per_s / 1e9:,.0f} GB/s and {flops_per_s / 1e12:.3g} TFLOP/s in {dtype}")
    missing = find_peers(device)[1]
    if missing:
        print(f"missing peers: {', '.join(missing)}")
    settings = dict(device=label, dtype=str(dtype), quick=args.quick, missing_peers=missing)
    settings |= dict(bytes_per_s=bytes_per_s, flops_per_s=flops_per_s)

    for name in args.only or [name for name in PARTS if not (on_gpu and name == "cpu-products")]:
        part, x, y, series = PARTS[name]
        bench = kernel_parts.Bench(device, dtype, bytes_per_s, flops_per_s, args.quick)
        rows = list(part(bench))
        report.table(rows, f"{name} ({label})")
        for note in sorted(bench.notes):
            print(note)
        verdicts = list(targets(name, rows if on_gpu else []))
        if verdicts:
            report.table(verdicts, f"{name}: targets, set for an H100")
        report.save(
            args.out, f"kernels-{name}", settings | dict(notes=sorted(bench.notes), targets=verdicts), rows
        )
        named = [row | dict(series=" ".join(f"{key}={row[key]}" for key in series)) for row in rows]
        report.plot(args.out, f"kernels-{name}", named, x, y, by="series", logx=True)


def _verdict(
    what: str,
    values: list[float],
    sign: str,
    bound: float,
    summary: Callable[[list[float]], float] | None = None,
) -> Row:
    """Judge a target by `summary` of the values, which by default is the worst of them."""
    row: Row = dict(target=what, wanted=f"{sign} {bound}", measured=None, verdict="not measured")
    if values:
        measured = (summary or (min if sign == ">=" else max))(values)
        met = measured >= bound if sign == ">=" else measured <= bound
        row |= dict(measured=measured, verdict="met" if met else "MISSED")
    return row


def targets(part: str, rows: list[Row]) -> Iterator[Row]:
    if part == "attention":
        yield from _attention_targets(rows)
    elif part == "sampling":
        for name, bound in ("greedy", 0.01), ("top-k, top-p", 0.05):
            shares = [
                row["of_verification_floor"] for row in rows if (row["sampling"], row["batch"]) == (name, 32)
            ]
            yield _verdict(f"{name}, 32 x 5 rows, over the floor of their verification", shares, "<=", bound)
    elif part == "masks":
        shares = [row["of_verification_floor"] for row in rows if row["batch"] == 32]
        yield _verdict(
            "a mask on each of 32 x 5 rows, over the floor of their verification", shares, "<=", 0.03
        )
    elif part == "quantized":
        for form, bound in ("int4", 2.5), ("fp8", 1.6), ("int8", 1.6):
            ratios = [row["vs_cublas"] for row in rows if row["weights"] == form and row["rows"] <= 16]
            yield _verdict(f"{form}, 1 to 16 rows, speed over cuBLAS", ratios, ">=", bound)
        yield _verdict("speed over cuBLAS, worst shape", [row["vs_cublas"] for row in rows], ">=", 0.8)
    elif part == "moe":
        for form in moe_part.WEIGHTS:
            shares = [
                row["bandwidth"] for row in rows if row["weights"] == form and 5 <= row["tokens"] <= 160
            ]
            yield _verdict(
                f"{form}, 5 to 160 tokens, share of bandwidth for the experts touched", shares, ">=", 0.7
            )
    elif part == "recurrent":
        shares = [row["bandwidth"] for row in rows if (row["kernel"], row["batch"]) == ("delta_rule", 32)]
        yield _verdict("delta rule, 1 to 4 tokens, batch 32, share of bandwidth", shares, ">=", 0.7)
    elif part == "transfer":
        for kind, bound in ("suffixes", 0.8), ("blocks", 0.9):
            ratios = [row["vs_one_copy"] for row in rows if row["kind"] == kind]
            yield _verdict(f"rate of {kind} over one pinned copy", ratios, ">=", bound)


def _attention_targets(rows: list[Row]) -> Iterator[Row]:
    long = [row for row in rows if row["context"] >= 1024]
    shares = [row["bandwidth"] for row in long if row["batch"] == 32]
    yield _verdict("share of bandwidth at batch 32, context >= 1024", shares, ">=", 0.75)
    shares = [row["bandwidth"] for row in long if row["batch"] >= 128]
    yield _verdict("share of bandwidth from batch 128, context >= 1024", shares, ">=", 0.85)
    ratios = [row["vs_best_peer"] for row in rows if row["vs_best_peer"]]
    yield _verdict(
        "speed over the fastest peer, geometric mean", ratios, ">=", 1.0, statistics.geometric_mean
    )
    yield _verdict("speed over the fastest peer, worst shape", ratios, ">=", 0.85)
    one, five = ([row["us"] for row in rows if row["tokens"] == tokens] for tokens in (1, 5))
    yield _verdict(
        "time with 5 query tokens over 1", [b / a for a, b in zip(one, five, strict=True)], "<=", 1.15
    )
    ratios = [row["us"] / row["layer_major_us"] for row in rows if "layer_major_us" in row]
    yield _verdict(
        "time over a layer-major pool, geometric mean", ratios, "<=", 1.03, statistics.geometric_mean
    )
