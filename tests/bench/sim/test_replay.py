import json
from dataclasses import replace

import numpy as np
import pytest

from nebulasd.bench.sim import capacity
from nebulasd.bench.sim.scenarios import read_profile, read_recording
from nebulasd.scheduler.sim.answers import Drawn
from nebulasd.scheduler.sim.profile import Profile
from tests.bench.commands import PROFILE, answer, edited, refusal

# Never edit this file: it stands for those that users have kept. Its one answer has a prompt of 12
# tokens, and then repeats them. The draft misses output tokens 3, 4 and 10 of 13, counting from 0.
ROUNDS = PROFILE.with_name("rounds-v1.json")
ONE = f"--profile {PROFILE} --requests 1 --draft-ahead off"


def rounds_file(file, agreed, **changes):
    entry = dict(prompt_len=8, agreed=agreed, confidence=[0.1 + 0.85 * int(a) for a in agreed]) | changes
    file.write_text(json.dumps(json.loads(ROUNDS.read_text()) | dict(answers=[entry])))
    return file


@pytest.mark.parametrize(("depth", "rounds"), [(0, 12), (1, 7), (2, 5), (4, 5), (7, 4)])
def test_rounds_end_where_the_recorded_draft_missed(capsys, depth, rounds):
    result = answer(capsys, f"simulate {ONE} --replay {ROUNDS} --depth {depth}")
    assert result["tokens_per_round"] == 12 / rounds
    assert (result["settings"]["input_len"], result["settings"]["output_len"]) == (12, 13)


def test_lengths_can_be_set(capsys):
    flags = f"{ONE} --replay {ROUNDS} --depth 4 --output-len 4"
    short, long = (answer(capsys, f"simulate {flags} --input-len {n}") for n in (5, 1024))
    assert short["tokens_per_round"] == long["tokens_per_round"] == 3
    assert long["ttft_median_ms"] > 3 * short["ttft_median_ms"]


@pytest.mark.parametrize("lookup", ["ngram", "suffix"])
def test_the_real_lookups_run_on_the_recorded_text(capsys, lookup):
    flags = f"{ONE} --replay {ROUNDS} --depth 4 --draft-workers 0"
    assert answer(capsys, f"simulate {flags}")["tokens_per_round"] == 1
    assert answer(capsys, f"simulate {flags} --lookup {lookup}")["tokens_per_round"] >= 3


def test_a_lookup_does_not_know_an_answer_from_its_last_replay(capsys, tmp_path):
    file = rounds_file(tmp_path / "new.json", "0" * 20, tokens=[*range(28)])
    flags = f"--replay {file} --requests 5 --concurrency 1 --draft-workers 0 --lookup suffix"
    assert answer(capsys, f"simulate --profile {PROFILE} {flags}")["tokens_per_round"] == 1


def test_plan_follows_the_recording(capsys, tmp_path):
    def best(agreed):
        file = rounds_file(tmp_path / "rounds.json", agreed)
        return answer(capsys, f"plan --profile {PROFILE} --gpus 1 --requests 4 --replay {file}")["plans"][0]

    assert best("1" * 33)["depth"] == 7 and best("0" * 33)["flags"] == "--draft none"


@pytest.mark.parametrize("acceptance", [0.3, 0.8])
def test_drawn_confidences_vary_about_the_acceptance(acceptance):
    drawn = Drawn(np.array([acceptance]), True, np.random.default_rng(0))
    _, confidence = drawn.guess(np.zeros(20_000, np.int32), np.arange(20_000))
    assert confidence.mean() == pytest.approx(acceptance, abs=0.01) and confidence.std() > 0.1


def test_a_one_pass_draft_costs_one_forward(capsys, tmp_path):
    file = edited(tmp_path / "pard.json", draft__cost__one_pass=True)
    result = answer(capsys, f"simulate --profile {file} --requests 1 --draft-ahead off --depth 7")
    assert result["draft_ms"] == pytest.approx(1)


@pytest.mark.parametrize(("one_pass", "head_ms"), [(False, 4), (True, 1)])
def test_a_head_drafts_on_its_target_in_the_same_rounds(capsys, tmp_path, one_pass, head_ms):
    file = edited(tmp_path / "head.json", head=True, draft__cost__one_pass=one_pass)
    replayed = answer(capsys, f"simulate --profile {file} --requests 1 --replay {ROUNDS}")
    assert replayed["tokens_per_round"] == 12 / 5 and replayed["settings"]["draft_workers"] == 0
    drawn = answer(capsys, f"simulate --profile {file} --requests 1")
    assert drawn["target_ms"] == pytest.approx(20 + head_ms, rel=0.01)
    assert "draft_workers" in refusal(capsys, f"simulate --profile {file} --draft-workers 1")


def test_plan_sets_a_head_against_plain_decoding(capsys):
    flags = "--profile h100-dflash --gpus 2 --requests 4 --output-len 24"
    good, bad = (answer(capsys, f"plan {flags} --acceptance {a}")["plans"] for a in (0.9, 0))
    assert (good[0]["layout"], good[0]["depth"]) == (capacity.HEAD, 7)
    assert bad[0]["layout"] == capacity.PLAIN


def test_a_drafter_proposes_no_more_than_its_block(capsys, tmp_path):
    file = edited(tmp_path / "block.json", head=True, max_depth=2)
    flags = "--requests 1 --output-len 31 --depth 7 --acceptance 1"
    assert answer(capsys, f"simulate --profile {file} {flags}")["tokens_per_round"] == 3


def test_a_draft_that_stops_when_unsure_saves_its_time(capsys, tmp_path):
    file = rounds_file(tmp_path / "rounds.json", "1110110111111010" * 20)

    def draft_ms(stops):
        profile = edited(tmp_path / "profile.json", stops_early=stops)
        flags = f"--requests 1 --draft-ahead off --depth auto --replay {file}"
        return answer(capsys, f"simulate --profile {profile} {flags}")["draft_ms"]

    assert draft_ms(True) < 0.9 * draft_ms(False)


@pytest.mark.parametrize(("agreed", "saves"), [("11111", True), ("10111", False)])
def test_drafting_ahead_saves_a_draft_only_if_the_bonus_token_was_guessed(capsys, tmp_path, agreed, saves):
    """At depth 4, output tokens 1 to 4 are proposed, and token 5 is the bonus token."""
    file = rounds_file(tmp_path / "rounds.json", "1111" + agreed * 20)
    flags = f"simulate --profile {PROFILE} --requests 1 --replay {file} --draft-ahead"
    on, off = (answer(capsys, f"{flags} {mode}") for mode in ("on", "off"))
    assert on["tokens_per_round"] == off["tokens_per_round"] > 4.9
    assert on["tpot_median_ms"] / off["tpot_median_ms"] == pytest.approx(20 / 24 if saves else 1, rel=0.02)


def test_a_profile_survives_its_file():
    old = read_profile(str(PROFILE))
    draft = replace(old.stages[0], cost=replace(old.stages[0].cost, one_pass=True))
    new = replace(old, stages=(draft, old.stages[1]), head=True, stops_early=True, max_depth=7)
    assert Profile.from_dict(json.loads(json.dumps(new.to_dict()))) == new
    assert read_profile(str(PROFILE.with_name("profile-v2.json"))) == new  # as release 0.1.0 wrote it


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("agreed", "012"),
        ("agreed", ""),
        ("prompt_len", 0),
        ("confidence", [0.5]),
        ("confidence", [0.5, 0.5, float("nan")]),
        ("confidence", None),
        ("tokens", [1] * 10),
        ("tokens", [2**31] * 11),
        ("tokens", [0.5] * 11),
        ("category", 3),
    ],
)
def test_a_damaged_recording_names_file_and_field(capsys, tmp_path, field, value):
    file = rounds_file(tmp_path / "damaged.json", **dict(agreed="101") | {field: value})
    assert f"replay {file}: answers[0].{field}" in refusal(capsys, f"simulate --replay {file}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PROFILE.read_text(), "not the rounds.json"),
        ("[]", "not the rounds.json"),
        (ROUNDS.read_text()[:100], "is not JSON"),
        ('{"kind": "rounds", "version": 3}', "version is 3"),
        ('{"kind": "rounds", "version": 1, "answers": []}', "answers is empty"),
    ],
    ids=range(5),
)
def test_a_foreign_file_is_refused(capsys, tmp_path, content, message):
    (file := tmp_path / "other.json").write_text(content)
    assert message in refusal(capsys, f"plan --gpus 1 --replay {file}")


def test_flags_that_do_not_suit_the_rounds_are_refused(capsys, tmp_path):
    assert "--acceptance" in refusal(capsys, f"simulate --replay {ROUNDS} --acceptance 0.5")
    for replay in ("", f"--replay {rounds_file(tmp_path / 'bare.json', '101')}"):
        assert "needs text" in refusal(capsys, f"simulate --lookup suffix {replay}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recording_saved_on_windows_reads_the_same(tmp_path, encoding):
    (file := tmp_path / "saved.json").write_text(ROUNDS.read_text(), encoding, newline="\r\n")
    assert read_recording(str(file)).to_dict() == json.loads(ROUNDS.read_text())


TWO_OF_FOUR = "1" + "1100" * 15


def with_runners_up(file, **changes):
    """Where the draft misses two tokens, the first is its second runner-up."""
    runners_up = dict(agreed="0" + "0020" * 15, confidence=[0.05, 0.04] * 61)
    return rounds_file(file, TWO_OF_FOUR, runners_up=runners_up | changes)


@pytest.mark.parametrize("head", [False, True])
def test_recorded_runners_up_are_verified_as_leaves(capsys, tmp_path, head):
    profile = edited(tmp_path / "profile.json", head=head)
    new, old = with_runners_up(tmp_path / "new.json"), rounds_file(tmp_path / "old.json", TWO_OF_FOUR)

    def per_round(file, tree_size):
        flags = f"--requests 3 --draft-ahead off --depth 3 --replay {file} --tree-size {tree_size}"
        return answer(capsys, f"simulate --profile {profile} {flags}")["tokens_per_round"]

    assert per_round(new, "auto") == per_round(new, "chain") == per_round(old, 9) == 2
    assert 3 < per_round(new, 9) <= 4  # the first round and the last ones have no room for leaves
    saved = read_recording(str(new)).to_dict()
    assert saved["version"] == 2 and saved["answers"][0]["runners_up"]["agreed"].startswith("00020")


def test_plan_takes_a_tree_size(capsys, tmp_path):
    flags = f"--profile {PROFILE} --gpus 1 --requests 1 --replay {with_runners_up(tmp_path / 'new.json')}"
    best = answer(capsys, f"plan {flags} --tree-size 5 --output-len 20")["plans"][0]
    assert "--tree-size 5" in best["flags"] and best["depth"] <= 5


@pytest.mark.parametrize("damage", [dict(agreed="0"), dict(agreed="1" * 61), dict(confidence=[0.5])], ids=str)
def test_damaged_runners_up_are_named(capsys, tmp_path, damage):
    file = with_runners_up(tmp_path / "damaged.json", **damage)
    assert f"answers[0].runners_up.{next(iter(damage))}" in refusal(capsys, f"simulate --replay {file}")
