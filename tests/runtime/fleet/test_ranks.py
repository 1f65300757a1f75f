"""Tensor-parallel targets of two ranks, in real engines. Their output matches that of one rank."""

import ipaddress
import os
import re
import signal
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import psutil
import pytest
import torch

from nebulasd import SamplingParams
from tests.quantize import quantize_checkpoint
from tests.runtime.support import (
    GPU,
    alive,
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
from tests.tiny import make_pair

BATCH = prompts([3, 17, 40, 64, 8, 30])
LENGTH = 24
FEATURES = [dict(temperature=0), dict(top_p=0.9, logprobs=2), dict(top_k=20, repetition_penalty=1.3)]
MIXED = [SamplingParams(**FEATURES[i % 3], seed=i, max_tokens=LENGTH, ignore_eos=True) for i in range(6)]
if find_spec("llguidance"):  # a GPU's machine may lack it
    MIXED[4] = replace(MIXED[4], structured_outputs=dict(regex="([a-m]{3}, ){20}"), ignore_eos=False)


def targets(llm):
    return [worker for worker in llm.workers() if worker.stage == "target"]


def restarted(llm, victim):
    wait_until(lambda: any(w.id == victim.id and w.generation > victim.generation for w in llm.workers()))
    wait_until(lambda: all_ready(llm) and nothing_held(llm))
    return not any(map(psutil.pid_exists, victim.pids))


def assert_listens_on_loopback_alone(pids):
    sockets = [socket for pid in pids for socket in psutil.Process(pid).net_connections()]
    listening = [socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN]
    assert listening and all(ipaddress.ip_address(socket.laddr.ip).is_loopback for socket in sockets)
    assert len({address.port for address in listening}) == len(listening)


@pytest.fixture(scope="module")
def one_rank(pairs):
    with engine((pairs["qwen3"][0], "none"), depth=0) as llm:
        results = llm.generate(BATCH, MIXED)
    assert tokens(results[::3]) == references(pairs["qwen3"], BATCH[::3], LENGTH)
    assert not MIXED[4].structured_outputs or re.fullmatch("([a-m]{3}, ){4}[a-m]{3},", results[4].text)
    return tokens(results)


@pytest.fixture(scope="module")
def sharded(pairs):
    """Two targets of two ranks, each rank with a DMA process. Every round fetches its KV."""
    options = dict(target_workers=2, kv="evict", max_target_batch=2, hang_timeout_s=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "none0")  # a user's setting for other jobs
        llm = engine(pairs["qwen3"], tensor_parallel_size=2, **options)
    with llm:
        yield llm
        processes = [psutil.Process(pid) for worker in llm.workers() for pid in worker.pids]
    assert not any(map(alive, processes))


def test_two_ranks_answer_as_one_while_requests_migrate(sharded, one_rank):
    results = sharded.generate(BATCH, MIXED)
    assert tokens(results) == one_rank and sum(result.stats.accepted for result in results)
    assert sharded.stats().target.migrations and all(worker.busy_s for worker in targets(sharded))
    again = sharded.generate(BATCH, MIXED)
    assert tokens(again) == one_rank and again[3].stats.cached_tokens == 48
    assert [(w.device, len(w.pids)) for w in sharded.workers()] == [("cpu", 2), *[("cpu,cpu", 4)] * 2]


def test_ranks_listen_on_loopback_alone(sharded):
    assert_listens_on_loopback_alone([pid for worker in targets(sharded) for pid in worker.pids])


@pytest.mark.parametrize(
    ("process", "how"),
    [
        (2, signal.SIGKILL),
        (2, signal.SIGSTOP),
        pytest.param(0, signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(0, signal.SIGSTOP, marks=pytest.mark.slow),
        pytest.param(3, signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_a_lost_rank_takes_down_its_group_alone(sharded, one_rank, process, how):
    before = sharded.workers()
    victim = before.pop()
    assert disturbed(sharded, BATCH, MIXED, 30, partial(os.kill, victim.pids[process], how)) == one_rank
    assert restarted(sharded, victim)
    assert [worker.pids for worker in sharded.workers()[:-1]] == [worker.pids for worker in before]
    assert tokens(sharded.generate(BATCH, MIXED)) == one_rank and targets(sharded)[-1].busy_s


def test_a_resize_drains_and_adds_whole_groups(sharded, one_rank):
    pids = {pid for worker in targets(sharded) for pid in worker.pids}
    assert disturbed(sharded, BATCH, MIXED, 30, partial(sharded.resize, target_workers=1)) == one_rank
    assert set(filter(psutil.pid_exists, pids)) == set(targets(sharded)[0].pids)
    assert disturbed(sharded, BATCH, MIXED, 30, partial(sharded.resize, target_workers=2)) == one_rank
    assert [(worker.state, len(worker.pids)) for worker in targets(sharded)] == [("ready", 4)] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "form"), [("qwen3_moe", "awq"), ("qwen3_moe", "fp8"), ("qwen3", "gptq8")])
def test_quantized_and_sparse_targets_keep_their_kv_and_migrate(tmp_path, arch, form):
    target, draft = make_pair(tmp_path, arch)
    target, dense = quantize_checkpoint(target, tmp_path, form)
    with engine((target, draft), tensor_parallel_size=2, target_workers=2) as llm:
        drain = partial(llm.resize, target_workers=1)
        assert disturbed(llm, BATCH, greedy(60), 12, drain) == references([dense], BATCH, 60)
        assert llm.stats().target.migrations and llm.stats().target.fetched_bytes


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        dict(draft_devices="cuda:1", kv="evict", transfer="stream", max_num_batched_tokens=32),
        pytest.param(dict(draft_devices=None, transfer="process"), marks=pytest.mark.real_gpu),
        pytest.param(
            dict(draft_devices=None, device_kv_tokens=None, gpu_memory_utilization=0.05),
            marks=pytest.mark.real_gpu,
        ),
    ],
    ids=str,
)
def test_two_gpus_answer_as_one_through_a_kill(pairs, one_rank, options):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    options = GPU | dict(target_devices="cuda:0,cuda:1", max_target_batch=3) | options
    with engine(pairs["qwen3"], tensor_parallel_size=2, **options) as llm:
        draft, target = llm.workers()
        assert (draft.device, target.device) == (options["draft_devices"] or "cuda:0", "cuda:0,cuda:1")
        assert draft.pids == target.pids
        assert_listens_on_loopback_alone(target.pids)
        kill = partial(os.kill, target.pids[len(target.pids) // 2], signal.SIGKILL)
        assert disturbed(llm, BATCH, MIXED, 60, kill) == one_rank
        assert restarted(llm, target) and llm.stats().accepted
        with pytest.raises(ValueError, match="2 GPUs of its own"):
            llm.resize(target_workers=2)
