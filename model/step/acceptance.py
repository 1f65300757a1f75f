"""The rule by which proposed tokens stand. It leaves the target's picks and their counts in the runner."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nebulasd.kernels.accept import accept
from nebulasd.kernels.noise import noise_keys
from nebulasd.kernels.sampling import sample
from nebulasd.kernels.sampling_metadata import ANY, END
from nebulasd.model.step.limits import FLOAT_ROWS, Int32s
from nebulasd.model.step.penalties import Edits
from nebulasd.model.step.runner import Runner
from nebulasd.ragged import Ints, starts
from nebulasd.scheduler.plugins import blaming, legal_count, load_class


class Picks(NamedTuple):
    """A batch's picks, member after member."""

    counts: Ints  # of each member that has some
    rows: Ints  # of the forward
    positions: Ints
    seeds: NDArray[np.uint64]
    metadata: Int32s
    proposed: Ints  # the token that each is compared with; END closes a member
    edits: Edits | None


class Exact:
    """A token stands if the target picks the same."""

    def judge(self, runner: Runner, num_logits: Picks) -> Ints:
        """Returns what `accept` was given."""
        if num_logits.edits:
            for _ in sample_in_chunks(runner, num_logits):
                pass
            count(runner, num_logits.proposed)
        else:
            runner.sample(num_logits.rows, num_logits.metadata, num_logits.proposed)
        return num_logits.proposed


class Synthetic(Exact):
    """For benchmarks: all the work is done, but each token stands with a fixed probability."""

    def __init__(self, probability: float) -> None:
        self._probability = probability

    def judge(self, runner: Runner, num_logits: Picks) -> Ints:
        draws = (noise_keys(~num_logits.seeds, num_logits.positions) >> np.uint64(11)) * 2.0**-53
        is_accepted = (draws < self._probability) & (num_logits.proposed != END)
        return super().judge(
            runner, num_logits._replace(proposed=np.where(is_accepted, ANY, END).astype(np.int32))
        )


class Plugged(Exact):
    """A user's class says how many tokens of each proposal stand. The target's own pick follows them."""

    def __init__(self, name: str) -> None:
        self._who = "verifier", name
        kind = load_class(*self._who, ["accept"])
        with blaming(*self._who):
            self._verifier = kind()

    def judge(self, runner: Runner, num_logits: Picks) -> Ints:
        if num_logits.counts.max() == 1:
            return super().judge(runner, num_logits)
        judged = np.full_like(num_logits.proposed, END)
        firsts = starts(num_logits.counts)
        for first, logits in sample_in_chunks(runner, num_logits):
            sampled = runner.sampled[first : first + len(logits)].tolist()
            inside = (firsts >= first) & (firsts < first + len(logits)) & (num_logits.counts > 1)
            for start, size in zip(firsts[inside].tolist(), num_logits.counts[inside].tolist()):
                own = slice(start - first, start - first + size)
                proposal = num_logits.proposed[start : start + size - 1].tolist()
                judged[start : start + self._standing(logits[own], proposal, sampled[own])] = ANY
        count(runner, judged)
        return judged

    def _standing(self, logits: Tensor, proposal: list[int], sampled: list[int]) -> int:
        """It is shown nothing from the first token that a grammar or `min_tokens` forbids."""
        allowed = logits[range(len(proposal)), proposal].isfinite().tolist()
        size = [*allowed, False].index(False)
        if not size:
            return 0
        with blaming(*self._who):
            answer = self._verifier.accept(logits[: size + 1], proposal[:size], sampled[: size + 1])
            return legal_count(answer, size)


EXACT = Exact()


def sample_in_chunks(runner: Runner, num_logits: Picks) -> Iterator[tuple[int, Tensor]]:
    """`Runner.sample` outside its graph, with the edits between the logits and the pick.

    Yields each slab's first pick and its float32 logits. A slab holds whole members.
    """
    rows, metadata = (
        torch.from_numpy(array).to(runner.sampled.device) for array in (num_logits.rows, num_logits.metadata)
    )
    firsts = np.append(0, num_logits.counts.cumsum())[
        : -1 : max(1, FLOAT_ROWS // num_logits.counts.max())
    ].tolist()
    for first, end in zip(firsts, [*firsts[1:], len(rows)]):
        logits = runner.logits(rows[first:end]).float()
        if num_logits.edits:
            num_logits.edits.apply(logits, first)
        sample(logits, metadata[first:end], runner.sampled[first:end], None, runner.masks)
        yield first, logits


def count(runner: Runner, proposed: Ints) -> None:
    own = slice(len(proposed))
    accept(runner.sampled[own], torch.from_numpy(proposed).to(runner.sampled.device), runner.emitted[own])
