"""Users' classes in a real engine, the examples among them."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from nebulasd import EngineError, Proposals, Ragged
from nebulasd.runtime.setup.options import Options
from tests.runtime.support import TWO_AND_TWO, engine, greedy, on_gpu, prompts, references, tokens

BATCH = prompts([1, 15, 17, 150])


class Rubbish:
    """Too many tokens, ids that do not exist, and a pool full of NaN."""

    kv_width = 4

    def __init__(self, target, high):
        self.high = high

    def load(self, pool, limits):
        self.pool = pool

    def propose(self, run):
        self.pool.fill_(float("nan"))
        runs = [random.choices(range(-5, self.high), k=random.randrange(30)) for _ in run.ids]
        return Proposals(Ragged.of(runs), kept=[99] * len(runs))


class Raises:
    def propose(self, ids, tokens, depth):
        raise KeyError("its own fault")


class Misshapen(Rubbish):
    def propose(self, run):
        return Proposals(Ragged.of([]))


@pytest.mark.parametrize(
    "options",
    [
        dict(lookup="examples.lookup:SharedTrigrams", policy="examples.policy:ShortestFirst", **TWO_AND_TWO),
        dict(draft="examples.drafter:Bigrams", lookup="tests.released:Echo"),
        dict(draft="tests.released:Repeats", policy="tests.released:NewestFirst"),
        dict(draft=f"{__name__}:Rubbish", draft_config=dict(high=400), kv="evict", lookup="ngram"),
        on_gpu(dict(draft="examples.drafter:Bigrams")),
    ],
    ids=str,
)
def test_plug_ins_propose_and_change_no_output(pairs, options):
    with engine(pairs["qwen3"], **options) as llm:
        assert tokens(llm.generate(BATCH, greedy(30))) == references(pairs["qwen3"], BATCH, 30)
        assert llm.stats().drafted > 0


def test_a_target_named_alone_speculates_exactly(pairs):
    with engine(pairs["qwen3"], draft=None, depth="auto") as llm:
        # Searches that find nothing get 1% of the target's time, which is one in hundreds of tiny steps.
        results = [llm.generate(BATCH[2], greedy(60))[0] for _ in range(30)]
        assert tokens(results) == references(pairs["qwen3"], BATCH[2:3], 60) * 30
        assert llm.stats().accepted > 0


def test_a_lookup_as_the_draft_takes_draft_workers_and_has_none(pairs):
    lookup = dict(draft="examples.lookup:SharedTrigrams", draft_config=dict(most=1000))
    with engine(pairs["qwen3"], **lookup, topology="paired", draft_workers=2) as llm:
        assert [worker.stage for worker in llm.workers()] == ["target"] * 2
        llm.resize(draft_workers=1, target_workers=1)
        assert [worker.stage for worker in llm.workers()] == ["target"]
        for _ in range(2):  # the second time, it knows the answer
            (result,) = llm.generate(BATCH[2], greedy(30))
            assert [result.token_ids] == references(pairs["qwen3"], BATCH[2:3], 30)
        assert result.stats.accepted >= 15


def test_a_lookup_that_raises_is_named(pairs):
    failure = pytest.raises(EngineError, match=f"lookup {__name__}:Raises raised KeyError")
    with engine(pairs["qwen3"], draft="none", lookup=f"{__name__}:Raises") as llm, failure:
        llm.generate(BATCH, greedy(30))


def test_a_drafter_that_answers_illegally_is_named_at_start_up(pairs):
    with pytest.raises(ValueError, match=f"draft {__name__}:Misshapen answered illegally: tokens.counts"):
        engine(pairs["qwen3"], draft=f"{__name__}:Misshapen", draft_config=dict(high=9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(lookup="trie"), "lookup must be auto, none, suffix, ngram or"),
        (dict(draft="ngram", lookup="examples.lookup:SharedTrigrams"), "is a lookup itself"),
        (dict(draft_config=dict(a=1)), "draft_config is for"),
        (dict(draft="examples.lookup:SharedTrigrams", draft_config=dict(least=1)), "unexpected keyword"),
        (dict(draft="examples.policy:ShortestFirst"), "has no method propose"),
        (dict(policy="nowhere:Class"), "policy nowhere:Class raised ModuleNotFoundError"),
    ],
)
def test_a_plug_in_that_cannot_be_used_starts_no_process(pairs, monkeypatch, options, message):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("it started one"))
    with pytest.raises(ValueError, match=message):
        engine(pairs["qwen3"], **options)


def test_a_folder_with_a_colon_is_still_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("draft:v2").mkdir()
    assert not Options(draft="draft:v2").draft_is_class


def test_the_example_kernel_matches_its_reference():
    environment = os.environ | dict(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, "-m", "examples.kernel"]
    assert b"matches" in subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])


class LateMistake:
    def accept(self, logits, proposal, picked):
        return len(proposal) + any(proposal)  # a warm-up proposes only zeros


def test_a_verifier_that_breaks_its_contract_fails_the_call_once_and_by_name(pairs, capfd):
    failure = pytest.raises(EngineError, match=f"verifier {__name__}:LateMistake answered illegally")
    with engine(pairs["qwen3"], verifier=f"{__name__}:LateMistake") as llm, failure:
        llm.generate(BATCH, greedy(30))
    assert "restart" not in capfd.readouterr().err
