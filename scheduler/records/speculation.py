"""Acceptance statistics of a request, a run or an engine. Every report takes its definitions from here."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from itertools import zip_longest
from typing import Any

from nebulasd.scheduler import trees
from nebulasd.scheduler.messages import SOURCES

# One round's result: tokens drafted, tokens accepted, `Update.sources` and `Update.parents`.
Verdict = tuple[int, int, bytes, tuple[int, ...]]


@dataclass
class Speculation:
    rounds: int = 0  # target steps of one request after its first token, at any depth
    drafted: int = 0  # proposed tokens that were verified, whoever proposed them
    accepted: int = 0
    _: KW_ONLY
    tokens_per_round: float = 0.0  # output tokens after the first, over `rounds`; 0 if there were none
    drafted_at: list[int] = field(default_factory=list)  # the proposals that reached each depth
    accepted_at: list[int] = field(default_factory=list)
    drafted_from: dict[str, int] = field(default_factory=dict)  # by source
    accepted_from: dict[str, int] = field(default_factory=dict)

    def count(self, verdicts: Counter[Verdict]) -> None:
        """Add the counted verdicts to the totals, and clear the counter."""
        for (drafted, accepted, sources, parents), times in verdicts.items():
            self.drafted += drafted * times
            self.accepted += accepted * times
            depth = max(trees.depths(parents[:drafted]), default=0) if parents else drafted
            for by_position, reached in (self.drafted_at, depth), (self.accepted_at, accepted):
                by_position += [0] * (depth - len(by_position))
                for position in range(reached):
                    by_position[position] += times
            for position, source in enumerate(source_names(sources, drafted)):
                times_accepted = times if position < accepted else 0
                self.drafted_from[source] = self.drafted_from.get(source, 0) + times
                self.accepted_from[source] = self.accepted_from.get(source, 0) + times_accepted
        verdicts.clear()


def source_names(sources: bytes, count: int) -> list[str]:
    return [SOURCES[source] for source in sources[:count].ljust(count, b"\0")]


def total(parts: Iterable[Speculation]) -> Speculation:
    whole = Speculation()
    tokens = 0
    for part in parts:
        whole.rounds += part.rounds
        whole.drafted += part.drafted
        whole.accepted += part.accepted
        tokens += round(part.tokens_per_round * part.rounds)
        whole.drafted_at = [*map(sum, zip_longest(whole.drafted_at, part.drafted_at, fillvalue=0))]
        whole.accepted_at = [*map(sum, zip_longest(whole.accepted_at, part.accepted_at, fillvalue=0))]
        for source, drafted in part.drafted_from.items():
            whole.drafted_from[source] = whole.drafted_from.get(source, 0) + drafted
            whole.accepted_from[source] = whole.accepted_from.get(source, 0) + part.accepted_from[source]
    whole.tokens_per_round = tokens / max(whole.rounds, 1)
    return whole


def figures(counts: Speculation) -> dict[str, Any]:
    """Return the acceptance rates and mean lengths that reports show.

    As in vLLM, a position's rate is over all rounds that had a proposal, however short that proposal was.
    """
    proposals = sum(counts.drafted_at[:1])
    reached = [accepted for accepted, drafted in zip(counts.accepted_at, counts.drafted_at) if drafted]
    sources = [source for source in SOURCES if source in counts.drafted_from]
    return dict(
        tokens_per_round=counts.tokens_per_round or None,
        tokens_per_proposal=1 + counts.accepted / proposals if proposals else None,
        acceptance=counts.accepted / counts.drafted if counts.drafted else None,
        acceptance_by_position=[accepted / proposals for accepted in reached],
        acceptance_by_source={
            name: counts.accepted_from[name] / counts.drafted_from[name] for name in sources
        },
    )
