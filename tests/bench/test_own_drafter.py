"""From a user's class to `plan`, by way of a profile and a recording."""

import json
import math

import pytest
import torch

from nebulasd import ModuleDrafter
from nebulasd.bench.common import report
from nebulasd.bench.engine.recorder import verdicts
from nebulasd.bench.micro import stage_times, stages
from nebulasd.bench.sim.scenarios import read_profile
from nebulasd.cli import main
from nebulasd.scheduler.messages import DRAFT, Update
from tests.bench.commands import answer
from tests.tiny import load_reference


class Fickle(ModuleDrafter):
    """It equals the target, except at every fifth position."""

    max_depth = 3

    def __init__(self, target, folder, taps):
        super().__init__(target)
        self.folder, self.taps = folder, taps

    def load_weights(self, device, dtype, target):
        self.model = load_reference(self.folder)

    def logits(self, tokens, states, memo, known):
        if self.is_dummy:  # to save time
            return torch.zeros(256)
        return self.model(tokens[None]).logits[0, -1] * (1 if len(tokens) % 5 else -1)


def flags(pairs, tmp_path, kind):
    target = pairs["llama"][0]
    common = ["--quick", "--out", str(tmp_path), "--target", target, "--target-devices", "cpu"]
    if kind == "lookup":
        return [*common, "--draft", "examples.lookup:SharedTrigrams"]
    config = json.dumps(dict(folder=target, taps=[1] if kind == "head" else []))
    return [*common, "--draft-devices", "cpu", "--draft", f"{__name__}:Fickle", "--draft-config", config]


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(stages, "isolated", lambda _, function, *args: function(*args))
    monkeypatch.setattr(stages, "start_forkserver", lambda: None)
    monkeypatch.setattr(stages, "message_s", lambda _: 1e-4)
    monkeypatch.setattr(stage_times, "measure_machine", lambda *_: (1e13, 1e15))
    monkeypatch.setattr(report, "canvas", lambda *_: [])
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr("sys.setswitchinterval", lambda _: None)


@pytest.mark.parametrize("kind", ["draft", "head", "lookup"])
def test_any_class_gets_a_profile(pairs, tmp_path, kind):
    assert main(["bench", "stages", *flags(pairs, tmp_path, kind)]) == 0
    profile = read_profile(str(tmp_path / "profile.json"))
    weights = sum(weight.nbytes for weight in load_reference(pairs["llama"][0]).parameters())
    assert (profile.stages[DRAFT].weight_bytes, profile.max_depth) == (
        (0, 16) if kind == "lookup" else (weights, 3)
    )
    assert (profile.head, profile.stops_early) == (kind != "draft", False)
    rows = json.loads((tmp_path / "stages.json").read_text())["rows"]
    assert {(row["stage"], row["floor_ms"] is None) for row in rows} == {("draft", True), ("target", False)}


@pytest.mark.parametrize(
    "kind", ["lookup", *(pytest.param(k, marks=pytest.mark.slow) for k in ("draft", "head"))]
)
def test_a_replay_has_the_engines_rounds_and_can_be_planned(pairs, tmp_path, kind, capsys):
    models = flags(pairs, tmp_path, kind)
    load = "--requests 2 --concurrency 1 --depth 3 --draft-ahead off"
    assert main(["bench", "stages", *models]) == 0
    assert (
        main(["bench", "throughput", *models, *load.split(), "--output-len", "24", "--systems", "engine"])
        == 0
    )
    [real] = json.loads((tmp_path / "throughput.json").read_text())["rows"]
    capsys.readouterr()
    files = f"--profile {tmp_path}/profile.json --replay {tmp_path}/rounds.json"
    if kind != "lookup":  # a lookup learns, so it does not propose the same twice
        replayed = answer(capsys, f"simulate --gpus 1 {files} {load}")
        assert 1 < replayed["tokens_per_round"] == pytest.approx(real["tokens_per_round"])
    plans = answer(capsys, f"plan --gpus 2 --requests 2 {files}")["plans"]
    assert {plan["layout"] for plan in plans} > {"plain decoding"}


def test_each_position_gets_a_verdict_whether_or_not_it_was_proposed():
    full = Update(0, [], accepted=2, confidence=[0.5, math.nan])
    half = Update(0, [], accepted=1, confidence=[0.75, 0.25])
    short = Update(0, [], accepted=1, confidence=[7.0])
    agreed, confidence = verdicts([(1, full), (4, half), (7, short)], length=9, depth=2)
    assert agreed[:, 0].tolist() == [1, 1, 1, 1, 1, 0, 0, 1, 0]
    assert confidence[:, 0].tolist() == [0.5, 0.5, 1, 0.75, 0.75, 0.25, 0, 1, 0]


def test_a_trees_siblings_are_recorded_as_runners_up():
    tree = Update(0, [], accepted=2, confidence=[0.5, 0.25, 0.75, 0.125], parents=(-1, 0, 0, -1))
    agreed, confidence = verdicts([(1, tree), (4, Update(0, [], accepted=1, confidence=[1.0]))], 5, depth=3)
    assert agreed[1:].tolist() == [[1, 0, 0], [0, 1, 0], [1, 0, 0], [1, 0, 0]]
    assert confidence[1:3].tolist() == [[0.5, 0.125, 0], [0.75, 0.25, 0]]
