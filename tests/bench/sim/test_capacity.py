import argparse

import pytest

from nebulasd.bench.sim import capacity, forecast
from nebulasd.bench.sim.scenarios import read_profile, request_ms
from nebulasd.cli import main
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.scenario import Scenario, Traffic
from nebulasd.scheduler.sim.simulator import simulate
from tests.bench.commands import PROFILE, answer, edited, refusal

SMALL = "--requests 16 --output-len 24"


def plans(capsys, flags):
    return answer(capsys, f"plan {flags}")["plans"]


def test_speculation_is_recommended_only_where_it_pays(capsys):
    good, bad = (plans(capsys, f"--profile {PROFILE} --gpus 2 {SMALL} --acceptance {a}") for a in (0.9, 0))
    assert good[0]["depth"] >= 4 and good[-1]["layout"] == capacity.PLAIN
    assert bad[0]["flags"] == "--draft none"
    assert {row["layout"] for row in bad} == set(capacity.SHORTLIST) - {capacity.HEAD}


def test_the_flags_are_the_engines_and_give_the_promised_rate(capsys):
    load = "--requests 16 --output-len 121 --acceptance 1"
    rows = plans(capsys, f"--profile {PROFILE} --gpus 3 {load}")
    parser = argparse.ArgumentParser()
    add_flags(parser, Options)
    options = {row["flags"]: from_args(parser.parse_args(row["flags"].split()), Options) for row in rows}
    row = next(row for row in rows if row["layout"] == capacity.DEDICATED and "batch" not in row["flags"])
    chosen = options[row["flags"]]
    drafts, targets = chosen.draft_devices.split(","), chosen.target_devices.split(",")
    assert sorted(drafts + targets) == ["cuda:0", "cuda:1", "cuda:2"]
    workers = f"--draft-workers {len(drafts)} --target-workers {len(targets)} --depth {chosen.depth}"
    simulated = answer(capsys, f"simulate --profile {PROFILE} {workers} {load}")
    assert row["tokens_per_s"] == pytest.approx(simulated["overall_tokens_per_s"], rel=0.05)


def test_a_latency_limit_caps_the_requests_in_flight(capsys):
    flags = f"--profile {PROFILE} --gpus 1 --requests 128 --output-len 24 --no-prefill"
    free, limited = plans(capsys, flags)[0], plans(capsys, f"{flags} --max-tpot-ms 12")[0]
    assert free["tpot_ms"] > 12 >= limited["tpot_ms"]
    assert limited["in_flight"] < free["in_flight"] == 128


def test_a_limit_that_nothing_meets_is_said_so_and_so_is_the_default_profile(capsys):
    assert main(["plan", "--gpus", "1", "--requests", "2", "--output-len", "8", "--max-tpot-ms", "1"]) == 0
    out = capsys.readouterr().out
    assert "Assumed: H100, estimated: Qwen/Qwen3-8B" in out and "Nothing meets 1 ms" in out


def test_arrivals_are_ranked_by_the_time_that_requests_take(capsys):
    times = [
        row["request_ms"] for row in plans(capsys, f"--profile {PROFILE} --gpus 1 {SMALL} --request-rate 20")
    ]
    assert times == sorted(times) and times[0] < times[-1] / 2


def test_a_node_too_small_for_the_target_drafts(capsys, tmp_path):
    slow_draft = dict(draft__cost__seconds=[0.004, 0.004, 0.016])
    small = edited(tmp_path / "small.json", device_bytes=8 * 10**9, **slow_draft)
    large = edited(tmp_path / "large.json", **slow_draft)
    best = plans(capsys, f"--profile {small} --profile {large} --gpus 1,1 --requests 128 --output-len 24")[0]
    assert best["placement"] == "node 0: 1 draft and 0 target workers; node 1: 0 draft and 1 target workers"
    assert "--executor ray" in best["flags"]


@pytest.mark.parametrize("depth", [0, 4])
def test_a_forecast_from_the_start_of_a_load_matches_the_whole_of_it(depth, monkeypatch):
    traffic = Traffic(requests=48, concurrency=16, input_len=1000, output_len=120)
    scenario = Scenario(Settings(depth=depth), (read_profile(str(PROFILE)),), traffic, gpus=(1,))
    monkeypatch.setattr(forecast, "STEPS", 10)
    result, whole = forecast.forecast(scenario), simulate(scenario)
    assert result["tokens_per_s"] == pytest.approx(48 * 120 / whole.seconds, rel=0.1)
    assert result["request_ms"] == pytest.approx(request_ms(whole.timings), rel=0.15)


@pytest.mark.parametrize(
    ("flags", "field"),
    [("--gpus 2 --input-len 900000", "input_len"), ("--gpus 2 --max-tpot-ms 0", "max_tpot_ms")],
)
def test_impossible_settings_are_named(capsys, flags, field):
    assert field in refusal(capsys, f"plan {flags}")
