"""Bias, penalties, banned ids and logprobs, against a loop that runs transformers for one token at a time."""

from collections import Counter

import numpy as np
import pytest
import torch

from nebulasd.model.step import acceptance, scores
from tests.model.driver import generate, make_run, prompts
from tests.tiny import load_reference, reference


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(acceptance, "FLOAT_ROWS", 7)
    monkeypatch.setattr(scores, "FLOAT_ROWS", 7)


@torch.no_grad()
def logits_of(target, tokens):
    return load_reference(target)(torch.tensor([tokens])).logits[0]


def naive(target, sequence, max_tokens):
    tokens, sampling = list(sequence.tokens), sequence.sampling
    for _ in range(max_tokens):
        logits = logits_of(target, tokens)[-1].numpy()
        for token, bias in sequence.bias.items():
            logits[token] += bias
        for token in set(tokens):
            logits[token] *= sampling.get("repetition_penalty", 1) ** (-1 if logits[token] > 0 else 1)
        for token, uses in Counter(tokens[sequence.prompt_len :]).items():
            logits[token] -= sampling.get("presence_penalty", 0) + uses * sampling.get("frequency_penalty", 0)
        if len(tokens) < sampling.get("min_len", 0):
            logits[list(sequence.banned)] = -np.inf
        tokens.append(int(logits.argmax()))
    return tokens[sequence.prompt_len :]


def featured():
    sequences = prompts(30, 30, 30, 4, 4, 6, 9)
    sequences[0].sampling = dict(repetition_penalty=1.8)
    sequences[1].sampling = dict(presence_penalty=-1.5)
    sequences[2].sampling, sequences[2].bias = dict(frequency_penalty=0.7), {40: 6.0, 9: 5.0}
    sequences[3].bias = {token: -100.0 for token in range(100)}
    sequences[4].sampling, sequences[4].bias, sequences[4].banned = dict(min_len=11), {5: 100.0}, [200, 5]
    sequences[5].sampling = dict(repetition_penalty=0.6, presence_penalty=0.5, frequency_penalty=0.3)
    return sequences


def test_edits_are_exact_under_speculation(verifier, drafter, target):
    expected = [naive(target, sequence, 17) for sequence in featured()]
    plain = [reference(target, sequence.tokens, 17) for sequence in featured()]
    assert [ours != theirs for ours, theirs in zip(expected, plain)] == [True] * 6 + [False]
    assert expected[4].index(5) == 7
    assert generate(verifier, featured(), 17) == expected
    assert generate(verifier, featured(), 17, drafter, depth=4) == expected

    # A perfect proposal: each row is right only if it counts the proposed tokens before it.
    parts = [
        (sequence, 0, sequence.tokens + output[:16], 17) for sequence, output in zip(featured(), expected)
    ]
    assert verifier.verify(make_run(*parts)).tokens.values.reshape(7, 17).tolist() == expected


def assert_scored(output, width, *expected):
    """`expected` has each sequence's (logits before each scored token, the scored tokens)."""
    assert output.score_counts.tolist() == [len(tokens) for _, tokens in expected]
    logprobs = torch.cat([logits for logits, _ in expected]).log_softmax(1)
    tokens = torch.tensor([token for _, scored in expected for token in scored])
    ids = torch.cat([tokens[:, None], logprobs.topk(width - 1).indices], 1)
    assert output.score_ids.tolist() == ids.flatten().tolist()
    np.testing.assert_allclose(output.scores, logprobs.gather(1, ids).flatten(), atol=2e-4)


def test_prompt_logprobs_over_chunks(verifier, target):
    [sequence] = prompts(40, score_from=1, logprobs=3)
    tokens, logits = sequence.tokens, logits_of(target, sequence.tokens)
    assert_scored(verifier.verify(make_run((sequence, 0, tokens[:17], 0))), 4, (logits[:17], tokens[1:18]))
    last = verifier.verify(make_run((sequence, 17, tokens[17:], 1)))
    assert_scored(last, 4, (logits[17:], tokens[18:] + reference(target, tokens, 1)))


def test_logprobs_of_an_accepted_run_are_the_raw_ones(verifier, target):
    unscored, rejected, biased = prompts(3, 5, 8)
    rejected.sampling = dict(score_from=5, logprobs=2)
    biased.sampling, biased.bias = dict(score_from=8, temperature=0.5), {9: 100.0}
    right = reference(target, rejected.tokens, 3)
    output = verifier.verify(
        make_run(
            (unscored, 0, unscored.tokens, 1),
            (rejected, 0, [*rejected.tokens, *right[:2], right[2] ^ 1, 0], 5),
            (biased, 0, [*biased.tokens, 9], 2),
        )
    )
    first, second = logits_of(target, rejected.tokens + right[:2]), logits_of(target, [*biased.tokens, 9])
    assert_scored(output, 3, (first[:0], []), (first[4:], right), (second[7:], [9, 9]))
