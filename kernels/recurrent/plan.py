"""What the recurrent kernels are told about a batch, and where one layer's state lies.

A request's state never includes a token that may still be rejected. Such tokens leave *records* instead:
their inputs to the layer, which are small. The next forward first *replays* the records of the accepted ones,
and then runs its new tokens. Both are *steps* of the same arithmetic, so the bits equal plain decoding's.

    steps    | replayed records | new tokens                    |
             | folded into the state             | new records  |
"""

from typing import NamedTuple

from torch import Tensor

HISTORY = 3  # earlier inputs that the convolution reads; its width is one more

# A plan is int32 [sequences, PLAN_WIDTH], with these columns. A row of zeros is padding.
SLOT = 0  # the request slot that has the state
HAS_STATE = 1  # 0 at the start of a text, where the state is zero whatever the slot holds
FIRST_TOKEN = 2  # the sequence's first row in the batch
FIRST_STEP = 3  # its first row in `steps`
REPLAYED = 4
STEPS = 5  # replayed records and new tokens
FOLDED = 6  # the steps after which the slot's state is saved
SNAPSHOT_STEPS = 8  # for each snapshot, the steps after which it is taken, or 0 for none
SNAPSHOT_SLOTS = 12  # and the slot that gets it
MAX_SNAPSHOTS = 4
PLAN_WIDTH = 16


class LayerState(NamedTuple):
    """One layer's views of all slots, in float32, and the buffers that all layers share.

    A token's inputs are its q, k and v before the convolution, and then each value head's b and a.
    """

    matrices: Tensor  # [slots, value heads, key dim, value dim]
    inputs: Tensor  # [slots, HISTORY + records, input width]: the state's last inputs, then the records
    plan: Tensor
    steps: Tensor  # [steps, input width]: what `convolve` leaves for `delta_rule`
