"""The multi-token prediction (MTP) head that a Qwen3.5 checkpoint carries. It has no recurrent state."""

import torch
from torch import Tensor

from nebulasd.model.drafters.heads.base import ContextWriter
from nebulasd.model.drafters.heads.config import MtpConfig
from nebulasd.model.drafters.heads.stepwise import StepwiseHead
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.loader import Loader


class Mtp(StepwiseHead):
    """Its states are taken after the final norm, both the target's and its own."""

    _passes_on_normed_state = True

    def __init__(self, config: MtpConfig, loader: Loader, target: Decoder) -> None:
        super().__init__(config, loader, target)
        self._layer = loader.layer("mtp.layers.0", sparse=config.shape.specs[0].sparse)
        self._context = ContextWriter(loader, self._layer, "mtp.layers.0", config.shape.hidden)
        self._embedding_norm = loader.norm("mtp.pre_fc_norm_embedding")
        self._state_norm = loader.norm("mtp.pre_fc_norm_hidden")

    def _state(self, features: Tensor) -> Tensor:
        return features

    def _inputs(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self._rms(self._embed(tokens), self._embedding_norm)
        residual = self._fc(torch.cat([embedded, self._rms(states, self._state_norm)], 1))
        return self._rms(residual, self._layer.attention_norm), residual
