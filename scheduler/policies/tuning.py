"""The depth tuner's constants that were chosen and not derived, each with its reason.

Other modules keep the constants of their own part: confidence.py (calibration), budget.py (thresholds for
stopping a draft), ../learning.py (stage times), ../proposing/looking_up.py (a lookup's time) and
../settings.py (the greatest depths).
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # The acceptance rate of draft tokens.
    prior_rate: float = 0.75  # assumed at the start, since a draft that the user chose is probably good
    prior_tokens: int = 4  # the prior's weight in tokens, which one round outweighs
    acceptance_memory: float = 0.997  # decay per token, so the last 300 or so count: several answers
    easy_rate: float = 0.9  # on text that a draft finds easy; if drafting loses even then, nothing is probed
    runner_up_rate: float = 0.15  # the acceptance probability of a good branch
    rival_rate: float = 0.6  # at a fixed depth, a lookup hit must beat a free draft with this rate

    # When to choose again.
    acceptance_drift: float = 0.05  # a smaller change seldom moves the best depth
    steady_share: float = 7 / 8  # choose again at once if fewer than this share of requests remain
    retune_rounds: int = 4  # a shorter stretch would show little that is new
    retune_s: float = 0.1  # `auto` weighs many points, so it waits at least this long

    # When to change.
    margin: float = 1.04  # drafting, or a second batch, must win by this factor, since times are noisy
    stay_margin: float = 1.02  # the same to keep drafting, and to draft ahead; ties then do not flip
    caution: float = 0.5  # to begin, drafting must win at a rate this many standard errors lower
    far_tokens: int = 256  # the most output expected of a request, as a high max_tokens is seldom reached

    # Probes: one request keeps drafting while the others decode plainly.
    probe_depth: int = 2  # the second token costs little more, and doubles the evidence
    probe_share: float = 0.005  # the share of time spent on probes, too small to notice
    probe_memory: int = 64  # tokens of older evidence that are kept, so that probes can overturn it

    # The wait between a batch's inputs and its start.
    handoff_gain: float = 0.1  # the weight of each new observation in the moving average
    handoff_margin_s: float = 1e-3  # observations are clipped to 2 * mean + this, since stalls are rare


TUNING = Tuning()
