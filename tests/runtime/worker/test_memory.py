"""How a device's memory and the host's are divided, and what the user is told of it."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from nebulasd import SamplingParams
from nebulasd.kernels import sampling
from nebulasd.ragged import BLOCK
from nebulasd.runtime.fleet.node import cpu_kv_tokens
from nebulasd.runtime.fleet.stores import make_stores, settle
from nebulasd.runtime.setup import summary
from nebulasd.runtime.setup.layout import LARGE_PAIR, LARGE_PAIR_BYTES, Group, Role
from nebulasd.runtime.setup.placement import Device
from nebulasd.runtime.worker import memory
from nebulasd.runtime.worker.calibrate import warm_up
from nebulasd.runtime.worker.collectives import ALONE, Alone
from nebulasd.runtime.worker.movers import pin
from nebulasd.runtime.worker.steps import Loaded, make_step, stage_limits
from nebulasd.scheduler.messages import DRAFT, TARGET
from tests.model import driver
from tests.runtime.support import (
    TWO_AND_TWO,
    engine,
    greedy,
    prompts,
    references,
    setup_of,
    tokens,
    wait_until,
)
from tests.scheduler.world import spec

MIB = 2**20
QWEN = LARGE_PAIR[::-1]
ON_GPU = dict(draft_devices="cuda:0", target_devices="cuda:0")


@pytest.fixture
def pools(monkeypatch):
    """The large pair's pools on a GPU with so many bytes free, if each worker is measured at 600 MiB."""

    def load(free, before=None, ranks=ALONE, **options):
        monkeypatch.setattr(memory, "free_bytes", lambda device: free)
        roles = tuple(Role(stage, stage, 0, before) for stage in (DRAFT, TARGET))
        group = Group(0, Device(0, "cuda:0"), roles, 4096 if before else 0)
        return memory.load_group(setup_of(QWEN, ["cuda:0"], **options), group, ranks)[1]

    empty = memory._empty
    monkeypatch.setattr(memory, "_empty", lambda model, blocks, _: empty(model, blocks, "meta"))
    monkeypatch.setattr(memory, "load_stage", lambda *_: None)
    monkeypatch.setattr(memory, "working_bytes", lambda *_: 600 * MIB)
    return load


@pytest.mark.parametrize("free", [21_800 * MIB, 23_800 * MIB, LARGE_PAIR_BYTES, 79 << 30])
def test_the_pools_take_all_that_the_models_leave(pools, free):
    draft, target = pools(free)
    left = 0.9 * free - 2 * (8_190_735_360 + 596_049_920) - 1200 * MIB
    assert draft.blocks == target.blocks == left // (BLOCK * (112 + 144) << 10) > 4000 / BLOCK
    assert target.tensor.nbytes == pytest.approx(left, rel=0.01)


def test_the_pools_grow_by_what_fewer_bits_save(pools):
    """Qwen3-8B has 6.95e9 weights in its layers, and 0.6B 0.44e9 plus an embedding that quantizing copies."""
    awq = dict(quantization_config=dict(quant_method="awq", bits=4, group_size=128, version="gemm"))
    sizes = [
        pools(23_800 * MIB, **options)[TARGET].tensor.nbytes
        for options in ({}, dict(hf_overrides=awq), dict(draft_quantization="int8"))
    ]
    assert sizes[1] - sizes[0] == pytest.approx(6.95e9 * (2 - 0.5 - 8 / 128), rel=0.02)
    assert sizes[2] - sizes[0] == pytest.approx(0.44e9 - 0.156e9, rel=0.05)


def test_a_rank_holds_its_share_and_takes_the_least_pool_of_all(pools):
    class Poorer(Alone):
        def least(self, value):
            return value - 10 * BLOCK

    draft, target = pools(23_800 * MIB, ranks=Poorer(), tensor_parallel_size=2)
    left = 0.9 * 23_800 * MIB - 8_190_735_360 - 2 * 596_049_920 - 1200 * MIB
    assert draft.blocks == target.blocks + 10 == left // (BLOCK * (112 + 72) << 10)
    assert target.tensor[0, 0].nbytes == 72 << 10 and not target.spare_blocks


def test_a_misshapen_checkpoint_is_refused_before_any_worker_starts(pairs):
    with pytest.raises(ValueError, match=r"gate_proj.weight has shape \[128, 96\].*implies \[64, 96\]"):
        setup_of(pairs["llama"], load_format="auto", hf_overrides=dict(intermediate_size=64))


def test_a_gpu_with_no_room_for_kv_names_the_cause(pools):
    with pytest.raises(
        ValueError, match=r"no room for KV.*largest batches.*--gpu-memory-utilization"
    ) as error:
        pools(19_900 * MIB)
    assert "--device-kv-tokens" not in str(error.value)


def test_pools_fit_again_after_a_restart_with_less_free_memory(pools):
    before = pools(79 << 30)[TARGET]
    again = pools(75 << 30, before.blocks * BLOCK)[TARGET]
    assert (again.blocks, again.spare_blocks) == (before.blocks, before.spare_blocks)
    with pytest.raises(ValueError, match="--device-kv-tokens"):
        pools(60 << 30, before.blocks * BLOCK)


def test_at_depth_0_the_target_has_the_drafts_memory(pools):
    lending = pools(23_800 * MIB)[TARGET]
    draft, target = pools(23_800 * MIB, depth=0)
    assert draft.blocks == 1 and target.blocks == pytest.approx(lending.blocks + lending.spare_blocks, abs=3)
    assert pools(23_800 * MIB, depth=4)[TARGET].spare_blocks == 0
    alone, drafted = (setup_of((QWEN[0], name), ["cpu"], draft_workers=0) for name in ("none", QWEN[1]))
    assert cpu_kv_tokens(alone, 20 << 30) == cpu_kv_tokens(drafted, 20 << 30)


def test_a_drafts_pool_is_exactly_within_its_targets_spare_blocks(pairs):
    setup = setup_of((pairs["qwen3"][0], pairs["llama"][1]), ["cpu"])
    draft, target = memory._nested_pools(setup, [5, 7], torch.device("cpu"))
    target.tensor.zero_()
    draft.tensor.fill_(1)
    assert draft.tensor.shape == (6, BLOCK, setup.stages[DRAFT].kv_width)
    assert len(target.tensor) == 7 + target.spare_blocks + 1
    assert target.tensor.flatten(1).any(1).tolist() == [False] * 7 + [True] * target.spare_blocks + [False]


@pytest.mark.parametrize(
    ("gpus", "options", "wanted"),
    [
        (1, {}, None),
        (1, dict(kv="evict"), 4 * 400),
        (1, dict(transfer="stream"), 400),
        (1, dict(host_kv_tokens=160), 10),
        (4, {}, 4 * 400),
        (4, dict(topology="colocated"), None),
    ],
    ids=str,
)
def test_a_host_store_is_sized_from_the_pools(gpus, options, wanted):
    devices = [f"cuda:{i}" for i in range(gpus)]
    stores = make_stores(setup_of(QWEN, devices, **options), {0: devices, 1: devices}, 0, 256 << 30)
    assert [store.wanted(400) for store in stores.values()] == [wanted] * 2 * bool(wanted)


def test_the_ranks_share_out_a_host_store():
    cards = {0: ["cuda:0"], 1: ["cuda:0", "cuda:1"]}
    setup = setup_of(QWEN, tensor_parallel_size=2, host_kv_tokens=160)
    stores = make_stores(setup, cards, 0, 160 * (112 + 144) << 10)
    assert [len(part.bytes) for part in stores[TARGET].parts] == [160 * 72 << 10] * 2
    with pytest.raises(ValueError, match="--host-kv-tokens"):
        make_stores(setup, cards, 0, 160 * (112 + 143) << 10)


def test_a_store_settles_at_what_every_first_worker_pinned():
    devices = ["cuda:0", "cuda:1"]
    stores = make_stores(setup_of(QWEN, devices), {0: devices, 1: devices}, 0, 256 << 30)
    settle(stores, [spec(0, TARGET, host_blocks=800), spec(1, TARGET, host_blocks=400)])
    assert stores[TARGET].wanted(1) == stores[TARGET].wanted(10**6) == 400 and not stores[DRAFT].settled


def test_the_summary_warns_only_if_a_pool_limits_requests():
    specs = [spec(stage, stage, blocks=400, host_blocks=0, device="cuda:0") for stage in (DRAFT, TARGET)]
    told = summary.summarize(setup_of(QWEN), specs, 6400)
    assert "draft on cuda:0 6,400, target on cuda:0 6,400; the longest request is 6,400" in told
    assert re.search("warning.*6,400 of the model's 40,960.*--gpu-memory-utilization", told)
    assert "warning" not in summary.summarize(setup_of(QWEN, max_model_len=4096), specs, 4096)


def test_the_warm_up_launches_every_variant_of_sampling(pairs, monkeypatch):
    """A penalty or a bias samples from float32 logits, for which Triton compiles the kernels again."""
    launched = set()

    def sample(logits, *rest):
        launched.add(logits.dtype)
        sampling.sample(logits, *rest)

    driver.without_cpu_kernels(monkeypatch)
    monkeypatch.setattr("nebulasd.model.step.acceptance.sample", sample)
    monkeypatch.setattr("nebulasd.model.step.runner.sample", sample)
    setup, decoder = setup_of(pairs["llama"]), driver.load(pairs["llama"][0], dtype=torch.float16)
    limits, pool = stage_limits(setup, TARGET, "cpu", 512), driver.make_pool(decoder)
    warm_up(make_step(setup, Loaded(decoder), pool, limits), TARGET, limits, pool)
    assert launched == {torch.float16, torch.float32}


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_a_worker_stays_within_what_its_trial_measured():
    device, setup = torch.device("cuda:0"), setup_of((QWEN[1], "none"), max_num_batched_tokens=4096)
    loaded = memory.load_stage(setup, TARGET, device)
    measured, pool = memory.working_bytes(setup, TARGET, loaded, device), driver.make_pool(loaded.target)
    free = memory.free_bytes(device)
    step = make_step(setup, loaded, pool, stage_limits(setup, TARGET, "cuda:0", 512))
    sequences = driver.prompts(*[300] * 13, score_from=1, logprobs=20, repetition_penalty=1.2)
    driver.generate(SimpleNamespace(verify=lambda run: step(run).verified), sequences, 2)
    assert free - torch.cuda.mem_get_info(device)[0] <= 1.1 * measured


@pytest.mark.standin
def test_a_small_gpu_lends_the_drafts_pool_and_takes_it_back(pairs, monkeypatch, capfd):
    monkeypatch.setenv("STANDIN_GPU_BYTES", str(24 * MIB))  # the two workers take 17
    pair, small = pairs["qwen3"], dict(max_num_batched_tokens=64, max_target_batch=8, max_draft_batch=8)
    with engine(pair, **ON_GPU, **small, depth="auto", enforce_eager=True) as llm:
        initial_blocks = llm.workers()[TARGET].kv_blocks
        assert f"target on cuda:0 {initial_blocks * BLOCK:,} (" in capfd.readouterr().err
        batch, sizes, streamed = prompts([200] * 3) * initial_blocks, set(), {}
        batch = batch[: initial_blocks // 6]
        for chunk in llm.stream(batch, replace(greedy(20), speculate=False)):
            sizes.add(llm.workers()[TARGET].kv_blocks)
            streamed[chunk.index] = chunk.result
        assert tokens([streamed[i] for i in range(len(batch))]) == references(pair, batch, 20)
        assert max(sizes) > 1.9 * initial_blocks
        wait_until(lambda: llm.workers()[TARGET].kv_blocks == initial_blocks)
        assert tokens(llm.generate(batch[:2], greedy(20))) == references(pair, batch[:2], 20)


@pytest.mark.standin
@pytest.mark.parametrize("transfer", ["stream", "process"])
def test_a_store_that_cannot_be_pinned_shrinks(pairs, monkeypatch, transfer):
    monkeypatch.setenv("STANDIN_PIN_BYTES", str(3 * MIB))
    pair, batch = pairs["qwen3"], prompts([40, 9, 30])
    sizes = dict(device_kv_tokens=1024, max_num_batched_tokens=32, enforce_eager=True)
    with engine(pair, **ON_GPU, **TWO_AND_TWO, **sizes, kv="evict", transfer=transfer) as llm:
        results = llm.generate(batch, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
        assert tokens(results) == references(pair, batch, 8)
        stats = llm.stats()
        assert (stats.draft.host_blocks, stats.target.host_blocks) == (128, 64) and stats.target.fetched_bytes


@pytest.mark.standin
def test_shrinking_warns_and_a_store_that_is_in_use_may_not_shrink(monkeypatch, capsys):
    monkeypatch.setattr("nebulasd.runtime.worker.movers._registered", {})
    monkeypatch.setattr("tests.standin.cuda.memory._registered", {})
    monkeypatch.setenv("STANDIN_PIN_BYTES", "1000")
    host = torch.empty(8, 100)
    with pytest.raises(ValueError, match=r"3,200 bytes.*--host-kv-tokens"):
        pin(host)
    assert len(pin(host, may_shrink=True)) == 2 and host[:2].is_pinned()
    assert (
        "warning: a host store of 3,200 bytes could not be pinned, so it has 800" in capsys.readouterr().err
    )
