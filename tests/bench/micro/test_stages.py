import json
import re
from dataclasses import replace

import pytest

from nebulasd.bench import cli
from nebulasd.bench.common.roofline import Machine, Roofline
from nebulasd.bench.micro import stages as stages_bench
from nebulasd.bench.micro.fit import fit_cost
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.scheduler.cost import BatchShape, Cost
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.profile import Profile
from nebulasd.scheduler.sim.scenario import Scenario, Traffic
from nebulasd.scheduler.sim.simulator import simulate
from tests.heads import LAYERS, Oracle, make_pard
from tests.tiny import make_pair

QWEN3_8B = Roofline(ModelConfig.load("Qwen/Qwen3-8B", dummy=True), 2, Machine(3e12, 8e14))
WEIGHTS = 2 * (8_190_735_360 - 151_936 * 4096)  # all but the embedding


def stages(pairs, *flags):
    target, draft = pairs["qwen3"]
    models = ["--target", target, "--draft", draft, "--target-devices", "cpu", "--draft-devices", "cpu"]
    cli.main(["bench", "stages", "--quick", *models, *flags])


def test_a_small_forward_is_bound_by_its_weights_and_kv():
    bound = QWEN3_8B.forward(160, 160, 32 * 1024)
    assert (bound.weight_bytes, bound.kv_read_bytes) == (WEIGHTS, 32 * 1024 * 144 * 1024)
    assert bound.written_bytes == 160 * (144 * 1024 + 2 * 151_936)
    assert bound.seconds == pytest.approx((WEIGHTS + bound.kv_read_bytes) / 3e12)


def test_a_large_forward_is_bound_by_arithmetic():
    assert QWEN3_8B.forward(2048, 2048, 0).seconds == pytest.approx(2048 * WEIGHTS / 8e14)
    assert QWEN3_8B.forward(2048, 1, 0).seconds < 0.92 * 2048 * WEIGHTS / 8e14


def test_a_draft_round_reads_weights_and_its_growing_kv_at_every_step():
    bound = QWEN3_8B.draft_round(rows=2, count=2, context=10, depth=3)
    assert (bound.weight_bytes, bound.kv_read_bytes) == (3 * WEIGHTS, 2 * (10 + 12 + 13) * 144 * 1024)


def test_the_roofline_of_a_plain_wave_is_that_of_its_forwards():
    forwards = [QWEN3_8B.forward(400, 4, 0), *(QWEN3_8B.forward(4, 4, 4 * (100 + i)) for i in range(9))]
    assert QWEN3_8B.plain_wave_s(4, 100, 10) == pytest.approx(sum(bound.seconds for bound in forwards))


@pytest.mark.parametrize("steps", [(0,), (1, 4)], ids=["target", "draft"])
def test_the_fit_finds_the_cost_that_made_the_times(steps):
    cost = Cost((1, 8, 64), (0.01, 0.012, 0.05), 2e-6, 3e-4, 100, 1e9, 2e9)
    works = [
        BatchShape(rows, rows * count, rows * context, step)
        for rows in (1, 2, 8, 32, 64)
        for count in (1, 2)
        for context in (16, 512)
        for step in steps
    ]
    fitted = fit_cost(works, [cost.batch_s(work) for work in works], 100, (1e9, 2e9))
    unseen = BatchShape(20, 60, 3000, steps[-1])
    assert fitted.batch_s(unseen) == pytest.approx(cost.batch_s(unseen))


def test_the_fit_finds_a_recurrent_models_time_for_each_sequence():
    cost = Cost((1, 8, 64), (0.01, 0.012, 0.05), 2e-6, 0, 100, 1e9, 2e9, sequence_s=4e-4)
    works = [BatchShape(n, n * count, n * at) for n in (1, 2, 8, 16) for count in (1, 4) for at in (16, 512)]
    arguments = works, [cost.batch_s(work) for work in works], 100, (1e9, 2e9)
    assert fit_cost(*arguments, recurrent=True).sequence_s == pytest.approx(4e-4)
    assert fit_cost(*arguments).sequence_s == 0


def test_noise_cannot_make_more_work_look_faster():
    works = [BatchShape(1, 1, 0), BatchShape(2, 2, 0), BatchShape(4, 4, 0), BatchShape(4, 4, 400)]
    fitted = fit_cost(works, [1.0, 2.0, 1.8, 1.7], 1, (1, 1))
    assert list(fitted.seconds) == sorted(fitted.seconds) and fitted.context_s == 0
    assert 1.7 < fitted.forward_s(4) < 2


def test_the_profile_is_the_fitted_model_and_drives_the_simulator(pairs, tmp_path, capsys):
    stages(pairs, "--contexts", "16,64,600", "--out", str(tmp_path))
    printed = capsys.readouterr().out
    assert "4 shapes did not fit" in printed and printed.count("not measured") == 3

    rows = json.loads((tmp_path / "stages.json").read_text())["rows"]
    by_shape = {
        tuple(row[key] for key in ("stage", "kind", "batch", "context", "depth")): row for row in rows
    }
    profile = Profile.from_dict(json.loads((tmp_path / "profile.json").read_text()))
    draft, target = (stage.cost for stage in profile.stages)
    for shape, seconds in {
        ("draft", "round", 4, 64, 4): draft.batch_s(BatchShape(4, 4, 256, 4)),
        ("draft", "catch-up", 4, 16, 4): draft.batch_s(BatchShape(4, 8, 64, 4)),
        ("target", "round", 4, 64, 4): target.batch_s(BatchShape(4, 20, 256)),
        ("target", "prefill", 1, 0, 0): target.batch_s(BatchShape(1, 32, 0)),
    }.items():
        assert by_shape[shape]["model_ms"] == pytest.approx(1e3 * seconds)
    assert by_shape["target", "round", 4, 64, 4]["kv_read_mib"] == 256 * target.token_bytes / 2**20
    assert (tmp_path / "stages-target-bytes.png").is_file()

    traffic = Traffic(requests=4, output_len=8)
    assert simulate(Scenario(Settings(depth=4), (profile,), traffic, gpus=(1,))).stats.generated == 32


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--batches", "0"),
        ("--batches", "1,,2"),
        ("--depths", "17"),
        ("--draft", "none"),
        ("--contexts", "600"),
    ],
)
def test_bad_input_names_its_flag(pairs, flag, value):
    with pytest.raises(ValueError, match=flag):
        stages(pairs, flag, value)


def test_a_prefill_may_have_more_requests_than_any_round(pairs, monkeypatch, capsys):
    monkeypatch.setattr(stages_bench, "QUICK", replace(stages_bench.QUICK, chunks=[256]))
    stages(pairs, "--batches", "1")
    assert len(re.findall(r"prefill\W+2\b", capsys.readouterr().out)) == 2


@pytest.mark.parametrize("name", [pytest.param("pard", marks=pytest.mark.slow), "dspark"])
def test_a_one_pass_drafter_is_set_beside_a_plain_step_and_its_cost_goes_in_the_profile(
    name, tmp_path, capsys
):
    target, draft = make_pair(tmp_path, "qwen3", num_hidden_layers=LAYERS)
    head = name != "pard"
    draft = Oracle(name, target).save(tmp_path / name) if head else make_pard(draft, tmp_path / name)
    stages(dict(qwen3=(target, draft)), "--out", str(tmp_path))
    assert "round with a one-pass drafter" in capsys.readouterr().out

    saved = json.loads((tmp_path / "stages.json").read_text())
    assert {(16, 4), (64, 4)} <= {(row["context"], row["depth"]) for row in saved["settings"]["rounds"]}
    profile = Profile.from_dict(json.loads((tmp_path / "profile.json").read_text()))
    cost, target_bytes = profile.stages[0].cost, 4 * ModelConfig.load(target).kv_width
    assert (profile.head, cost.one_pass, profile.stops_early) == (head, True, False)
    assert profile.max_depth == (7 if head else 16)
    assert profile.stages[1].cost.token_bytes == target_bytes + head * cost.token_bytes
    wanted = dict(stage="draft", kind="round", batch=4, context=64, depth=4)
    [row] = [row for row in saved["rows"] if wanted.items() <= row.items()]
    assert row["model_ms"] == pytest.approx(1e3 * cost.batch_s(BatchShape(4, 4, 256, 1 if head else 4)))
    scenario = Scenario(Settings(depth=4), (profile,), Traffic(requests=4, output_len=8), gpus=(1,))
    assert simulate(scenario).stats.drafted
