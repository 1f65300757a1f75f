"""From a head's name to its weights beside the target's."""

import torch

from nebulasd.model.drafters.heads.base import Head
from nebulasd.model.drafters.heads.config import DFlashConfig, Eagle3Config
from nebulasd.model.drafters.heads.dflash import DFlash
from nebulasd.model.drafters.heads.eagle3 import Eagle3
from nebulasd.model.drafters.heads.formats import load_head_config
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.loader import Loader
from nebulasd.model.network.weights import Checkpoint, DummyWeights


def load_head(name: str, target: Decoder, *, dummy: bool) -> Head:
    """Each rank of a sharded target holds all of it."""
    config = load_head_config(name, target.config, dummy=dummy)
    assert isinstance(config, Eagle3Config | DFlashConfig)
    weights = DummyWeights(target.device) if dummy else Checkpoint(name, pickled=True)
    if isinstance(weights, Checkpoint):
        config.check(name, weights.shapes)
    # Its states may need the range that it was trained with. The pool's columns hold either type.
    overflows = target.dtype == torch.float16 and config.shape.dtype != "float16"
    loader = Loader(config.shape, weights, target.device, torch.bfloat16 if overflows else target.dtype)
    head = (
        Eagle3(config, loader, target) if isinstance(config, Eagle3Config) else DFlash(config, loader, target)
    )
    if target.device.type == "cuda":
        torch.cuda.synchronize(target.device)  # workers read the weights on streams of their own
    return head
