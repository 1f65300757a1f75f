"""The rules that decide which draft tokens are accepted.

Each rule leaves the target's samples in `Runner.sampled`, and the numbers of new tokens in `Runner.emitted`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.accept import accept
from nebulasd.kernels.noise import noise_keys
from nebulasd.kernels.sampling import sample
from nebulasd.kernels.sampling_metadata import ANY, END
from nebulasd.model.step.limits import FLOAT_ROWS, Int32s
from nebulasd.model.step.penalties import Edits
from nebulasd.model.step.runner import Runner
from nebulasd.ragged import Ints
from nebulasd.scheduler.layout import BatchLayout
from nebulasd.scheduler.plugins import blaming, legal_count, load_class


class LogitsRows(NamedTuple):
    """What a rule needs to know of a batch's logits rows."""

    layout: BatchLayout
    metadata: Int32s  # for sampling
    proposed: Ints  # each row's draft token, which its parent's sample is compared with; END for an anchor
    to_parent: Ints  # how many rows before it its parent is
    edits: Edits | None


class Exact:
    """The default rule: a draft token is accepted if the target samples the same token."""

    def judge(self, runner: Runner, rows: LogitsRows) -> None:
        """Queue sampling and acceptance. In `proposed`, ANY is accepted whatever the target samples."""
        if rows.edits:
            for _ in sample_in_chunks(runner, rows):
                pass
            count_accepted(runner, rows.proposed, rows.to_parent)
        else:
            runner.sample(rows.layout.logits_tokens, rows.metadata, rows.proposed, rows.to_parent)


class Synthetic(Exact):
    """For benchmarks: all the work is done, but each draft token is accepted with a fixed probability."""

    def __init__(self, probability: float) -> None:
        self._probability = probability

    def judge(self, runner: Runner, rows: LogitsRows) -> None:
        seeds = rows.layout.sampling["seed"].repeat(rows.layout.num_logits)
        # Uniform in [0, 1), from a key's top 53 bits. Inverted seeds keep it apart from the sampling noise.
        draws = (noise_keys(~seeds, rows.layout.sample_positions - 1) >> np.uint64(11)) * 2.0**-53
        is_accepted = (draws < self._probability) & (rows.proposed != END)
        super().judge(runner, rows._replace(proposed=np.where(is_accepted, ANY, END).astype(np.int32)))


class Plugged(Exact):
    """A user's class says how many tokens of each proposal are accepted. The bonus token follows them."""

    def __init__(self, name: str) -> None:
        self._who = "verifier", name
        kind = load_class(*self._who, ["accept"])
        with blaming(*self._who):
            self._verifier = kind()

    def judge(self, runner: Runner, rows: LogitsRows) -> None:
        starts, sizes = rows.layout.logits_starts, rows.layout.num_logits
        if sizes.max() == 1:
            return super().judge(runner, rows)
        judged = np.full_like(rows.proposed, END)
        for first, logits in sample_in_chunks(runner, rows):
            sampled = runner.sampled[first : first + len(logits)].tolist()
            inside = (starts >= first) & (starts < first + len(logits)) & (sizes > 1)
            for sequence in np.flatnonzero(inside).tolist():
                start = starts[sequence]
                in_chunk = slice(start - first, start - first + sizes[sequence])
                proposal = rows.layout.proposal(sequence).tolist()
                num_accepted = self._num_accepted(logits[in_chunk], proposal, sampled[in_chunk])
                judged[start + 1 : start + 1 + num_accepted] = ANY
        count_accepted(runner, judged, rows.to_parent)

    def _num_accepted(self, logits: Tensor, proposal: list[int], sampled: list[int]) -> int:
        """Ask the user's class, showing it the proposal only up to the first token that is forbidden by a
        grammar or by `min_tokens`.
        """
        allowed = logits[range(len(proposal)), proposal].isfinite().tolist()
        size = [*allowed, False].index(False)
        if not size:
            return 0
        with blaming(*self._who):
            answer = self._verifier.accept(logits[: size + 1], proposal[:size], sampled[: size + 1])
            return legal_count(answer, size)


EXACT = Exact()


def sample_in_chunks(runner: Runner, rows: LogitsRows) -> Iterator[tuple[int, Tensor]]:
    """Do the sampling of `Runner.sample` outside its graph, so that penalties and bias can edit the logits.

    Yields each chunk's first logits row and its float32 logits. A chunk holds whole sequences.
    """
    layout, device = rows.layout, runner.sampled.device
    tokens = torch.from_numpy(layout.logits_tokens).to(device)
    metadata = torch.from_numpy(rows.metadata).to(device)
    sequences_per_chunk = max(1, FLOAT_ROWS // layout.num_logits.max())
    firsts = layout.logits_starts[layout.num_logits > 0][::sequences_per_chunk].tolist()
    for first, end in zip(firsts, [*firsts[1:], len(tokens)]):
        logits = runner.logits(tokens[first:end]).float()
        if rows.edits:
            rows.edits.apply(logits, first)
        sample(logits, metadata[first:end], runner.sampled[first:end], None, runner.masks)
        yield first, logits


def count_accepted(runner: Runner, proposed: Ints, to_parent: Ints) -> None:
    rows = slice(len(proposed))
    tokens, distances = (torch.from_numpy(each).to(runner.sampled.device) for each in (proposed, to_parent))
    accept(runner.sampled[rows], tokens, distances, runner.emitted[rows], runner.last[rows])
