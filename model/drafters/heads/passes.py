"""What the two ways of running a draft head's passes share (`stepped.py` and `queued.py`)."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nebulasd.model.drafters.base import DraftRun
from nebulasd.model.drafters.collect import Collector
from nebulasd.model.drafters.heads.base import Head, LmHead
from nebulasd.model.drafters.steps import TappedLimits
from nebulasd.model.network.reduced import ReducedLmHead
from nebulasd.model.step import graphs
from nebulasd.model.step.limits import Int32s
from nebulasd.model.step.runners_up import confidences, num_ranks
from nebulasd.model.step.vocabulary import DraftVocabulary
from nebulasd.ragged import Ints
from nebulasd.scheduler.messages import Floats, Proposals


class Passes:
    """A *pass* drafts one token (EAGLE-3, MTP) or a block (DFlash, DSpark).

    It runs as a CUDA graph or, on a CPU, as a tape. These are recorded separately for the full and the
    reduced lm_head, and for each number of *ranks*: 1 for the samples alone, or more with their runners-up.
    """

    def __init__(
        self, head: Head, columns: Tensor, limits: TappedLimits, reduced: ReducedLmHead | None, rows: int
    ) -> None:
        """`columns` is the head's part of the KV pool, and a pass has up to `rows` logits rows."""
        self._head = head
        self._columns = columns
        self._limits = limits
        self._staging = limits.target.staging
        end_ids = limits.target.decoder.config.eos_ids
        self._vocabulary = reduced and DraftVocabulary(reduced, end_ids, self._staging, limits.rows, rows)
        self._collect = Collector()
        self._max_ranks = num_ranks(limits.runners_up)
        self._results = self._zeros(2 * self._max_ranks * rows)  # tokens, then their shares (`runners_up.py`)
        lm_heads = [head.full_logits, *([self._vocabulary.logits] if self._vocabulary else [])]
        self._graphs = {
            (bool(is_reduced), ranks): graphs.Bucketed(
                partial(self._run, lm_head=lm_head, ranks=ranks), limits.target.buffers
            )
            for is_reduced, lm_head in enumerate(lm_heads)
            for ranks in {1, self._max_ranks}
        }

    def propose(self, run: DraftRun) -> Proposals:
        raise NotImplementedError

    def capture(self, record: graphs.Record) -> None:
        raise NotImplementedError

    def _run(self, size: int, lm_head: LmHead, ranks: int) -> None:
        """Run one pass on the device, from static inputs into `_results`."""
        raise NotImplementedError

    def _capture_each(
        self, record: graphs.Record, max_size: int, send_padding: Callable[[int], None]
    ) -> None:
        for graph in self._graphs.values():
            graph.capture(record, max_size, send_padding)

    def _ranks(self, run: DraftRun) -> int:
        return self._max_ranks if run.runners_up else 1

    def _begin_reduced(self, run: DraftRun, sequences: Ints) -> bool:
        """Return whether these sequences are drafted with the reduced vocabulary, and if so send its ids."""
        return bool(self._vocabulary and self._vocabulary.begin([run.request_slots[i] for i in sequences]))

    def observe_prompts(self, run: DraftRun) -> None:
        """Add the batch's prompt tokens to the reduced vocabulary. Output tokens are added once verified."""
        if self._vocabulary:
            anchors = run.layout.anchors
            counts = anchors - run.held + (anchors < run.sampling["prompt_len"])
            prompts = [tokens[:count] for tokens, count in zip(run.tokens.split(), counts)]
            self._vocabulary.observe(run.request_slots, prompts)

    def _observe_new_tokens(self, run: DraftRun) -> None:
        if self._vocabulary:
            self._vocabulary.observe(run.request_slots, run.verified().split())

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self._columns.device)


def read_results(results: Int32s) -> tuple[Int32s, Floats]:
    """Return the tokens and their confidences, from results whose first dimensions are [2, ranks]."""
    return results[0], confidences(results[1].view(np.float32))
