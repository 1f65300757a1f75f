"""`simulate` and `plan` with targets of several GPUs."""

import argparse

import pytest

from nebulasd.bench.sim.scenarios import read_profile
from nebulasd.cli import main
from nebulasd.ragged import BLOCK
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.setup.placement import Device, Placement
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.scenario import Scenario
from tests.bench.commands import PROFILE, answer, edited, refusal

LOAD = "--requests 4 --output-len 16 --no-prefill"


def scenario(profile, gpus=(), **settings):
    return Scenario(Settings(**settings), (read_profile(profile),), gpus=gpus)


@pytest.mark.parametrize(("size", "ms"), [(1, 20), (2, 10 + 1 + 4 * 0.1), (4, 5 + 1 + 4 * 0.15)])
def test_a_forward_takes_its_share_and_the_assumed_all_reduces(capsys, tmp_path, size, ms):
    file = edited(tmp_path / "flat.json", target__cost__context_s=0)
    flags = f"--depth 0 --tensor-parallel-size {size} --all-reduce-ms 1 --all-reduce-token-us 100"
    result = answer(capsys, f"simulate --profile {file} {LOAD} {flags}")
    assert result["target_ms"] == pytest.approx(ms) and result["settings"]["gpus"] == size
    assert main(f"simulate --profile {file} {LOAD} {flags}".split()) == 0
    assert ("assumed, not measured" in capsys.readouterr().out) == (size > 1)


def test_a_profile_of_that_size_is_taken_as_it_is(capsys, tmp_path):
    file = edited(tmp_path / "two.json", target__cost__context_s=0, settings=dict(tensor_parallel_size=2))
    result = answer(capsys, f"simulate --profile {file} {LOAD} --depth 0 --engine-defaults")
    assert result["target_ms"] == pytest.approx(20)
    assert (result["settings"]["gpus"], result["settings"]["assumption"]) == (2, None)
    assert "has the times of 2" in refusal(capsys, f"simulate --profile {file} --tensor-parallel-size 4")


def test_a_pool_is_what_its_fullest_gpu_holds():
    profile = read_profile("h100")
    weights = [stage.weight_bytes for stage in profile.stages]
    draft, target = scenario("h100", (2,), tensor_parallel_size=2).specs()
    left = profile.device_bytes - weights[DRAFT] - weights[TARGET] // 2
    assert target.blocks == draft.blocks == left // (BLOCK * (112 + 144 // 2) << 10)
    assert target.cost.token_bytes == 144 << 10 and target.device == draft.device
    [headed] = scenario("h100-dflash", tensor_parallel_size=2).specs()
    assert headed.cost.token_bytes == (144 + 2 * 20) << 10


def test_a_target_stays_on_one_node(capsys):
    spread = scenario("h100", (3, 3), tensor_parallel_size=2, target_workers=2, draft_workers=3)
    assert (spread.gpus_of(TARGET), spread.gpus_of(DRAFT)) == ([0, 1, 3, 4], [2, 5, 0])
    for command in "simulate", "plan":
        assert "room for 0 such workers" in refusal(capsys, f"{command} --gpus 1,1 --tensor-parallel-size 2")


def test_a_plan_spreads_a_target_that_fits_no_gpu_and_the_engine_takes_its_flags(capsys, tmp_path):
    whole = read_profile(str(PROFILE)).device_bytes
    command = f"plan --profile {edited(tmp_path / 'big.json', target__weight_bytes=whole)} --gpus 5 {LOAD}"
    assert "--tensor-parallel-size" in refusal(capsys, command)
    result = answer(capsys, f"{command} --tensor-parallel-size 2")
    assert (
        "assumed" in result["settings"]["assumption"] and len({row["layout"] for row in result["plans"]}) == 4
    )
    parser = argparse.ArgumentParser()
    add_flags(parser, Options)
    for row in result["plans"]:
        placement = Placement.before_reading(from_args(parser.parse_args(row["flags"].split()), Options))
        offered = [[Device(0, name) for name in placement.offered(stage, 5)] for stage in (DRAFT, TARGET)]
        drafts, targets = placement.deal(offered)
        assert (len(drafts), len(targets)) == (row["drafts"], row["targets"])
        assert {len(target.names) for target in targets} == {2}
