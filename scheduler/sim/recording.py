"""A recording, which `--replay` reads: real answers, and how a draft model did at each of their tokens."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nebulasd import checks
from nebulasd.scheduler.messages import Floats, Ints
from nebulasd.scheduler.sim.stored import Fields, numbers

VERSION = 2
KIND = "rounds"
MAX_TOKENS = 1 << 20  # of a prompt, and of an output
MAX_ID = 2**31 - 1
RANKS = 2  # the runners-up that are recorded at each position


class RunnersUp(NamedTuple):
    """The draft's next-best tokens at each output token."""

    agreed: NDArray[np.int8]  # the rank of the one that is the output token, from 1; or 0 if none is
    confidence: Floats  # [outputs, RANKS], raw; 0 where the draft had no such token

    def to_dict(self) -> dict[str, Any]:
        agreed = "".join(map(str, self.agreed.tolist()))
        return dict(agreed=agreed, confidence=self.confidence.astype(float).round(3).ravel().tolist())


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
    runners_up: RunnersUp | None = None

    def resized(self, prompt_len: int | None, output_len: int | None) -> "Answer":
        """Return the answer with its prompt cut or padded at the start, and its output cut but not padded."""
        prompt_len = prompt_len or self.prompt_len
        agreed = self.agreed[:output_len]
        tokens = self.tokens[max(0, self.prompt_len - prompt_len) : self.prompt_len + len(agreed)]
        if len(tokens):
            tokens = np.pad(tokens, (max(0, prompt_len - self.prompt_len), 0))
        runners_up = self.runners_up and RunnersUp._make(part[:output_len] for part in self.runners_up)
        return Answer(
            prompt_len=prompt_len,
            agreed=agreed,
            confidence=self.confidence[:output_len],
            tokens=tokens,
            category=self.category,
            runners_up=runners_up,
        )

    def to_dict(self) -> dict[str, Any]:
        return dict(
            category=self.category,
            prompt_len=self.prompt_len,
            agreed="".join("1" if agreed else "0" for agreed in self.agreed.tolist()),
            confidence=self.confidence.astype(float).round(3).tolist(),
            tokens=self.tokens.tolist(),
        ) | (dict(runners_up=self.runners_up.to_dict()) if self.runners_up else {})


@dataclass(frozen=True, eq=False)
class Recording:
    target: str
    draft: str
    answers: tuple[Answer, ...]

    @property
    def has_text(self) -> bool:
        return all(len(answer.tokens) for answer in self.answers)

    @property
    def has_runners_up(self) -> bool:
        return any(answer.runners_up for answer in self.answers)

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
        version = VERSION if self.has_runners_up else 1  # version 2 adds only the runners-up
        return dict(version=version, kind=KIND, target=self.target, draft=self.draft, answers=answers)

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
    has_runners_up = fields.get("runners_up", None) is not None
    return Answer(
        prompt_len=prompt_len,
        agreed=np.array([digit == "1" for digit in agreed]),
        confidence=np.array(confidence, np.float32),
        tokens=np.array(tokens, np.int32),
        category=fields.read("category", checks.text) if has_category else None,
        runners_up=_runners_up(fields.read("runners_up", Fields), agreed) if has_runners_up else None,
    )


def _runners_up(fields: Fields, top_agreed: str) -> RunnersUp:
    length = len(top_agreed)
    agreed = fields.get("agreed")
    if not isinstance(agreed, str) or len(agreed) != length or agreed.strip("012"):
        raise ValueError(f"{fields.path('agreed')} must be a string of {length} digits, each 0, 1 or 2")
    if any(top != "0" and rank != "0" for top, rank in zip(top_agreed, agreed)):
        raise ValueError(f"{fields.path('agreed')} must be 0 wherever the top token agreed")
    confidence = fields.read("confidence", numbers, 0, 1)
    if len(confidence) != RANKS * length:
        raise ValueError(
            f"{fields.path('confidence')} must be {RANKS * length} numbers, not {len(confidence)}"
        )
    return RunnersUp(
        np.array([*map(int, agreed)], np.int8), np.array(confidence, np.float32).reshape(-1, RANKS)
    )
