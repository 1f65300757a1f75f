import json
from statistics import fmean

import pytest

from nebulasd import Proposals, Ragged
from nebulasd.bench.engine.variants import parse_variants
from nebulasd.cli import main
from nebulasd.runtime.setup.options import Options
from tests.nebulasd.helpers import CPU_FLAGS

QUESTIONS = [
    dict(question_id=81, category="writing", turns=["Write.", "Again."]),
    dict(question_id=82, category="coding", turns=["Code.", "Again."]),
    dict(question_id=321, category="qa", turns=["Why?"]),
]


@pytest.fixture
def run(pairs, tmp_path):
    def run(questions, *flags):
        (file := tmp_path / "question.jsonl").write_text("\n".join(map(json.dumps, questions)))
        models = ["--target", pairs["qwen3"][0], "--draft", pairs["qwen3"][1], *CPU_FLAGS, "--depth", "3"]
        return main(["bench", "spec-bench", "--prompts", str(file), "--out", str(tmp_path), *models, *flags])

    return run


def test_the_answer_files_give_the_figures_of_the_table(run, tmp_path):
    lossy = "a/b=--verifier tests.runtime.test_explain:Credulous"
    assert (
        run(QUESTIONS, "--limit", "2", "--max-tokens", "24", "--variant", lossy, "--temperatures", "1") == 0
    )
    rows = json.loads((tmp_path / "spec-bench.json").read_text())["rows"]
    overall = {row["system"]: row for row in rows if row["task"] == "overall"}
    assert [row["task"] for row in rows[:3]] == ["mt_bench", "qa", "overall"]
    assert overall["engine"]["same_answers"] == 1 > overall["a/b"]["similarity"]
    assert overall["a/b"]["tokens_per_round"] > overall["engine"]["tokens_per_round"] > 1

    def choices(name):
        lines = (tmp_path / f"spec-bench-{name}-temperature-1.jsonl").read_text().splitlines()
        return [json.loads(line)["choices"][0] for line in lines]

    ours, plain = choices("engine"), choices("plain")
    assert [len(choice["turns"]) for choice in ours] == [2, 1] and (tmp_path / "spec-bench.png").is_file()
    for choice in choices("a%2Fb"):  # a prefill makes each turn's first token, and is no step
        assert sum(choice["accept_lengths"]) == sum(choice["new_tokens"]) - len(choice["turns"])
    steps = [length for choice in ours for length in choice["accept_lengths"]]
    assert overall["engine"]["mean_accepted_tokens"] == pytest.approx(fmean(steps))
    rates = [fmean(sum(c["new_tokens"]) / sum(c["wall_time"]) for c in system) for system in (ours, plain)]
    assert overall["engine"]["speed_up"] == pytest.approx(rates[0] / rates[1])


@pytest.mark.parametrize(
    "turns, flags, message",
    [(["a", 7], [], "line 1: each of turns"), (["a", "b"], ["--max-tokens", "500"], "lower --max-tokens")],
)
def test_a_question_that_cannot_run_is_refused_before_any_does(run, capsys, turns, flags, message):
    assert run([dict(turns=turns)], *flags) == 2 and message in capsys.readouterr().err


def test_a_variants_draft_gets_no_keywords_of_anothers():
    base = Options(draft="examples.drafter:Bigrams", draft_config=dict(start=3))
    flags = ["a=--draft examples.lookup:SharedTrigrams", "b=--depth 2", "c=--draft-config {}"]
    assert [variant.draft_config for variant in parse_variants(flags, base, ()).values()] == [
        None,
        dict(start=3),
        {},
    ]


class Null:
    kv_width = 1

    def __init__(self, target):
        pass

    def load(self, pool, limits):
        pass

    def propose(self, run):
        return Proposals(Ragged.of([[260]] * len(run.ids)))


def test_a_drafter_is_not_credited_with_the_lookups_work(run, tmp_path, capsys):
    flags = ["--draft", f"{__name__}:Null", "--depth", "auto", "--temperatures", "0", "--max-tokens", "200"]
    assert run([dict(category="qa", turns=["ab" * 30])], *flags) == 0
    [row, *_] = json.loads((tmp_path / "spec-bench.json").read_text())["rows"]
    assert row["tokens_per_round"] == row["mean_accepted_tokens"] == 1
    assert "suffix" not in capsys.readouterr().out
