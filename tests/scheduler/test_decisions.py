"""The scheduler's decisions, pinned by hash, so that a change which should alter none is seen to alter none.

After a change that is meant to alter them: python -m tests.scheduler.test_decisions
"""

import json
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from pathlib import Path

import pytest

from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.profile import PAPER
from nebulasd.scheduler.sim.scenario import Conditions, Scenario, Traffic
from nebulasd.scheduler.sim.simulator import simulate
from tests.scheduler.policies.test_policy import FAST
from tests.scheduler.world import World

PINNED = Path(__file__).with_name("decisions.json")
MIXED = Traffic(requests=60, concurrency=40, input_len=150, output_len=50, length_spread=0.8, seed=1)
ARRIVING = replace(MIXED, concurrency=None, request_rate=150, burst=3)
POOLS = dict(depth=4, draft_workers=2, target_workers=2)


def digest(records):
    """A hash of all batches, with times to the microsecond, and a few totals that show what has changed."""
    lines = [
        (
            *(r.worker, r.bank, None if r.requests is None else r.requests.tolist()),
            *(r.tokens, r.context, r.depth, r.generated, r.fetched_bytes, r.written_bytes),
            [f"{time:.6f}" for time in (r.prepared, r.input_ready, *(r.compute or ()), r.freed)],
        )
        for r in records
    ]
    assert lines
    return dict(
        hash=blake2b(json.dumps(lines).encode(), digest_size=8).hexdigest(),
        batches=len(records),
        rounds=sum(r.rounds for r in records),
        end_s=round(max(r.freed for r in records), 6),
    )


def simulated(traffic=MIXED, profile=FAST, gpus=(), acceptance=0.75, **settings):
    conditions = Conditions(acceptance=acceptance, acceptance_spread=0.1, jitter=0.05, network_gbps=400)
    return digest(
        simulate(
            Scenario(Settings(**dict(draft_ahead="off") | settings), (profile,), traffic, conditions, gpus)
        ).records
    )


def faulty(first):
    return digest([record for seed in range(first, first + 50) for record in World(seed).run().records])


CASES = {
    "retain": partial(simulated, **POOLS),
    "retain, arrivals": partial(simulated, ARRIVING, **POOLS),
    "retain, small batches": partial(simulated, **POOLS, max_draft_batch=8, max_target_batch=4),
    "retain, small pools": partial(simulated, **POOLS, device_kv_tokens=2000, host_kv_tokens=2000),
    "retain, two nodes": partial(simulated, gpus=(2, 2), depth=4, draft_workers=4, target_workers=4),
    "retain, shared GPUs": partial(simulated, gpus=(2,), target_workers=2),
    "retain, auto": partial(simulated, ARRIVING, draft_workers=1, target_workers=3),
    "retain, auto with a poor draft": partial(simulated, gpus=(1,), acceptance=0.2),
    "retain, plain": partial(simulated, depth=0, target_workers=3),
    "retain, drafting ahead": partial(
        simulated, replace(MIXED, requests=8, concurrency=2), **POOLS, draft_ahead="auto"
    ),
    "evict": partial(simulated, **POOLS, kv="evict"),
    "evict, two nodes": partial(simulated, gpus=(2, 2), **POOLS, kv="evict"),
    "evict, the paper's": partial(simulated, profile=PAPER, **POOLS | PAPER.settings),
    "paired": partial(simulated, **POOLS, topology="paired", cohorts=2, max_draft_batch=8),
    "colocated": partial(simulated, **POOLS, topology="colocated"),
    **{f"faults from seed {first}": partial(faulty, first) for first in range(0, 200, 50)},
}


@pytest.mark.parametrize("case", CASES)
def test_decisions_are_as_pinned(case):
    assert CASES[case]() == json.loads(PINNED.read_text())[case]


if __name__ == "__main__":
    PINNED.write_text(json.dumps({name: case() for name, case in CASES.items()}, indent=2) + "\n")
