import pytest

from nebulasd.bench.sim.estimate import CARDS, estimate, find_card
from nebulasd.cli import main
from tests.bench.commands import PROFILE, answer

LOAD = "--requests 4 --output-len 16"


def step_ms(target, card):
    return 1e3 * estimate(target, None, CARDS[card]).stages[1].cost.forward_s(1)


def test_a_step_follows_the_weights_that_it_reads_and_the_card():
    assert 7 < step_ms("Qwen/Qwen3-8B", "h100") < 7.7  # as other engines publish
    assert step_ms("Qwen/Qwen3-8B", "rtx-4090") > 16.4 / 1.008 * 0.9
    assert (
        step_ms("Qwen/Qwen3-30B-A3B", "h100")
        < step_ms("Qwen/Qwen3-8B", "h100")
        < step_ms("Qwen/Qwen3-32B", "h100")
    )


@pytest.mark.parametrize(
    "name, key",
    [("NVIDIA H100 80GB HBM3", "h100"), ("4090", "rtx-4090"), ("NVIDIA A100-SXM4-40GB", "a100-40gb")],
)
def test_a_card_goes_by_the_drivers_name_too(name, key):
    assert find_card(name) == CARDS[key]


def test_every_answer_says_what_it_assumed(capsys):
    default = answer(capsys, f"plan --gpus 1 {LOAD}")
    assert default["plans"][0]["depth"] > 0 and default["plans"][0]["tokens_per_round"] > 2
    assert (
        "H100, estimated: Qwen/Qwen3-8B with Qwen/Qwen3-0.6B; acceptance 0.89"
        in default["settings"]["assumed"]
    )
    alone = answer(capsys, f"plan --gpus 2 --target Qwen/Qwen3-4B --gpu L4 {LOAD}")
    assert [plan["layout"] for plan in alone["plans"]] == ["plain decoding"]
    assert answer(capsys, f"simulate --target Qwen/Qwen3-4B {LOAD}")["tokens_per_round"] == 1
    assert "RTX 4090" in answer(capsys, f"simulate {LOAD}")["settings"]["assumed"]
    measured = answer(capsys, f"simulate --profile {PROFILE} --gpu a100 {LOAD}")
    assert "estimated" not in measured["settings"]["assumed"]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--gpu T4", "'T4' is none of h100"),
        ("--draft ngram", "no shape"),
        ("--gpu l4 --target Qwen/Qwen3-32B", "tensor-parallel"),
    ],
)
def test_what_cannot_be_estimated_is_refused(capsys, flags, message):
    assert main(f"plan --gpus 2 {LOAD} {flags}".split()) == 2 and message in capsys.readouterr().err
