"""The least time in which a machine could run a batch, counted from the model's shapes."""

from dataclasses import astuple, dataclass
from typing import NamedTuple

from nebulasd.model.config import ModelConfig


class Machine(NamedTuple):
    bytes_per_s: float
    flops_per_s: float

    def __str__(self) -> str:
        return f"{self.bytes_per_s / 1e9:,.0f} GB/s and {self.flops_per_s / 1e12:.3g} TFLOP/s"


@dataclass(frozen=True)
class Need:
    """What some forwards cannot avoid. Activations can stay in caches, so they are not counted."""

    seconds: float = 0.0
    weight_bytes: float = 0.0
    kv_read_bytes: float = 0.0
    written_bytes: float = 0.0  # new KV, and logits

    def __add__(self, other: "Need") -> "Need":
        return Need(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other))))


@dataclass(frozen=True)
class Floor:
    config: ModelConfig
    itemsize: int
    machine: Machine
    weight_itemsize: int | None = None  # where the weights are held in fewer bytes than the KV

    def forward(self, tokens: float, picks: float, context: float) -> Need:
        """`picks` of the tokens need logits. `context` is the positions held, summed over the members."""
        config, machine = self.config, self.machine
        head = config.vocab_size * config.hidden
        body = config.parameters - head * (1 if config.tied else 2)  # an embedding is only looked up
        weights = (body + head) * (self.weight_itemsize or self.itemsize)
        flops = 2 * (body * tokens + head * picks)
        kv = context * config.kv_width * self.itemsize
        seconds = max(weights / machine.bytes_per_s, flops / machine.flops_per_s) + kv / machine.bytes_per_s
        written = (tokens * config.kv_width + picks * config.vocab_size) * self.itemsize
        return Need(seconds, weights, kv, written)

    def draft_round(self, rows: int, count: int, held: int, depth: int) -> Need:
        """Each member takes in `count` tokens, then proposes `depth`."""
        later = (self.forward(rows, rows, rows * (held + count + step)) for step in range(depth - 1))
        return sum(later, self.forward(rows * count, rows, rows * held))

    def plain_wave_s(self, rows: float, prompt: float, output: float) -> float:
        """A batch that is prefilled in one forward, then decoded to the end one token at a time."""
        step = self.forward(rows, rows, rows * (prompt + output / 2 - 1))
        return self.forward(rows * prompt, rows, 0).seconds + (output - 1) * step.seconds
