"""Real answers, and how a draft model did at each of their positions: what `--replay` reads."""

from dataclasses import dataclass, replace
from reprlib import repr as brief
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebulasd import checks
from nebulasd.scheduler.messages import NO_INTS, Floats, Ints

VERSION = 1
KIND = "rounds"
MAX_TOKENS = 1 << 20  # of a prompt, and of an output
MAX_ID = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Answer:
    """Entry i of `agreed` and `confidence` is the draft's pick for output token i, given all before it."""

    prompt_len: int
    agreed: NDArray[np.bool_]
    confidence: Floats  # raw
    tokens: Ints  # the prompt and then the output, or none where the text was left out
    category: str | None = None

    def resized(self, prompt_len: int | None, output_len: int | None) -> "Answer":
        """The prompt is cut or padded at its start, and the output only cut."""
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
            agreed="".join("01"[agreed] for agreed in self.agreed.tolist()),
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
        if (version := raw.get("version")) != VERSION:
            raise ValueError(f"version is {brief(version)}, and this release reads version {VERSION}")
        answers = checks.items("answers", raw.get("answers"))
        if not answers:
            raise ValueError("answers is empty")
        return cls(
            target=checks.text("target", raw.get("target")),
            draft=checks.text("draft", raw.get("draft")),
            answers=tuple(_answer(f"answers[{i}]", answer) for i, answer in enumerate(answers)),
        )


def _answer(name: str, raw: object) -> Answer:
    fields = checks.mapping(name, raw)
    prompt_len = checks.integer(f"{name}.prompt_len", fields.get("prompt_len"), 1, MAX_TOKENS)
    agreed = fields.get("agreed")
    if not isinstance(agreed, str) or not 0 < len(agreed) <= MAX_TOKENS or agreed.strip("01"):
        raise ValueError(f"{name}.agreed must be a string of 1 to {MAX_TOKENS} digits, each 0 or 1")
    confidence = _column(f"{name}.confidence", fields.get("confidence"), len(agreed), (int, float), 1)
    tokens = NO_INTS
    if fields.get("tokens", []) != []:
        tokens = _column(f"{name}.tokens", fields["tokens"], prompt_len + len(agreed), (int,), MAX_ID)
    category = fields.get("category")
    return Answer(
        prompt_len=prompt_len,
        agreed=np.array([digit == "1" for digit in agreed]),
        confidence=confidence.astype(np.float32),
        tokens=tokens.astype(np.int32),
        category=None if category is None else checks.text(f"{name}.category", category),
    )


def _column(name: str, raw: object, count: int, kinds: tuple[type, ...], most: int) -> np.ndarray:
    values = checks.items(name, raw)
    if len(values) != count or not all(type(value) in kinds and 0 <= value <= most for value in values):
        raise ValueError(f"{name} must be {count} {'numbers' if float in kinds else 'ids'} from 0 to {most}")
    return np.array(values)
