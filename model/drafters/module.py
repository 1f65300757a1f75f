"""A plain PyTorch module as a drafter, with no paged KV to manage."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.drafters.base import Drafter, DraftRun
from nebulasd.model.drafters.spec import DIGITS
from nebulasd.model.drafters.texts import Texts
from nebulasd.model.step.limits import BufferLimits
from nebulasd.ragged import Ints, common_length
from nebulasd.scheduler.messages import NO_INTS, Proposals, Ragged


@dataclass
class _Memo:
    notes: dict[str, Any] = field(default_factory=dict)
    seen: Ints = field(default_factory=NO_INTS.copy)  # the tokens of the last call that had these notes


class ModuleDrafter(Drafter):
    """A subclass loads its module in `load_weights`, and writes `logits`."""

    is_dummy = False  # in `logits`: whether this is a dummy request, which warms up or times the worker

    def __init__(self, target: ModelConfig) -> None:
        self.__target = target

    @property
    def kv_width(self) -> int:  # type: ignore[override]
        return DIGITS + len(self.taps) * self.__target.hidden

    def logits(self, tokens: Tensor, states: Tensor, memo: dict[str, Any], known: int) -> Tensor:
        """Return the logits of the token after `tokens`: one request's whole text, and its proposal so far.

        `states` is [positions, taps, hidden], for the positions that the target has run. `memo` is a cache
        for this request on this worker, and may be empty again at any call. `known` is how many leading
        tokens are unchanged since the last call with this `memo`; it never includes the last token.
        """
        raise NotImplementedError("a ModuleDrafter must have logits(tokens, states, memo, known)")

    def load(self, pool: Tensor, limits: BufferLimits) -> None:
        self.__texts = Texts(pool, self.__target.vocab_size)
        self.__device = pool.device

    @torch.inference_mode()
    def propose(self, run: DraftRun) -> Proposals:
        self.__texts.store(run, run.states.flatten(1) if self.taps else None)
        lengths = run.layout.lengths
        latest = [NO_INTS] * len(lengths)
        if self.taps:  # the target has run the accepted tokens, but not the bonus token
            new = run.verified()
            lengths = run.layout.anchors + new.counts
            latest = [tokens[-1:] for tokens in new.split()]
        proposals: list[list[int]] = [[] for _ in lengths]
        confidence: list[float] = []
        for sequence in np.flatnonzero(run.depth).tolist():
            if len(latest[sequence]) or not self.taps:
                text, states = self.__texts.read(run, sequence, lengths[sequence])
                proposals[sequence], confidences = self.__draft(
                    run, sequence, np.append(text, latest[sequence]), states
                )
                confidence += confidences
        return Proposals(Ragged.of(proposals), np.array(confidence, np.float32))

    def __draft(
        self, run: DraftRun, sequence: int, text: Ints, states: Tensor
    ) -> tuple[list[int], list[float]]:
        slot = run.request_slots[sequence]
        memo = slot.drafter_state = slot.drafter_state or _Memo()
        states = states.view(len(states), len(self.taps), self.__target.hidden)
        self.is_dummy = bool(run.ids[sequence] < 0)
        proposal: list[int] = []
        confidences: list[float] = []
        for _ in range(run.depth[sequence]):
            known = common_length(memo.seen, text[:-1])
            logits = self.logits(torch.tensor(text, device=self.__device), states, memo.notes, known)
            memo.seen = text
            token, confidence = run.pick(
                logits.reshape(1, -1)[:, : self.__target.vocab_size], [sequence], [len(text)]
            )
            if int(token) < 0:
                break
            proposal.append(int(token))
            confidences.append(float(confidence))
            text = np.append(text, proposal[-1])
        return proposal, confidences
