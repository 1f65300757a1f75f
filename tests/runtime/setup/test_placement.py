"""Where the ranks of a target go, what is refused, and how a node makes one worker of them."""

from dataclasses import replace

import pytest

from nebulasd import LLM
from nebulasd.runtime.fleet.ranks import Quorum, merge_specs, split_group
from nebulasd.runtime.setup import machine, preflight
from nebulasd.runtime.setup.layout import Group, Role
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.setup.placement import Device, Placement
from nebulasd.scheduler.messages import DRAFT, TARGET, Done, Exported, Fetched, Ragged, Started, Verified
from tests.scheduler.world import spec


def placed(cards, **options):
    """Each stage's workers, as in `0 2` and `0,1 2,3`."""
    placement = Placement.before_reading(Options(**dict(tensor_parallel_size=2) | options))
    offered = [[Device(0, name) for name in placement.offered(stage, cards)] for stage in (DRAFT, TARGET)]
    return tuple(" ".join(d.name for d in placed).replace("cuda:", "") for placed in placement.deal(offered))


@pytest.mark.parametrize(
    ("cards", "options", "drafts", "targets"),
    [
        (0, dict(target_workers=2), "cpu", "cpu,cpu cpu,cpu"),
        (0, dict(topology="colocated"), "cpu", "cpu,cpu"),
        (0, dict(topology="paired"), "cpu", "cpu,cpu"),
        (4, {}, "0 2", "0,1 2,3"),
        (5, {}, "0 2 4", "0,1 2,3"),
        (4, dict(draft="none", tensor_parallel_size=4), "", "0,1,2,3"),
        (4, dict(target_workers=1, draft_workers=1), "0", "0,1"),
        (3, dict(target_devices="cuda:2,cuda:1"), "2 0", "2,1"),
        (2, dict(draft_devices="cuda:1"), "1", "0,1"),
        (1, dict(target_devices="cpu"), "0", "cpu,cpu"),
        (5, dict(topology="colocated"), "0 2", "0,1 2,3"),
        (4, dict(topology="colocated", draft_devices="cuda:2,cuda:3"), "2", "2,3"),
        (2, dict(topology="colocated", draft_devices="cuda:1", target_devices="cuda:0,cuda:1"), "1", "0,1"),
        (7, dict(topology="paired"), "0 3", "1,2 4,5"),
        (2, dict(topology="paired"), "0", "0,1"),
        (3, dict(topology="paired", target_devices="cuda:0,cuda:1"), "2", "0,1"),
    ],
    ids=str,
)
def test_targets_take_whole_sets_of_devices(cards, options, drafts, targets):
    assert placed(cards, **options) == (drafts, targets)


@pytest.mark.parametrize(
    ("cards", "options", "cause"),
    [
        (1, {}, "needs 2 GPUs of its own, on one machine.*room for 0 such workers, not 1"),
        (5, dict(target_workers=3), "room for 2 such workers, not 3"),
        (4, dict(target_devices="cuda:0,cuda:1,cuda:2"), "2 different GPUs for each worker"),
        (4, dict(target_devices="cuda:0,cuda:0"), "2 different GPUs for each worker"),
        (4, dict(target_devices="cuda:0,cpu"), "2 different GPUs for each worker"),
    ],
    ids=str,
)
def test_a_size_that_the_devices_do_not_allow_is_refused_before_any_download(
    monkeypatch, cards, options, cause
):
    monkeypatch.setattr("nebulasd.runtime.setup.placement.gpus", lambda: [machine.Gpu("card", 0, 0)] * cards)
    for check in "_compiler", "_headers", "_driver":
        monkeypatch.setattr(preflight, check, lambda: None)
    monkeypatch.setattr("nebulasd.model.checkpoint.hub.snapshot", lambda *_: pytest.fail("it downloaded"))
    with pytest.raises(ValueError, match=f"tensor_parallel_size is 2.*{cause}"):
        LLM(target="some/model", draft="none", tensor_parallel_size=2, **options)
    with pytest.raises(ValueError, match=cause):  # as on a cluster
        placed(cards, **options)


def test_a_size_that_does_not_divide_the_heads_is_refused_before_the_weights_are_fetched(pairs, monkeypatch):
    monkeypatch.setattr("nebulasd.runtime.setup.layout.fetch", lambda *_, **__: pytest.fail("it fetched"))
    with pytest.raises(
        ValueError, match=r"tensor_parallel_size 3 .* 2 KV heads.*; the sizes that work are 1, 2$"
    ):
        LLM(target=pairs["llama"][0], draft="none", target_devices="cpu", tensor_parallel_size=3)


def test_a_group_is_split_by_device_and_reported_as_whole_workers():
    draft, target = Role(7, DRAFT, 0, rank=1), Role(8, TARGET, 0)
    group = Group(7, Device(0, "cuda:2,cuda:3"), (draft, target))
    parts = [(rank, part.device.name, part.roles) for rank, part in split_group(group)]
    assert parts == [(0, "cuda:2", (target,)), (1, "cuda:3", (draft, target))]
    assert [rank for rank, _ in split_group(replace(group, roles=(draft,)))] == [1]

    fast = spec(8, TARGET, device="cuda:3")
    slow = replace(fast, cost=replace(fast.cost, fetch_bytes_per_s=5.0))
    drafter, verifier = merge_specs(group, [spec(7, DRAFT, device="cuda:3"), fast, slow])
    assert drafter.device == verifier.device == "cuda:2"
    assert (verifier.cost.token_bytes, verifier.cost.fetch_bytes_per_s) == (2 * fast.cost.token_bytes, 10.0)


def done(batch, token, began=0.0, at=1.0):
    return Done(batch=batch, began=began, at=at, verified=Verified(Ragged.of([[token]])))


def test_an_event_counts_when_its_last_rank_has_sent_it():
    quorum = Quorum(2)
    assert not [*quorum.hear(0, [Fetched(1, 0.0, 1.0), Started(1, 1.0), Fetched(2, 1.0, 2.0)])]
    assert [*quorum.hear(1, [Fetched(1, 0.5, 3.0)])] == [Fetched(1, 0.0, 3.0)]
    assert [*quorum.hear(1, [Started(1, 3.0), done(1, 9, 3.0, 4.0), Exported(1, 4.0, 5.0)])] == [
        Started(1, 3.0)
    ]
    [merged] = quorum.hear(0, [done(1, 9, 1.0, 4.5)])
    assert (merged.began, merged.at, merged.verified.tokens.values.tolist()) == (3.0, 4.5, [9])


def test_nothing_counts_once_ranks_have_sampled_differently():
    quorum = Quorum(3)
    for rank, token in enumerate([9, 9, 8]):
        assert not [*quorum.hear(rank, [done(1, token), done(2, 5)])]
    assert quorum.fault == "its ranks 0 and 2 picked different tokens"
