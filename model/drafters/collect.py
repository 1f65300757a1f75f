"""Turns a [sequences, depth] array of sampled tokens into `Proposals`."""

import logging

import numpy as np

from nebulasd.model.step.limits import Int32s
from nebulasd.ragged import Ints
from nebulasd.scheduler.messages import NO_INTS, Floats, Proposals, Ragged

logger = logging.getLogger(__name__)


class Collector:
    def __init__(self) -> None:
        self._warned = False

    def __call__(
        self, tokens: Int32s, confidence: Floats, counts: Ints, forced: np.ndarray | None = None
    ) -> Proposals:
        """Propose the first `counts[i]` tokens of row i, stopping before any failed sample (-1).

        The result's `kept` is zero: it claims valid KV for no draft token.
        """
        wanted = np.arange(tokens.shape[1]) < counts[:, None]
        valid = np.logical_and.accumulate(wanted & (tokens >= 0), axis=1)
        if not self._warned and (valid != wanted).any():
            self._warned = True
            logger.warning("the draft's logits hold NaN; its proposals are cut short there")
        return Proposals(
            tokens=Ragged(valid.sum(1, dtype=np.int32), tokens[valid]),
            confidence=confidence[valid],
            kept=np.zeros(len(counts), np.int32),
            forced=NO_INTS if forced is None else np.flatnonzero(forced[valid]).astype(np.int32),
        )
