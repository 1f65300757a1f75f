"""More tokens touch more experts: in the roofline, in what is timed, and so in the depth that is chosen."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from nebulasd.bench.common.roofline import Machine, Roofline
from nebulasd.bench.engine import hf
from nebulasd.kernels.moe import route_reference
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.network.loading import load_decoder
from nebulasd.model.step.limits import BufferLimits
from nebulasd.ragged import BLOCK
from nebulasd.runtime.worker import calibrate
from nebulasd.scheduler.messages import TARGET
from nebulasd.scheduler.sim.profile import Profile, StageProfile
from tests.bench.micro.test_stages import stages
from tests.model.driver import CPU
from tests.model.network.test_decoder import prompt_scores
from tests.quantize import FORMATS
from tests.runtime.support import setup_of
from tests.scheduler.policies.test_policy import FAST, closed_loop, run
from tests.tiny import make_pair

SPARSE = ModelConfig.load("Qwen/Qwen3-30B-A3B", dummy=True)
ROOFLINE = Roofline(SPARSE, 2, Machine(3e12, 8e14))
EXPERT = 48 * 3 * 2048 * 768  # weights, over all layers
SHARED = SPARSE.parameters - 128 * EXPERT - 151_936 * 2048


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return make_pair(tmp_path_factory.mktemp("sparse"), "qwen3_moe", mlp_only_layers=[0])


def test_the_roofline_reads_the_experts_touched_and_multiplies_by_those_chosen():
    assert ROOFLINE.forward(1, 1, 0).weight_bytes == 2 * (SHARED + 8 * EXPERT)
    assert ROOFLINE.forward(500, 1, 0).weight_bytes == pytest.approx(2 * (SHARED + 128 * EXPERT))
    assert replace(ROOFLINE, touched=20).forward(500, 1, 0).weight_bytes == 2 * (SHARED + 20 * EXPERT)
    assert ROOFLINE.forward(8192, 8192, 0).seconds == pytest.approx(8192 * 2 * (SHARED + 8 * EXPERT) / 8e14)


@pytest.mark.parametrize("tokens", [5, 20])
def test_random_tokens_touch_as_many_experts_as_expected(tokens):
    logits = torch.randn(100, tokens, 128, generator=torch.Generator().manual_seed(0))
    touched = [int(route_reference(each, None, 8, True).counts.count_nonzero()) for each in logits]
    assert np.mean(touched) == pytest.approx(SPARSE.experts.touched(tokens), rel=0.02)


def test_the_roofline_counts_quantized_bytes():
    gptq = dict(quantization_config=dict(quant_method="gptq", bits=4, group_size=128))
    config = ModelConfig.load("Qwen/Qwen3-30B-A3B", dummy=True, overrides=gptq)
    read = replace(ROOFLINE, config=config).forward(500, 1, 0).weight_bytes
    assert read == pytest.approx(config.weight_bytes(2) - 2 * 151_936 * 2048)
    assert 0.27 < read / ROOFLINE.forward(500, 1, 0).weight_bytes < 0.29


def calibrated(roofline, monkeypatch):
    """Calibrate a GPU that runs at the roofline, and on which equal tokens share their experts."""

    class OnGpu(torch.Tensor):
        is_cuda = True

    def step(batch):
        touched = roofline.touched or SPARSE.experts.touched(len(set(batch.tokens.values.tolist())))
        tokens = len(batch.tokens.values)
        return replace(roofline, touched=touched).forward(tokens, batch.picks.sum(), batch.held.sum()).seconds

    monkeypatch.setattr(calibrate, "fastest", lambda task, *args, **kwargs: task())
    pool, limits = torch.empty(2049, BLOCK, 1).as_subclass(OnGpu), BufferLimits(512, 2048, 4096, 16, True)
    return calibrate.calibrate(step, TARGET, limits, pool, 5e10, config=SPARSE)


def test_calibration_follows_the_bend_of_the_curve(monkeypatch):
    cost = calibrated(ROOFLINE, monkeypatch)
    for tokens in range(1, 200):
        assert cost.forward_s(tokens) == pytest.approx(ROOFLINE.forward(tokens, tokens, 0).seconds, rel=0.05)


def test_auto_depth_drafts_less_where_each_token_brings_its_own_experts(monkeypatch):
    """Alone, a request pays for each token that it verifies. In a crowd, all experts are read anyway."""
    draft = replace(FAST.stages[0].cost, seconds=(2e-4, 3e-4, 5e-3), context_s=0)

    def verified_per_round(roofline, concurrency):
        costs = StageProfile(draft, 0), StageProfile(calibrated(roofline, monkeypatch), 0)
        profile = Profile.from_dict(json.loads(json.dumps(replace(FAST, stages=costs).to_dict())))
        stats = run(closed_loop(concurrency, 100), 0.6, profiles=(profile,)).stats
        return stats.drafted / stats.rounds

    as_if_dense = replace(ROOFLINE, touched=8)
    assert verified_per_round(ROOFLINE, 1) < 1 < 2 < verified_per_round(as_if_dense, 1)
    assert verified_per_round(ROOFLINE, 48) > 2


@pytest.mark.slow
def test_stages_counts_the_experts_that_each_batch_reads(pair, tmp_path):
    stages(dict(qwen3=pair), "--contexts", "16", "--out", str(tmp_path))
    rows = json.loads((tmp_path / "stages.json").read_text())["rows"]
    rounds = {(r["stage"], r["batch"], r["depth"]): r for r in rows if r["kind"] == "round"}
    one, many = rounds["target", 1, 0], rounds["target", 4, 4]
    assert one["experts_read"] == rounds["draft", 1, 4]["experts_read"] == 3 < many["experts_read"] <= 12
    more = (many["experts_read"] - 3) * 3 * 64 * 64 * 4 / 2**20
    assert many["weights_read_mib"] - one["weights_read_mib"] == pytest.approx(more)


@pytest.mark.parametrize("form", [None, "awq"])
def test_transformers_gets_the_engines_random_experts(pair, form):
    overrides = dict(quantization_config=FORMATS.get(form))
    stage = setup_of(pair, hf_overrides=overrides).stages[TARGET]
    tokens, ours = prompt_scores(load_decoder(pair[0], CPU, torch.float32, dummy=True, config=stage.config))
    with torch.no_grad():
        theirs = hf.load_model(stage, "cpu", dummy=True)(torch.tensor([tokens])).logits[0].log_softmax(1)
    np.testing.assert_allclose(ours, theirs[range(99), tokens[1:]], atol=1e-5)
