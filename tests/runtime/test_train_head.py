"""examples/train_head.py, from a file of prompts to an engine that drafts with the head."""

import json
import re

import pytest
import torch

from examples import train_head
from examples.write_prompts import TASKS, write_prompts
from tests.runtime.support import engine
from tests.tiny import make_pair


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setattr(train_head, "HELD_OUT", 4)
    monkeypatch.setattr(train_head, "DRAFT_VOCAB", 64)
    monkeypatch.setattr(train_head, "LEARNING_RATE", 1e-2)
    target = make_pair(tmp_path, "llama", num_hidden_layers=4)[0]
    # A random target has no rules to learn, so the held-out prompts are trained on too.
    (tmp_path / "prompts.json").write_text(json.dumps(["a", "bc", "def", "ghij"] * 3))
    return [target, str(tmp_path / "prompts.json"), str(tmp_path / "head"), "--max-tokens=16", "--epochs=12"]


def test_an_interrupted_run_resumes_and_the_engine_drafts_what_it_learned(command, monkeypatch, capsys):
    keep, kept = train_head.keep, []

    def interrupt_once(value, path):
        keep(value, path)
        kept.append(path.name)
        if path.name == "checkpoint.pt" and value[0] == 11:
            raise KeyboardInterrupt

    monkeypatch.setattr(train_head, "keep", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train_head.main(command)
    kept.clear()
    train_head.main(command)
    assert kept == ["inputs.pt", "checkpoint.pt"]
    rounds, _, accepted, right, same, *_ = map(int, re.findall(r"\d+", capsys.readouterr().out))
    assert same == rounds and accepted == right > rounds / 2
    with pytest.raises(SystemExit):
        train_head.main([*command, "--max-tokens=8"])
    assert "another --max-tokens" in capsys.readouterr().err


def test_a_second_pass_over_every_position_is_the_second_step_of_drafting(command):
    target = train_head.load(command[0], torch.float32)
    text = list(range(40, 52))
    trainer = train_head.Trainer(target, [text])
    hidden = trainer.hidden_states(text)
    first, second = trainer.draft(text, hidden)
    states = torch.cat([trainer.head.first_states(hidden[:8, :-1]), first[7:8]])
    causal = torch.ones(9, 9, dtype=torch.bool, device=train_head.DEVICE).tril()
    outputs, _ = trainer.head.forward(states, target.model.embed_tokens.weight[text[1:10]], causal, [])
    torch.testing.assert_close(second[7], outputs[-1])


def test_each_written_prompt_continues_its_tasks_opening(pairs):
    with engine((pairs["llama"][0], "none"), depth=0) as llm:
        prompts = write_prompts(llm, len(TASKS))
    for prompt, (opening, _, closing) in zip(prompts, TASKS, strict=True):
        assert prompt.startswith(opening.split("{")[0]) and prompt.endswith(closing)
        assert len(prompt) > len(opening + closing)
