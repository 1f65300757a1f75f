"""Wraps a user's drafter, to check its answers and to name it in any error that it causes."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.drafters.base import Drafter, DraftRun
from nebulasd.model.drafters.spec import DrafterSpec, build_class
from nebulasd.model.step.limits import BufferLimits
from nebulasd.scheduler.messages import Proposals
from nebulasd.scheduler.plugins import blaming, legal_proposals

BATCH_FIELDS = ("ids", "held", "tokens", "tables", "sampling", "picks")


class CheckedDrafter(Drafter):
    def __init__(self, target: ModelConfig, spec: DrafterSpec) -> None:
        self._who = "draft", spec.source.model
        self._vocab = target.vocab_size
        self._max_depth = spec.max_depth
        self._drafter = build_class(spec.source.model, spec.keywords, target)

    def load_weights(self, device: torch.device, dtype: torch.dtype, target: Any) -> None:
        if hasattr(self._drafter, "load_weights"):
            with blaming(*self._who):
                self._drafter.load_weights(device, dtype, target)

    def weight_bytes(self) -> int:
        """Count the tensors and PyTorch modules among the drafter's attributes."""
        tensors = {}
        for value in getattr(self._drafter, "__dict__", {}).values():
            for item in value.state_dict().values() if isinstance(value, torch.nn.Module) else [value]:
                if isinstance(item, Tensor):
                    tensors[item.data_ptr()] = item.nbytes  # tied weights count once
        return sum(tensors.values())

    def load(self, pool: Tensor, limits: BufferLimits) -> None:
        with blaming(*self._who):
            self._drafter = copy.copy(self._drafter)
            self._drafter.load(pool, limits)

    def propose(self, run: DraftRun) -> Proposals:
        """Give the user's drafter copies of the arrays, since a target may still be verifying this batch."""
        depth = np.minimum(run.depth, self._max_depth)
        copies = copy.deepcopy({name: getattr(run, name) for name in BATCH_FIELDS})
        private_run = replace(
            run, **copies, depth=depth.copy(), verified=lambda: copy.deepcopy(run.verified())
        )
        with blaming(*self._who):
            return legal_proposals(self._drafter.propose(private_run), depth, self._vocab)
