"""A rule that gives up exactness for speed: nebulasd generate --verifier examples.verifier:Lenient "..." """

import math

from torch import Tensor


class Lenient:
    """Also accepts a draft token that the target finds at least a third as likely as its own sample."""

    margin = math.log(3)

    def accept(self, logits: Tensor, proposal: list[int], picked: list[int]) -> int:
        """Return how many draft tokens to accept.

        `logits[i]` and `picked[i]` are the target's logits and its sample after i draft tokens.
        """
        for i, token in enumerate(proposal):
            if logits[i, token] < logits[i, picked[i]] - self.margin:
                return i
        return len(proposal)
