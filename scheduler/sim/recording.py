"""A recording, which `--replay` reads: real answers, and how a draft model did at each of their tokens."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebulasd import checks
from nebulasd.scheduler.messages import Floats, Ints
from nebulasd.scheduler.sim.stored import Fields, numbers

VERSION = 1
KIND = "rounds"
MAX_TOKENS = 1 << 20  # of a prompt, and of an output
MAX_ID = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Answer:
    """One recorded request.

    Given all tokens before output token i, `agreed[i]` is whether the draft sampled that token too, and
    `confidence[i]` is the draft's confidence in its sample.
    """

    prompt_len: int
    agreed: NDArray[np.bool_]
    confidence: Floats  # raw
    tokens: Ints  # the prompt and then the output; empty if the text was left out
    category: str | None = None

    def resized(self, prompt_len: int | None, output_len: int | None) -> "Answer":
        """Return the answer with its prompt cut or padded at the start, and its output cut but not padded."""
        prompt_len = prompt_len or self.prompt_len
        agreed = self.agreed[:output_len]
        tokens = self.tokens[max(0, self.prompt_len - prompt_len) : self.prompt_len + len(agreed)]
        if len(tokens):
            tokens = np.pad(tokens, (max(0, prompt_len - self.prompt_len), 0))
        confidence = self.confidence[:output_len]
        return replace(self, prompt_len=prompt_len, agreed=agreed, confidence=confidence, tokens=tokens)

    def to_dict(self) -> dict[str, Any]:
        return dict(
            category=self.category,
            prompt_len=self.prompt_len,
            agreed="".join("1" if agreed else "0" for agreed in self.agreed.tolist()),
            confidence=self.confidence.astype(float).round(3).tolist(),
            tokens=self.tokens.tolist(),
        )


@dataclass(frozen=True, eq=False)
class Recording:
    target: str
    draft: str
    answers: tuple[Answer, ...]

    @property
    def has_text(self) -> bool:
        return all(len(answer.tokens) for answer in self.answers)

    @property
    def agreement(self) -> float:
        return float(np.concatenate([answer.agreed for answer in self.answers]).mean())

    @property
    def label(self) -> str:
        return f"{len(self.answers)} replayed answers of {self.target} with {self.draft}"

    def resized(self, prompt_len: int | None, output_len: int | None = None) -> "Recording":
        return replace(self, answers=tuple(answer.resized(prompt_len, output_len) for answer in self.answers))

    def to_dict(self) -> dict[str, Any]:
        answers = [answer.to_dict() for answer in self.answers]
        return dict(version=VERSION, kind=KIND, target=self.target, draft=self.draft, answers=answers)

    @classmethod
    def from_dict(cls, raw: object) -> "Recording":
        """A ValueError names the field that is missing or wrong."""
        if not isinstance(raw, dict) or raw.get("kind") != KIND:
            raise ValueError("it is not the rounds.json of `nebulasd bench throughput --out DIR`")
        top = Fields("a recording", raw, prefix="")
        top.check_version(VERSION)
        answers = top.read("answers", checks.items)
        if not answers:
            raise ValueError("answers is empty")
        return cls(
            target=top.read("target", checks.text),
            draft=top.read("draft", checks.text),
            answers=tuple(_answer(Fields(f"answers[{i}]", answer)) for i, answer in enumerate(answers)),
        )


def _answer(fields: Fields) -> Answer:
    prompt_len = fields.read("prompt_len", checks.integer, 1, MAX_TOKENS)
    agreed = fields.get("agreed")
    if not isinstance(agreed, str) or not 0 < len(agreed) <= MAX_TOKENS or agreed.strip("01"):
        raise ValueError(f"{fields.path('agreed')} must be a string of 1 to {MAX_TOKENS} digits, each 0 or 1")
    confidence = fields.read("confidence", numbers, 0, 1)
    if len(confidence) != len(agreed):
        raise ValueError(f"{fields.path('confidence')} must be {len(agreed)} numbers, not {len(confidence)}")
    tokens = numbers(fields.path("tokens"), fields.get("tokens", []), 0, MAX_ID, whole=True)
    length = prompt_len + len(agreed)
    if tokens and len(tokens) != length:
        raise ValueError(f"{fields.path('tokens')} must be empty or {length} ids, not {len(tokens)}")
    has_category = fields.get("category", None) is not None
    return Answer(
        prompt_len=prompt_len,
        agreed=np.array([digit == "1" for digit in agreed]),
        confidence=np.array(confidence, np.float32),
        tokens=np.array(tokens, np.int32),
        category=fields.read("category", checks.text) if has_category else None,
    )
