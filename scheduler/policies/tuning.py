"""The numbers behind `--depth auto` that were chosen and not derived, each with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # The acceptance rate of draft tokens.
    prior_rate: float = 0.75  # assumed before any is seen, since a draft that was named is probably good
    prior_tokens: int = 4  # its weight, which one round outweighs
    acceptance_memory: float = 0.997  # for each token, so that about 300 count: several answers' worth
    easy_rate: float = 0.9  # on text that a draft finds easy; if drafting loses even then, nothing is probed
    rival_rate: float = 0.6  # at a fixed depth, a hit must beat a draft of this acceptance that takes no time

    # When to choose again.
    acceptance_drift: float = 0.05  # a smaller change seldom moves the best depth
    steady_share: float = 7 / 8  # of the requests; while so many are left, the same point serves
    retune_rounds: int = 4  # a shorter stretch would show little that is new
    retune_s: float = 0.1  # `auto` weighs many points, so it waits at least this long

    # When to change.
    margin: float = 1.04  # by which drafting, or a second batch, must be predicted to win, as times are noisy
    stay_margin: float = 1.02  # for drafting that has begun, so that a tie does not flip back and forth
    caution: float = 0.5  # standard errors of the acceptance, by which drafting must win before it begins
    far_tokens: int = 256  # a limit further off than this is seldom reached

    # Probes: one request keeps drafting while the others decode plainly.
    probe_depth: int = 2  # the second token costs little more, and doubles the evidence
    probe_share: float = 0.005  # of the time, which nobody misses
    probe_memory: int = 64  # tokens of older evidence that are kept, so that probes can overturn it

    # The wait between a batch's inputs and its start.
    handoff_gain: float = 0.1  # of each new observation
    handoff_margin_s: float = 1e-3  # an observation counts up to twice the mean and this, as stalls are rare


TUNING = Tuning()
