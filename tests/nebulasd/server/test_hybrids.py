"""A model with recurrent layers behind the server, under a template in Qwen3.5's style."""

import json
from pathlib import Path

import pytest

from nebulasd import AsyncLLM
from tests.mtp import MtpOracle
from tests.nebulasd.helpers import CHAT, HELLO, answer_to, openai_client, serving
from tests.runtime.support import CPU
from tests.tiny import make_pair

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\n' }}</think>\n\n{% endif %}{% endif %}"
)
CALL = (
    "<tool_call>\n<function=sky>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": PARAMETERS}}]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder, _ = make_pair(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")
    Path(folder, "chat_template.jinja").write_text(TEMPLATE)
    return MtpOracle(folder).add_to(folder)


def test_an_answer_that_the_template_opened_with_think_has_reasoning_and_an_xml_call(target, engines):
    """The engine is scripted, since random weights write no call."""
    with AsyncLLM(target) as llm, serving(llm) as url:
        engines[0].answer = llm.tokenizer.encode(f"I should look.\n</think>\n\nLooking.\n\n{CALL}", 999)
        asked = dict(model="tiny", messages=HELLO, tools=TOOLS)
        message = answer_to(url, CHAT, asked)["choices"][0]["message"]
        chunks = openai_client(url).chat.completions.create(**asked, stream=True)
        deltas = [chunk.choices[0].delta for chunk in chunks]
    [call] = [call["function"] for call in message["tool_calls"]]
    assert (message["reasoning"], message["content"]) == ("I should look.", "Looking.")
    assert (call["name"], json.loads(call["arguments"])) == ("sky", {"city": "Oslo", "days": 2})
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == message["reasoning"]
    streamed = [each.function.arguments for delta in deltas for each in delta.tool_calls or []]
    assert "".join(streamed) == call["arguments"]


def test_a_second_chat_under_one_system_prompt_reports_cached_tokens(target, capfd):
    system = dict(role="system", content="Answer briefly. " * 8)  # its turn ends at position 136
    with AsyncLLM(target, **CPU, max_target_batch=4) as llm, serving(llm) as url:

        def ask(question, **body):
            messages = [system, dict(role="user", content=question)]
            reply = answer_to(url, CHAT, dict(messages=messages, max_tokens=8, temperature=0) | body)
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["message"]

        assert ask("Why is the sky blue?")[0] == 0
        cached, message = ask("How deep is the sea?")
        assert cached == 128 and ask("How deep is the sea?", cache_salt="another") == (0, message)
    assert "nebulasd: recurrent states, in requests: target on cpu 8\n" in capfd.readouterr().err
