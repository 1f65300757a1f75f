"""What the tests of real engines share."""

import functools
import random
import time

import psutil
import pytest

from nebulasd import LLM, SamplingParams
from nebulasd.runtime.setup.layout import Setup, first_workers, read_stages
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.setup.placement import Device
from tests.tiny import reference

CPU = dict(draft_devices="cpu", target_devices="cpu")
GPU = dict(draft_devices="cuda:0", target_devices="cuda:0", device_kv_tokens=8192, host_kv_tokens=8192)
GPU |= dict(max_num_batched_tokens=128)
TWO_AND_TWO = dict(draft_workers=2, target_workers=2)


def on_gpu(*values, **extra):
    return pytest.param(*values[:-1], values[-1] | GPU | extra, marks=pytest.mark.gpu)


def on_real_gpu(*values):
    """For a case whose CUDA branches the stand-in runs in another."""
    return pytest.param(*on_gpu(*values).values, marks=[pytest.mark.gpu, pytest.mark.real_gpu])


def engine(pair, **options):
    return LLM(**dict(target=pair[0], draft=pair[1], dtype="float32", depth=4) | CPU | options)


def setup_of(pair, devices=None, **options):
    """`pair` is (target, draft). With `devices`, both stages' workers are dealt round them."""
    options = Options(**dict(target=pair[0], draft=pair[1], load_format="dummy") | options)
    setup = Setup(options, read_stages(options), None, False)
    return first_workers(setup, [[Device(0, name) for name in devices]] * 2)[0] if devices else setup


def greedy(max_tokens):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def prompts(lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(256), k=length) for length in lengths]


@functools.cache
def _reference(folder, prompt, max_tokens):
    return reference(folder, prompt, max_tokens)


def references(pair, batch, max_tokens):
    return [_reference(pair[0], tuple(prompt), max_tokens) for prompt in batch]


def tokens(results):
    return [result.token_ids for result in results]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def uneven_waves(llm, pair, until, prompt_len=40):
    """Serve long requests among short ones, checking the output, until `until(stats)`. Returns the results.

    Homes are chosen by measured speed, so a wave may happen to leave no home with too many long requests.
    """
    results, lengths, rng = [], [120, 4] * 6, random.Random(0)
    for wave in range(40):
        batch = prompts([prompt_len] * len(lengths), seed=wave + 1)
        served = llm.generate(batch, [greedy(length) for length in lengths])
        assert tokens(served) == [_reference(pair[0], tuple(p), n) for p, n in zip(batch, lengths)]
        results += served
        if until(llm.stats()):
            return results
        rng.shuffle(lengths)
    pytest.fail(f"it never happened: {llm.stats()}")


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def all_ready(llm):
    return all(worker.state == "ready" for worker in llm.workers())


def nothing_held(llm):
    stats = llm.stats()
    used = [worker.kv_blocks_used for worker in llm.workers()]
    return not any(
        [stats.running, stats.queued, stats.draft.host_blocks_used, stats.target.host_blocks_used, *used]
    )


def disturbed(llm, batch, params, after, disturb):
    """What the streams deliver if `disturb` is called once `after` tokens have come."""
    streamed = [[] for _ in batch]
    for chunk in llm.stream(batch, params):
        streamed[chunk.index] += chunk.token_ids
        assert not chunk.result or chunk.result.error is None, chunk.result.error
        if disturb and sum(map(len, streamed)) >= after:
            disturb, _ = None, disturb()
    assert disturb is None
    return streamed
