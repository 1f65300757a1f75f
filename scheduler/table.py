"""Admitted requests, as rows of NumPy arrays."""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np
from numpy.typing import DTypeLike

from nebulasd.scheduler.blocks import IntArray
from nebulasd.scheduler.messages import BLOCK, SAMPLING, TARGET
from nebulasd.scheduler.request import Request

NONE = -1


@dataclass(eq=False)
class Job:
    """A request from its arrival to its end. It outlives its row when it goes back to the queue."""

    request: Request
    order: int  # of arrival
    limit: int  # the longest that prompt plus output may grow
    tokens: IntArray  # the committed tokens, then the proposal that awaits verification
    salt: bytes  # of its block hashes; not empty when prefixes are not to be shared
    score_from: int  # the next position whose logprob is owed, or NONE
    row: int = NONE
    strikes: list[int] = field(default_factory=lambda: [0, 0])  # deaths in a row of workers running it
    last_worker: list[int] = field(default_factory=lambda: [NONE, NONE])
    migrations: int = 0  # these two are not yet reported
    cached_tokens: int = 0
    _keys: list[bytes] = field(default_factory=list)

    @classmethod
    def of(cls, request: Request, order: int, max_len: int, share_prefixes: bool) -> "Job":
        prompt = len(request.prompt)
        score_from = NONE if request.logprobs is None else 1 if request.prompt_logprobs else prompt
        salt = b"" if share_prefixes else order.to_bytes(16)
        limit = min(prompt + request.max_tokens, max_len)
        return cls(request, order, limit, array("i", request.prompt), salt, score_from)

    def keys(self, positions: int, skip: int = 0) -> list[bytes]:
        """Chained hashes of the full blocks within the first `positions`, which must be committed."""
        keys, count = self._keys, positions // BLOCK
        for i in range(len(keys), count):
            block = self.tokens[i * BLOCK : (i + 1) * BLOCK].tobytes()
            keys.append(blake2b((keys[-1] if keys else self.salt) + block, digest_size=16).digest())
        return keys[skip:count]


class Columns:
    """Arrays with one entry per row, which grow together."""

    def __init__(self) -> None:
        self._blank: list[tuple[np.ndarray, object]] = []

    def column(self, blank: object, dtype: DTypeLike = np.int32) -> np.ndarray:
        values = np.empty(0, dtype)
        self._blank.append((values, blank))
        return values

    def grow(self, size: int) -> None:
        for values, blank in self._blank:
            old = len(values)
            values.resize(size, refcheck=False)  # in place: no view of a column outlives a call
            values[old:] = blank

    def clear(self, row: int) -> None:
        for values, blank in self._blank:
            values[row] = blank


class Table(Columns):
    """For a live row, 1 <= length <= bound <= limit.

    A row is `waiting` for a stage from the start of its predecessor until it is `planned` into a
    batch, so it can be running in one batch and planned in the next.
    """

    def __init__(self) -> None:
        super().__init__()
        self.job = self.column(None, object)
        self.live = self.column(False, bool)  # a dead row lingers until no batch pins it
        self.id = self.column(NONE)
        self.order = self.column(0, np.int64)
        self.length = self.column(0)  # committed tokens
        self.bound = self.column(0)  # the most there can be once the running batch has ended
        self.limit = self.column(0)
        self.depth = self.column(0)  # the proposal to make, or the one made and not yet verified
        self.waiting = self.column(NONE, np.int8)  # a stage
        self.planned = self.column(NONE, np.int64)  # a batch
        self.running = self.column(False, bool)
        self.ready = self.column(0.0, np.float64)  # its predecessor's end: predicted (Eq. 4), then observed
        self.previous = self.column(NONE, np.int64)  # the batch that it last ran in
        self.cohort = self.column(0)
        self.speculate = self.column(False, bool)
        self.suspect = self.column(False, bool)  # of killing targets, so it runs alone
        self.special = self.column(False, bool)  # its sampling needs more than the fixed fields
        self.sampling = self.column(0, SAMPLING)
        self.count = 0  # live rows
        self.unused: list[int] = []

    def add(self, job: Job, now: float) -> int:
        if not self.unused:
            size = len(self.live)
            self.grow(max(16, 2 * size))
            self.unused = list(range(len(self.live) - 1, size - 1, -1))
        row = job.row = self.unused.pop()
        request, s = job.request, job.request.sampling
        self.count += 1
        self.job[row], self.live[row], self.id[row], self.order[row] = job, True, request.id, job.order
        self.length[row] = self.bound[row] = len(job.tokens)
        self.limit[row], self.waiting[row], self.ready[row] = job.limit, TARGET, now
        self.speculate[row] = request.speculate and job.strikes[0] < 2
        self.suspect[row] = job.strikes[TARGET] >= 2
        self.special[row] = s.penalized or bool(s.logit_bias) or s.min_tokens > 0 or request.prompt_logprobs
        prompt = len(request.prompt)
        self.sampling[row] = (
            *(s.seed, s.temperature, s.top_k, s.top_p, s.min_p),
            *(s.repetition_penalty, s.presence_penalty, s.frequency_penalty),
            *(prompt, min(prompt + s.min_tokens, job.limit), job.score_from, request.logprobs or 0),
        )
        return row

    def kill(self, row: int) -> Job:
        job: Job = self.job[row]
        del job.tokens[self.length[row] :]
        job.row = NONE
        self.count -= 1
        self.live[row], self.waiting[row], self.planned[row] = False, NONE, NONE
        return job
