"""A minimal driver for a drafter and a verifier: fixed block tables, NaN KV pools, and lockstep rounds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from nebulasd.kernels.noise import gumbel_reference, noise_keys, random_bits_reference
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.source import Source
from nebulasd.model.drafters.base import Drafter, DraftRun
from nebulasd.model.drafters.spec import checkpoint_spec
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.loading import load_decoder
from nebulasd.model.step.acceptance import EXACT, Synthetic
from nebulasd.model.step.limits import BufferLimits
from nebulasd.model.step.slots import Slot
from nebulasd.model.step.verify import Verifier
from nebulasd.ragged import BLOCK
from nebulasd.scheduler.messages import SAMPLING, Extras, Proposals, Ragged, Recurrence, Run, Slots, Verified

CPU = torch.device("cpu")
LIMITS = BufferLimits(rows=13, tokens=300, length=512, depth=16, graphs=True)
BLOCKS = LIMITS.length // BLOCK
TABLES = np.random.default_rng(0).permutation(LIMITS.rows * BLOCKS).reshape(LIMITS.rows, BLOCKS)


@dataclass
class Request:
    tokens: list[int]
    row: int = 0
    sampling: dict[str, Any] = field(default_factory=dict)
    bias: dict[int, float] = field(default_factory=dict)
    banned: Sequence[int] = ()
    accepted: list[int] = field(default_factory=list)  # per round

    def __post_init__(self) -> None:
        self.state_at = [0, 0]  # of its recurrent states in the target and in the draft
        self.tokens = list(self.tokens)
        self.prompt_len = len(self.tokens)

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_len :]


def prompts(*lengths: int, **sampling: Any) -> list[Request]:
    rng = np.random.default_rng(1)
    return [Request(rng.integers(256, size=n).tolist(), row, dict(sampling)) for row, n in enumerate(lengths)]


def make_run(
    *parts: tuple[Request, int, list[int], int], drafting: bool = False, then: int = 0, reach: int = 0
) -> Run:
    """Return a batch of (sequence, num_computed, tokens, num_logits), whose block tables cover only what it
    may write.

    `then` is the depth of a target's draft head, and `reach` is how many positions are reserved for that
    head.
    """
    sequences, held, tokens, num_logits = zip(*parts)
    sampling = np.zeros(len(parts), SAMPLING)
    for record, sequence in zip(sampling, sequences):
        defaults = dict(top_p=1, repetition_penalty=1, score_from=-1, prompt_len=sequence.prompt_len)
        for name, value in (defaults | sequence.sampling).items():
            record[name] = value
    ends = [n + len(fed) + reach + (max(depth - 1, 0) if drafting else 0) for _, n, fed, depth in parts]

    none = np.zeros(len(parts), np.int32)
    state_starts, finals = [], []
    for sequence, num_computed, fed, count in parts:
        state_starts.append(sequence.state_at[drafting] if num_computed else 0)
        finals.append(num_computed + len(fed) - (1 if drafting else max(count - 1, 0)))
        sequence.state_at[drafting] = finals[-1]
    return DraftRun(
        slots=Slots(np.array([sequence.row for sequence in sequences], np.int32)),
        recurrence=Recurrence(*np.array([state_starts, finals], np.int32)),
        request_slots=[Slot(sequence.row) for sequence in sequences],
        worker=0,
        batch=0,
        ids=np.array([sequence.row for sequence in sequences], np.int32),
        held=np.array(held, np.int32),
        tokens=Ragged.of(tokens),
        tables=Ragged.of(
            [TABLES[sequence.row, : -(-end // BLOCK)] for sequence, end in zip(sequences, ends)]
        ),
        sampling=sampling,
        picks=none if drafting else np.array(num_logits, np.int32),
        depth=np.array(num_logits, np.int32) if drafting else none + then,
        extras=Extras(
            history=Ragged.of([sequence.tokens for sequence in sequences]),
            bias_ids=Ragged.of([sequence.bias for sequence in sequences]),
            bias=np.array([value for sequence in sequences for value in sequence.bias.values()], np.float32),
            banned=Ragged.of([sequence.banned for sequence in sequences]),
        ),
    )


def noisy(logits: torch.Tensor, sequence: Request, position: int) -> torch.Tensor:
    """Return the scores whose argmax a sequence without filters samples. The first row is at `position`."""
    if not (temperature := sequence.sampling.get("temperature")):
        return logits
    seeds = np.full(len(logits), sequence.sampling.get("seed", 0), np.uint64)
    keys = torch.from_numpy(noise_keys(seeds, position + np.arange(len(logits))).view(np.int32)).view(-1, 2)
    ids = torch.arange(logits.shape[1], dtype=torch.int32)[None]
    return logits / temperature + gumbel_reference(random_bits_reference(keys[:, :1], keys[:, 1:], ids))


def split(answer: Proposals | Verified) -> list[list[int]]:
    return [run.tolist() for run in answer.tokens.split()]


def load(folder: str, device: torch.device = CPU, dtype: torch.dtype = torch.float32) -> Decoder:
    return load_decoder(folder, device, dtype, dummy=False)


def make_pool(decoder: Decoder) -> torch.Tensor:
    shape = TABLES.size + 1, BLOCK, decoder.config.kv_width
    return torch.full(shape, torch.nan, dtype=decoder.dtype, device=decoder.device)


def make_verifier(decoder: Decoder, synthetic_acceptance: float | None = None) -> Verifier:
    rule = EXACT if synthetic_acceptance is None else Synthetic(synthetic_acceptance)
    return Verifier(decoder, make_pool(decoder), LIMITS, rule)


def load_drafter(folder: str, device=CPU, dtype=torch.float32, vocab: int | None = None) -> Drafter:
    """A draft model with its weights, for a target of its own vocabulary or of this size."""
    target = ModelConfig.load(folder)
    target = replace(target, vocab_size=vocab or target.vocab_size)
    drafter = checkpoint_spec(Source(model=folder), target).build(target)
    drafter.load_weights(device, dtype, None)
    return drafter


def make_drafter(folder: str, device=CPU, dtype=torch.float32, vocab: int | None = None) -> Drafter:
    drafter = load_drafter(folder, device, dtype, vocab)
    drafter.load(make_pool(drafter.decoder), LIMITS)
    return drafter


def generate(
    verifier: Verifier,
    sequences: list[Request],
    max_tokens: int,
    drafter: Drafter | None = None,
    depth: int | Sequence[int] = 0,
) -> list[list[int]]:
    """Prefill, then run rounds until every sequence has `max_tokens`. `depth` may differ by row."""
    depths = np.broadcast_to(depth, len(sequences)) if np.ndim(depth) else np.full(LIMITS.rows, depth)
    drafted = {sequence.row: 0 for sequence in sequences}
    for sequence, new in zip(
        sequences, split(verifier.verify(make_run(*[(m, 0, m.tokens, 1) for m in sequences])))
    ):
        sequence.tokens += new
    while live := [sequence for sequence in sequences if len(sequence.output) < max_tokens]:
        proposals: list[list[int]] = [[] for _ in live]
        if drafter:
            num_logits = [min(depths[m.row], max_tokens - len(m.output) - 1) for m in live]
            parts = [(m, drafted[m.row], m.tokens[drafted[m.row] :], n) for m, n in zip(live, num_logits)]
            proposals = split(drafter.propose(make_run(*parts, drafting=True)))
        parts = [(m, len(m.tokens) - 1, m.tokens[-1:] + p, len(p) + 1) for m, p in zip(live, proposals)]
        for sequence, proposal, new in zip(live, proposals, split(verifier.verify(make_run(*parts)))):
            assert new, "the target's logits were NaN"
            drafted[sequence.row] = len(sequence.tokens) + max(0, min(len(new), len(proposal)) - 1)
            sequence.accepted.append(len(new) - 1)
            sequence.tokens += new
    return [sequence.output for sequence in sequences]


def without_cpu_kernels(monkeypatch):
    """Load models as for a GPU. On the CPU they then run on the PyTorch references of its kernels."""
    for module in "network.linear", "network.loader", "network.decoder", "network.loading", "step.runner":
        monkeypatch.setattr(f"nebulasd.model.{module}.runs_cpu_kernels", lambda device: False)
