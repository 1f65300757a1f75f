"""Real processes die, hang, come and go, and every request still gets its answer."""

import os
import random
import shutil
import signal
from functools import partial

import psutil
import pytest
import torch

from nebulasd import EngineError, SamplingParams
from tests.runtime.support import (
    GPU,
    TWO_AND_TWO,
    all_ready,
    disturbed,
    engine,
    greedy,
    nothing_held,
    prompts,
    references,
    tokens,
    wait_until,
)

BATCH = prompts([3, 10, 17, 25, 40, 64, 8, 30])
MIXED = [SamplingParams(temperature=i % 2, seed=i, max_tokens=80, ignore_eos=True) for i in range(len(BATCH))]


def kill(llm, stage):
    for worker in llm.workers():
        if worker.stage == stage:
            os.kill(worker.pids[0], signal.SIGKILL)


@pytest.mark.parametrize(
    ("options", "faults"),
    [
        (dict(kv="evict"), 8),
        pytest.param(dict(kv="evict"), 100, marks=[pytest.mark.slow, pytest.mark.timeout(3000)]),
        pytest.param(dict(transfer="process"), 100, marks=[pytest.mark.slow, pytest.mark.timeout(3000)]),
        pytest.param(GPU | dict(transfer="process"), 10, marks=[pytest.mark.gpu, pytest.mark.real_gpu]),
    ],
    ids=str,
)
def test_signals_at_random_moments_change_no_output(pairs, options, faults):
    """Every eight faults cover SIGKILL and SIGSTOP on the execution and DMA processes of both stages."""
    rng = random.Random(faults)
    with engine(pairs["qwen3"], **TWO_AND_TWO, max_target_batch=3, hang_timeout_s=2, **options) as llm:
        calm = tokens(llm.generate(BATCH, MIXED))
        assert calm[0] == references(pairs["qwen3"], BATCH[:1], 80)[0]
        for i in range(faults):
            victim = rng.choice([w for w in llm.workers() if w.stage == ("draft", "target")[i % 2]])
            pid, how = victim.pids[i // 2 % 2], (signal.SIGKILL, signal.SIGSTOP)[i // 4 % 2]
            assert (
                disturbed(llm, BATCH, MIXED, rng.randrange(400), lambda p=pid, h=how: os.kill(p, h)) == calm
            )
            wait_until(
                lambda v=victim: any(w.id == v.id and w.generation > v.generation for w in llm.workers())
            )
            wait_until(lambda: all_ready(llm) and nothing_held(llm))
            assert not any(map(psutil.pid_exists, victim.pids))
        assert llm.stats().lost_workers >= faults


@pytest.mark.gpu
def test_losing_either_of_two_gpus_changes_no_output(pairs):
    """One GPU loses its execution process, and then the other GPU loses its DMA process."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    both = dict(draft_devices="cuda:0,cuda:1", target_devices="cuda:0,cuda:1")
    expected = references(pairs["qwen3"], BATCH, 30)
    with engine(pairs["qwen3"], **GPU | both, kv="evict", max_target_batch=3) as llm:
        for index in 0, 1:
            [pid] = {worker.pids[index] for worker in llm.workers() if worker.device == f"cuda:{index}"}
            assert disturbed(llm, BATCH, greedy(30), 60, partial(os.kill, pid, signal.SIGKILL)) == expected
            wait_until(lambda lost=2 * (index + 1): llm.stats().lost_workers == lost)
            wait_until(lambda: all_ready(llm) and nothing_held(llm))
        assert tokens(llm.generate(BATCH, greedy(30))) == expected


def test_losing_a_whole_stage_and_then_the_means_to_restart(pairs, tmp_path):
    pair = [shutil.copytree(folder, tmp_path / name) for folder, name in zip(pairs["llama"], "td")]
    expected = references(pairs["llama"], BATCH, 80)
    with engine(pair) as llm:
        assert disturbed(llm, BATCH, greedy(80), 100, lambda: kill(llm, "target")) == expected
        wait_until(lambda: all_ready(llm))
        (pair[1] / "model.safetensors").rename(tmp_path / "away")
        assert disturbed(llm, BATCH, greedy(80), 100, lambda: kill(llm, "draft")) == expected
        assert llm.generate(BATCH[:1], greedy(20))[0].stats.drafted == 0
        (tmp_path / "away").rename(pair[1] / "model.safetensors")
        wait_until(lambda: all_ready(llm))
        assert llm.generate(BATCH[:1], greedy(20))[0].stats.drafted > 0

        shutil.copyfile(pair[1] / "model.safetensors", pair[0] / "model.safetensors")  # of the same size
        kill(llm, "target")
        with pytest.raises(EngineError, match=r"no target worker is left.*safetensors.*changed after"):
            llm.generate(BATCH, greedy(400))


def test_resizing_under_load(pairs):
    pair = pairs["qwen3"]
    with engine(pair, max_target_batch=2) as llm:
        for drafts, targets in [(2, 3), (0, 1), (1, 2)]:
            before = {pid for worker in llm.workers() for pid in worker.pids}

            def resize(drafts=drafts, targets=targets):
                llm.resize(draft_workers=drafts, target_workers=targets)

            assert disturbed(llm, BATCH, greedy(80), 20, resize) == references(pair, BATCH, 80)
            wait_until(lambda: llm.generate(BATCH * 8, greedy(4)) and all(w.busy_s for w in llm.workers()))
            workers = llm.workers()
            assert [worker.stage for worker in workers] == ["draft"] * drafts + ["target"] * targets
            assert {(worker.state, worker.device) for worker in workers} == {("ready", "cpu")}
            gone = before - {pid for worker in workers for pid in worker.pids}
            wait_until(lambda gone=gone: not any(map(psutil.pid_exists, gone)))
        with pytest.raises(ValueError, match="target_workers"):
            llm.resize(target_workers=0)
        assert llm.stats().lost_workers == 0


@pytest.mark.parametrize("kv", ["retain", pytest.param("evict", marks=pytest.mark.slow)])
def test_capacity_far_below_demand(pairs, kv):
    batch = prompts([5, 30, 12, 60, 20, 7] * 2)
    with engine(pairs["llama"], **TWO_AND_TWO, kv=kv, device_kv_tokens=192, host_kv_tokens=64) as llm:
        assert tokens(llm.generate(batch, greedy(130))) == references(pairs["llama"], batch, 130)
        assert llm.stats().preemptions > 0 or kv == "evict"
        wait_until(lambda: nothing_held(llm))


@pytest.mark.own_forks
@pytest.mark.parametrize("requests", [1000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_soak(pairs, requests):
    rng = random.Random(0)

    def wave(count):
        batch = prompts(rng.choices(range(1, 40), k=count), seed=rng.random())
        params = [
            SamplingParams(temperature=rng.choice([0, 1]), max_tokens=rng.randint(1, 12)) for _ in batch
        ]
        finished = 0
        for chunk in llm.stream(batch, params):  # leaving early cancels the rest, in whatever state
            finished += chunk.result is not None
            if finished >= 0.8 * count:
                break
        wait_until(lambda: nothing_held(llm))

    def footprint():
        engine = psutil.Process(llm.workers()[0].pids[0]).parent().parent()
        processes = [engine, psutil.Process(), *engine.children(recursive=True)]
        memory = [process.memory_info().rss for process in processes]
        print("resident MB of the engine, this process and the others:", *(round(n / 1e6) for n in memory))
        return sum(process.num_fds() for process in processes), memory[0], sum(memory)

    with engine(pairs["qwen3"], **TWO_AND_TWO, device_kv_tokens=2048, host_kv_tokens=2048) as llm:
        for _ in range(8):  # until the KV pools and oneDNN's kernel cache are full
            wave(250)
        before = footprint()
        for _ in range(4):
            for _ in range(requests // 1000):
                wave(250)
            after = footprint()
    for name, old, new in zip(
        ("descriptors", "engine's resident bytes", "all resident bytes"), before, after
    ):
        print(f"{name}: {old:,} -> {new:,}")
    assert after[0] == before[0]
    assert after[1] < before[1] + 10e6  # its eight rings of 1 MiB become resident as they are first filled
    assert after[2] < 1.04 * before[2]  # oneDNN's kernel cache leaves holes in the workers' heaps
