"""A draft model's round for a batch with grammars, in which the host sees each pick.

The draft picks under the masks that the target will have. Tokens that a grammar forces join the proposal
with no forward of their own: they are fed with the pick before them.
"""

import numpy as np

from nebulasd.kernels.ragged import Ints, ranges, starts
from nebulasd.kernels.rules import make_rules
from nebulasd.model.step.masks import Matchers
from nebulasd.model.step.runner import Runner
from nebulasd.scheduler.messages import Ragged, Run


class GuidedRound:
    def __init__(self, runner: Runner, matchers: Matchers, run: Run) -> None:
        self._runner, self._matchers, self._run = runner, matchers, run
        self._guided = matchers.of(run)
        self._ends = run.held + run.tokens.counts
        self._going = run.depth > 0
        self.tokens = np.zeros((len(run.held), run.depth.max()), np.int32)
        self.confidence = np.ones(self.tokens.shape, np.float32)
        self.counts = np.zeros_like(run.depth)
        self.fed = np.zeros_like(run.depth)  # of the proposed tokens

    def draft(self) -> None:
        members, intake = np.arange(len(self._ends)), self._run.tokens
        self._runner.begin(self._run)
        self._force(taken=len(intake.values))
        while len(members):
            last_rows = self._forward(members, intake)
            if (going := self._going[members]).any():
                self._pick(members[going], last_rows[going])
            self._force(taken=len(members))
            members = np.flatnonzero(self._going)
            intake = Ragged(np.zeros(len(members), np.int32))
        self._runner.staging.wait()

    def _force(self, taken: int) -> None:
        """Add forced tokens, as far as the next forward has room beside `taken`, and see who goes on."""
        room = len(self._runner.hidden) - taken
        for member, matcher in self._guided.items():
            if self._going[member]:
                count = self.counts[member]
                if forced := matcher.forced(min(self._run.depth[member] - count, room)):
                    self.tokens[member, count : count + len(forced)] = forced
                    self.counts[member] += len(forced)
                    room -= len(forced)
                    matcher.extend(forced)
                # The target's own token will be the end.
                self._going[member] = matcher.ready and not matcher.parser.is_stopped()
        likely = self.confidence.prod(axis=1) >= self._run.min_confidence
        self._going &= likely & (self.counts < self._run.depth)

    def _forward(self, members: Ints, intake: Ragged) -> Ints:
        """Feed the intake, then what those that go on have proposed since. Returns each one's last row."""
        fed = self.fed[members]
        fresh = (self.counts[members] - fed) * self._going[members]
        sizes = intake.counts + fresh
        tokens = np.empty(sizes.sum(), np.int32)
        tokens[ranges(starts(sizes), intake.counts)] = intake.values
        tokens[ranges(starts(sizes) + intake.counts, fresh)] = self.tokens[
            members.repeat(fresh), ranges(fed, fresh)
        ]
        self._runner.forward(members, self._ends[members] + fed - intake.counts, sizes, tokens)
        self.fed[members] += fresh
        return sizes.cumsum() - 1

    def _pick(self, members: Ints, rows: Ints) -> None:
        runner, places = self._runner, self.counts[members]
        rules = make_rules(self._run.sampling[members], self._ends[members] + places)
        guided = {i: self._guided[m] for i, m in enumerate(members.tolist()) if m in self._guided}
        if guided:
            masks = self._matchers.masks([*guided.values()], [[]] * len(guided))
            sound = masks.any(axis=1)  # a grammar that has failed is for the target to report
            runner.mask(rules, np.array([*guided])[sound], masks[sound])
        runner.pick(rows, rules)
        picked, shares = runner.receive(len(members))
        runner.staging.wait()
        self.tokens[members, places] = picked
        self.confidence[members, places] = shares
        self.counts[members] += 1
        self._going[members] = picked >= 0
        for i, matcher in guided.items():
            if picked[i] >= 0:
                matcher.extend([int(picked[i])])
