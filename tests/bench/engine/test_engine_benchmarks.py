import json

import numpy as np
import pytest
import torch

from nebulasd.bench.cli import main
from nebulasd.bench.engine.recovery import recovery_s
from nebulasd.bench.micro.noise import agreement
from nebulasd.kernels.sampling import sample
from nebulasd.kernels.sampling_metadata import make_metadata
from nebulasd.scheduler.messages import SAMPLING


def rows(tmp_path, name, *flags):
    main(["bench", name, "--quick", "--out", str(tmp_path), *flags])
    result = json.loads((tmp_path / f"{name}.json").read_text())
    assert result["version"] == 1 and result["hardware"]["cores"] >= 1
    return result["rows"]


def models(pairs):
    target, draft = pairs["qwen3"]
    return "--target", target, "--draft", draft, "--target-devices", "cpu", "--draft-devices", "cpu"


def test_planning(tmp_path):
    (row,) = rows(tmp_path, "planning")
    assert row["live_requests"] == 512 and 0 < row["plan_ms_per_batch"] < row["engine_ms_per_verification"]


@pytest.mark.slow
def test_recovery(tmp_path, pairs, capfd):
    found = rows(tmp_path, "recovery", *models(pairs))
    assert [row["killed"] for row in found] == ["draft", "target"]
    assert capfd.readouterr().err.count("SIGKILL") == 2


def test_recovery_counts_the_first_token_after_the_kill_of_those_that_had_begun():
    before, after = [(-0.75, [1]), (-0.25, [1, 2, 3])], [(0.9, [1, 2]), (0.2, [1]), (1.5, [2]), (4.0, [7])]
    assert recovery_s(before + after) == (0.2, 0.9, 0.5)


@pytest.mark.own_forks
def test_footprint(tmp_path, pairs):
    engine, queue = rows(tmp_path, "footprint", *models(pairs), "--queue", "20")
    assert engine["memory_gb"] > 0.1 and queue["queued"] == 20


def test_steps_are_set_beside_the_bytes_that_each_reads(tmp_path, pairs):
    found = rows(tmp_path, "steps", *models(pairs)[:4], "--weights", "int4")
    plain, five, long, chain, tree, draft, quantized, *_ = found
    assert [(row["tokens"], row["tree"]) for row in (chain, tree)] == [(9, False), (9, True)]
    targets = json.loads((tmp_path / "steps.json").read_text())["settings"]["targets"]
    assert [row["target"] for row in targets if "a tree" in row["what"]] == ["<= 1.05"] * 2
    assert [row["tokens"] for row in (plain, five, draft, quantized)] == [1, 5, 1, 1]
    assert quantized["read_ms"] < plain["read_ms"] == five["read_ms"] < long["read_ms"]


def test_rounding_to_4_bits_loses_more_than_to_8(tmp_path, pairs):
    (text := tmp_path / "text.txt").write_text("Tokens are the truth, and KV is a cache. " * 4)
    flags = "--target", pairs["qwen3"][0], "--target-devices", "cpu", "--text", str(text)
    int8, int4 = rows(tmp_path, "rounding", *flags)
    assert int8["positions"] == 5 * 15 and int8["top_1_agreement"] > int4["top_1_agreement"] > 0.3
    assert 0 < 50 * int8["kl_divergence"] < int4["kl_divergence"]
    text.write_text("Short")
    with pytest.raises(ValueError, match="--text has 5 tokens"):
        rows(tmp_path, "rounding", *flags)


def test_noise(tmp_path, pairs):
    for row in rows(tmp_path, "noise", *models(pairs)[:4]):
        assert 0.3 < row["shared_noise"] < row["rejection_sampling"] < 1


def test_the_agreement_formula_is_that_of_the_real_sampler():
    logits, draws = torch.tensor([[2.0, 1, 0, -1, 1], [0, 1.5, 1, -2, 0]]), 20_000
    sampling = np.zeros(draws, SAMPLING)
    sampling["temperature"] = sampling["top_p"] = 1
    metadata, sampled = (
        torch.from_numpy(make_metadata(sampling, np.arange(draws))),
        torch.zeros(2, draws, dtype=torch.int32),
    )
    for row, out in zip(logits, sampled):
        sample(row.repeat(draws, 1), metadata, out)
    agreed = int((sampled[0] == sampled[1]).sum()) / draws
    assert float(agreement(*logits.softmax(-1))) == pytest.approx(agreed, abs=0.015)
