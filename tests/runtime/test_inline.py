"""The inline executor, and classes that are given as objects."""

import json
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from examples.lookup import SharedTrigrams
from nebulasd import AsyncLLM, ModuleDrafter
from nebulasd.cli import main
from nebulasd.runtime.client import EngineError
from nebulasd.runtime.worker import movers
from tests.mtp import MtpOracle
from tests.runtime.support import engine, greedy, on_gpu, prompts, references, tokens
from tests.tiny import make_pair


class Counting(ModuleDrafter):
    def logits(self, tokens, states, memo, known):
        return torch.arange(256.0, device=tokens.device).roll(int(tokens[-1]))


class Broken(ModuleDrafter):
    def logits(self, tokens, states, memo, known):
        return torch.zeros(2) @ torch.zeros(2 if self.is_dummy else 3) + torch.zeros(256)


@pytest.mark.parametrize("options", [{}, dict(kv="evict", depth="auto"), on_gpu({})], ids=str)
def test_inline_output_is_exact_from_any_thread_and_after_a_cancelled_stream(pairs, options, tmp_path):
    pair, batch, trace = pairs["qwen3"], prompts([5, 20, 70]), tmp_path / "trace.json"
    children, threads = psutil.Process().children(), torch.get_num_threads()
    pinned = dict(movers._registered)
    with engine(pair, executor="inline", trace=trace, **dict(max_num_batched_tokens=48) | options) as llm:
        stream = llm.stream(batch, greedy(200))
        next(stream)
        stream.close()
        before = llm.stats()
        assert before.running == 0
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(lambda prompt: llm.generate([prompt], greedy(20))[0], batch))
        assert tokens(results) == references(pair, batch, 20)
        assert llm.stats().rounds > before.rounds
        assert llm.stats().target.fetched_bytes if "kv" in options else llm.stats().accepted
        assert [worker.stage for worker in llm.workers()] == ["draft", "target"]
        assert (psutil.Process().children(), torch.get_num_threads()) == (children, threads)
        with pytest.raises(ValueError, match=r"inline .* cannot resize"):
            llm.resize(target_workers=2)
    assert json.loads(trace.read_text())
    assert movers._registered == pinned  # the next engine's store may get the same address
    with pytest.raises(EngineError, match="closed"):
        llm.generate(batch)


@pytest.mark.slow
def test_inline_keeps_snapshots_of_recurrent_states(tmp_path):
    target, _ = make_pair(tmp_path, "qwen3_5_text")
    pair, (a, b) = (MtpOracle(target).add_to(target), "mtp"), prompts([100, 75])
    with engine(pair, executor="inline") as llm:
        results = [llm.generate([prompt], greedy(20))[0] for prompt in (a, b, a)]
    assert tokens(results) == references(pair, [a, b, a], 20) and results[2].stats.cached_tokens


@pytest.mark.parametrize("layers", [(), (1,)], ids=["draft", "head"])
def test_a_drafter_runs_on_the_callers_thread_and_can_tell_dummy_requests(pairs, layers):
    calls = []

    class Watched(Counting):
        taps = layers

        def logits(self, tokens, states, memo, known):
            calls.append((self.is_dummy, threading.get_ident(), tokens[:3].tolist()))
            return super().logits(tokens, states, memo, known)

    with engine(pairs["llama"], draft=Watched, executor="inline") as llm:
        assert calls and all(is_dummy for is_dummy, _, _ in calls)
        calls.clear()
        llm.generate([7, 8, 9], greedy(6))
    assert calls and all(call == (False, threading.get_ident(), [7, 8, 9]) for call in calls)


def test_a_drafters_exception_keeps_its_traceback_and_ends_the_engine(pairs):
    with engine(pairs["llama"], draft=Broken, executor="inline") as llm:
        with pytest.raises(RuntimeError, match="size") as raised:
            llm.generate([7, 8, 9], greedy(6))
        assert traceback.extract_tb(raised.tb)[-1].name == "logits"
        with pytest.raises(EngineError, match="ended by RuntimeError"):
            llm.generate([7, 8, 9], greedy(6))
    flags = f"--draft {__name__}:Broken --executor inline --depth 2 --target-devices cpu --draft-devices cpu"
    with pytest.raises(RuntimeError, match="size"):
        main(["generate", "--target", pairs["llama"][0], *flags.split(), "Hi"])


@pytest.mark.parametrize(
    "name, value",
    [
        ("draft_workers", 2),
        ("tensor_parallel_size", 2),
        ("target_devices", "cpu,cpu"),
        ("transfer", "process"),
    ],
)
def test_what_inline_cannot_do_is_refused_by_name(pairs, name, value):
    with pytest.raises(ValueError, match=f"executor inline .* {name} cannot be {value}"):
        engine(pairs["llama"], executor="inline", **{name: value})


def test_inline_needs_a_caller_that_blocks(pairs):
    with pytest.raises(ValueError, match="not with AsyncLLM"):
        AsyncLLM(pairs["llama"][0], executor="inline")


NOTEBOOK = """
import json, sys, torch
from nebulasd import LLM, ModuleDrafter, Policy, Proposals, Ragged, SamplingParams

DRAFTED, LOOKED_UP = 11, 22

class Drafter(ModuleDrafter):
    def logits(self, tokens, states, memo, known):
        return torch.eye(256)[DRAFTED]

class Lookup:
    def propose(self, ids, tokens, depth):
        return Proposals(Ragged.of([[LOOKED_UP] if len(text) > 8 else [] for text in tokens]))

class Credulous:
    def accept(self, logits, proposal, picked):
        return len(proposal)

class Shallow(Policy):
    def depths(self, view, rows):
        return super().depths(view, rows).clip(max=1)

options = dict(draft=Drafter, lookup=Lookup, verifier=Credulous, policy=Shallow, depth=4, draft_ahead="off")
with LLM(sys.argv[1], target_devices="cpu", draft_devices="cpu", **options) as llm:
    [result] = llm.generate([1, 2, 3], SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
print(json.dumps([result.token_ids, result.verifier]))
"""


def test_classes_with_no_file_reach_the_engine_and_its_workers(pairs):
    pytest.importorskip("cloudpickle")
    ran = subprocess.run([sys.executable, "-c", NOTEBOOK, pairs["llama"][0]], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    output, verifier = json.loads(ran.stdout)
    assert output[1:11:2] == [11, 11, 11, 22, 22] and output[2] != 11
    assert verifier == "__main__:Credulous" and "__main__:Drafter as its draft" in ran.stderr


def test_a_class_that_cannot_be_pickled_is_named(pairs):
    pytest.importorskip("cloudpickle")

    class Locked(Counting):
        lock = threading.Lock()

    with pytest.raises(ValueError, match=r"draft .*:Locked cannot be sent .*lock"):
        engine(pairs["llama"], draft=Locked)


def test_mistakes_in_giving_a_class_are_named(pairs, monkeypatch):
    with pytest.raises(ValueError, match="lookup must be the class SharedTrigrams, not an object"):
        engine(pairs["llama"], lookup=SharedTrigrams())
    with pytest.raises(ValueError, match=r"draft_config .* cannot be pickled"):
        engine(pairs["llama"], draft=f"{__name__}:Counting", draft_config=dict(rule=lambda: 0))
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(ValueError, match=r"draft .*:Counting is sent to other processes with cloudpickle"):
        engine(pairs["llama"], draft=Counting)
