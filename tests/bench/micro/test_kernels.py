import argparse
import json

import pytest
import torch

from nebulasd.bench.micro import (
    cpu_matmul_part,
    kernel_parts,
    kernels,
    matmul_part,
    moe_part,
    peers,
    recurrent_part,
    sampling_parts,
)
from nebulasd.kernels.cpu.matrices import matmul
from nebulasd.kernels.moe import mix
from nebulasd.kernels.quantized import multiply

CPU_BENCH = dict(
    device=torch.device("cpu"), dtype=torch.float32, bytes_per_s=1e10, flops_per_s=1e11, quick=True
)


def run(out, *arguments):
    parser = argparse.ArgumentParser()
    kernels.add_arguments(parser)
    kernels.run(parser.parse_args(arguments, argparse.Namespace(out=out, quick=True)))
    return {file.stem.removeprefix("kernels-"): json.loads(file.read_text()) for file in out.glob("*.json")}


def test_on_a_cpu_it_times_its_own_kernels_and_judges_no_target(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    results = run(tmp_path)
    printed = capsys.readouterr().out
    assert "no Triton kernel is timed" in printed and "missing peers: flash-attn, FlashInfer" in printed
    assert set(results) == set(kernels.PARTS) and (tmp_path / "kernels-attention.png").exists()
    assert {row["verdict"] for result in results.values() for row in result["settings"]["targets"]} == {
        "not measured"
    }
    for row in results["attention"]["rows"] + results["prefill"]["rows"]:
        assert ("sdpa_us" in row) != row.get("ragged", False)


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_on_a_gpu_it_judges_the_targets(tmp_path):
    parts = "attention", "sampling", "masks", "transfer", "quantized", "moe", "recurrent"
    results = run(tmp_path, "--only", *parts)
    assert len(results) == 7
    assert all(row["measured"] for result in results.values() for row in result["settings"]["targets"])


def test_a_peer_that_computes_something_else_is_left_out(monkeypatch):
    wrong = {"wrong": lambda problem: lambda: 1.05 * peers.reference(problem)()}
    monkeypatch.setattr(peers, "find_peers", lambda device: (wrong, []))
    bench = kernel_parts.Bench(**CPU_BENCH)
    assert next(kernel_parts.attention(bench))["vs_best_peer"] is None
    assert bench.notes == {"wrong is left out where it computed something else"}


@pytest.mark.parametrize(
    ("part", "module", "name", "wrong"),
    [
        ("transfer", kernel_parts, "copy_kv", lambda *args, to_host: None),
        ("masks", sampling_parts, "sample", lambda logits, metadata, out, *_: out.fill_(-1)),
        ("quantized", matmul_part, "multiply", lambda *args: 1.05 * multiply(*args)),
        ("cpu-products", cpu_matmul_part, "matmul", lambda *args: 1.05 * matmul(*args)),
        ("moe", moe_part, "mix", lambda *args: 1.05 * mix(*args)),
    ],
)
def test_a_wrong_kernel_stops_the_benchmark(part, module, name, wrong, monkeypatch):
    monkeypatch.setattr(module, name, wrong)
    with pytest.raises(RuntimeError, match="disagrees with its reference"):
        next(kernels.PARTS[part][0](kernel_parts.Bench(**CPU_BENCH)))


@pytest.mark.parametrize("name", ["convolve", "delta_rule", "gated_norm"])
def test_a_wrong_recurrent_kernel_stops_the_benchmark(name, monkeypatch):
    monkeypatch.setattr(recurrent_part, name, lambda first, *_: first.flatten(1))
    monkeypatch.setattr(kernel_parts.Bench, "us", lambda *_: 1.0)
    with pytest.raises(RuntimeError, match=f"{name} disagrees with its reference"):
        list(recurrent_part.recurrent(kernel_parts.Bench(**CPU_BENCH)))


def test_the_delta_rule_is_judged_at_batch_32():
    shapes = [("delta_rule", 32, 0.8), ("delta_rule", 32, 0.6), ("delta_rule", 1, 0.1), ("convolve", 32, 0.2)]
    rows = [dict(kernel=kernel, batch=batch, bandwidth=share) for kernel, batch, share in shapes]
    [verdict] = kernels.targets("recurrent", rows)
    assert (verdict["measured"], verdict["verdict"]) == (0.6, "MISSED")


def test_a_quantized_matmul_has_one_target_for_a_few_rows_and_one_for_all():
    shapes = [("int4", 16, 2.6), ("int4", 256, 0.7), ("fp8", 1, 1.5), ("fp8", 32, 1.2)]
    rows = [dict(weights=form, rows=rows, vs_cublas=ratio) for form, rows, ratio in shapes]
    verdicts = [(row["measured"], row["verdict"]) for row in kernels.targets("quantized", rows)]
    assert verdicts == [(2.6, "met"), (1.5, "MISSED"), (None, "not measured"), (0.7, "MISSED")]


def test_targets_are_judged_by_their_worst_shape():
    shape = dict(batch=32, context=1024)
    rows = [
        dict(shape, tokens=1, us=10, bandwidth=0.8, vs_best_peer=2.0, layer_major_us=10),
        dict(shape, tokens=5, us=12, bandwidth=0.7, vs_best_peer=0.72),
    ]
    verdicts = [(row["measured"], row["verdict"]) for row in kernels.targets("attention", rows)]
    assert verdicts == [
        (0.7, "MISSED"),
        (None, "not measured"),
        (pytest.approx(1.2), "met"),
        (0.72, "MISSED"),
        (1.2, "MISSED"),
        (1.0, "met"),
    ]
