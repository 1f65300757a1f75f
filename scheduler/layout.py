"""Where each token and each logits row of a batch lies. It needs NumPy alone, so the simulator shares it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebulasd.ragged import owners, ranges, slots_of, starts

Ints = NDArray[Any]  # of 32 or 64 bits

ROOT = -1  # the parent of a sequence's first logits row


@dataclass(frozen=True, kw_only=True)
class BatchLayout:
    """The layout of one forward over a ragged batch. Each array is derived once, when it is first read.

    A sequence has `num_computed` positions in the KV cache, and the forward runs `counts` more tokens. The
    last `num_logits` of them need logits: the *anchor*, which is the last committed token, and the draft
    tokens after it. A prefill chunk that stops short of the anchor needs none.

        position   0 1 2 3 | 4  5  6  7
        token      computed | A  d1 d2 d3      A is the anchor, and d1 to d3 are draft tokens
        logits row          | 0  1  2  3       row i samples the token after it, at position 5 + i
    """

    sequences: Ints  # the index of each in its batch
    num_computed: Ints
    counts: Ints
    num_logits: Ints
    tokens: Ints  # `counts` of them for each sequence
    block_tables: Ints  # of all sequences, end to end
    table_starts: Ints  # where each sequence's block table begins
    sampling: NDArray[np.void]  # each sequence's sampling parameters
    draft_parents: Sequence[int] | Ints = ()  # the parent of each draft token, as in `Run.parents`

    def select(
        self, sequences: Ints, *, num_computed: Ints, counts: Ints, num_logits: Ints, tokens: Ints
    ) -> "BatchLayout":
        """The layout of another forward over some of these sequences, such as a draft's next step."""
        return BatchLayout(
            sequences=sequences,
            num_computed=num_computed,
            counts=counts,
            num_logits=num_logits,
            tokens=tokens,
            block_tables=self.block_tables,
            table_starts=self.table_starts[sequences],
            sampling=self.sampling[sequences],
        )

    @property
    def has_trees(self) -> bool:
        return len(self.draft_parents) > 0

    # For each sequence.

    @cached_property
    def lengths(self) -> Ints:
        """The positions that are in the KV cache after the forward."""
        return self.num_computed + self.counts

    @cached_property
    def anchors(self) -> Ints:
        """The position of the anchor. For a chunk, it is the position of the token after the chunk."""
        return self.lengths - self.num_logits

    @cached_property
    def token_starts(self) -> Ints:
        return starts(self.counts)

    @cached_property
    def logits_starts(self) -> Ints:
        return starts(self.num_logits)

    # For each token.

    @cached_property
    def cache_indices(self) -> Ints:
        """The token's index in its sequence's KV cache."""
        return ranges(self.num_computed, self.counts)

    @cached_property
    def positions(self) -> Ints:
        """The token's position, which RoPE encodes. It is the cache index, or less on a branch."""
        if not self.has_trees:
            return self.cache_indices
        positions = self.cache_indices.copy()
        positions[self.logits_tokens] = self.sample_positions - 1
        return positions

    @cached_property
    def slots(self) -> Ints:
        """The slot of the KV pool that gets the token's keys and values."""
        return slots_of(self.block_tables, self.table_starts.repeat(self.counts), self.cache_indices)

    # For each logits row.

    @cached_property
    def logits_sequences(self) -> Ints:
        return owners(self.num_logits)

    @cached_property
    def logits_tokens(self) -> Ints:
        """The index in `tokens` of the token whose hidden state gives the row's logits."""
        return ranges(self.token_starts + self.counts - self.num_logits, self.num_logits)

    @cached_property
    def sample_positions(self) -> Ints:
        """The position of the token that is sampled from the row."""
        if not self.has_trees:
            return ranges(self.anchors + 1, self.num_logits)
        return self.anchors[self.logits_sequences] + [len(path) for path in self.paths]

    @cached_property
    def parents(self) -> Ints:
        """The row whose sample must equal this row's draft token, or ROOT for an anchor's row."""
        rows = np.arange(len(self.logits_sequences))
        roots = self.logits_starts[self.logits_sequences]
        parents = np.where(rows == roots, ROOT, rows - 1)
        if self.has_trees:
            parents[rows != roots] = roots[rows != roots] + 1 + self.draft_parents
        return parents

    @cached_property
    def paths(self) -> list[list[int]]:
        """The rows from the sequence's anchor down to this row."""
        paths: list[list[int]] = []
        for row, parent in enumerate(self.parents.tolist()):
            paths.append([row] if parent == ROOT else [*paths[parent], row])
        return paths

    @cached_property
    def draft_tokens(self) -> Ints:
        """The token that was run for the row: a draft token, or in a root row the anchor."""
        return self.tokens[self.logits_tokens]

    def branches(self) -> NDArray[np.int32]:
        """Return int32 [tokens, 4], for attention. A row is zero for a token that may see all before it.

        For any other token it has the cache index of the sequence's first draft token; a 64-bit mask, in two
        halves, of the draft tokens that are on its path; and its cache index less its position.
        """
        branches = np.zeros((len(self.tokens), 4), np.int32)
        branches[:, 3] = self.cache_indices - self.positions
        for row in branches[self.logits_tokens, 3].nonzero()[0].tolist():
            root, *path = self.paths[row]
            mask = np.array([sum(1 << node - root - 1 for node in path)], np.uint64).view(np.int32)
            branches[self.logits_tokens[row], :3] = self.anchors[self.logits_sequences[row]] + 1, *mask
        return branches

    def longest_paths(self) -> Ints:
        """For each sequence, the rows of its longest path, which are the most tokens that it can gain."""
        longest = np.zeros_like(self.num_logits)
        np.maximum.at(longest, self.logits_sequences, [len(path) for path in self.paths])
        return longest

    def leaf_paths(self, sequence: int) -> list[list[int]]:
        """The paths to one sequence's rows that have no child. A chain has one."""
        rows = range(self.logits_starts[sequence], self.logits_starts[sequence] + self.num_logits[sequence])
        inner = set(self.parents[rows.start : rows.stop].tolist())
        return [self.paths[row] for row in rows if row not in inner]

    def proposal(self, sequence: int) -> Ints:
        """One sequence's draft tokens."""
        first = self.logits_starts[sequence]
        return self.draft_tokens[first + 1 : first + self.num_logits[sequence]]
