"""A draft model with another tokenizer than the target's, matched by text (arXiv 2502.05202).

The drafter reads the target's tokens as bytes, drafts in its own vocabulary, and encodes the result in the
target's. Its positions are not the target's, so its KV lies in a separate cache on the worker, in blocks that
the request's slot owns. A request that finds the cache full gets no proposal until others end. Only the
target's tokens move with a request, and another worker prefills the draft from them.
"""

import weakref
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.drafters.autoregressive import DraftRound, ModelDrafter
from nebulasd.model.drafters.base import DraftRun
from nebulasd.model.drafters.spec import DrafterSpec
from nebulasd.model.drafters.texts import Texts
from nebulasd.model.step.limits import BufferLimits
from nebulasd.model.step.masks import MaskBuilder
from nebulasd.model.step.slots import Slot
from nebulasd.ragged import BLOCK, Ints, blocks_for, common_length
from nebulasd.scheduler.layout import BatchLayout
from nebulasd.scheduler.messages import NO_GUIDED, NO_INTS, Proposals, Ragged
from nebulasd.scheduler.tables.blocks import Blocks, IntArray

CACHE_TOKENS = 2**15

Drafted = list[tuple[int, float]]  # tokens in the draft's vocabulary, each with its confidence


class Spelling(Protocol):
    """A vocabulary as bytes. The engine's set-up supplies one for each model."""

    tokens: list[bytes]
    ids: dict[bytes, int]
    beginning: Sequence[int]  # the tokens that open every text

    def encode(self, data: bytes) -> list[int]: ...

    def decode(self, ids: Iterable[int]) -> bytes: ...


@dataclass(eq=False)
class _Translation:
    """One request's text in the draft's vocabulary."""

    text: Ints = field(default_factory=NO_INTS.copy)  # in the target's vocabulary
    ids: list[int] = field(default_factory=list)  # the same text in the draft's, then what has been drafted
    # Where the last word starts in `text` and in `ids`. Later text changes no token before it.
    last_word: tuple[int, int] = (0, 0)
    num_computed: int = 0  # how many of `ids` have their KV in `blocks`
    blocks: IntArray = field(default_factory=lambda: array("i"))

    @property
    def num_new(self) -> int:
        return len(self.ids) - self.num_computed


class TranslatingDrafter(ModelDrafter):
    def __init__(self, target: ModelConfig, spec: DrafterSpec) -> None:
        super().__init__(target, spec)
        self._vocab = self._config.vocab_size
        self._target_vocab = target.vocab_size
        self._keywords = spec.keywords

    def load_weights(self, device: torch.device, dtype: torch.dtype, target: Any) -> None:
        """Load the draft, and build a joint vocabulary, since the shared noise depends on the target's ids.

        A draft token's joint id is the target's id for the same bytes, or else a new id past the target's
        vocabulary.
        """
        super().load_weights(device, dtype, target)
        self._draft_spelling: Spelling = self._keywords["draft_spelling"]()
        self._target_spelling: Spelling = self._keywords["target_spelling"]()
        unused = dict(self._target_spelling.ids)
        self._from_joint: dict[int, int] = {}
        self._joint_size = self._target_vocab
        for id, data in reversed(list(enumerate(self._draft_spelling.tokens))):
            if data in unused:
                self._from_joint[unused.pop(data)] = id
            else:
                self._from_joint[self._joint_size] = id
                self._joint_size += 1
        self._to_joint = torch.tensor(list(self._from_joint)[::-1], device=device)

    def load(self, pool: Tensor, limits: BufferLimits) -> None:
        self._max_len = min(self._config.max_len, CACHE_TOKENS)
        self._blocks = Blocks(min(CACHE_TOKENS, limits.rows * (self._max_len + BLOCK)) // BLOCK)
        cache = pool.new_empty(self._blocks.size + 1, BLOCK, self._config.kv_width)
        self._runner = self._make_runner(cache, replace(limits, length=self._max_len))
        self._texts = Texts(pool, self._target_vocab)

    @torch.inference_mode()
    def propose(self, run: DraftRun) -> Proposals:
        """A sequence whose text is too long for the draft, or for its cache, gets no proposal."""
        self._texts.store(run)
        translations = {}
        for sequence, slot in enumerate(run.request_slots):
            translation = self._translation(slot)
            self._follow(translation, self._texts.read(run, sequence, run.layout.lengths[sequence])[0])
            if translation.ids and self._reserve(translation, len(translation.ids) + run.depth[sequence]):
                translations[sequence] = translation
        self._prefill(run, translations)
        drafted = self._draft(run, translations) if translations else {}
        spelled = [self._spell(drafted.get(i, []), depth) for i, depth in enumerate(run.depth.tolist())]
        confidence = np.array([value for _, values in spelled for value in values], np.float32)
        kept = np.zeros(len(spelled), np.int32)
        return Proposals(Ragged.of([tokens for tokens, _ in spelled]), confidence, kept)

    def _translation(self, slot: Slot) -> _Translation:
        if slot.drafter_state is None:
            slot.drafter_state = _Translation()
            weakref.finalize(slot, self._blocks.release, slot.drafter_state.blocks)
        return slot.drafter_state

    def _follow(self, translation: _Translation, text: Ints) -> None:
        """Translate the new part of `text`, from the start of the last word that has not changed."""
        text_start, ids_start = translation.last_word
        if text_start == 0 or common_length(translation.text, text) <= text_start:
            text_start = ids_start = 0
        tokens = [self._target_spelling.tokens[token] for token in text[text_start:].tolist()]
        word_starts = (i for i in reversed(range(len(tokens))) if tokens[i][:1] == b" " and tokens[i].strip())
        last = next(word_starts, 0)
        ids = translation.ids[:ids_start] if text_start else list(self._draft_spelling.beginning)
        ids += self._draft_spelling.encode(b"".join(tokens[:last]))
        translation.last_word = text_start + last, len(ids)
        ids += self._draft_spelling.encode(b"".join(tokens[last:]))
        unchanged = ids_start + common_length(translation.ids[ids_start:], ids[ids_start:])
        translation.num_computed = max(0, min(translation.num_computed, unchanged, len(ids) - 1))
        translation.text = text
        translation.ids = ids

    def _reserve(self, translation: _Translation, length: int) -> bool:
        """Reserve blocks for `length` positions. On failure, free the request's blocks and return False."""
        missing = blocks_for(length) - len(translation.blocks)
        if length <= self._max_len and missing <= self._blocks.available:
            self._blocks.extend(translation.blocks, missing)
            return True
        self._blocks.release(translation.blocks)
        del translation.blocks[:]
        translation.num_computed = 0
        return False

    def _prefill(self, run: DraftRun, translations: dict[int, _Translation]) -> None:
        """Chunked prefill: run the longest translations in chunks, until the remainder fits one forward."""
        room = len(self._runner.hidden)
        while sum(translation.num_new for translation in translations.values()) > room:
            sequence = max(translations, key=lambda sequence: translations[sequence].num_new)
            translation = translations[sequence]
            chunk = _in_draft_vocabulary(run, {sequence: translation}, min(translation.num_new - 1, room))
            DraftRound(self._runner, MaskBuilder(), replace(chunk, depth=0 * chunk.depth)).run()
            translation.num_computed += len(chunk.tokens.values)

    def _draft(self, run: DraftRun, translations: dict[int, _Translation]) -> dict[int, Drafted]:
        inner = _in_draft_vocabulary(run, translations, len(self._runner.hidden))
        draft = _TranslatedRound(self, inner, [len(each.text) for each in translations.values()])
        draft.run()
        for index, translation in enumerate(translations.values()):
            translation.num_computed = len(translation.ids) + draft.fed[index]
            translation.ids += draft.tokens[index, : draft.counts[index]].tolist()
        return {
            sequence: list(zip(draft.tokens[i, :count].tolist(), draft.confidence[i].tolist()))
            for i, (sequence, count) in enumerate(zip(translations, draft.counts))
        }

    def _spell(self, drafted: Drafted, depth: int) -> tuple[list[int], list[float]]:
        """Return the drafted text as the target's tokens, and their confidences.

        A target token's confidence is the product of the confidences of the draft tokens that start inside
        it.
        """
        tokens = self._target_spelling.encode(self._draft_spelling.decode(token for token, _ in drafted))[
            :depth
        ]
        ends = np.cumsum([len(self._target_spelling.tokens[token]) for token in tokens])
        starts = accumulate((len(self._draft_spelling.tokens[token]) for token, _ in drafted), initial=0)
        confidences = [1.0] * (len(tokens) + 1)
        for start, (_, confidence) in zip(starts, drafted):
            confidences[ends.searchsorted(start, "right")] *= confidence
        return tokens, confidences[:-1]


def _in_draft_vocabulary(run: DraftRun, translations: dict[int, _Translation], max_tokens: int) -> DraftRun:
    """Return the batch that the draft model runs, with up to `max_tokens` new tokens for each sequence."""
    sequences = list(translations)
    return replace(
        run,
        held=np.array([each.num_computed for each in translations.values()], np.int32),
        tokens=Ragged.of([each.ids[each.num_computed :][:max_tokens] for each in translations.values()]),
        tables=Ragged.of([each.blocks for each in translations.values()]),
        sampling=run.sampling[sequences],
        picks=run.picks[sequences],
        depth=run.depth[sequences],
        guided=NO_GUIDED,
        runners_up=0,
        request_slots=[run.request_slots[sequence] for sequence in sequences],
    )


class _TranslatedRound(DraftRound):
    """A `DraftRound` that samples in the joint vocabulary, with the noise of the target's positions."""

    def __init__(self, drafter: TranslatingDrafter, run: DraftRun, target_lengths: list[int]) -> None:
        super().__init__(drafter._runner, MaskBuilder(), run)
        self._drafter = drafter
        self._target_lengths = target_lengths

    def _sample(self, sequences: Ints, layout: BatchLayout) -> None:
        drafter = self._drafter
        logits = self._runner.logits(
            torch.from_numpy(layout.logits_tokens).to(drafter._to_joint.device), self._runner.is_reduced
        )
        joint = logits.new_full((len(logits), drafter._joint_size), -torch.inf)
        joint.index_copy_(1, drafter._to_joint, logits)
        texts = [drafter._draft_spelling.decode(self.tokens[i, : self.counts[i]]) for i in sequences]
        positions = [
            self._target_lengths[i] + len(drafter._target_spelling.encode(text))
            for i, text in zip(sequences, texts)
        ]
        sampled, confidences = self._run.pick(joint, sequences, positions)
        for i, joint_id, confidence in zip(sequences, sampled.tolist(), confidences.tolist()):
            if joint_id < 0:
                self._active[i] = False
                continue
            token = self.tokens[i, self.counts[i]] = drafter._from_joint[joint_id]
            self.confidence[i, self.counts[i]] = confidence
            self.counts[i] += 1
            self._active[i] = token not in drafter._config.eos_ids
