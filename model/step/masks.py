"""Structured output for a batch: the token bitmasks of its grammars, and what is reported about them.

The masks are built on the host while the forward runs. Bit i of a mask is set if token i is allowed.
"""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nebulasd.model.step.grammar import MAX_DEBT_S, TOKEN_S, Matcher
from nebulasd.model.step.limits import Int32s
from nebulasd.model.step.slots import Slot
from nebulasd.ragged import Ints, starts
from nebulasd.scheduler.messages import NO_INTS, Ragged, Run, Verified

TOO_SLOW = f"it takes more than {TOKEN_S * 1e3:g} ms a token"

REPEATS = "the model repeated an item under uniqueItems, or a key under minProperties"


def matchers_of(run: Run, slots: Sequence[Slot]) -> dict[int, Matcher]:
    """The matcher of each sequence with a grammar, advanced to the first position that it samples."""
    guided = run.guided
    matchers: dict[int, Matcher] = {}
    if not len(guided.sequences):
        return matchers
    updates = guided.grammars.texts(), guided.known.tolist(), guided.tokens.split()
    for sequence, grammar, known, tokens in zip(guided.sequences.tolist(), *updates):
        slot = slots[sequence]
        if grammar:
            slot.matcher = Matcher(grammar)
        assert slot.matcher
        slot.matcher.follow(known, tokens.tolist())
        matchers[sequence] = slot.matcher
    return matchers


class MaskBuilder:
    def __init__(self) -> None:
        self._serial = False  # set after a slow batch, to time each matcher and find the slow one

    def masks(self, matchers: Sequence[Matcher], proposals: Sequence[list[int]]) -> Int32s:
        """Return the masks of all matchers, end to end: one for the next token, and one after each draft
        token.

        A proposal must not contain an EOS. A row after an illegal draft token, or of a grammar that has
        failed, allows nothing.
        """
        counts = np.array([len(proposal) + 1 for proposal in proposals])
        masks = np.zeros((counts.sum(), -(-matchers[0].vocabulary.size // 32)), np.int32)
        work = [each for each in zip(matchers, starts(counts).tolist(), proposals) if each[0].ready]
        if self._serial or len(work) < 2:
            for matcher, first, proposal in work:
                matcher.fill(masks[first : first + len(proposal) + 1], proposal)
            self._serial = any(matcher.debt_s for matcher in matchers)
        else:
            began = time.perf_counter()
            self._fill_in_parallel(masks, work)
            self._serial = time.perf_counter() - began > TOKEN_S * counts.max()
        for matcher, first, proposal in work:
            # Retry a broken matcher alone. Another one may have broken their shared lexer, or the error may
            # come after a draft token that will be rejected.
            if matcher.parser is None or matcher.drop_if_broken():
                rows = masks[first : first + len(proposal) + 1]
                rows[:] = 0
                matcher.extend([])  # rebuilds the parser
                matcher.fill(rows, proposal)
        return masks

    def _fill_in_parallel(self, masks: Int32s, work: list[tuple[Matcher, int, list[int]]]) -> None:
        from llguidance import numpy as batched

        if plain := [(matcher.parser, first) for matcher, first, proposal in work if not proposal]:
            batched.fill_next_token_bitmask_par(self._executor, plain, masks)
        if speculating := [
            (matcher.parser, first, proposal) for matcher, first, proposal in work if proposal
        ]:
            batched.fill_next_token_bitmask_par_with_draft_tokens(self._executor, speculating, masks)

    @cached_property
    def _executor(self) -> Any:
        from llguidance import LLExecutor

        return LLExecutor()

    def to_verify(self, run: Run, matchers: dict[int, Matcher]) -> tuple[Ints, Int32s]:
        """Return the logits rows of a target's batch that have a mask, and their masks."""
        paths = {sequence: run.layout.leaf_paths(sequence) for sequence in matchers}
        for matcher in matchers.values():
            matcher.may_stop.clear()
        # A matcher can walk only one path at a time, so a tree's paths take turns.
        turns = [
            self._along(
                run, {sequence: each[turn] for sequence, each in paths.items() if turn < len(each)}, matchers
            )
            for turn in range(max(map(len, paths.values())))
        ]
        if len(turns) == 1:
            return turns[0]
        rows, firsts = np.unique(np.concatenate([rows for rows, _ in turns]), return_index=True)
        return rows, np.concatenate([masks for _, masks in turns])[firsts]

    def _along(
        self, run: Run, paths: dict[int, list[int]], matchers: dict[int, Matcher]
    ) -> tuple[Ints, Int32s]:
        """Return the logits rows and the masks along one path of each of some sequences."""
        layout = run.layout
        proposals = [
            matchers[i].before_end(layout.draft_tokens[path[1:]].tolist()) for i, path in paths.items()
        ]
        masks = self.masks([matchers[sequence] for sequence in paths], proposals)
        banned = run.extras.banned.split()
        rows: list[int] = []
        for (sequence, path), proposal in zip(paths.items(), proposals):
            path_masks = masks[len(rows) : len(rows) + len(proposal) + 1]
            rows += path[: len(proposal) + 1]
            if matchers[sequence].stop_ids:
                _allow_stops(path_masks, matchers[sequence], proposal)
            if len(run.extras.banned.values):  # the first rows may sample before `min_tokens` is reached
                too_early = run.sampling["min_len"][sequence] - (layout.anchors[sequence] + 1)
                _ban(path_masks[: max(too_early, 0)], banned[sequence])
        return np.array(rows), masks


def _allow_stops(masks: Int32s, matcher: Matcher, proposal: list[int]) -> None:
    """Allow a request's stop ids in each row that allows EOS, once `min_tokens` is reached."""
    bits = masks.view(np.uint32)
    end = matcher.vocabulary.ends[0]
    may_stop = (bits[:, end // 32] >> end % 32 & 1).astype(bool)
    may_stop[: max(matcher.min_tokens - len(matcher.output), 0)] = False
    matcher.may_stop.update(tuple(proposal[:length]) for length in np.flatnonzero(may_stop))
    for id in matcher.stop_ids:
        bits[may_stop, id // 32] |= np.uint32(1 << id % 32)
    if length := matcher.length_to_stop(proposal):
        # Allow every token after a stop id. Those samples are dropped, but an empty mask would be a fault.
        masks[length:] = -1


def _ban(masks: Int32s, ids: Ints) -> None:
    """Enforce `min_tokens` by clearing `ids` from each mask, unless the mask would then allow nothing."""
    without_ids = masks.copy()
    for id in ids.tolist():
        without_ids.view(np.uint32)[:, id // 32] &= ~np.uint32(1 << id % 32)
    allows_any = without_ids.any(axis=1)
    masks[allows_any] = without_ids[allows_any]


def report(run: Run, matchers: dict[int, Matcher], verified: Verified) -> Verified:
    """Add to `verified` each grammar's next forced tokens, where a stop id ends it, and any fault."""
    counts, values = verified.tokens
    firsts = starts(counts.clip(min=0))
    forced, faults = [], []
    stop_after = np.zeros_like(counts)
    for (sequence, matcher), max_forced in zip(matchers.items(), run.guided.forced.tolist()):
        new = values[firsts[sequence] : firsts[sequence] + max(counts[sequence], 0)].tolist()
        if length := matcher.length_to_stop(new):
            stop_after[sequence] = length
            new = [*new[: length - 1], matcher.vocabulary.ends[0]]  # to the grammar, a stop id is an EOS
        has_ended = matcher.before_end(new) != new
        repeats = has_ended and matcher.repeats(new)
        if max_forced and new:
            matcher.extend(new)
        forced.append(matcher.forced(max_forced if new else 0))
        if repeats:
            faults.append(REPEATS)
        elif not new and matcher.parser is None:
            faults.append(matcher.fault)
        elif matcher.debt_s > MAX_DEBT_S:
            faults.append(TOO_SLOW)
        else:
            faults.append("")
    return verified._replace(
        forced=Ragged.of(forced),
        faults=Ragged.of_texts(faults) if any(faults) else Ragged(),
        stop_after=stop_after if stop_after.any() else NO_INTS,
    )
