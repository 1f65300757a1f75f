"""The roofline model: the least time in which a machine could run a batch, from the model's shapes."""

from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import NamedTuple

from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.quantization import LM_HEAD
from nebulasd.model.checkpoint.tensors import body_tensors, elements, expert_tensors, table_tensors
from nebulasd.model.drafters.spec import DrafterSpec


class Machine(NamedTuple):
    bytes_per_s: float
    flops_per_s: float

    def __str__(self) -> str:
        return f"{self.bytes_per_s / 1e9:,.0f} GB/s and {self.flops_per_s / 1e12:.3g} TFLOP/s"


@dataclass(frozen=True)
class LowerBound:
    """The least time and memory traffic of some forwards. Activations are left out: they fit in caches."""

    seconds: float = 0.0
    weight_bytes: float = 0.0
    kv_read_bytes: float = 0.0
    written_bytes: float = 0.0  # new KV, recurrent states, and logits

    def __add__(self, other: "LowerBound") -> "LowerBound":
        return LowerBound(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other))))


class Part(NamedTuple):
    """Some of a model's weights."""

    elements: int
    bytes: float


def as_drafted(config: ModelConfig, drafter: DrafterSpec | None) -> ModelConfig:
    """Return a drafter's shape with only those rows of `lm_head` that it reads under `draft_vocab_size`."""
    return replace(config, vocab_size=drafter.vocab_size) if drafter and drafter.vocab_size else config


@dataclass(frozen=True)
class Roofline:
    config: ModelConfig
    itemsize: int
    machine: Machine
    weight_itemsize: int | None = None  # where dense weights are stored in fewer bytes than the KV
    # How many experts an MoE layer was seen to read. None assumes that tokens choose experts uniformly.
    touched: float | None = None
    on_cpu: bool = False

    def forward(self, tokens: float, num_logits: float, context: float, rows: float = 0) -> LowerBound:
        """Bound one forward over `tokens` tokens, of which `num_logits` need logits.

        `context` is the number of computed tokens, summed over the sequences. A recurrent model also reads
        the state of each of its `rows` sequences, which counts as KV.
        seconds = max(weight bytes / bandwidth, FLOPs / peak) + KV bytes / bandwidth
        """
        config, machine, experts = self.config, self.machine, self.config.experts
        body, lm_head, expert = self._parts
        weights = body.bytes + lm_head.bytes
        flops = 2 * (body.elements * tokens + lm_head.elements * num_logits)
        if experts:
            weights += expert.bytes * (self.touched or experts.touched(tokens))
            flops += 2 * expert.elements * experts.chosen * tokens
        states = rows * config.delta.state_bytes() if config.delta else 0
        kv = context * config.kv_width * self.itemsize + states
        seconds = max(weights / machine.bytes_per_s, flops / machine.flops_per_s) + kv / machine.bytes_per_s
        written = (tokens * config.kv_width + num_logits * config.vocab_size) * self.itemsize + states
        return LowerBound(seconds, weights, kv, written)

    def draft_round(self, rows: int, count: int, context: int, depth: int) -> LowerBound:
        """Bound a round in which each of `rows` sequences runs `count` new tokens and proposes `depth`."""
        later = (self.forward(rows, rows, rows * (context + count + step), rows) for step in range(depth - 1))
        return sum(later, self.forward(rows * count, rows, rows * context, rows))

    def plain_wave_s(self, rows: float, prompt: float, output: float) -> float:
        """Return the least time to prefill a batch in one forward and decode it without speculation."""
        step = self.forward(rows, rows, rows * (prompt + output / 2 - 1), rows)
        return self.forward(rows * prompt, rows, 0, rows).seconds + (output - 1) * step.seconds

    @cached_property
    def _parts(self) -> list[Part]:
        """The layers, `lm_head`, and one expert of each MoE layer. The embedding is only looked up."""
        config, itemsize = self.config, self.weight_itemsize or self.itemsize
        parts = body_tensors(config), table_tensors(config, LM_HEAD), expert_tensors(config)
        return [
            Part(elements(tensors), config.stored_bytes(tensors, itemsize, self.on_cpu)) for tensors in parts
        ]
