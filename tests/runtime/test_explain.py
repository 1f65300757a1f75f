"""Each token's fate in a real engine, under the exact rule and under users' own."""

import re
from collections import Counter
from dataclasses import replace

import pytest

from nebulasd import SamplingParams
from nebulasd.model.step.acceptance import Plugged
from nebulasd.model.step.verify import Verifier
from nebulasd.scheduler.records.speculation import Speculation, figures, total
from tests.model.driver import LIMITS, generate, load, make_drafter, make_pool
from tests.model.driver import prompts as members
from tests.runtime.support import engine, greedy, prompts, references, tokens
from tests.tiny import reference

FORM = "key: [a-z]{4}; other: [0-9]{3}"
GUIDED = SamplingParams(temperature=0, structured_outputs=dict(regex=FORM), explain=True)


class Credulous:
    def accept(self, logits, proposal, picked):
        return len(proposal)


class Strict:
    def accept(self, logits, proposal, picked):
        assert logits.argmax(1).tolist() == picked
        return [*map(int.__eq__, proposal, picked), False].index(False)


class Greedy:
    def accept(self, logits, proposal, picked):
        return len(proposal) + 1


def test_rounds_account_for_every_token_and_add_up_to_the_stats(pairs):
    with engine(pairs["qwen3"], lookup="suffix") as llm:
        params = replace(greedy(30), explain=True)
        results = [llm.generate(prompts([9]), params)[0] for _ in range(2)]  # the lookup knows the second
        results += llm.generate(prompts([5]), GUIDED)
        totals = llm.stats()
        assert figures(totals) == figures(total(result.stats for result in results))
        assert totals.drafted_from.keys() == {"draft", "lookup", "grammar"}
        assert totals.accepted_from["grammar"] == totals.drafted_from["grammar"]
        results += llm.generate(prompts([5]), replace(params, stop_token_ids=[*range(0, 256, 4)]))
        results += llm.generate(prompts([9]), replace(params, stop=re.findall("[ -~]", results[0].text)[2]))
        assert llm.generate(prompts([5]), greedy(5))[0].rounds is None
    for result in results:
        rounds, stats = result.rounds, result.stats
        assert [token for each in rounds for token in each.token_ids] == result.token_ids
        assert len(rounds) == 1 + stats.rounds and not rounds[0].proposed and result.verifier is None
        assert stats.tokens_per_round == (len(result.token_ids) - 1) / max(stats.rounds, 1)
        assert Counter(source for each in rounds for source in each.sources) == stats.drafted_from
        stood = Counter(source for each in rounds for source in each.sources[: each.accepted])
        assert stood == +Counter(stats.accepted_from) and stood.total() == stats.accepted
        for each in rounds:
            assert len(each.proposed) == len(each.sources) == len(each.confidence)
            assert [*map(int.__eq__, each.proposed, each.token_ids), False].index(False) == each.accepted


def test_a_position_counts_every_round_with_a_proposal():
    counts = Speculation(rounds=4, tokens_per_round=1.75)
    counts.count(
        Counter({(0, 0, b"", ()): 1, (2, 2, b"\2", ()): 1, (1, 1, b"\1", ()): 1, (3, 0, b"", ()): 1})
    )
    assert figures(counts) == dict(
        tokens_per_round=1.75,
        tokens_per_proposal=2,
        acceptance=0.5,
        acceptance_by_position=[2 / 3, 1 / 3, 0],
        acceptance_by_source=dict(draft=0.25, lookup=1, grammar=1),
    )


def test_a_verifier_changes_the_output_says_so_and_cannot_break_a_grammar(pairs):
    name, batch = f"{__name__}:Credulous", prompts([9, 20])
    rubbish = dict(draft="examples.drafter:Bigrams", draft_config=dict(start=33))
    with engine(pairs["qwen3"], verifier=name, **rubbish) as llm:
        results = llm.generate(batch, greedy(21))
        assert [(result.verifier, result.stats.accepted) for result in results] == [(name, 16)] * 2
        assert tokens(results) != references(pairs["qwen3"], batch, 21)
        assert all(re.fullmatch(FORM, result.text) for result in llm.generate(batch, GUIDED))


@pytest.mark.parametrize("name", [f"{__name__}:Strict", "examples.verifier:Lenient", f"{__name__}:Greedy"])
def test_a_verifier_gets_each_sequences_own_logits(pairs, name, monkeypatch):
    monkeypatch.setattr("nebulasd.model.step.acceptance.FLOAT_ROWS", 11)
    target, draft = pairs["qwen3"]
    decoder, batch = load(target), members(5, 20, 2, 9, 3)
    expected = [reference(target, member.tokens, 20) for member in batch]
    verifier = Verifier(decoder, make_pool(decoder), LIMITS, Plugged(name))
    if name.endswith("Greedy"):
        with pytest.raises(ValueError, match=f"verifier {name} answered illegally: accept must return"):
            generate(verifier, batch, 20, make_drafter(draft), [4, 0, 2, 3, 4])
    else:
        outputs = generate(verifier, batch, 20, make_drafter(draft), [4, 0, 2, 3, 4])
        assert (outputs == expected) == name.endswith("Strict") and outputs[1] == expected[1]
