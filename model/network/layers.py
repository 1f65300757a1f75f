"""A transformer layer. The decoder and the draft heads are both made of these."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nebulasd.kernels.fused import add_rms_norm, gate_mul
from nebulasd.kernels.gates import sigmoid_gate
from nebulasd.kernels.moe import route
from nebulasd.kernels.routing import Routing
from nebulasd.model.checkpoint.architectures import Experts
from nebulasd.model.network.linear import Linear
from nebulasd.model.network.mixers import AttentionMixer, DeltaMixer


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear
    gelu: bool = False

    def __call__(self, x: Tensor, live: Tensor | None = None) -> Tensor:
        return self.down(gate_mul(self.gate_up(x), self.gelu))


@dataclass(frozen=True)
class Mixture:
    """A sparse layer's MLP: each token runs the few experts that the router scores highest."""

    experts: Experts
    router: Linear
    mix: Callable[[Tensor, Routing], Tensor]
    shared: Mlp | None = None  # an expert that every token runs
    shared_gate: Linear | None = None  # the sigmoid of its result weighs the shared expert

    def __call__(self, x: Tensor, live: Tensor | None) -> Tensor:
        routed = self.mix(x, route(self.router(x), live, self.experts.chosen, self.experts.normalized))
        if self.shared and self.shared_gate:
            return sigmoid_gate(self.shared(x), self.shared_gate(x), routed)
        return routed


@dataclass(frozen=True)
class Layer:
    eps: float
    gain: float  # multiplies what the mixer and the MLP add to the residual stream
    attention_norm: Tensor  # before the mixer
    mixer: AttentionMixer | DeltaMixer
    mlp_norm: Tensor
    mlp: Mlp | Mixture
    all_reduce: Callable[[Tensor], Tensor]  # adds the other ranks' parts
    attention_output_norm: Tensor | None = None
    mlp_output_norm: Tensor | None = None

    def __call__(self, x: Tensor, residual: Tensor, cache: Any, live: Tensor | None = None) -> Tensor:
        """Add the mixer's output to `residual`, and return the MLP's output, which the caller must add.

        `x` is already normed, and `cache` is of the mixer's kind. `live` is false for padding tokens, which
        are routed to no expert.
        """
        x = self._reduce_and_norm(self.mixer(x, cache), self.attention_output_norm)
        x = add_rms_norm(x, residual, self.mlp_norm, self.eps, self.gain)
        return self._reduce_and_norm(self.mlp(x, live), self.mlp_output_norm)

    def _reduce_and_norm(self, part: Tensor, norm: Tensor | None) -> Tensor:
        x = self.all_reduce(part)
        return x if norm is None else add_rms_norm(x, None, norm, self.eps)
