"""Matchers and masks, with the traps of llguidance, and a guided round inside the graphs."""

import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nebulasd.model.checkpoint.hub import fetch_tokenizer
from nebulasd.model.step import grammar
from nebulasd.model.step.grammar import Matcher
from nebulasd.model.step.masks import TOO_SLOW, MaskBuilder
from nebulasd.runtime.setup.layout import SMALL_PAIR
from nebulasd.scheduler.messages import Guided, Ragged
from tests.grammars import BREAKS_LATER, PERSON, WISHES, grammar_of, naive, random_schema
from tests.heads import make_pard
from tests.model.driver import Request, make_drafter, make_run, prompts, split
from tests.model.step.test_graphs import replays  # noqa: F401
from tests.tiny import EOS


def allowed(masks):
    return [np.unpackbits(row.view(np.uint8), bitorder="little").nonzero()[0].tolist() for row in masks]


def started(text, tokens=()):
    matcher = Matcher(text)
    matcher.follow(0, list(tokens))
    return matcher


def guide(run, sequences, grammars, forced=0):
    """Each sequence's whole output goes to a new matcher."""
    places = [place for place, sequence in enumerate(sequences) if grammars[sequence.row]]
    ints = np.array(places, np.int32)
    texts = Ragged.of_texts([grammars[sequences[place].row] for place in places])
    outputs = Ragged.of([sequences[place].output for place in places])
    return replace(run, guided=Guided(ints, texts, 0 * ints, outputs, 0 * ints + forced))


@pytest.mark.parametrize("together", [1, 2], ids=["alone", "in parallel"])
def test_rows_that_cannot_be_reached_allow_nothing_and_the_matcher_comes_back(target, together):
    matchers = [started(grammar_of(target, dict(regex="[ab]{2}"))) for _ in range(together)]
    for _ in range(2):
        masks = MaskBuilder().masks(matchers, [list(b"azb")] * together)
        assert allowed(masks) == [[97, 98], [97, 98], [], []] * together
        masks = MaskBuilder().masks(matchers, [list(b"abb")] * together)
        assert allowed(masks) == [[97, 98], [97, 98], [EOS], []] * together


def test_an_end_token_is_never_consumed(target):
    matcher = started(grammar_of(target, dict(regex="[ab]c")), [*b"ac", EOS, 5])
    assert not matcher.ready and matcher.forced(4) == []
    matcher.follow(1, [])
    assert matcher.ready and matcher.forced(4) == list(b"c")


@pytest.mark.parametrize("together", [1, 2], ids=["alone", "in parallel"])
def test_a_broken_parser_allows_nothing_and_only_past_the_token_that_broke_it(target, together):
    text = grammar_of(target, dict(grammar=BREAKS_LATER))
    matchers = [started(text, b"a") for _ in range(together)]
    masks = allowed(MaskBuilder().masks(matchers, [list(b"bbx")] * together))
    assert masks[0] == list(b"bc") and masks[2:4] == [[], []] and "no choice" in matchers[0].fault
    for matcher in matchers:
        matcher.follow(1, list(b"c"))
    assert allowed(MaskBuilder().masks(matchers, [[]] * together)) == [list(b"0123456789")] * together


def test_only_the_first_rebuilding_of_a_parser_is_free(target, monkeypatch):
    restart = Matcher._restart

    def slow_restart(matcher):
        matcher.debt_s += 100 * bool(matcher.fault)
        return restart(matcher)

    monkeypatch.setattr(Matcher, "_restart", slow_restart)
    matcher = started(grammar_of(target, dict(grammar=BREAKS_LATER)), b"a")
    matcher.extend(list(b"bb"))
    assert "no choice" in matcher.fault and matcher.debt_s < 50
    matcher.follow(1, list(b"c"))
    assert matcher.ready and matcher.debt_s > 50


@pytest.mark.download
@pytest.mark.parametrize("schemas", [8, pytest.param(400, marks=pytest.mark.slow)])
def test_going_back_and_forth_gives_the_masks_of_a_fresh_matcher(schemas):
    """On a real tokenizer, whose tokens span the grammar's parts."""
    folder, rng, batch = fetch_tokenizer(SMALL_PAIR[0]), random.Random(0), MaskBuilder()
    for _ in range(schemas):
        text = grammar_of(folder, dict(json=random_schema(rng)), 49152, (2,))
        output, expected, straight = [], [], started(text)
        while 2 not in output:
            expected.append(batch.masks([straight], [[]])[0])
            (options,) = allowed(expected[-1:])
            assert straight.forced(1) in ([], options)
            output.append(rng.choice(options))
            straight.extend(output[-1:])
        matchers, done = [started(text), started(text)], 0
        while done < len(output):
            right = output[done:-1][: rng.randrange(6)]
            masks = batch.masks(matchers, [[*right, rng.randrange(3, 49152)]] * 2)
            assert np.array_equal(masks[: len(right) + 1], expected[done : done + len(right) + 1])
            matchers[0].extend(matchers[0].forced(3) + rng.choices(range(3, 200), k=2))  # as a draft may
            new = output[done : done + len(right) + 1]
            matchers[0].follow(done, new)
            done += len(new)
            matchers[1] = started(text, output[:done])
            matchers.reverse()


def test_guided_rounds_in_the_graphs_equal_the_naive_loop(replays, verifier, drafter, target):  # noqa: F811
    wishes = [*WISHES[:3], None]
    sequences = prompts(3, 17, 9, 5, temperature=1.5, top_k=4, seed=2)
    expected = [naive(target, m.tokens, wish, 30, **m.sampling) for m, wish in zip(sequences, wishes[:3])]
    grammars, drafted = [wish and grammar_of(target, wish) for wish in wishes], [0] * len(sequences)
    while live := [
        sequence for sequence in sequences if len(sequence.output) < 30 and EOS not in sequence.output
    ]:
        parts = [(m, drafted[m.row], m.tokens[drafted[m.row] :], 6) for m in live]
        answer = drafter.propose(guide(make_run(*parts, drafting=True), live, grammars))
        parts = [
            (m, held := len(m.tokens) - 1 if m.output else 0, m.tokens[held:] + proposal, len(proposal) + 1)
            for m, proposal in zip(live, split(answer))
        ]
        verified = verifier.verify(guide(make_run(*parts), live, grammars))
        for sequence, proposal, kept, new in zip(live, split(answer), answer.kept, split(verified)):
            assert (
                not grammars[sequence.row]
                or started(grammars[sequence.row], sequence.output + proposal).ready
            )
            drafted[sequence.row] = len(sequence.tokens) + min(kept, len(new) - 1)
            sequence.tokens += new
            sequence.accepted.append(len(new) - 1)
    assert [
        sequence.output[: len(wanted_tokens)] for sequence, wanted_tokens in zip(sequences, expected)
    ] == expected
    assert sequences[0].accepted[0] == 6 and replays


def test_forced_tokens_cost_a_draft_no_forward_and_leave_the_same_kv(drafter, pairs, target, monkeypatch):
    forwards, forward = [], drafter._runner.forward
    monkeypatch.setattr(drafter._runner, "forward", lambda *batch: (forwards.append(batch), forward(*batch)))
    (sequence,), wish = prompts(5), dict(regex="key: [a-z]; next: [a-z]{2}")
    run = make_run((sequence, 0, sequence.tokens, 16), drafting=True)
    answer = drafter.propose(guide(run, [sequence], [grammar_of(target, wish)]))
    assert split(answer) == [naive(pairs["qwen3"][1], sequence.tokens, wish, 16)]
    assert (len(forwards), answer.kept.tolist(), (answer.confidence == 1).sum()) == (3, [15], 13)
    assert answer.forced.tolist() == [*range(5), *range(6, 14)]


def test_pard_opens_with_the_forced_tokens(pairs, target, tmp_path):
    drafter = make_drafter(make_pard(pairs["qwen3"][1], tmp_path))
    sequences = prompts(5, 5)
    run = make_run(*[(m, 0, m.tokens, depth) for m, depth in zip(sequences, (6, 2))], drafting=True)
    long, short = split(drafter.propose(guide(run, sequences, [grammar_of(target, dict(regex="abc.*"))] * 2)))
    later = Request([*sequences[0].tokens, *b"abc"])
    assert long == [*b"abc", *split(drafter.propose(make_run((later, 0, later.tokens, 3), drafting=True)))[0]]
    assert short == list(b"ab")


def test_a_target_reports_forced_tokens_and_faults(verifier, target, tmp_path, monkeypatch):
    changed = Path(shutil.copytree(target, tmp_path / "changed"))
    grammars = [None, grammar_of(target, dict(json=PERSON)), grammar_of(changed, dict(json=PERSON))]
    (changed / "tokenizer.json").write_text("{}")
    sequences = prompts(3, 3, 3)
    run = guide(make_run(*[(m, 0, m.tokens, 1) for m in sequences]), sequences, grammars, forced=4)
    verified = verifier.verify(run)
    assert verified.tokens.counts.tolist() == [1, 1, -1]
    assert [forced.tolist() for forced in verified.forced.split()] == [list(b'"nam'), []]
    assert verified.faults.texts()[0] == "" and "not the one" in verified.faults.texts()[1]

    clock = iter(range(10**6))  # every call of the parser takes a second
    monkeypatch.setattr(grammar.time, "thread_time", lambda: next(clock))
    assert verifier.verify(run).faults.texts()[0] == TOO_SLOW
