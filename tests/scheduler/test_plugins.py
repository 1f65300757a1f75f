"""Users' policies and proposers: what is refused, and that the refusal names them."""

import ast
import math
from pathlib import Path

import numpy as np
import pytest

from nebulasd import Choice, Policy, Proposals, Ragged
from nebulasd.scheduler.plugins import Illegal, legal_proposals
from nebulasd.scheduler.sim.scenario import Traffic
from nebulasd.scheduler.tables import kv, requests
from tests.bench.commands import answer, refusal
from tests.scheduler.policies.test_policy import run


class Altered(Policy):
    """The tests replace one of its methods."""


def write(array):
    array[:] = 0


@pytest.mark.parametrize(
    ("method", "body", "message"),
    [
        ("place", lambda view, stage, rows: [99] * len(rows), "named worker 99"),
        ("place", lambda view, stage, rows: [], "must be 1 integers"),
        ("place", lambda view, stage, rows: [-1] * len(rows), "leaves every worker idle"),
        ("rebalance", lambda view, stage: ([-1], [0]), "rows that have a place"),
        ("batch", lambda view, worker, rows: None, "leaves every worker idle"),
        ("batch", lambda view, worker, rows: rows, "None or a Choice"),
        ("batch", lambda view, worker, rows: Choice(rows[[0, 0]], [32, 32]), "each once"),
        ("batch", lambda view, worker, rows: Choice([15], [32]), "rows that batch was given"),
        ("batch", lambda view, worker, rows: Choice(rows[:1], [10**6]), "2048 tokens"),
        ("batch", lambda view, worker, rows: Choice(rows[:1], [1]), "a grant is"),
        ("batch", lambda view, worker, rows: Choice(rows[:1], [32], freeze_at=math.nan), "with times"),
        ("batch", lambda view, worker, rows: write(view.requests.length), "read-only"),
        ("batch", lambda view, worker, rows: write(view.kv[1].held), "read-only"),
        ("depths", lambda view, rows: [5] * len(rows), "from 0 to 4"),
        ("depths", lambda view, rows: [1.5] * len(rows), "integers"),
        ("cut", lambda view, rows, budget: view.requests.depth[rows] + 1, "each proposal's length"),
        ("cut", lambda view, rows, budget: 1 / 0, r"raised ZeroDivisionError.*\n.*test_plugins.py"),
    ],
)
def test_a_policy_that_breaks_a_rule_is_named(monkeypatch, method, body, message):
    monkeypatch.setattr(Altered, method, staticmethod(body))
    with pytest.raises(ValueError, match=f"policy {__name__}:Altered .*{message}"):
        run(Traffic(requests=3), depth=4, policy=f"{__name__}:Altered")


@pytest.mark.parametrize("kv", ["retain", "evict"])
def test_checking_a_policy_changes_none_of_its_decisions(kv):
    traffic, settings = Traffic(requests=30, length_spread=0.8), dict(depth=4, target_workers=2, kv=kv)
    plain, checked = (
        run(traffic, gpus=(4,), policy=name, **settings) for name in ("pooled", "nebulasd:Policy")
    )
    assert (plain.seconds, plain.stats) == (checked.seconds, checked.stats)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--policy fastest", "homes, pooled, fixed or package.module:Class"),
        ("--policy homes", "needs kv `retain`"),
        ("--policy no_such.module:Class", "No module named 'no_such'"),
        ("--policy examples.policy:Missing", "Missing"),
        ("--policy examples.lookup:SharedTrigrams", "has no method place"),
        ("--policy __main__:Mine", "module of its own"),
    ],
)
def test_a_policy_that_cannot_be_used_is_named(capsys, flags, message):
    assert message in refusal(capsys, f"simulate {flags}")


def test_the_example_policy_shortens_the_mean_request(capsys):
    command = "simulate --requests 100 --output-len 40 --length-spread 1 --max-target-batch 8 --depth 0"
    paper, shortest = (
        answer(capsys, command + flag) for flag in ("", " --policy examples.policy:ShortestFirst")
    )
    assert shortest["request_ms"] < 0.8 * paper["request_ms"]


def test_proposals_are_cut_at_their_depth_and_before_an_unknown_id():
    answer = Proposals(Ragged.of([[1, 2, 3], [4, 50, 5], [-1, 6], [], [7]]), np.arange(9), [9, 9, 9, 9, -1])
    legal = legal_proposals(answer, np.array([2, 3, 3, 3, 0], np.int32), 50)
    assert [run.tolist() for run in legal.tokens.split()] == [[1, 2], [4], [], [], []]
    assert (legal.confidence.tolist(), legal.kept.tolist()) == ([0, 1, 3], [1, 0, 0, 0, 0])


@pytest.mark.parametrize(
    "answer",
    [
        [[1], [2]],
        Proposals(Ragged.of([[1]])),
        Proposals(Ragged([1, 2], [1, 2])),
        Proposals(Ragged([2, -1], [1])),
        Proposals(Ragged([1, 1], [0.5, 2])),
        Proposals(Ragged.of([[1], [2]]), confidence=[0.5]),
    ],
)
def test_misshapen_proposals_are_refused(answer):
    with pytest.raises(Illegal):
        legal_proposals(answer, np.array([4, 4]), 50)


@pytest.mark.parametrize("owner", [requests.RequestTable, kv.KvLedger])
def test_only_its_owner_writes_a_column(owner):
    columns = {name for name in dir(owner) if isinstance(getattr(owner, name), np.ndarray)}
    writers = {
        file.stem
        for file in Path(kv.__file__).parents[1].rglob("*.py")
        if file.parent.name != "sim"  # it has a `running` of its own
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        if getattr(node.value, "attr", None) in columns
    }
    assert writers == {owner.__module__.rpartition(".")[2]}
