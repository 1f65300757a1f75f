import json

import pytest

from nebulasd.bench.paper import figures, paper, pooling, studies
from nebulasd.bench.paper.systems import candidates
from nebulasd.bench.paper.trials import RealEngine, Simulator, Trial
from nebulasd.bench.sim.scenarios import read_recording
from nebulasd.cli import main
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.profile import PAPER
from nebulasd.scheduler.sim.scenario import Conditions, Traffic
from tests.bench.commands import PROFILE, answer, refusal

BASE = Trial(Settings(**PAPER.settings), Traffic(), 4)
SMALLEST, SECOND, *LARGER = studies.TABLE_6
slow = pytest.mark.slow


def rows_of(out, name, flags):
    assert main(f"bench paper {name} --out {out} {flags}".split()) == 0
    assert (out / f"paper-{name}.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((out / f"paper-{name}.json").read_text())["rows"]


def test_table_1(tmp_path):
    rows = rows_of(tmp_path, "compare", "--profile paper --systems colocated,paired,evict,ideal")
    rates = {row["system"]: row["rounds_per_s"] for row in rows}
    assert 1915 <= rates.pop("evict") <= rates["ideal"]
    assert rates == pytest.approx(dict(colocated=1109, paired=1273, ideal=2219), rel=0.05)


@pytest.mark.parametrize(
    ("shape", "jitter"),
    [
        (SMALLEST, 0),
        (SMALLEST, 0.02),
        pytest.param(SECOND, 0.02, marks=slow),
        *(pytest.param(shape, 0, marks=slow) for shape in (SECOND, *LARGER)),
    ],
    ids=str,
)
def test_table_6(shape, jitter):
    result = Simulator(PAPER, Conditions(prefill=False, jitter=jitter)).run(studies.cluster(BASE, *shape))
    assert result["rounds_per_s"] == pytest.approx(studies.TABLE_6[shape], rel=0.05)


def test_best_settings_are_the_best_of_a_search_that_includes_the_papers(tmp_path):
    flags = "--profile paper --quick --systems colocated-best,paired,paired-best"
    paired, colocated_best, paired_best = rows_of(tmp_path, "compare", flags)
    assert colocated_best["max_target_batch"] == 4  # a GPU's whole share, against the 2 that was set
    rates = [tried["tokens_per_s"] for tried in paired_best["tried"]]
    assert paired["tokens_per_s"] in rates and paired["tokens_per_s"] < paired_best["tokens_per_s"] == max(
        rates
    )


@pytest.mark.parametrize(
    ("name", "x", "rises"),
    [
        ("kv-growth", "context", "target_fetched_mib"),
        ("depth", "depth", "draft_ms"),
        ("concurrency", "requests", "draft_batch"),
        ("draft-size", "draft", "draft_ms"),
        ("speed", "scaled stage times", "tokens_per_s"),
    ],
)
def test_a_sweep_changes_what_it_says(tmp_path, name, x, rises):
    rows = rows_of(tmp_path, name, "--profile paper --quick --systems evict")
    assert rows[0][x] != rows[-1][x] and rows[0][rises] < rows[-1][rises]


def test_the_papers_figures_are_shown_beside_ours(tmp_path, capsys):
    slack, none = rows_of(tmp_path, "scheduler", "--profile paper --quick --systems evict")
    printed = capsys.readouterr().out
    assert all(
        f"{row['rounds_per_s']:.3g} ({row['paper_rounds_per_s']:,})" in printed for row in (slack, none)
    )
    # Table 4b: the default intervals, with a slack of 30 ms and with none.
    assert [(row["intervals and slack, ms"], row["paper_rounds_per_s"]) for row in (slack, none)] == [
        ("160/130/30", 1884),
        ("160/130/0", 1890),
    ]
    most = 4 / 86.38e-3  # the one draft worker is the bottleneck: 4 requests in each of the paper's rounds
    assert [slack["rounds_per_s"], none["rounds_per_s"]] == pytest.approx([most, most], rel=0.03)


def test_the_map_has_every_drafter_and_says_what_each_rests_on(tmp_path):
    rows = rows_of(tmp_path, "map", f"--quick --drafter PARD={PROFILE}")
    sources = {row["drafter"]: (row["stage_times"], row["rounds"]) for row in rows if "drafter" in row}
    assert list(sources) == list(pooling.DRAFTERS)
    assert sources["PARD"][0] == "round numbers for tests" and "replayed" in sources["PARD"][1]
    assert "estimated" in sources["DSpark"][0] and "published 4.81" in sources["DSpark"][1]
    assert {row["drafter"] for row in rows if row.get("system") == "dedicated"} == {"0.6B", "PARD"}

    *ahead, worst = targets = [row for row in rows if "verdict" in row]
    for row, bound in zip(targets, (1.1, 1.1, 0.98), strict=True):
        assert row["target"] == f">= {bound}"
        assert row["verdict"] == ("met" if row["measured"] >= bound else "missed")
    times = {(r["drafter"], r["load"], r["system"]): r["request_ms"] for r in rows if "drafter" in r}
    ratios = [
        times[drafter, load, "colocated"] / times[drafter, load, "default"] for drafter, load, _ in times
    ]
    assert worst["measured"] == pytest.approx(min(ratios))
    # Drafting ahead pays for 0.6B, and hardly for the test profile, whose draft is a smaller part of a round.
    gains = {row["what"].partition(":")[0]: row["measured"] for row in ahead}
    assert 1 <= gains["PARD"] < 1.05 < gains["0.6B"] < 1.25


def test_drawn_rounds_have_the_published_length(tmp_path, capsys):
    drawn = pooling.published(read_recording("smollm2"), 4.07)
    (file := tmp_path / "rounds.json").write_text(json.dumps(drawn.to_dict()))
    result = answer(capsys, f"simulate --profile h100 --replay {file} --requests 28 --depth 7")
    assert result["tokens_per_round"] == pytest.approx(4.07, rel=0.08)


def test_the_trace_draws_the_batches_that_run_in_its_window(tmp_path, monkeypatch):
    drawn = []
    draw = figures.timeline

    def recorded(out, name, records, *rest):
        drawn.extend(records)
        draw(out, name, records, *rest)

    monkeypatch.setattr(figures, "timeline", recorded)
    [row] = rows_of(tmp_path, "trace", "--quick")
    events = json.loads((tmp_path / "paper-trace.perfetto.json").read_text())["traceEvents"]

    def ends(name):
        return sorted((e["ts"] + e["dur"]) / 1e6 for e in events if e["ph"] == "X" and e["name"] == name)

    # The window starts and ends with a verification. The run is short, so that is its last one.
    assert pytest.approx(row["start_s"], abs=1e-5) in ends("target")
    assert row["end_s"] == pytest.approx(ends("target")[-1], abs=1e-5)
    inside = sorted(end for end in ends("draft") + ends("target") if end > row["start_s"] - 1e-5)
    assert sorted(r.compute[1] for r in drawn if r.compute) == pytest.approx(inside, abs=1e-5)
    assert row["batches"] == len(drawn)


@slow
def test_scaling_and_load(tmp_path):
    assert [row["ratio"] for row in rows_of(tmp_path, "scaling", "--quick")] == [pytest.approx(1, rel=0.05)]
    light, balanced = (row for row in rows_of(tmp_path, "load", "--quick") if row["system"] == "ideal")
    assert light["sm_activity"] < balanced["sm_activity"] == pytest.approx(0.8606, rel=0.05)


def test_an_interrupted_command_resumes_only_with_the_same_settings(tmp_path, monkeypatch):
    ran, run, interrupt_at = [], Simulator.run, [2]

    def counted(self, trial):
        if len(ran) in interrupt_at:
            raise KeyboardInterrupt
        ran.append(trial)
        return run(self, trial)

    monkeypatch.setattr(Simulator, "run", counted)
    flags = "--profile paper --quick --systems evict,paired"
    assert main(f"bench paper depth --out {tmp_path} {flags}".split()) == 1
    interrupt_at.clear()
    journal = tmp_path / "paper-progress.json"
    saved = journal.read_bytes()
    resumed = rows_of(tmp_path, "depth", flags)
    assert len(ran) == 4 and not journal.exists()
    assert rows_of(tmp_path, "depth", flags) == resumed and len(ran) == 8
    journal.write_bytes(saved)
    rows_of(tmp_path, "depth", f"{flags} --acceptance 0.5")
    assert len(ran) == 12


def test_a_damaged_journal_is_named(tmp_path, capsys):
    (tmp_path / "paper-progress.json").write_text("[1]")
    assert "paper-progress.json is damaged" in refusal(capsys, f"bench paper trace --out {tmp_path}")


def test_repeats_give_a_deviation(tmp_path):
    [row] = rows_of(tmp_path, "compare", "--profile paper --quick --systems evict --repeats 3 --jitter 0.1")
    assert 0 < row["rounds_per_s_sd"] < row["rounds_per_s"] / 2


@pytest.mark.parametrize(
    ("flags", "field"),
    [
        ("compare --profile paper --systems pooled", "systems"),
        ("compare --profile paper --depth auto", "depth"),
        ("compare --profile paper --gpus 1", "gpus"),
        ("compare --profile paper --output-len 1", "output_len"),
        ("compare --target some/model", "draft"),
        (f"compare draft-size --profile {PROFILE}", "larger_draft"),
        ("check", "--profile"),
        ("map --drafter Medusa=file", "--drafter"),
        ("trace --replay smollm2", "--replay"),
    ],
)
def test_impossible_settings_are_named(capsys, flags, field):
    assert field in refusal(capsys, f"bench paper {flags}")


@pytest.mark.parametrize(
    ("system", "cards", "drafts", "targets"),
    [("evict", "0123", "23", "01"), ("colocated", "0123", "0123", "0123"), ("paired", "46", "46", "46")],
)
def test_the_real_engine_places_workers_as_the_simulator_does(system, cards, drafts, targets):
    def devices(numbers):
        return ",".join(f"cuda:{number}" for number in numbers)

    engine = RealEngine(Options(target="t", draft="d", target_devices=devices(cards)), 0.8)
    options = engine.options(candidates(system, BASE)[0])
    assert (options.draft_devices, options.target_devices) == (devices(drafts), devices(targets))


def on_cpu(pairs):
    return "--quick --target {} --draft {} --target-devices cpu".format(*pairs["qwen3"])


def test_on_the_real_engine(pairs, tmp_path, capsys):
    evict, plain = rows_of(tmp_path, "compare", f"{on_cpu(pairs)} --systems evict,plain")
    assert evict["target_fetched_mib"] > 0 and evict["tokens_per_s"] > 2 * evict["rounds_per_s"]
    assert plain["draft_batch"] is None and plain["tokens_per_s"] > 0
    out = capsys.readouterr().out
    assert "Devices were shared" in out and "SM activity is unavailable" in out


def test_the_check_runs_both_the_engine_and_the_simulator(pairs, tmp_path, monkeypatch):
    measured = []
    run = RealEngine.run

    def recorded(self, trial):
        measured.append(run(self, trial))
        return measured[-1]

    monkeypatch.setattr(RealEngine, "run", recorded)
    [row] = rows_of(tmp_path, "check", f"{on_cpu(pairs)} --profile {PROFILE}")
    assert 0 < row["simulated"] <= 2 / 0.020  # the profile's verification, at the quick batch limit
    [real] = measured
    assert row["measured"] == real["rounds_per_s"] > 0
    assert row["error"] == pytest.approx(row["simulated"] / row["measured"] - 1)
    assert row["within_15_percent"] == (abs(row["error"]) <= 0.15)


@slow
@pytest.mark.timeout(1800)
def test_every_quick_experiment_on_the_real_engine(pairs, tmp_path):
    assert main(f"bench paper {' '.join(paper.ANYWHERE)} {on_cpu(pairs)} --out {tmp_path}".split()) == 0
    for name in paper.ANYWHERE:
        rows = json.loads((tmp_path / f"paper-{name}.json").read_text())["rows"]
        assert rows and all(row["rounds_per_s"] > 0 for row in rows)
