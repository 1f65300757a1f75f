"""A rule that gives up exactness for speed: nebulasd generate --verifier examples.verifier:Lenient "..." """

import math

from torch import Tensor


class Lenient:
    """A proposed token also stands if the target finds it at least a third as likely as its own pick."""

    margin = math.log(3)

    def accept(self, logits: Tensor, proposal: list[int], picked: list[int]) -> int:
        """Row i of `logits`, and `picked[i]`, are the target's after i tokens of the proposal."""
        for i, token in enumerate(proposal):
            if logits[i, token] < logits[i, picked[i]] - self.margin:
                return i
        return len(proposal)
