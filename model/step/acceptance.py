"""The rule by which proposed tokens stand. It leaves the target's picks and their counts in the runner."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nebulasd.kernels.accept import accept
from nebulasd.kernels.noise import noise_keys
from nebulasd.kernels.ragged import Ints, starts
from nebulasd.kernels.rules import ANY, END
from nebulasd.kernels.sampling import pick
from nebulasd.model.step.limits import FLOAT_ROWS, Int32s
from nebulasd.model.step.penalties import Edits
from nebulasd.model.step.runner import Runner
from nebulasd.scheduler.plugins import blaming, legal_count, load_class


class Picks(NamedTuple):
    """A batch's picks, member after member."""

    counts: Ints  # of each member that has some
    rows: Ints  # of the forward
    positions: Ints
    seeds: NDArray[np.uint64]
    rules: Int32s
    proposed: Ints  # the token that each is compared with; END closes a member
    edits: Edits | None


class Exact:
    """A token stands if the target picks the same."""

    def judge(self, runner: Runner, picks: Picks) -> Ints:
        """Returns what `accept` was given."""
        if picks.edits:
            for _ in pick_in_slabs(runner, picks):
                pass
            count(runner, picks.proposed)
        else:
            runner.pick(picks.rows, picks.rules, picks.proposed)
        return picks.proposed


class Synthetic(Exact):
    """For benchmarks: all the work is done, but each token stands with a fixed probability."""

    def __init__(self, probability: float) -> None:
        self._probability = probability

    def judge(self, runner: Runner, picks: Picks) -> Ints:
        draws = (noise_keys(~picks.seeds, picks.positions) >> np.uint64(11)) * 2.0**-53
        stands = (draws < self._probability) & (picks.proposed != END)
        return super().judge(runner, picks._replace(proposed=np.where(stands, ANY, END).astype(np.int32)))


class Plugged(Exact):
    """A user's class says how many tokens of each proposal stand. The target's own pick follows them."""

    def __init__(self, name: str) -> None:
        self._who = "verifier", name
        kind = load_class(*self._who, ["accept"])
        with blaming(*self._who):
            self._verifier = kind()

    def judge(self, runner: Runner, picks: Picks) -> Ints:
        if picks.counts.max() == 1:
            return super().judge(runner, picks)
        judged = np.full_like(picks.proposed, END)
        firsts = starts(picks.counts)
        for first, logits in pick_in_slabs(runner, picks):
            picked = runner.picked[first : first + len(logits)].tolist()
            inside = (firsts >= first) & (firsts < first + len(logits)) & (picks.counts > 1)
            for start, size in zip(firsts[inside].tolist(), picks.counts[inside].tolist()):
                own = slice(start - first, start - first + size)
                proposal = picks.proposed[start : start + size - 1].tolist()
                judged[start : start + self._standing(logits[own], proposal, picked[own])] = ANY
        count(runner, judged)
        return judged

    def _standing(self, logits: Tensor, proposal: list[int], picked: list[int]) -> int:
        """It is shown nothing from the first token that a grammar or `min_tokens` forbids."""
        allowed = logits[range(len(proposal)), proposal].isfinite().tolist()
        size = [*allowed, False].index(False)
        if not size:
            return 0
        with blaming(*self._who):
            answer = self._verifier.accept(logits[: size + 1], proposal[:size], picked[: size + 1])
            return legal_count(answer, size)


EXACT = Exact()


def pick_in_slabs(runner: Runner, picks: Picks) -> Iterator[tuple[int, Tensor]]:
    """`Runner.pick` outside its graph, with the edits between the logits and the pick.

    Yields each slab's first pick and its float32 logits. A slab holds whole members.
    """
    rows, rules = (torch.from_numpy(array).to(runner.picked.device) for array in (picks.rows, picks.rules))
    firsts = np.append(0, picks.counts.cumsum())[: -1 : max(1, FLOAT_ROWS // picks.counts.max())].tolist()
    for first, end in zip(firsts, [*firsts[1:], len(rows)]):
        logits = runner.logits(rows[first:end]).float()
        if picks.edits:
            picks.edits.apply(logits, first)
        pick(logits, rules[first:end], runner.picked[first:end], None, runner.masks)
        yield first, logits


def count(runner: Runner, proposed: Ints) -> None:
    own = slice(len(proposed))
    accept(runner.picked[own], torch.from_numpy(proposed).to(runner.picked.device), runner.emitted[own])
