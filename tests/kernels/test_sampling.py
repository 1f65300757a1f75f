from functools import partial

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from nebulasd.kernels import noise
from nebulasd.kernels.accept import accept, accept_reference
from nebulasd.kernels.sampling import sample, sample_reference
from nebulasd.kernels.sampling_metadata import ANY, END, MASK_COLUMN, make_metadata
from nebulasd.scheduler.messages import SAMPLING

SETTINGS = [
    dict(temperature=0, top_k=5),
    dict(temperature=1),
    dict(temperature=1e-6),
    dict(temperature=1e-30, top_p=0.9),
    dict(temperature=5, top_k=1),
    dict(temperature=5, top_k=20),
    dict(temperature=5, top_k=300),
    dict(temperature=5, top_k=2**31 - 1),
    dict(temperature=1, top_p=0.5),
    dict(temperature=5, top_p=0.3),
    dict(temperature=5, top_p=1e-9),
    dict(temperature=5, min_p=0.5),
    dict(temperature=5, min_p=1),
    dict(temperature=3, top_k=50, top_p=0.6, min_p=0.05),
]


def metadata_for(settings, seeds=None, positions=None):
    sampling = np.zeros(len(settings), SAMPLING)
    sampling["top_p"] = 1
    sampling["seed"] = np.arange(len(settings)) if seeds is None else seeds
    for record, setting in zip(sampling, settings):
        for name, value in setting.items():
            record[name] = value
    return torch.from_numpy(
        make_metadata(sampling, np.full(len(settings), 7) if positions is None else positions)
    )


def run(function, logits, metadata):
    out = torch.empty(len(logits), dtype=torch.int32, device=logits.device)
    function(logits, metadata.to(logits.device), out)
    return out.tolist()


@pytest.mark.parametrize("vocab", [100, 4097])
def test_sample_matches_reference(vocab, device, dtype):
    repeats, vocab = (8, 37 * vocab) if device.type == "cuda" else (1, vocab)
    logits = (2 * torch.randn(len(SETTINGS) * repeats, vocab + 15)).to(device, dtype)
    logits[:, vocab:] = 100  # a padded lm_head's columns
    logits[:, 3] = -torch.inf
    metadata = metadata_for(SETTINGS * repeats)
    assert run(sample, logits[:, :vocab], metadata) == run(
        sample_reference, logits[:, :vocab].cpu(), metadata
    )


@pytest.mark.parametrize("vocab", [100, 4097])
def test_a_mask_comes_before_the_filters(vocab, device, dtype):
    """Sampling equals that from logits masked beforehand. Row 0 has no mask, and row 1 allows no token."""
    logits = (2 * torch.randn(len(SETTINGS), vocab + 15)).to(device, dtype)
    allowed = torch.rand(len(SETTINGS), vocab) < 0.2
    allowed[0], allowed[1], allowed[2] = True, False, torch.arange(vocab) == vocab - 1
    allowed[4] = torch.arange(vocab) == 31  # the sign bit
    bits = np.packbits(np.pad(allowed.numpy(), ((0, 0), (0, -vocab % 32))), axis=1, bitorder="little")
    masks = torch.from_numpy(bits.view(np.int32)).flip(0)
    plain = metadata_for(SETTINGS)
    expected = run(sample_reference, logits[:, :vocab].cpu().masked_fill(~allowed, -torch.inf), plain)
    assert expected[1:3] == [-1, vocab - 1] and expected[4] == 31

    metadata = plain.clone()
    metadata[1:, MASK_COLUMN] = torch.arange(len(SETTINGS) - 1, 0, -1)
    assert run(partial(sample_reference, masks=masks), logits.cpu().clone()[:, :vocab], metadata) == expected
    assert run(partial(sample, masks=masks.to(device)), logits[:, :vocab], metadata) == expected
    assert logits[:, vocab:].isfinite().all()


@pytest.mark.parametrize("setting", [dict(top_k=3), dict(top_p=0.6), dict(min_p=0.9977)], ids=str)
def test_filters_cut_at_the_exact_token(setting, device):
    logits = torch.full((20, 300), -torch.inf, device=device)
    logits[:, [290, 5, 6, 140]] = torch.tensor([0.003, 0.002, 0.001, 0.0], device=device)
    assert set(run(sample, logits, metadata_for([dict(temperature=1, **setting)] * 20))) == {290, 5, 6}


def test_confidence_is_the_share_of_the_winning_score(device):
    logits = 2 * torch.randn(3, 4500)
    logits[:, 128:256] = -torch.inf
    metadata = metadata_for([dict(), dict(temperature=2), dict(temperature=2, top_k=3000)])
    ids = torch.arange(4500, dtype=torch.int32)[None]
    scores = logits / 2 + noise.gumbel_reference(
        noise.random_bits_reference(metadata[:, :1], metadata[:, 1:2], ids)
    )
    scores[0] = logits[0]
    scores[2, logits[2].argsort()[:1500]] = -torch.inf
    for function in sample, sample_reference:
        out, confidence = torch.empty(3, dtype=torch.int32, device=device), torch.zeros(3, device=device)
        function(logits.to(device), metadata.to(device), out, confidence)
        assert out.tolist() == scores.argmax(1).tolist()
        torch.testing.assert_close(confidence.cpu(), scores.softmax(1).amax(1), atol=0, rtol=1e-4)


def test_ties_and_broken_rows(device):
    logits = torch.zeros(4, 300, device=device)
    logits[0, [299, 130, 131]] = 1
    logits[1, 200], logits[2, 0], logits[3] = torch.nan, torch.inf, -torch.inf
    for setting in dict(), dict(temperature=1), dict(temperature=1, top_p=0.5):
        metadata = metadata_for([dict(), *[setting] * 3])
        assert run(sample, logits, metadata) == run(sample_reference, logits, metadata) == [130, -1, -1, -1]


@triton.jit
def _noise_of(bits, hashed, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    words = tl.load(bits + at)
    tl.store(hashed + at, noise.random_bits(tl.load(bits), tl.load(bits + 1), words).to(tl.int32))
    tl.store(out + at, noise.gumbel(words.to(tl.uint32)))


def test_noise_matches_reference_up_to_the_extreme_integers(device):
    bits = torch.randint(-(2**31), 2**31, (1024,), dtype=torch.int32, device=device)
    bits[:7] = torch.tensor([-(2**31), -1, 0, 1, 2**31 - 1, 2**27 - 1, 2**27 + 99])
    hashed, gumbels = torch.empty_like(bits), torch.empty(1024, device=device)
    _noise_of[(1,)](bits, hashed, gumbels, 1024)
    assert torch.equal(hashed, noise.random_bits_reference(bits[0], bits[1], bits))
    torch.testing.assert_close(gumbels.cpu(), noise.gumbel_reference(bits.cpu()), atol=1e-5, rtol=0)


def test_accept(device):
    sequences = [  # sampled, draft tokens, their parents if not a chain, new tokens, the bonus token's row
        ([4], [], None, 1, 0),
        ([1, 2, 3], [1, 2], None, 3, 2),
        ([1, 2, 3], [9, 2], None, 1, 0),
        ([1, 2, -1], [1, 9], None, 2, 1),
        ([1, -1, 3], [1, ANY], None, -1, 1),
        ([1, 2, 3, 4], [ANY, ANY, END], None, 3, 2),
        ([-1], [], None, -1, 0),
        ([0] * 17, [0] * 16, None, 17, 16),
        (
            [5, 6, 0, 7, 8, 0],
            [4, 6, 5, 7, 5],
            [-1, 0, -1, 2, -1],
            3,
            4,
        ),  # of two equal siblings, the first wins
        ([64] + [0] * 64, [*range(1, 65)], [-1] * 64, 2, 64),
    ]
    columns = [[], [], []]
    for samples, tokens, parents, *_ in sequences:
        distances = [node - parent for node, parent in enumerate(parents or range(-1, len(tokens) - 1))]
        for column, values in zip(columns, (samples, [END, *tokens], [0, *distances])):
            column += values
    inputs = [torch.tensor(column, device=device).int() for column in columns]
    ours, reference = torch.empty(2, 2, 256, dtype=torch.int32, device=device)[:, :, : len(inputs[0])]
    accept(*inputs, *ours)
    accept_reference(*inputs, *reference)
    assert torch.equal(ours, reference)
    firsts = np.cumsum([0] + [len(sequence[0]) for sequence in sequences[:-1]])
    assert ours[:, firsts].T.tolist() == [
        [each[3], first + each[4]] for each, first in zip(sequences, firsts)
    ]
