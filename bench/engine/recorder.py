"""Makes the recording that `simulate --replay` reads, from a finished run's answers.

A greedy answer does not depend on the draft, so one pass of a draft model over it shows what the draft would
have proposed at every position, whatever depth the run used. Any other drafter answers the prompts again in
an engine, and its rounds are recorded there.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from nebulasd.bench.common.engine_rig import EngineRig
from nebulasd.bench.engine.hf import load_model
from nebulasd.bench.engine.workloads import RequestSet
from nebulasd.runtime.setup.layout import Setup
from nebulasd.runtime.setup.machine import cpu_threads
from nebulasd.scheduler.messages import DRAFT, MAX_DEPTH, MAX_TREE, TARGET, Floats, Update
from nebulasd.scheduler.settings import MAX_AUTO_DEPTH
from nebulasd.scheduler.sim.recording import RANKS, Answer, Recording, RunnersUp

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
            model.lm_head(chunk)[:, :vocab].float().softmax(1).topk(1 + RANKS)
            for chunk in states.split(CHUNK_ROWS)
        ]
        shares, predicted = map(torch.cat, zip(*best))
        confidence = shares.nan_to_num().cpu().numpy()
        agreed = (predicted == tokens[len(prompt) :, None]).cpu().numpy()
        answers[tuple(prompt)] = Answer(
            prompt_len=len(prompt),
            agreed=agreed[:, 0],
            confidence=confidence[:, 0],
            tokens=tokens.cpu().numpy().astype(np.int32),
            category=category,
            runners_up=_runners_up(agreed, confidence),
        )
    return Recording(str(setup.options.target), str(setup.options.draft), tuple(answers.values()))


def record_in_engine(setup: Setup, load: RequestSet) -> Recording:
    """Answer each distinct prompt again, with the drafter as the only proposer, and record its rounds.

    The depth is at least the deepest that `plan` tries. A head guesses worse the further ahead it looks, so
    shallow rounds would flatter it.
    """
    options = setup.options
    depth = max(options.depth, MAX_AUTO_DEPTH) if isinstance(options.depth, int) else MAX_AUTO_DEPTH
    depth = min(depth, setup.drafter.max_depth if setup.drafter else MAX_DEPTH)
    chosen = [place for place, prompt in enumerate(load.prompts) if load.prompts.index(prompt) == place]
    prompts = [load.prompts[place] for place in chosen]
    lengths = [load.lengths[place] for place in chosen]
    grammars = [load.grammars[place] for place in chosen] if load.grammars else []
    traffic = replace(load.traffic, requests=len(chosen), request_rate=None)
    tree_size = MAX_TREE if options.grows_trees else "auto" if options.max_tree else "chain"
    options = replace(options, depth=depth, tree_size=tree_size, lookup="none", draft_ahead="off", trace=None)
    with EngineRig(options) as rig:
        served = rig.run(traffic, prompts, load.stop_ids, lengths, grammars, explain=True)
    answers = []
    for index, (place, prompt, output) in enumerate(zip(chosen, prompts, served.outputs)):
        agreed, confidence = verdicts(served.rounds.get(index, []), len(output), depth)
        answers.append(
            Answer(
                prompt_len=len(prompt),
                agreed=agreed[:, 0],
                confidence=confidence[:, 0],
                tokens=np.array([*prompt, *output], np.int32),
                category=load.categories[place],
                runners_up=_runners_up(agreed, confidence),
            )
        )
    return Recording(str(options.target), str(options.draft), tuple(answers))


def _runners_up(agreed: NDArray[np.bool_], confidence: Floats) -> RunnersUp | None:
    """Return the rank that agreed at each position and the runners-up's confidences, or None for chains.

    Both arrays are [outputs, 1 + RANKS]: the draft's top token, and then its runners-up.
    """
    return RunnersUp(agreed.argmax(1).astype(np.int8), confidence[:, 1:]) if confidence[:, 1:].any() else None


def verdicts(
    rounds: Sequence[tuple[int, Update]], length: int, depth: int
) -> tuple[NDArray[np.bool_], Floats]:
    """Return, as [outputs, 1 + RANKS], whether each of the drafter's best tokens agreed, and its confidence.

    Each round comes with the position at which it began. In a tree, siblings are ranked by confidence.
    A position for which the drafter offered nothing is a miss. A position that it was not asked to
    predict, such as the bonus token after a fully accepted proposal or a leaf, takes the values of the next
    position, where a round begins.
    """
    agreed = np.zeros((length + 1, 1 + RANKS), np.bool_)
    confidence = np.zeros((length + 1, 1 + RANKS), np.float32)
    unasked = [0]  # the prefill samples the first token
    for start, update in rounds:
        shares = np.nan_to_num(update.confidence, nan=1).clip(0, 1)
        parents = np.array(update.parents or range(-1, len(shares) - 1))
        for step in range(min(update.accepted + 1, length - start)):  # the accepted path is listed first
            nodes = np.flatnonzero(parents == step - 1)
            nodes = nodes[np.argsort(-shares[nodes], kind="stable")][: 1 + RANKS]
            agreed[start + step, : len(nodes)] = (nodes == step) & (step < update.accepted)
            confidence[start + step, : len(nodes)] = shares[nodes]
        end = start + update.accepted
        at_leaf = not agreed[start:end, 0].all() and update.accepted - 1 not in parents
        if (update.accepted == depth or at_leaf) and end < length:
            unasked.append(end)
    following = np.add(unasked, 1)
    agreed[unasked] = agreed[following]
    confidence[unasked] = confidence[following]
    return agreed[:length], confidence[:length]
