"""A draft model with another tokenizer than the target's, matched by text (arXiv 2502.05202).

It reads the target's tokens as bytes, drafts in its own vocabulary, and spells the result in the target's.
Its positions are not the target's, so its KV lies in a cache of the worker's own. Only the target's tokens
move with a request, and another worker reads them anew.
"""

from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.drafters.autoregressive import ModelDrafter
from nebulasd.model.drafters.base import DraftRun
from nebulasd.model.drafters.spec import DrafterSpec
from nebulasd.model.drafters.texts import Memos, Texts
from nebulasd.model.step.limits import BufferLimits
from nebulasd.ragged import BLOCK, Ints, common_length
from nebulasd.scheduler.messages import NO_INTS, Proposals, Ragged, Run
from nebulasd.text.spelling import Spelling

CACHE_TOKENS = 2**15


@dataclass(eq=False)
class _Reading:
    """One request's text in the draft's vocabulary."""

    text: Ints = field(default_factory=NO_INTS.copy)  # in the target's
    ids: list[int] = field(default_factory=list)  # its spelling, then what has been drafted
    word: tuple[int, int] = (0, 0)  # where its last word starts in both; later text changes nothing before it
    held: int = 0  # of `ids`, those whose KV is in `blocks`
    blocks: list[int] = field(default_factory=list)


class TranslatingDrafter(ModelDrafter):
    def __init__(self, target: ModelConfig, spec: DrafterSpec) -> None:
        super().__init__(target, spec)
        self._vocab = self._config.vocab_size
        self._target_vocab = target.vocab_size
        self._target_tokenizer = spec.keywords["tokenizer"]

    def load_weights(self, device: torch.device, dtype: torch.dtype, target: Any) -> None:
        """The shared noise goes by the target's ids. A token that it lacks gets one past its table."""
        super().load_weights(device, dtype, target)
        self._ours = Spelling(self._source.tokenizer_folder(), self._vocab)
        self._theirs = Spelling(self._target_tokenizer.tokenizer_folder(), self._target_vocab)
        unused = dict(self._theirs.ids)
        self._from_joint: dict[int, int] = {}
        extra = self._target_vocab
        for id, data in reversed(list(enumerate(self._ours.tokens))):
            self._from_joint[unused.get(data, extra)] = id
            extra += unused.pop(data, None) is None
        self._joint_size = extra
        self._to_joint = torch.tensor(list(self._from_joint)[::-1], device=device)

    def load(self, pool: Tensor, limits: BufferLimits) -> None:
        self._length = min(self._config.max_len, CACHE_TOKENS)
        blocks = min(CACHE_TOKENS, limits.rows * (self._length + BLOCK)) // BLOCK
        cache = pool.new_empty(blocks + 1, BLOCK, self._config.kv_width)
        self._runner = self._make_runner(cache, replace(limits, length=self._length))
        self._free = list(range(blocks))[::-1]
        self._texts = Texts(pool, self._target_vocab)
        self._readings = Memos(_Reading)

    @torch.inference_mode()
    def propose(self, run: DraftRun) -> Proposals:  # type: ignore[override]
        """A member whose text is too long for the draft, or for its cache, gets no proposal."""
        self._texts.take_in(run)
        everyone = [self._readings.of(id) for id in run.ids.tolist()]
        readings = {}
        for sequence, reading in enumerate(everyone):
            self._follow(reading, self._texts.read(run, sequence, run.layout.lengths[sequence])[0])
            if reading.ids and self._reserve(reading, len(reading.ids) + run.depth[sequence], everyone):
                readings[sequence] = reading
        drafted = self._draft(run, readings) if readings else {}
        spelled = [
            self._spell(drafted.get(sequence, []), depth) for sequence, depth in enumerate(run.depth.tolist())
        ]
        dummies = [reading for reading, id in zip(everyone, run.ids) if id < 0]
        for reading in dummies + self._readings.forget(run):
            self._release(reading)
        confidence = np.array([share for _, shares in spelled for share in shares], np.float32)
        kept = np.zeros(len(spelled), np.int32)
        return Proposals(Ragged.of([tokens for tokens, _ in spelled]), confidence, kept)

    def _follow(self, reading: _Reading, text: Ints) -> None:
        """Spell what is new, from the start of the last word that still stands."""
        start, own = reading.word if common_length(reading.text, text) > reading.word[0] > 0 else (0, 0)
        tokens = [self._theirs.tokens[token] for token in text[start:].tolist()]
        opens_a_word = (
            i for i in reversed(range(len(tokens))) if tokens[i][:1] == b" " and tokens[i].strip()
        )
        last = next(opens_a_word, 0)
        ids = reading.ids[:own] if start else list(self._ours.tokenizer.beginning)
        ids += self._ours.encode(b"".join(tokens[:last]))
        reading.word = start + last, len(ids)
        ids += self._ours.encode(b"".join(tokens[last:]))
        same = own + common_length(np.array(reading.ids[own:]), np.array(ids[own:]))
        reading.held = max(0, min(reading.held, same, len(ids) - 1))
        reading.text = text
        reading.ids = ids

    def _reserve(self, reading: _Reading, length: int, busy: list[_Reading]) -> bool:
        wanted = -(-length // BLOCK) - len(reading.blocks)
        if length > self._length:
            return False
        for other in self._readings.stalest_first() if wanted > len(self._free) else ():
            if wanted > len(self._free) and other not in busy:
                self._release(other)
        if wanted > len(self._free):
            return False
        reading.blocks += [self._free.pop() for _ in range(wanted)]
        return True

    def _release(self, reading: _Reading) -> None:
        self._free += reading.blocks[::-1]
        reading.blocks = []
        reading.held = 0

    def _draft(self, run: DraftRun, readings: dict[int, _Reading]) -> dict[int, list[tuple[int, float]]]:
        """For each member, tokens of the draft's own with their confidences."""
        tables = [
            readings[sequence].blocks if sequence in readings else [] for sequence in range(len(run.ids))
        ]
        self._run = replace(run, tables=Ragged.of(tables))
        self._runner.begin(self._run)
        drafted: dict[int, list[tuple[int, float]]] = {sequence: [] for sequence in readings}
        logits = self._catch_up(run, readings)
        sequences = [sequence for sequence in readings if run.depth[sequence]]
        while sequences:
            positions = [self._position(readings[sequence], drafted[sequence]) for sequence in sequences]
            joint = logits.new_full((len(logits), self._joint_size), -torch.inf)
            num_logits = run.pick(joint.index_copy_(1, self._to_joint, logits), sequences, positions)
            going = []
            for sequence, sampled, share in zip(sequences, *(each.tolist() for each in num_logits)):
                if sampled >= 0:
                    drafted[sequence].append((self._from_joint[sampled], share))
                    readings[sequence].ids.append(self._from_joint[sampled])
                    going += [sequence] * self._goes_on(run, sequence, drafted[sequence])
            if sequences := going:
                logits = self._runner.logits(self._feed(readings, dict.fromkeys(sequences, 1)))
        self._runner.staging.wait()
        return drafted

    def _catch_up(self, run: Run, readings: dict[int, _Reading]) -> Tensor:
        """Feed all that they lack. Returns the logits of those that are to propose."""
        room = len(self._runner.hidden)
        while True:
            lacking = {sequence: len(reading.ids) - reading.held for sequence, reading in readings.items()}
            if sum(lacking.values()) <= room:
                rows = self._feed(readings, lacking)
                wanted = np.flatnonzero(run.depth[list(lacking)])
                return self._runner.logits(rows[wanted]) if len(wanted) else rows
            # Each keeps its last token for the last forward.
            before = accumulate((count - 1 for count in lacking.values()), initial=0)
            counts = {
                sequence: min(count - 1, room - used)
                for (sequence, count), used in zip(lacking.items(), before)
            }
            self._feed(readings, {sequence: count for sequence, count in counts.items() if count > 0})

    def _feed(self, readings: dict[int, _Reading], counts: dict[int, int]) -> Tensor:
        """One forward of so many more tokens of these members. Returns the row of each one's last."""
        fed = [readings[sequence] for sequence in counts]
        num_computed = np.array([reading.held for reading in fed])
        tokens = Ragged.of([own.ids[own.held : own.held + count] for own, count in zip(fed, counts.values())])
        self._runner.forward(
            self._run.layout.select(
                np.array(list(counts)),
                num_computed=num_computed,
                counts=tokens.counts,
                num_logits=0 * tokens.counts,
                tokens=tokens.values,
            )
        )
        for reading, count in zip(fed, counts.values()):
            reading.held += count
        return torch.from_numpy(tokens.counts.cumsum() - 1).to(self._to_joint.device)

    def _position(self, reading: _Reading, drafted: list[tuple[int, float]]) -> int:
        """Among the target's, of the next token."""
        return len(reading.text) + len(self._theirs.encode(self._ours.decode(token for token, _ in drafted)))

    def _goes_on(self, run: Run, sequence: int, drafted: list[tuple[int, float]]) -> bool:
        likely = np.prod([share for _, share in drafted]) >= run.min_confidence
        return bool(
            likely and len(drafted) < run.depth[sequence] and drafted[-1][0] not in self._config.eos_ids
        )

    def _spell(self, drafted: list[tuple[int, float]], depth: int) -> tuple[list[int], list[float]]:
        """In the target's vocabulary. A token is as likely as the drafted ones that start inside it."""
        tokens = self._theirs.encode(self._ours.decode(token for token, _ in drafted))[:depth]
        ends = np.cumsum([len(self._theirs.tokens[token]) for token in tokens])
        starts = accumulate((len(self._ours.tokens[token]) for token, _ in drafted), initial=0)
        shares = [1.0] * (len(tokens) + 1)
        for start, (_, share) in zip(starts, drafted):
            shares[ends.searchsorted(start, "right")] *= share
        return tokens, shares[:-1]
