from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.model.driver import (
    Request,
    generate,
    load,
    make_drafter,
    make_run,
    make_verifier,
    noisy,
    prompts,
    split,
)
from tests.tiny import MAX_LEN, VOCAB, load_reference, make_pair, reference

SAMPLINGS = [
    dict(temperature=0),
    dict(temperature=1, seed=0),
    dict(temperature=0.7, top_k=20, top_p=0.9, seed=2**64 - 1),
    dict(temperature=1.5, min_p=0.05, seed=2**32),
    dict(temperature=1e-6, top_p=1e-9),
]


def mixed_members():
    sequences = prompts(1, 15, 16, 17, 5)
    for sequence, sampling in zip(sequences, SAMPLINGS):
        sequence.sampling = sampling
    return sequences


@pytest.mark.parametrize("arch", ["qwen3", "llama"])
def test_greedy_output_is_transformers_at_every_depth(arch, pairs, device):
    target, draft = pairs[arch]
    lengths = 1, 5, 15, 16, 17, 70
    expected = [reference(target, sequence.tokens, 50) for sequence in prompts(*lengths)]
    for depth in 0, 1, 4, [0, 16, 3, 8, 1, 5]:
        sequences = prompts(*lengths)
        verifier, drafter = make_verifier(load(target, device)), make_drafter(draft, device)
        assert generate(verifier, sequences, 50, drafter, depth) == expected
        if depth == 4:
            assert {count for sequence in sequences for count in sequence.accepted} == {0, 1, 2, 3, 4}


def test_a_seed_gives_the_same_text_alone_and_in_a_speculating_batch(verifier, drafter):
    alone = [generate(verifier, [sequence], 30)[0] for sequence in mixed_members()]
    assert generate(verifier, mixed_members(), 30, drafter, depth=4) == alone


def test_each_seed_and_position_has_noise_of_its_own(verifier):
    sequences = [
        Request([1], row, dict(temperature=1000, seed=seed)) for row, seed in enumerate([0, 1, 2**32])
    ]
    outputs = generate(verifier, sequences, 20)
    assert len({token for output in outputs for token in output}) > 45


def test_the_target_as_its_own_draft_is_always_accepted(verifier, target, device):
    sequences = mixed_members()
    generate(verifier, sequences, 31, make_drafter(target, device), depth=4)
    assert all(sequence.accepted == [4] * 6 for sequence in sequences)


def test_prefill_chunks_share_a_batch_with_a_verification(verifier, drafter, target):
    long, short = prompts(400, 9)
    expected = reference(target, short.tokens, 4)
    assert split(verifier.verify(make_run((short, 0, short.tokens, 1)))) == [expected[:1]]
    wrong = (expected[2] + 1) % VOCAB
    batch = make_run((long, 0, long.tokens[:297], 0), (short, 9, [*expected[:2], wrong], 3))
    assert split(verifier.verify(batch)) == [[], expected[1:3]]
    assert split(verifier.verify(make_run((long, 297, long.tokens[297:330], 0)))) == [[]]
    assert split(verifier.verify(make_run((long, 330, long.tokens[330:], 1)))) == [
        reference(target, long.tokens, 1)
    ]


def test_a_draft_catches_up_in_chunks(drafter, pairs):
    [sequence] = prompts(400)
    assert split(drafter.propose(make_run((sequence, 0, sequence.tokens[:300], 0)))) == [[]]
    proposal = split(drafter.propose(make_run((sequence, 300, sequence.tokens[300:], 5), drafting=True)))
    assert proposal == [reference(pairs["qwen3"][1], sequence.tokens, 5)]


def test_generation_up_to_the_last_position(verifier, drafter, target):
    [sequence] = prompts(290)
    expected = reference(target, sequence.tokens, MAX_LEN - 290)
    assert generate(verifier, [sequence], MAX_LEN - 290, drafter, depth=4) == [expected]


def test_nan_in_the_draft_cuts_its_proposal_and_warns_once(verifier, pairs, device, caplog):
    target, draft = pairs["qwen3"]
    [sequence] = prompts(3)
    proposal = reference(draft, sequence.tokens, 4)
    drafter = make_drafter(draft, device)
    decoder = drafter.decoder
    decoder.embedding[proposal[1]] = torch.nan
    assert split(drafter.propose(make_run((sequence, 0, sequence.tokens, 4), drafting=True))) == [
        proposal[:2]
    ]
    decoder.norm.fill_(torch.nan)
    expected = reference(target, sequence.tokens, 8)
    assert generate(verifier, [sequence], 8, drafter, depth=4) == [expected]
    assert caplog.text.count("NaN") == 1


def test_nan_in_the_target_fails_one_sequence(target, device):
    decoder = load(target, device)
    decoder.embedding[270] = torch.nan
    sequences = [Request([1, 2], 0), Request([3, 270, 4], 1, dict(score_from=1)), Request([5], 2)]
    output = make_verifier(decoder).verify(
        make_run(*[(sequence, 0, sequence.tokens, 1) for sequence in sequences])
    )
    assert output.tokens.counts.tolist() == [1, -1, 1] and not output.score_counts.any()
    assert output.tokens.values.tolist() == reference(target, [1, 2], 1) + reference(target, [5], 1)


@pytest.mark.parametrize("rows", [100, 500])
def test_embeddings_padded_differently(rows, verifier, device, tmp_path):
    drafter = make_drafter(make_pair(tmp_path, "qwen3", vocab_size=rows)[1], device, vocab=VOCAB)
    assert generate(verifier, mixed_members(), 20, drafter, depth=4) == generate(
        verifier, mixed_members(), 20
    )


def test_synthetic_acceptance(target, drafter, device):
    def accepted(probability):
        sequences = prompts(*[3] * 13)
        for sequence in sequences:
            sequence.sampling = dict(seed=sequence.row)
        generate(make_verifier(load(target, device), probability), sequences, 61, drafter, depth=2)
        return [count for sequence in sequences for count in sequence.accepted[:-2]]

    assert set(accepted(0)) == {0} and set(accepted(1)) == {2}
    counts = accepted(0.6)
    np.testing.assert_allclose(np.bincount(counts) / len(counts), [0.4, 0.24, 0.36], atol=0.07)
    assert accepted(0.6) == counts
    output = make_verifier(load(target, device), 1).verify(make_run((Request([7]), 0, [7, 8, 9], 3)))
    assert output.tokens.values.tolist() == [8, 9, *reference(target, [7, 8, 9], 1)]


@pytest.mark.parametrize(("dtype", "margin"), [(torch.bfloat16, 0.25), (torch.float16, 0.03)])
def test_in_16_bits_every_token_is_within_a_margin_of_the_best(dtype, margin, pairs, device):
    target, draft = pairs["qwen3"]
    sequences = prompts(1, 17, 270)
    verifier, drafter = make_verifier(load(target, device, dtype)), make_drafter(draft, device, dtype)
    generate(verifier, sequences, 30, drafter, depth=4)
    for sequence in sequences:
        with torch.no_grad():
            logits = load_reference(target)(torch.tensor([sequence.tokens[:-1]])).logits[0, -30:]
        assert (logits.max(1).values - logits[range(30), sequence.output]).max() <= margin


def test_a_draft_reports_its_confidence_and_on_a_cpu_stops_once_that_falls(pairs, drafter, device):
    folder, sequences = pairs["qwen3"][1], prompts(9, 12)
    sequences[1].sampling = dict(temperature=0.8, seed=5)
    run = make_run(*[(sequence, 0, sequence.tokens, 6) for sequence in sequences], drafting=True)
    whole = drafter.propose(run)
    for index, (sequence, proposal) in enumerate(zip(sequences, split(whole))):
        with torch.no_grad():
            logits = load_reference(folder)(torch.tensor([sequence.tokens + proposal])).logits[0, -7:-1]
        scores = noisy(logits, sequence, len(sequence.tokens))
        assert scores.argmax(1).tolist() == proposal
        shares = scores.softmax(1).amax(1)
        np.testing.assert_allclose(whole.confidence.reshape(2, 6)[index], shares, rtol=1e-3)
        for length in 1, 3, 6:
            bound = 1.001 * float(shares[:length].prod())
            stopped = split(drafter.propose(replace(run, min_confidence=bound)))[index]
            assert stopped == proposal[: length if device.type == "cpu" else 6]
