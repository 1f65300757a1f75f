"""Suffix decoding (arXiv 2411.04975): propose what most often followed a request's latest tokens.

It runs on the engine's thread, so hash chains stand in for the paper's suffix trees: adding a token costs
two writes, and a search looks at a bounded number of positions. docs/drafters.md lists what that changes.
"""

from array import array
from collections import deque
from collections.abc import Sequence

import numpy as np

from nebulasd.scheduler.messages import MAX_DEPTH, Branch, Ints, Proposals, Ragged, add_branches

SHORT, LONG = 1, 3  # the lengths of suffix that are indexed
MAX_MATCH = 32
MAX_PLACES = 8  # a search looks at this many of a hash chain's latest positions
MIN_PROBABILITY = 0.05  # a proposal ends before the product of its confidences falls below this
DOUBT = 2.0  # smoothing: a match of m tokens counts DOUBT / m more continuations, all of which differ
HISTORY_TOKENS = 1 << 19  # of earlier outputs, at 28 bytes each
SPARE_TOKENS = 1024  # the most that one call indexes beyond one round's tokens for each request
ROUND_TOKENS = MAX_DEPTH + 1
END = -1  # before each text and between outputs

Continuation = Sequence[int]  # the tokens after a match


class Text:
    """Tokens, indexed by hash chains: each position links to the last one whose suffix has the same hash."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.tokens = array("i", [END] * MAX_MATCH)
        self.slots = 2 * capacity + 1
        self.latest = (array("i", [0]) * self.slots, array("i", [0]) * self.slots)  # LONG, then SHORT
        self.earlier = (array("i", [0]) * MAX_MATCH, array("i", [0]) * MAX_MATCH)  # 0 ends a chain

    def extend(self, new: list[int]) -> None:
        """Append tokens, and index each one's position under the LONG and the SHORT suffix before it."""
        latest_long, latest_short = self.latest
        earlier_long, earlier_short = self.earlier
        slots = self.slots
        a, b, c = self.tokens[-LONG:]
        for position, token in enumerate(new, MAX_MATCH + self.size):
            slot = hash((a, b, c)) % slots
            earlier_long.append(latest_long[slot])
            latest_long[slot] = position
            slot = hash((c,)) % slots
            earlier_short.append(latest_short[slot])
            latest_short[slot] = position
            a, b, c = b, c, token
        self.tokens.fromlist(new)
        self.size += len(new)


class SuffixLookup:
    """Searches a request's own text and, if `shared`, the outputs of requests that have ended.

    Those outputs are kept in two texts. When the newer text is full, the older is dropped.
    With `runners_up`, a less frequent next token becomes a leaf beside the most frequent one.
    """

    def __init__(
        self, shared: bool = True, history_tokens: int = HISTORY_TOKENS, runners_up: bool = False
    ) -> None:
        self._runners_up = runners_up
        self._capacity = history_tokens // 2 if shared else 0
        self._own: dict[int, Text] = {}
        self._history: list[Text] = []  # the newer first
        self._unread: deque[array[int]] = deque()  # outputs that are not yet in the history
        self._unread_tokens = 0

    def propose(self, ids: Ints, tokens: Sequence[Ints], depth: Ints) -> Proposals:
        spare = SPARE_TOKENS
        counts: list[int] = []
        proposed: list[int] = []
        confidence: list[float] = []
        leaves: list[list[Branch]] = []
        if self._unread:
            self._read_outputs(SPARE_TOKENS // 2 + 4 * len(ids))
        for id, sequence, most in zip(ids.tolist(), tokens, depth.tolist()):
            text = self._own.get(id)
            if text is None or len(sequence) > text.capacity:
                text = self._own[id] = Text(2 * len(sequence) + 256)
            new = sequence[text.size : text.size + ROUND_TOKENS + spare].tolist()
            text.extend(new)
            if len(new) > ROUND_TOKENS:
                spare -= len(new) - ROUND_TOKENS
            before = len(proposed)
            match, continuations = _search((text, *self._history), sequence, most)
            leaves.append([])
            if continuations:
                _follow(match, continuations, proposed, confidence, leaves[-1] if self._runners_up else None)
            counts.append(len(proposed) - before)
        runs = Ragged(np.array(counts, np.int32), np.array(proposed, np.int32))
        return add_branches(Proposals(runs, np.array(confidence, np.float32)), leaves)

    def finish(self, id: int, tokens: Ints, prompt_len: int) -> None:
        """Queue the request's output. Later proposals index it, so it costs little while there are none."""
        self._own.pop(id, None)
        if self._capacity and len(tokens) - prompt_len > SHORT:
            output = array("i", tokens[prompt_len:][-self._capacity :].tobytes())
            output.append(END)
            self._unread.append(output)
            self._unread_tokens += len(output)
            while self._unread_tokens > self._capacity + 1:
                self._unread_tokens -= len(self._unread.popleft())

    def _read_outputs(self, most: int) -> None:
        while self._unread and most:
            if not self._history or self._history[0].size == self._capacity:
                self._history = [Text(self._capacity), *self._history[:1]]
            text = self._history[0]
            output = self._unread[0]
            count = min(most, len(output), self._capacity - text.size)
            text.extend(output[:count].tolist())
            del output[:count]
            if not output:
                self._unread.popleft()
            self._unread_tokens -= count
            most -= count


def _search(texts: Sequence[Text], sequence: Ints, depth: int) -> tuple[int, list[Continuation]]:
    """Return the length of the longest match of the latest tokens, and what followed each occurrence."""
    recent = sequence[: -MAX_MATCH - 1 : -1].tolist()  # backwards
    keys = (hash(tuple(recent[LONG - 1 :: -1])), hash((recent[0],)))
    recent.append(None)  # ends every match
    continuations: list[Continuation] = []
    for index, best in ((0, LONG), (1, SHORT)):
        for text in texts:
            position = text.latest[index][keys[index] % text.slots]
            tokens = text.tokens
            left = MAX_PLACES
            while position and left:
                match = 0
                while tokens[position - 1 - match] == recent[match]:
                    match += 1
                if match >= best and tokens[position] != END:
                    if match > best:
                        best = match
                        continuations = []
                    continuations.append(tokens[position : position + depth])
                position = text.earlier[index][position]
                left -= 1
        if continuations:
            break
    return best, continuations


def _follow(
    match: int,
    continuations: list[Continuation],
    proposed: list[int],
    confidence: list[float],
    leaves: list[Branch] | None,
) -> None:
    """Extend `proposed` with the most frequent next token, step by step, and `confidence` with its share.

      share = continuations that agree / (continuations + DOUBT / tokens matched so far)

    A tie goes to the continuation that was found first. The other tokens go to `leaves`, if it is given.
    """
    probability = 1.0
    step = 0
    while True:
        lead = continuations[0]
        total = votes = len(continuations)
        if total > 1 and continuations.count(lead) < total:
            continuations = [each for each in continuations if len(each) > step and each[step] != END]
            if not continuations:
                return
            nexts = [each[step] for each in continuations]
            token = max(nexts, key=nexts.count)
            continuations = [each for each in continuations if each[step] == token]
            total = len(nexts)
            votes = len(continuations)
            if leaves is not None and votes < total:
                for other in dict.fromkeys(nexts):
                    share = nexts.count(other) / (total + DOUBT / (match + step))
                    if other != token and probability * share >= MIN_PROBABILITY:
                        leaves.append(Branch(step - 1, other, share))
        elif step == len(lead) or (token := lead[step]) == END:
            return
        share = votes / (total + DOUBT / (match + step))
        probability *= share
        if probability < MIN_PROBABILITY:
            return
        proposed.append(token)
        confidence.append(share)
        step += 1
