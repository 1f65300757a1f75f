"""Every message's text reaches the prompt, under templates with the habits of published ones."""

import random
import re

import pytest

from nebulasd.model.checkpoint.hub import fetch
from nebulasd.text.chat import read_messages
from nebulasd.text.tokenizer import Tokenizer

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
CALLS = "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{% endfor %}"
ALTERNATE = (
    "{% if (m.role == 'user') != (loop.index0 is even) or m.role not in ('user', 'assistant') %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
)
FIRST_SYSTEM = "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"


def each(body, condition="true"):
    return "{% for m in messages if " + condition + " %}" + body + "{% endfor %}"


TEMPLATES = {
    "everything": "{{ tools | tojson }}" + each(TURN + CALLS),
    "only the first system message": FIRST_SYSTEM + each(TURN + CALLS, "m.role != 'system'"),
    "system only before a last user turn": each(
        "{% if loop.last and m.role == 'user' %}" + FIRST_SYSTEM + "{% endif %}" + TURN + CALLS,
        "m.role != 'system'",
    ),
    "strict alternation": each(ALTERNATE + TURN),
    "no roles but two": "{# system tool tools #}" + each(TURN, "m.role in ('user', 'assistant')"),
    "calls in place of text": each("{% if m.tool_calls %}" + CALLS + "{% else %}" + TURN + "{% endif %}"),
}


def random_conversation(rng):
    """Return a conversation whose texts are word0, word1 and so on, and the number of those texts."""
    words = (f"word{number}" for number in range(99))
    messages = []
    for role in [*rng.choices(["system", "developer", "user", "assistant", "call"], k=rng.randint(0, 5))]:
        if role == "call":
            content, function = next(words), {"name": "sky", "arguments": {"city": next(words)}}
            call = {"id": "a", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": content, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": "a", "content": next(words)})
        else:
            messages.append({"role": role, "content": next(words)})
    if not messages or messages[-1]["role"] != "tool":
        messages.append({"role": "user", "content": next(words)})
    return messages, int(next(words).removeprefix("word"))


def assert_nothing_is_lost(tokenizer, conversations):
    rng = random.Random(0)
    for _ in range(conversations):
        messages, count = random_conversation(rng)
        function = {"name": "unusual_name", "description": "A", "parameters": {"type": "object"}}
        tools = rng.choice([None, [{"type": "function", "function": function}]])
        prompt = tokenizer.decode(tokenizer.encode_chat(read_messages(messages), tools, None, 9999))
        assert sorted(map(int, re.findall(r"word(\d+)", prompt))) == [*range(count)], (messages, prompt)
        assert ("unusual_name" in prompt) == bool(tools)


@pytest.mark.parametrize("habit", TEMPLATES)
def test_every_text_reaches_the_prompt_once(tool_model, habit):
    assert_nothing_is_lost(Tokenizer("tiny", tool_model, TEMPLATES[habit]), 60)


@pytest.mark.download
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_every_text_reaches_the_prompt_under_published_templates(model):
    assert_nothing_is_lost(Tokenizer(model, fetch(model, weights=False)), 30)


def test_a_later_system_message_leaves_the_prefix_before_it_alone(tool_model):
    tokenizer = Tokenizer("tiny", tool_model, TEMPLATES["only the first system message"])
    roles = "system", "user", "assistant", "system", "user"
    messages = [{"role": role, "content": f"text {place}"} for place, role in enumerate(roles)]
    earlier, later = (tokenizer.encode_chat(messages[:end], None, None, 999) for end in (3, 5))
    assert later[: len(earlier)] == earlier


def test_a_template_that_cannot_show_a_message_is_named(tool_model):
    tokenizer = Tokenizer("tiny", tool_model, each(TURN, "m.role == 'user'"))
    messages = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    with pytest.raises(ValueError, match="which tiny's template leaves out"):
        tokenizer.encode_chat(messages, None, None, 999)
