"""`plan` and `simulate` for models with recurrent layers."""

import json
from dataclasses import replace

import pytest

from nebulasd.bench.sim import capacity
from nebulasd.bench.sim.estimate import BANDWIDTH_SHARE, CARDS, estimate
from nebulasd.cli import main
from nebulasd.ragged import BLOCK
from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.profile import Profile
from nebulasd.scheduler.sim.scenario import Scenario, Traffic
from nebulasd.scheduler.sim.simulator import simulate
from tests.bench.commands import answer, edited, refusal
from tests.tiny import make_pair

NINE_B = "Qwen/Qwen3.5-9B"
H100 = CARDS["h100"]
BYTES_PER_S = BANDWIDTH_SHARE * H100.tb_per_s * 1e12


def test_plan_drafts_with_the_mtp_head_by_default(capsys):
    result = answer(capsys, f"plan --gpus 8 --gpu h100 --target {NINE_B} --requests 16 --output-len 24")
    assert f"{NINE_B} with mtp" in result["settings"]["assumed"]
    assert [plan["layout"] for plan in result["plans"]] == [capacity.HEAD, capacity.HEAD, capacity.PLAIN]


def test_an_estimate_counts_the_state_and_the_reduced_vocabulary():
    head, target = estimate(NINE_B, None, H100).stages
    assert target.state_bytes / 2**20 == pytest.approx(48 + 2.25, rel=0.01) and not head.state_bytes
    wide, narrow = (target.cost.batch_s(BatchShape(rows, 128, 0)) for rows in (128, 32))
    assert wide - narrow == pytest.approx(96 * 2 * target.state_bytes / BYTES_PER_S)
    assert head.cost.forward_s(1) < 0.5 * (248_320 * 4096 * 2) / BYTES_PER_S


def test_states_take_their_memory_from_kv_and_limit_the_requests_in_flight():
    profile = replace(estimate(NINE_B, "none", H100), device_bytes=20 * 10**9)
    scenario = Scenario(Settings(depth=0), (profile,), Traffic(requests=40, output_len=40))
    [spec] = scenario.specs()
    blocks = spec.blocks + spec.states.slots * spec.states.slot_blocks
    left = profile.device_bytes - profile.stages[TARGET].weight_bytes
    assert blocks == left // (BLOCK * spec.cost.token_bytes)
    outcome = simulate(scenario)
    assert outcome.stats.generated == 40 * 40
    assert max(record.rows for record in outcome.records) == spec.states.requests < 20


def test_every_request_writes_its_own_snapshots():
    traffic = Traffic(requests=4, input_len=64, output_len=8)
    scenario = Scenario(Settings(depth=3), (profile := estimate(NINE_B, None, H100),), traffic)
    snapshots = simulate(scenario).stats.target.written_bytes / profile.stages[TARGET].state_bytes
    assert 4 <= snapshots < 5


def test_a_draft_model_may_be_recurrent_too():
    profile = estimate(NINE_B, "Qwen/Qwen3.5-0.8B", H100)
    scenario = Scenario(Settings(target_workers=2), (profile,), Traffic(requests=8, output_len=50), gpus=(2,))
    assert scenario.recurrent_stages == [DRAFT, TARGET] and simulate(scenario).stats.tokens_per_round > 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"simulate --target {NINE_B} --kv evict", "kv evict is not supported"),
        (f"plan --gpus 2 --target {NINE_B} --tensor-parallel-size 2", "tensor_parallel_size 2 is not"),
        ("plan --gpus 2 --gpu l4 --target Qwen/Qwen3.5-27B", "cannot be spread"),
        ("plan --gpus 2 --target Qwen/Qwen3-8B --draft mtp", "mtp needs a Qwen3.5"),
    ],
)
def test_what_the_engine_refuses_is_not_offered(capsys, command, message):
    assert message in refusal(capsys, command)


@pytest.mark.parametrize("field", ["target__state_bytes", "draft__record_bytes", "target__cost__sequence_s"])
def test_a_damaged_state_size_is_named(capsys, tmp_path, field):
    file = edited(tmp_path / "damaged.json", **{field: 10**14})
    assert field.replace("__", ".") in refusal(capsys, f"simulate --profile {file}")


def test_a_measured_profile_carries_the_state(tmp_path, capsys):
    target, _ = make_pair(tmp_path, "qwen3_5_text")
    flags = f"--target {target} --load-format dummy --target-devices cpu --out {tmp_path}"
    assert main(f"bench stages --quick {flags}".split()) == 0
    measured = Profile.from_dict(json.loads((tmp_path / "profile.json").read_text()))
    ours, estimated = measured.stages[TARGET], estimate(target, None, H100).stages[TARGET]
    assert measured.head and ours.state_bytes == estimated.state_bytes > 0
    assert ours.record_bytes == estimated.record_bytes > 0
    capsys.readouterr()
    assert answer(capsys, f"simulate --profile {tmp_path}/profile.json --requests 4 --depth 2")["seconds"]
