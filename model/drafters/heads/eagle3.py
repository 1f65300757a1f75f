"""EAGLE-3: a draft head whose state is a projection of three of the target's layers."""

import torch
from torch import Tensor

from nebulasd.model.drafters.heads.base import ContextWriter
from nebulasd.model.drafters.heads.config import Eagle3Config
from nebulasd.model.drafters.heads.stepwise import StepwiseHead
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.loader import Loader


class Eagle3(StepwiseHead):
    config: Eagle3Config

    def __init__(self, config: Eagle3Config, loader: Loader, target: Decoder) -> None:
        super().__init__(config, loader, target)
        self._passes_on_normed_state = config.norm_output
        inputs = 2 * config.shape.hidden
        self._layer = loader.layer("layers.0", inputs)
        self._context = ContextWriter(loader, self._layer, "layers.0", inputs)
        self._state_norm = loader.norm("layers.0.hidden_norm")
        self._input_norm = loader.norm("input_norm", config.features) if config.norm_before_fc else None
        parts = range(len(config.taps) if config.fc_norm else 0)
        self._part_norms = [loader.norm(f"fc_norm.{part}", config.target_hidden) for part in parts]

    def _state(self, features: Tensor) -> Tensor:
        if self._input_norm is not None:
            features = self._rms(features, self._input_norm)
        if self._part_norms:
            parts = zip(features.split(self.config.target_hidden, 1), self._part_norms)
            features = torch.cat([self._rms(part.contiguous(), norm) for part, norm in parts], 1)
        return self._fc(features)

    def _inputs(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._rms(states, self._state_norm)
        x = torch.cat([self._rms(self._embed(tokens), self._layer.attention_norm), normed], 1)
        return x, normed if self.config.norm_before_residual else states
