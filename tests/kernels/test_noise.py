"""The statistics of sampling, on the references. Seeds are fixed, so a pass is no matter of luck."""

import numpy as np
import pytest
import torch

from nebulasd.kernels.noise import gumbel_reference, noise_keys, random_bits_reference
from nebulasd.kernels.sampling import sample_reference
from nebulasd.kernels.sampling_metadata import HOPELESS
from tests.kernels.test_sampling import metadata_for, run


def assert_follows(counts, probabilities):
    """Pearson's test, at four standard deviations."""
    counts = np.asarray(counts)
    expected = np.asarray(probabilities) * counts.sum()
    possible = expected > 0
    assert not counts[~possible].any()
    freedom = possible.sum() - 1
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() < freedom + 4 * (
        2 * freedom
    ) ** 0.5


def bits_of(seeds, positions, vocab):
    keys = noise_keys(np.array(seeds, np.uint64), np.array(positions))
    halves = torch.from_numpy(keys.view(np.int32).reshape(-1, 2))
    return random_bits_reference(halves[:, :1], halves[:, 1:], torch.arange(vocab, dtype=torch.int32))


def test_noise_is_finite_and_too_small_to_lift_a_hopeless_token():
    extremes = gumbel_reference(torch.tensor([0, 1, -1, -2, 2**31 - 1, -(2**31)], dtype=torch.int32))
    assert extremes.argmax() == 0 and extremes.argmin() == 2
    assert extremes.max() - extremes.min() < HOPELESS


def test_neighbouring_seeds_positions_and_ids_are_independent():
    seeds, positions = [0, 1, 0, 2**32, 2**63, 2**64 - 1], [1, 0, 0, 0, 0, 0]
    nibbles = (bits_of(seeds, positions, 151936).numpy() >> 28) & 15
    pairs = [(a, b) for i, a in enumerate(nibbles) for b in nibbles[:i]]
    pairs += [(nibbles[2, ::2], nibbles[2, 1::2]), (nibbles[2, :65536], nibbles[2, 65536:131072])]
    for first, second in pairs:
        assert_follows(np.bincount(16 * first + second, minlength=256), np.full(256, 1 / 256))


def test_the_winning_noise_over_a_real_vocabulary_is_gumbel():
    tops = gumbel_reference(bits_of([3] * 200, range(200), 151936)).max(1).values - np.log(151936)
    assert_follows((-(-tops).exp()).exp().histc(5, 0, 1), np.full(5, 0.2))


@pytest.mark.parametrize(
    "setting",
    [
        dict(temperature=1),
        dict(temperature=0.7, top_k=12),
        dict(temperature=2, top_p=0.9),
        dict(temperature=1.3, min_p=0.1),
        dict(temperature=0.8, min_p=0.01, top_k=30, top_p=0.8),
    ],
    ids=str,
)
@pytest.mark.parametrize("varying", ["seeds", "positions"])
def test_samples_follow_transformers_distribution(setting, varying):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    draws = 20000
    logits = torch.randn(1, 100, generator=torch.Generator().manual_seed(0))
    scores = logits / setting["temperature"]
    for name, warper in ("min_p", MinPLogitsWarper), ("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper):
        if name in setting:
            scores = warper(setting[name])(None, scores)
    fixed = dict(seeds=np.zeros(draws), positions=np.zeros(draws))
    metadata = metadata_for([setting] * draws, **(fixed | {varying: np.arange(draws)}))
    assert_follows(
        np.bincount(run(sample_reference, logits.expand(draws, -1), metadata), minlength=100),
        scores.softmax(1)[0],
    )
