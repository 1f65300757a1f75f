"""The quick form of each part of bench/gpu.mk, with tiny models."""

import json
import multiprocessing
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nebulasd.bench.common import timing
from nebulasd.bench.engine import hf, throughput
from nebulasd.bench.engine.hf import serve
from nebulasd.bench.micro import kernel_parts
from nebulasd.cli import main
from tests.heads import LAYERS, Oracle
from tests.standin import nvml
from tests.tiny import make_pair

pytestmark = pytest.mark.standin

ROOT = Path(__file__).parents[2]
LIKE_AUTO = ("gpu-bench-auto-low", "gpu-bench-auto-zero", "gpu-bench-long", "gpu-throughput")


def make(*arguments):
    return subprocess.check_output(
        ["make", "--silent", "--no-print-directory", *arguments], cwd=ROOT, text=True
    )


def serve_on_the_cpu(system, setup, device, loads, graphs=False):
    """transformers' batching uses far more of CUDA than the stand-in has."""
    if graphs:
        raise RuntimeError("the stand-in cannot capture transformers")
    return serve(system, setup, "cpu", loads)


@pytest.fixture(autouse=True)
def fit_for_a_cpu(monkeypatch):
    """Even quick kernel shapes are a GPU's, and a spawned process would import torch again."""
    monkeypatch.setattr(kernel_parts.Bench, "sizes", lambda self, full, quick, cpu: cpu)
    monkeypatch.setattr(timing, "SAMPLES", 1)
    monkeypatch.setattr(timing, "CALLS_PER_GRAPH", 1)
    monkeypatch.setattr(throughput, "_SPAWN", multiprocessing.get_context("forkserver"))
    monkeypatch.setattr(hf, "serve", serve_on_the_cpu)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps(dict(GPU=2)))  # Ray has an NVML of its own


@pytest.mark.parametrize("part", LIKE_AUTO)
def test_part_that_repeats_auto_has_flags_that_parse(part, monkeypatch, tmp_path):
    seen = []
    monkeypatch.setattr(throughput, "run", seen.append)
    assert main(shlex.split(make(part, "GPU_BENCH=echo bench", f"OUT={tmp_path}"))) == 0
    assert seen[0].load_format == "dummy"


@pytest.mark.parametrize("part", [part for part in make("gpu-parts").split() if part not in LIKE_AUTO])
def test_part_runs_and_writes_its_results(part, pairs, tmp_path, tmp_path_factory):
    """make prints the command, which then runs here, where torch is loaded already."""
    target, draft = pairs["qwen3"]
    variables = dict(PY=sys.executable, OUT=tmp_path, GPU_TARGET=target, GPU_DRAFT=draft, QUICK=1)
    if part == "gpu-bench-head":  # a head reads more layers than the usual tiny target has
        target, _ = make_pair(tmp_path_factory.mktemp("deep"), "qwen3", num_hidden_layers=LAYERS)
        head = Oracle("dspark", target).save(tmp_path_factory.mktemp("head"))
        variables |= dict(GPU_TARGET=target, GPU_HEAD=head)
    if part == "gpu-bench-mtp":
        variables["GPU_HYBRID"], _ = make_pair(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")
    command = make(part, "GPU_BENCH=echo bench", *(f"{name}={value}" for name, value in variables.items()))
    assert main(shlex.split(command)) == 0
    results = [json.loads(file.read_text()) for file in tmp_path.glob("*/*.json") if file.stem != "profile"]
    assert results
    for result in results:
        assert result["rows"] and result["hardware"]["gpus"][0] == nvml.NAME
