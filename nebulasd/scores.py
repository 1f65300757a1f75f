"""Compact storage of logprobs. An entry takes 8 bytes here, and over 100 as part of a `Logprob`."""

from array import array
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nebulasd.results import Logprob

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


class Scores:
    """A row for each token: the token itself, then its `top` likeliest alternatives.

    One thread may read rows while another adds more.
    """

    def __init__(self, top: int) -> None:
        self._width = top + 1
        self._ids = array("i")
        self._values = array("f")

    def __len__(self) -> int:
        return len(self._values) // self._width

    def add(self, ids: NDArray[np.int32], values: NDArray[np.float32]) -> None:
        self._ids.extend(ids[:, : self._width].ravel().tolist())
        self._values.extend(np.fmax(values[:, : self._width], LOWEST_LOGPROB).ravel().tolist())

    def read(self, rows: range) -> Iterator[Logprob]:
        for row in range(rows.start, min(rows.stop, len(self))):
            cells = slice(row * self._width, (row + 1) * self._width)
            ids, values = self._ids[cells], self._values[cells]
            yield Logprob(ids[0], values[0], dict(zip(ids[1:], values[1:])))
