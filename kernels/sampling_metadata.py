"""Sampling metadata: what the host tells `sample` about each row, and `accept` about each draft token."""

import math

import numpy as np
from numpy.typing import NDArray

from nebulasd.kernels.noise import noise_keys
from nebulasd.ragged import Ints

# How to sample one row. All zeros is greedy. `key` seeds the noise, `scale` is 1 / temperature, and `reach`
# is how far below the top logit min-p allows a token to be.
METADATA = np.dtype(
    [
        ("key", "u8"),
        ("mode", "i4"),
        ("top_k", "i4"),
        ("scale", "f4"),
        ("reach", "f4"),
        ("top_p", "f4"),
        ("mask", "i4"),  # the row of the grammar masks, counting from 1; 0 for none
    ]
)
MASK_COLUMN = 7
METADATA_WIDTH = METADATA.itemsize // 4
GREEDY, SAMPLED, FILTERED = 0, 1, 2
MIN_TEMPERATURE = 1e-6
HOPELESS = 32.0  # noise spans less than this, so a token this far below the top never wins

# Beside token ids, the `proposed` argument of `accept` holds these markers.
END = -2  # matches no sample: an anchor, or a draft token that is to be rejected
ANY = -3  # matches every sampled token, for synthetic acceptance


def make_metadata(sampling: NDArray[np.void], positions: Ints) -> NDArray[np.int32]:
    """Build int32 [rows, METADATA_WIDTH] from records with seed, temperature, top_k, top_p and min_p."""
    metadata = np.zeros(len(sampling), METADATA)
    sampled = sampling["temperature"] > 0
    if sampled.any():
        temperature = np.clip(sampling["temperature"], MIN_TEMPERATURE, 1 / MIN_TEMPERATURE)
        filtered = (sampling["top_k"] > 0) | (sampling["top_p"] < 1) | (sampling["min_p"] > 0)
        metadata["key"] = noise_keys(sampling["seed"], positions)
        metadata["mode"] = sampled * np.where(filtered, FILTERED, SAMPLED)
        metadata["top_k"], metadata["top_p"] = sampling["top_k"], sampling["top_p"]
        metadata["scale"] = 1 / temperature
        metadata["reach"] = -temperature * np.log(np.maximum(sampling["min_p"], math.exp(-HOPELESS)))
    return metadata.view(np.int32).reshape(-1, METADATA_WIDTH)
