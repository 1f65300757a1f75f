"""Plain modules as drafters, in real engines."""

import pytest
import torch

from nebulasd import ModuleDrafter, SamplingParams
from nebulasd.model.drafters.texts import Texts
from tests.model.driver import TABLES, Request, make_run
from tests.runtime.support import TWO_AND_TWO, engine, greedy, on_gpu, prompts, references, tokens
from tests.tiny import load_reference


class Witness(ModuleDrafter):
    """It proposes as the target would, but only if the states that it gets are those of transformers."""

    taps = (0, 1, 2)

    def __init__(self, target, folder):
        super().__init__(target)
        self.folder = folder

    def load_weights(self, device, dtype, target):
        self.model, self.target = load_reference(self.folder), target

    def logits(self, tokens, states, memo, known):
        assert tokens[:known].tolist() == memo.get("tokens", [])[:known] and known < len(tokens)
        memo["tokens"] = tokens.tolist()
        hidden = self.model(tokens[None], output_hidden_states=True).hidden_states
        same = torch.allclose(states, torch.stack(hidden, 2)[0, : len(states)], atol=1e-3)
        same &= torch.equal(self.target.embed(tokens), hidden[0][0])
        return self.target.logits(hidden[-1][0, -1]) * (1 if same else torch.nan)


@pytest.mark.parametrize(
    "name, keyword", [("examples.modules:Small", "name"), (f"{__name__}:Witness", "folder")]
)
def test_a_drafter_that_equals_its_target_is_always_accepted(pairs, name, keyword):
    """KV is evicted after every round, the long prompt goes in chunks, and the second wave finds prefixes."""
    pair, batch = pairs["qwen3"], prompts([5, 20, 70])
    samplings = [dict(temperature=0), dict(temperature=1), dict(temperature=1, top_p=0.8)]
    params = [SamplingParams(**sampling, seed=3, max_tokens=21, ignore_eos=True) for sampling in samplings]
    options = TWO_AND_TWO | dict(kv="evict", transfer="stream", max_num_batched_tokens=48, draft_ahead="off")
    with engine(pair, draft=name, draft_config={keyword: pair[0]}, **options) as llm:
        for _ in range(2):
            results = llm.generate(batch, params)
            assert [(result.stats.accepted, result.stats.drafted) for result in results] == [(16, 16)] * 3
            assert tokens(results[:1]) == references(pair, batch[:1], 21)
        stats = llm.stats()
        assert results[2].stats.cached_tokens and (stats.draft.fetched_bytes or stats.target.fetched_bytes)
        assert any(worker.stage == "draft" for worker in llm.workers()) == (keyword == "name")


@pytest.mark.parametrize("options", [{}, on_gpu({}, max_target_batch=3)], ids=["cpu", "gpu"])
def test_the_example_that_reads_states_finds_repeats(pairs, options):
    batch = [[7, 8, 9] * 5, *prompts([1, 2])]
    with engine(pairs["llama"], draft="examples.modules:Recall", **options) as llm:
        assert tokens(llm.generate(batch, greedy(12))) == references(pairs["llama"], batch, 12)
        assert llm.stats().drafted > 20


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_token_id_survives_the_pool(dtype):
    sequence = Request([0, 255, 256, 65535, 65536, 262143, 2**24 - 1] * 3)
    texts = Texts(torch.full((TABLES.size, 16, 3), torch.nan, dtype=dtype), 2**24)
    run = make_run((sequence, 0, sequence.tokens, 1), drafting=True)
    texts.store(run)
    assert texts.read(run, 0, 21)[0].tolist() == sequence.tokens
