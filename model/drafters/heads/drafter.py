"""Runs a draft head as a `Drafter`, which drafts right after a verification.

First it *absorbs* the tokens that the target has just run, which stores the head's KV for them. Then its
passes draft (`passes.py`). They are queued behind the verification, unless the head is stepwise and either
runs on a CPU or expands branches.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.drafters.base import Drafter, DraftRun
from nebulasd.model.drafters.heads.base import Head, Rows
from nebulasd.model.drafters.heads.config import DFlashConfig, Eagle3Config, HeadConfig, MtpConfig
from nebulasd.model.drafters.heads.dflash import DFlash
from nebulasd.model.drafters.heads.eagle3 import Eagle3
from nebulasd.model.drafters.heads.mtp import Mtp
from nebulasd.model.drafters.heads.queued import QueuedPasses
from nebulasd.model.drafters.heads.stepped import SteppedPasses
from nebulasd.model.drafters.spec import DrafterSpec
from nebulasd.model.drafters.steps import TappedLimits
from nebulasd.model.network.loader import Loader
from nebulasd.model.network.weights import Checkpoint, DummyWeights
from nebulasd.model.step import graphs
from nebulasd.model.step.limits import BufferLimits
from nebulasd.model.step.runner import aligned
from nebulasd.ragged import slots_of
from nebulasd.scheduler.messages import Proposals, Run

HEADS: dict[type, Any] = {Eagle3Config: Eagle3, DFlashConfig: DFlash, MtpConfig: Mtp}


class HeadDrafter(Drafter):
    def __init__(self, target: ModelConfig, spec: DrafterSpec) -> None:
        self.kv_width = spec.kv_width
        self.taps = spec.taps
        self.one_pass = spec.one_pass
        self.max_depth = spec.max_depth
        self._spec = spec

    def load_weights(self, device: torch.device, dtype: torch.dtype, target: Any) -> None:
        """Load the whole head, also on each rank of a tensor-parallel target."""
        config, source = self._spec.config, self._spec.source
        assert isinstance(config, HeadConfig)
        # A head that was not saved in float16 may overflow it. The KV pool's columns can hold either type.
        if dtype == torch.float16 and config.shape.dtype != "float16":
            dtype = torch.bfloat16
        with source.loading(pickled=True) as name:
            weights = DummyWeights(device) if source.dummy else Checkpoint(name, pickled=True)
            if isinstance(weights, Checkpoint):
                config.check(name, weights.headers)
            loader = Loader(config.shape, weights, device, dtype)
            self._head: Head = HEADS[type(config)](config, loader, target)
            size = self._spec.vocab_size
            self._reduced = self._head.reduced_lm_head(size) if size else None

    def load(self, pool: Tensor, limits: BufferLimits) -> None:
        assert isinstance(limits, TappedLimits)
        head, device = self._head, pool.device
        self._target = limits.target
        self._columns = pool.view(head.pool_dtype)
        self._absorb_inputs = torch.zeros(4 * aligned(limits.tokens), dtype=torch.int32, device=device)
        self._absorb = graphs.Bucketed(self._run_absorb, self._target.buffers)

        is_stepped = not self.one_pass and (pool.is_cpu or limits.expands)
        passes = SteppedPasses if is_stepped else QueuedPasses
        self._passes = passes(head, self._columns, limits, self._reduced)
        if limits.graphs and (record := graphs.recorder(device)):
            self._absorb.capture(record, limits.tokens, partial(self._send_absorb, run=None))
            self._passes.capture(record)
            torch.cuda.empty_cache()  # what the warm-up runs left on the capture stream
        self._target.staging.wait()

    def propose(self, run: DraftRun) -> Proposals:
        size = self._absorb.padded(len(run.tokens.values))
        self._send_absorb(size, run)
        self._absorb(size)
        self._passes.observe_prompts(run)
        return self._passes.propose(run)

    def _send_absorb(self, size: int, run: Run | None) -> None:
        """Send each token's id, position, KV slot and previous KV slot. Without a `run`, send padding."""
        packed = np.zeros((4, aligned(size)), np.int32)
        packed[2:] = self._target.scratch_slot
        if run:
            layout = run.layout
            table_starts = layout.table_starts.repeat(layout.counts)
            previous = slots_of(layout.block_tables, table_starts, np.maximum(layout.positions - 1, 0))
            packed[:, : len(previous)] = layout.tokens, layout.positions, layout.slots, previous
        self._target.staging.send(packed.ravel(), self._absorb_inputs)

    @torch.inference_mode()
    def _run_absorb(self, size: int) -> None:
        tokens, positions, slots, previous = self._absorb_inputs[: 4 * aligned(size)].view(4, -1)[:, :size]
        rows = Rows(tokens, self._head.cos_sin.index_select(0, positions), slots, previous)
        self._head.absorb(self._target.features[:size].flatten(1).to(self._head.dtype), rows, self._columns)
