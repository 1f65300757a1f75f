"""Makes the recording that `simulate --replay` reads, from a finished run's answers.

A greedy answer does not depend on the draft, so one pass of the draft over it shows what the draft would
have proposed at every position, whatever depth the run used.
"""

from collections.abc import Sequence

import numpy as np
import torch

from nebulasd.bench.engine.hf import load_model
from nebulasd.bench.engine.workloads import RequestSet
from nebulasd.runtime.setup.layout import Setup
from nebulasd.runtime.setup.machine import cpu_threads
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.sim.recording import Answer, Recording

CHUNK_ROWS = 256  # rows of logits that are computed at once


@torch.inference_mode()
def record(setup: Setup, device: str, load: RequestSet, outputs: Sequence[Sequence[int]]) -> Recording:
    """Record where the draft agrees with each output, and its confidence there.

    A repeated prompt is recorded once, since a lookup would already know its second answer.
    """
    torch.set_num_threads(cpu_threads(setup.options.threads))
    model = load_model(setup.stages[DRAFT], device, dummy=False)
    vocab = min(setup.stages[DRAFT].vocab, setup.stages[TARGET].vocab)
    answers: dict[tuple[int, ...], Answer] = {}
    for prompt, output, category in zip(load.prompts, outputs, load.categories):
        if tuple(prompt) in answers:
            continue
        tokens = torch.tensor([*prompt, *output], device=device)
        fed = tokens[None, :-1].clamp(max=vocab - 1)
        states = model.model(fed, use_cache=False).last_hidden_state[0, -len(output) :]
        best = [
            model.lm_head(chunk)[:, :vocab].float().softmax(1).max(1) for chunk in states.split(CHUNK_ROWS)
        ]
        confidence, predicted = map(torch.cat, zip(*best))
        answers[tuple(prompt)] = Answer(
            prompt_len=len(prompt),
            agreed=(predicted == tokens[len(prompt) :]).cpu().numpy(),
            confidence=confidence.nan_to_num().cpu().numpy(),
            tokens=tokens.cpu().numpy().astype(np.int32),
            category=category,
        )
    return Recording(str(setup.options.target), str(setup.options.draft), tuple(answers.values()))
