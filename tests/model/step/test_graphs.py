"""Buckets, padding, static buffers and tapes."""

import copy
import dataclasses
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from nebulasd.kernels.attention import flash
from nebulasd.kernels.cpu import team
from nebulasd.model.step import graphs, runner
from nebulasd.model.step.verify import Verifier
from nebulasd.ragged import starts
from tests.model.driver import (
    LIMITS,
    TABLES,
    generate,
    load,
    load_drafter,
    make_pool,
    make_run,
    make_verifier,
    prompts,
)
from tests.tiny import make_pair, reference


@pytest.fixture
def replays(monkeypatch):
    """Gives the CPU graphs too. The list fills with the size of each replay."""
    sizes, recorder = [], graphs.recorder

    def plain(call):
        call()
        return call

    def counting(device):
        def counted(call):
            replay = record(call)
            return lambda: (sizes.append(call.args[0]), replay())

        record = recorder(device) or plain
        return counted

    monkeypatch.setattr(graphs, "recorder", counting)
    return sizes


@pytest.mark.parametrize("most", [1, 13, 50, 4096])
def test_buckets_reach_the_limit_with_little_padding(most):
    sizes = graphs.buckets(most)
    assert sizes == sorted(set(sizes)) and sizes[-1] == most
    assert len(sizes) <= 64
    assert all(larger - size <= max(16, size // 8) for size, larger in pairwise(sizes))


@pytest.mark.parametrize("lengths", [(3,), (23,) * 13, (150, 149), (150, 150)], ids=str)
def test_padded_batches_give_the_same_output(lengths, replays, verifier, drafter, target, monkeypatch):
    monkeypatch.setattr(runner, "SAMPLE_ROWS", 20)
    sequences = prompts(*lengths)
    expected = [reference(target, sequence.tokens, 12) for sequence in sequences]
    if sum(lengths) + len(lengths) > LIMITS.tokens:  # the draft's first batch has a token more for each
        drafter = None
    assert generate(verifier, sequences, 12, drafter, depth=4) == expected
    assert replays and set(replays) <= {*graphs.buckets(LIMITS.tokens), 13, 13 * 17}


def test_a_padded_draft_writes_only_its_sequences_positions(replays, pairs, device):
    drafter = load_drafter(pairs["llama"][1], device)
    pool, sequences, depths = make_pool(drafter.decoder), prompts(14, 2, 5, 16), [4, 0, 2, 3]
    drafter.load(pool, LIMITS)
    batch = make_run(
        *[(sequence, 0, sequence.tokens, depth) for sequence, depth in zip(sequences, depths)], drafting=True
    )
    output = drafter.propose(batch)
    assert replays == [48, 4, 4, 4, 2, 2, 1, 1]
    expected = torch.zeros(pool.shape[:2], dtype=torch.bool)
    for sequence, depth, first in zip(sequences, depths, starts(output.tokens.counts)):
        for position in range(len(sequence.tokens) + max(depth - 1, 0)):
            expected[TABLES[sequence.row, position // 16], position % 16] = True
        if depth:
            proposal = reference(pairs["llama"][1], sequence.tokens, depth)
            assert output.tokens.values[first : first + depth].tolist() == proposal
    expected[-1, 0] = True  # the scratch slot; it is finite only if the padding rows are
    assert torch.equal(pool.isfinite().any(2).cpu(), expected)


def test_a_batch_above_the_largest_graph_is_called(replays, target, device, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPH", 20)
    [sequence] = prompts(21)
    expected = reference(target, sequence.tokens, 2)
    assert generate(make_verifier(load(target, device)), [sequence], 2) == [expected]
    assert replays == [1, 1, 1]


def test_without_graphs_nothing_is_padded(replays, target, device):
    decoder, [sequence] = load(target, device), prompts(3)
    pool = make_pool(decoder)
    expected = reference(target, sequence.tokens, 4)
    assert generate(Verifier(decoder, pool, dataclasses.replace(LIMITS, graphs=False)), [sequence], 4) == [
        expected
    ]
    assert not replays and pool[-1].isnan().all()


def test_a_dropped_runner_is_destroyed_before_the_next_capture(target, monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    dropped = weakref.ref(make_verifier(load(target)).runner)
    graphs.recorder(torch.device("cuda"))
    assert dropped() is None


def test_flash_attention_takes_only_long_chunks_without_a_prefix(replays, target, device, monkeypatch):
    calls = []

    def varlen(q, k, v, bounds, key_bounds, longest, longest_keys, *, softmax_scale, causal):
        calls.append(bounds.tolist())
        sequences = zip(*(x.transpose(0, 1).split(bounds.diff().tolist(), 1) for x in (q, k, v)))
        options = dict(is_causal=causal, scale=softmax_scale, enable_gqa=True)
        mixed = [F.scaled_dot_product_attention(*qkv_parts, **options) for qkv_parts in sequences]
        return torch.cat(mixed, 1).transpose(0, 1)

    monkeypatch.setattr(runner, "load_flash", lambda device, dtype: varlen)
    monkeypatch.setattr(flash, "MIN_CHUNK", 30)
    verifier, sequences = make_verifier(load(target, device)), prompts(40, 3)
    expected = [reference(target, sequence.tokens, 4) for sequence in sequences]
    assert generate(verifier, sequences, 4) == expected
    again = verifier.verify(make_run((sequences[0], 5, sequences[0].tokens[5:40], 1)))
    assert again.tokens.values.tolist() == expected[0][:1]
    assert calls == [[0, 40, 43]] * 2


@pytest.mark.gpu
def test_workers_that_share_a_decoder_run_at_once(pairs):
    device = torch.device("cuda")
    target, draft = load(pairs["qwen3"][0], device), load_drafter(pairs["qwen3"][1], device)
    expected = [reference(pairs["qwen3"][0], sequence.tokens, 100) for sequence in prompts(5, 40, 17)]
    workers = []
    for stream in torch.cuda.Stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            worker_draft = copy.copy(draft)
            worker_draft.load(make_pool(draft.decoder), LIMITS)
            workers.append((stream, make_verifier(target), worker_draft))

    def work(worker):
        stream, verifier, drafter = worker
        with torch.cuda.stream(stream):
            return generate(verifier, prompts(5, 40, 17), 100, drafter, depth=4)

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(work, workers)) == [expected] * 2


@pytest.mark.parametrize("arch", ["llama", "qwen3_moe"])
def test_a_cpu_replays_all_layers_in_one_native_call(arch, tmp_path):
    [sequence], folder = prompts(5), make_pair(tmp_path, arch)[0]
    verifier = make_verifier(load(folder))
    assert generate(verifier, [sequence], 4) == [reference(folder, sequence.tokens[:5], 4)]
    steps = verifier.runner._forward._replays[1].steps
    assert [step.func for step in steps].count(team.run) == 1


@pytest.mark.parametrize("arch", ["qwen3", "qwen3_moe"])
def test_a_cpus_logits_have_the_same_bits_at_any_depth_and_in_any_batch(arch, tmp_path):
    verifier = make_verifier(load(make_pair(tmp_path, arch)[0]))
    sequence, other = prompts(150, 140)

    def logits(chunk, company):
        rows = []
        for held in range(0, 150, chunk):
            part = sequence.tokens[held : held + chunk]
            others = [(other, 0, other.tokens[:company], 0)] * bool(company)
            verifier.verify(make_run(*others, (sequence, held, part, 0)))
            rows.append(verifier.runner.logits(torch.arange(len(part)) + company))
        return torch.cat(rows)

    plain = logits(1, 0)
    assert all(torch.equal(logits(*case), plain) for case in [(5, 0), (3, 9), (17, 140), (150, 0)])
