import math

import numpy as np
import pytest

from nebulasd import SamplingParams
from nebulasd.params import model_defaults, to_sampling


def sampling(generation=None, choice=0, **params):
    return to_sampling(SamplingParams(**params), model_defaults(generation or {}), choice, 1000, 512)


@pytest.mark.parametrize(
    "name, value",
    [
        ("max_tokens", 0),
        ("max_tokens", 2.5),
        ("max_tokens", True),
        ("temperature", -1),
        ("temperature", math.nan),
        ("temperature", 1e300),
        ("temperature", "0.7"),
        ("top_k", -2),
        ("top_p", 1.5),
        ("repetition_penalty", 0),
        ("n", 129),
        ("logprobs", 21),
        ("seed", 1.5),
        ("stop", [""]),
        ("stop", [1]),
        ("stop", ["x"] * 65),
        ("stop", "\ud800"),
        ("stop_token_ids", 3),
        ("stop_token_ids", [-1]),
        ("stop_token_ids", [1000]),
        ("logit_bias", {1000: 1}),
        ("logit_bias", {1: math.inf}),
        ("ignore_eos", "yes"),
    ],
    ids=ascii,
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        sampling(**{name: value})


def test_min_tokens_may_not_exceed_max_tokens():
    with pytest.raises(ValueError, match=r"min_tokens \(5\).*max_tokens \(4\)"):
        SamplingParams(min_tokens=5, max_tokens=4)


def test_extreme_values_fit_the_engines_fields():
    assert {sampling(top_k=k).top_k for k in (-1, 0, 1000, 2**31)} == {0}
    assert sampling(top_k=np.int64(999)).top_k == 999
    assert sampling(temperature=1e-60).temperature == 0
    assert np.float32(sampling(top_p=0).top_p) > 0
    assert sampling(min_tokens=2**63).min_tokens == 512


def test_every_seed_and_choice_is_its_own_stream():
    given = (0, 1, 2, -1, 2**32, 2**64 - 1, 2**64, -(2**64))
    seeds = [sampling(seed=seed, choice=choice).seed for seed in given for choice in range(3)]
    assert seeds == [sampling(seed=seed, choice=choice).seed for seed in given for choice in range(3)]
    seeds += [sampling().seed, sampling().seed]
    assert len(set(seeds)) == len(seeds)
    assert all(0 <= seed < 2**64 for seed in seeds)


def test_unset_values_come_from_the_generation_config():
    qwen3 = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    got = sampling(qwen3)
    assert (got.temperature, got.top_k, got.top_p) == (0.6, 20, 0.95)
    got = sampling(qwen3, temperature=0, top_k=0)
    assert (got.temperature, got.top_k, got.top_p) == (0, 0, 0.95)
    assert sampling({"do_sample": False, "temperature": 0.6}).temperature == 0
    assert sampling({}).temperature == 1
