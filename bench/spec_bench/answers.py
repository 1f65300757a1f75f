"""One engine's answers to Spec-Bench's questions, and the file in which Spec-Bench keeps them."""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nebulasd import checks
from nebulasd.bench.common.engine_rig import EngineRig, Served
from nebulasd.files import replacing
from nebulasd.prompts.reading import Prompt
from nebulasd.prompts.records import is_list_of
from nebulasd.scheduler.messages import Sampling
from nebulasd.scheduler.sim.scenario import Traffic
from nebulasd.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Answer:
    """An engine's answer to one question. `texts` and `turns` have an entry for each turn of the chat."""

    question: Prompt
    texts: list[str]
    turns: list[Served]

    @property
    def outputs(self) -> list[list[int]]:
        return [turn.outputs[0] for turn in self.turns]

    @property
    def accept_lengths(self) -> list[int]:
        """The number of tokens that each round gave. As in Spec-Bench, the prefill is not a step."""
        return [gain for turn in self.turns for gain in turn.gains[1:]]

    @property
    def tokens_per_s(self) -> float:
        """The rate as the leaderboard defines it, which includes the time of the prefills."""
        return sum(map(len, self.outputs)) / sum(turn.seconds for turn in self.turns)


@dataclass(frozen=True)
class Examiner:
    """Puts questions to an engine through the model's chat template."""

    tokenizer: Tokenizer
    template_kwargs: dict[str, Any] | None
    stop_ids: frozenset[int]
    max_tokens: int
    seed: int

    def check(self, question: Prompt, max_len: int) -> None:
        """Refuse a question unless all its turns fit `max_len`, however long the earlier answers are."""
        if is_list_of(question.content, int):
            raise ValueError(f"--prompts: {question.where}: a question must be text, not token ids")
        messages = _opening(question)
        for turn in question.later_turns:
            later = checks.text(f"--prompts: {question.where}: each of turns", turn)
            messages += [dict(role="assistant", content=""), dict(role="user", content=later)]
        longest = len(self._encode(question, messages, max_len)) + self.max_tokens * len(question.later_turns)
        if longest >= max_len:
            raise ValueError(
                f"--prompts: {question.where} may come to {longest} tokens, and the engine takes {max_len}; "
                "lower --max-tokens, or leave it out"
            )

    def ask(self, rig: EngineRig, number: int, question: Prompt, temperature: float) -> Answer:
        """Run all turns of a question, as a separate tenant so that no lookup or cache knows the others."""
        answer = Answer(question, [], [])
        messages = _opening(question)
        for place, later in enumerate([*question.later_turns, None]):
            prompt = self._encode(question, messages, rig.client.max_len)
            most = max(1, min(self.max_tokens, rig.client.max_len - len(prompt)))
            sampling = Sampling(temperature, seed=hash((self.seed, number, place)) % 2**64)
            served = rig.run(
                Traffic(requests=1), [prompt], self.stop_ids, [most], sampling=sampling, tenant=b"%d" % number
            )
            shown = (token for token in served.outputs[0] if token not in self.stop_ids)
            data = b"".join(self.tokenizer.token_bytes(token, skip_special=True) for token in shown)
            answer.turns.append(served)
            answer.texts.append(data.decode(errors="replace").strip())
            messages += [dict(role="assistant", content=answer.texts[-1]), dict(role="user", content=later)]
        return answer

    def _encode(self, question: Prompt, messages: list[dict[str, Any]], limit: int) -> list[int]:
        return self.tokenizer.encode_chat(messages, question.tools, self.template_kwargs, limit)


def _opening(question: Prompt) -> list[dict[str, Any]]:
    content: Any = question.content
    return [dict(role="user", content=content)] if isinstance(content, str) else list(content)


def write_answers(path: Path, model_id: str, answers: Sequence[Answer]) -> None:
    """Write the answers in order of question id, as Spec-Bench's scripts expect. They ignore `version`."""
    records = [_record(model_id, number, answer) for number, answer in enumerate(answers)]
    records.sort(key=lambda record: (len(str(record["question_id"])), str(record["question_id"])))
    with replacing(path) as file:
        file.write_text("".join(json.dumps(record) + "\n" for record in records))


def _record(model_id: str, number: int, answer: Answer) -> dict[str, Any]:
    question = answer.question
    choice = dict(
        index=0,
        turns=answer.texts,
        decoding_steps=[len(turn.gains[1:]) for turn in answer.turns],
        new_tokens=[len(output) for output in answer.outputs],
        wall_time=[turn.seconds for turn in answer.turns],
        accept_lengths=answer.accept_lengths,
    )
    return dict(
        version=1,
        question_id=number if question.id is None else question.id,
        category=question.category or "other",
        answer_id=secrets.token_hex(11),
        model_id=model_id,
        choices=[choice],
        tstamp=time.time(),
    )
