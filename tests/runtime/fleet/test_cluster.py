"""A real Ray cluster on this machine, whose nodes share no memory."""

import os
import socket
import sys

import pytest

from nebulasd.runtime.fleet.ray_setup import PRIVATE
from tests.runtime.support import (
    disturbed,
    engine,
    greedy,
    prompts,
    references,
    tokens,
    uneven_waves,
    wait_until,
)

pytestmark = pytest.mark.own_forks

BATCH = prompts([40] * 8)


@pytest.fixture(autouse=True)
def private(monkeypatch):
    for name, value in PRIVATE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    pytest.importorskip("ray")


@pytest.fixture
def cluster():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.node = lambda *roles: cluster.add_node(
        num_cpus=0,
        num_gpus=0,
        object_store_memory=80 << 20,
        include_dashboard=False,
        resources={f"nebulasd_{role}": 1 for role in roles},
    )
    yield cluster
    cluster.shutdown()


def test_stages_on_different_nodes_that_join_and_die(pairs, cluster):
    pair = pairs["qwen3"]
    ray = dict(executor="ray", ray_address=None)
    cluster.node("draft")
    ray["ray_address"] = cluster.address
    with pytest.raises(ValueError, match=r"no node .* nebulasd_target"):
        engine(pair, **ray)
    first = cluster.node("target")
    expected = references(pair, BATCH, 100)

    def targets():
        return [worker for worker in llm.workers() if worker.stage == "target" and worker.state == "ready"]

    # With long prompts in small eager forwards, recomputing takes longer than the 2 ms assumed for shipping.
    with engine(pair, **ray, max_target_batch=4, max_num_batched_tokens=32, enforce_eager=True) as llm:
        assert len({worker.node for worker in llm.workers()}) == 2
        results = llm.generate(BATCH, greedy(100))
        assert tokens(results) == expected and all(result.stats.accepted for result in results)

        assert disturbed(llm, BATCH, greedy(100), 10, lambda: cluster.node("target")) == expected
        wait_until(lambda: len(targets()) == 2)
        assert len({worker.node for worker in targets()}) == 2

        uneven_waves(llm, pair, lambda stats: stats.target.shipped_bytes and stats.target.migrations, 380)
        assert all(worker.busy_s for worker in targets())

        assert disturbed(llm, BATCH, greedy(100), 100, lambda: cluster.remove_node(first, False)) == expected
        wait_until(lambda: len(llm.workers()) == 2)
        assert llm.stats().lost_workers == 1


@pytest.mark.slow
def test_kv_is_shipped_between_targets_of_two_ranks(pairs, cluster):
    pair = pairs["qwen3"]
    cluster.node("draft", "target")
    cluster.node("target")
    ray = dict(executor="ray", ray_address=cluster.address)
    with engine(pair, **ray, tensor_parallel_size=2, max_target_batch=4, max_num_batched_tokens=32) as llm:
        uneven_waves(llm, pair, lambda stats: stats.target.shipped_bytes and stats.target.migrations)


@pytest.mark.slow
def test_a_private_cluster(pairs):
    with engine(pairs["llama"], executor="ray", ray_address="local", kv="evict") as llm:
        assert tokens(llm.generate(BATCH, greedy(20))) == references(pairs["llama"], BATCH, 20)


@pytest.mark.slow
def test_an_unreachable_cluster(pairs):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ValueError, match="cannot reach a Ray cluster"):
            engine(pairs["llama"], executor="ray", ray_address=f"127.0.0.1:{unused.getsockname()[1]}")


def test_missing_ray(pairs, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match="needs Ray"):
        engine(pairs["llama"], executor="ray")
