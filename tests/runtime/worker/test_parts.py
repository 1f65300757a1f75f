"""The runtime's pieces that need no engine."""

import argparse

import numpy as np
import pytest
import torch

from nebulasd.ragged import BLOCK
from nebulasd.runtime.fleet.shared import Arena
from nebulasd.runtime.setup import machine
from nebulasd.runtime.setup.flags import add_flags, from_args, to_flags
from nebulasd.runtime.setup.layout import LARGE_PAIR, SMALL_PAIR, StageModel, with_models
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.setup.placement import Placement
from nebulasd.runtime.worker import timings
from nebulasd.runtime.worker.calibrate import calibrate
from nebulasd.runtime.worker.movers import copy_plan, kernel_mover, kv_tensor, memcpy_mover, pin
from nebulasd.runtime.worker.steps import load_stage, make_step, stage_limits
from nebulasd.scheduler.cost import Cost
from nebulasd.scheduler.messages import DRAFT, TARGET
from tests.runtime.support import setup_of

SEGMENTS = np.array([3, 35, 13, 16, 48, 16, 32, 64, 2, 70, 5, 4], np.int32)


def test_a_copy_plan_joins_neighbours_and_bounds_each_group():
    assert copy_plan(SEGMENTS, 1000) == [[(3, 35, 31), (70, 5, 4)]]
    assert copy_plan(SEGMENTS, 20) == [[(3, 35, 13)], [(16, 48, 18)], [(70, 5, 4)]]


KEEP_PINNED = []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("to_host", [False, True])
@pytest.mark.parametrize("mover", [kernel_mover, lambda *args: memcpy_mover(*args, 1)])
def test_movers_copy_the_segments_and_nothing_else(device, to_host, mover):
    stage = StageModel(model="any", config=None, dtype="float32", kv_width=64, max_len=1)
    host = kv_tensor(Arena(6 * 16 * 64 * 4), stage).normal_()
    pool = torch.randn(host.shape).to(device)
    if device == "cuda":
        pin(host)
        KEEP_PINNED.append(host)
    expected = [pool.cpu().flatten(0, 1).clone(), host.flatten(0, 1).clone()]
    for *slots, count in SEGMENTS.reshape(-1, 3):
        expected[to_host][slots[to_host] :][:count] = expected[not to_host][slots[not to_host] :][:count]
    mover(pool, host, to_host)(SEGMENTS)
    assert torch.equal(pool.cpu().flatten(0, 1), expected[0]) and torch.equal(host.flatten(0, 1), expected[1])


@pytest.mark.parametrize(
    "options",
    [
        dict(depth=17),
        dict(depth="deep"),
        dict(depth=True),
        dict(kv="keep"),
        dict(target_workers=0),
        dict(slack_ms=float("nan")),
        dict(draft_devices="gpu0"),
        dict(max_target_batch=1.5),
        dict(dtype=None),
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Options(**options)


@pytest.mark.parametrize(
    ("pair", "device", "options", "int8"),
    [
        (LARGE_PAIR[::-1], "cpu", {}, True),
        (LARGE_PAIR[::-1], "cpu", dict(draft_quantization="none"), False),
        (LARGE_PAIR[::-1], "cpu", dict(dtype="bfloat16"), True),
        (LARGE_PAIR[::-1], "cuda:0", {}, False),
        (LARGE_PAIR[::-1], "cuda:0", dict(draft_quantization="int8"), True),
        (LARGE_PAIR[:1] * 2, "cpu", {}, False),
        (LARGE_PAIR[:1] * 2, "cpu", dict(draft_quantization="int8"), True),
    ],
)
def test_only_a_draft_is_quantized_and_only_where_it_pays_or_is_asked(pair, device, options, int8):
    setup = setup_of(pair, [device], **options)
    assert [bool(setup.config_on(stage, device).load_quantization) for stage in (DRAFT, TARGET)] == [
        int8,
        False,
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize(("name", "bits", "most"), [("int8", 8, 0.56), ("INT4", 4, 0.4)])
def test_a_target_is_quantized_when_asked_and_its_memory_is_counted_so(device, name, bits, most):
    dense, quantized = (setup_of(LARGE_PAIR[::-1], [device], quantization=asked) for asked in (None, name))
    assert quantized.config_on(TARGET, device).load_quantization.bits == bits
    assert bits / 16 < quantized.weight_bytes(TARGET, device) / dense.weight_bytes(TARGET, device) < most


@pytest.mark.parametrize(
    ("draft", "asked", "bits"),
    [(LARGE_PAIR[0], "auto", 4), (LARGE_PAIR[0], "int8", 8), ("amd/PARD-Qwen3-0.6B", "auto", 8)],
)
def test_a_cpus_draft_has_4_bits_unless_it_fills_masks(draft, asked, bits):
    setup = setup_of((LARGE_PAIR[1], draft), ["cpu"], draft_quantization=asked)
    assert setup.config_on(DRAFT, "cpu").load_quantization.bits == bits


def test_a_quantized_target_keeps_its_bits_and_says_so(capsys):
    awq = dict(quantization_config=dict(quant_method="awq"))
    setup = setup_of(LARGE_PAIR[::-1], ["cpu"], quantization="int8", hf_overrides=awq)
    assert setup.config_on(TARGET, "cpu").load_quantization is None
    assert setup.config_on(TARGET, "cpu").int8_activations
    assert not setup_of(LARGE_PAIR[::-1], ["cpu"], hf_overrides=awq).config_on(TARGET, "cpu").int8_activations
    assert "keeps its 4 bits" in capsys.readouterr().err


def test_flags_round_trip():
    options = Options(target="-a b", depth=3, slack_ms=0.5, enable_prefix_caching=False, enforce_eager=True)
    parser = argparse.ArgumentParser()
    add_flags(parser, Options)
    assert from_args(parser.parse_args(to_flags(options)), Options) == options


def test_default_devices():
    def offered(stage, cards, **options):
        return Placement.before_reading(Options(**options)).offered(stage, cards)

    assert offered(DRAFT, 2) == offered(TARGET, 2) == ["cuda:0", "cuda:1"]
    assert offered(TARGET, 0) == ["cpu"] and offered(DRAFT, 2, draft="ngram") == []
    paired = [offered(stage, 5, topology="paired") for stage in (DRAFT, TARGET)]
    assert paired == [["cuda:0", "cuda:2"], ["cuda:1", "cuda:3"]]


@pytest.mark.parametrize(
    ("free_gib", "pair"), [([], SMALL_PAIR), ([80, 8], SMALL_PAIR), ([23.5], LARGE_PAIR)]
)
def test_default_models_are_chosen_by_gpu_memory_and_printed(monkeypatch, capsys, free_gib, pair):
    cards = [machine.Gpu("card", int(gib * 2**30), i) for i, gib in enumerate(free_gib)]
    monkeypatch.setattr("nebulasd.runtime.setup.layout.gpus", lambda: cards)
    options = with_models(Options())
    assert (options.draft, options.target) == pair and pair[1] in capsys.readouterr().err


@pytest.mark.parametrize("stage", [DRAFT, TARGET])
@pytest.mark.parametrize(
    "options", [{}, dict(depth=0), dict(max_num_batched_tokens=32, max_target_batch=3)], ids=str
)
def test_a_gpus_calibration_fits_the_workers_limits(pairs, stage, options):
    class OnGpu(torch.Tensor):
        is_cuda = True

    setup = setup_of(pairs["llama"], **options)
    pool = torch.empty(65, BLOCK, setup.stages[stage].kv_width)
    limits = stage_limits(setup, stage, "cuda:0", 64 * BLOCK)
    step = make_step(setup, load_stage(setup, stage, pool.device), pool, limits)
    cost = calibrate(step, stage, limits, pool.as_subclass(OnGpu), 1e9)
    assert cost.tokens[-1] > (limits.rows if stage == DRAFT else limits.tokens) // 2


@pytest.mark.parametrize(
    ("options", "dtypes"),
    [
        ({}, ["float16", "float32"]),
        (dict(draft_quantization="none", quantization="int4"), ["float32", "float16"]),
        (dict(quantization="int8", dtype="float32"), ["float32", "float32"]),
    ],
)
def test_on_a_cpu_only_a_model_with_int8_activations_gets_16_bit_kv_unasked(options, dtypes):
    setup = setup_of(LARGE_PAIR[::-1], ["cpu"], **options)
    assert [setup.stages[stage].dtype for stage in (DRAFT, TARGET)] == dtypes


def test_timings_are_reused_unless_they_are_damaged_or_were_taken_on_a_busy_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(timings, "cache_folder", lambda kind: tmp_path / kind)

    def cost(seconds):
        return Cost((1, 8), (seconds, 2 * seconds), 1e-6, 0.0, 64, float("inf"), float("inf"))

    def start(seconds, variant="a"):
        return timings.remembered_cost(variant, seconds, lambda: cost(seconds))

    assert [start(seconds) for seconds in (4, 9, 3, 2, 4)] == [cost(seconds) for seconds in (4, 4, 4, 2, 2)]
    [file] = (tmp_path / "timings").iterdir()
    file.write_bytes(file.read_bytes().replace(b"[2, 4]", b"[2, 5]"))
    assert (start(3), start(7, "b")) == (cost(3), cost(7))
