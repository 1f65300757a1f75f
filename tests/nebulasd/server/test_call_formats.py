"""A whole tool round under a small template for each family, which behaves as the published one does."""

import json
import shutil

import pytest

from nebulasd import AsyncLLM
from nebulasd.model.step.grammar import Matcher
from tests.nebulasd.helpers import CHAT, HELLO, answer_to, openai_client, refusal_of, serving
from tests.tiny import make_tokenizer

TURNS = "{{ tools | tojson }}{% for m in messages %}{{ m.role }} {{ m.content }}CALLS<|im_end|>{% endfor %}"
EACH = "{% for call in m.tool_calls or [] %}CALL{% endfor %}"
NINE = "{% if call.id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"
ONE = "{% if 'tool_calls' in m and m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}"
JSON = "{{ call.function | tojson }}"
XML = "{% for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}{% endfor %}"
SKY = '{"name": "sky", "arguments": {"city": "Oslo"}}'
FAMILIES = {  # a template's calls, its mark's token, what the model writes, and how many calls that is
    "qwen": (
        EACH.replace("CALL", "<tool_call>" + JSON),
        "<tool_call>",
        f"<tool_call>\n{SKY}\n</tool_call>",
        1,
    ),
    "coder": (
        EACH.replace("CALL", "<tool_call>" + XML),
        "<tool_call>",
        "<tool_call>\n<function=sky>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
        1,
    ),
    "text only": ("{# write <tool_call> #}", "<tool_call>", f"<tool_call>{SKY}</tool_call>", 1),
    "granite": ("{# write <|tool_call|> #}", "<|tool_call|>", f"<|tool_call|>[{SKY}, {SKY}]", 2),
    "llama": (
        "{# ipython #}" + ONE + EACH.replace("CALL", JSON),
        "<|python_tag|>",
        f" {SKY}; {SKY}".replace("arguments", "parameters"),
        1,
    ),
    "llama tagged": (
        "{# ipython #}" + EACH.replace("CALL", JSON),
        "<|python_tag|>",
        f"<|python_tag|>{SKY}",
        1,
    ),
    "mistral": (
        EACH.replace("CALL", "[TOOL_CALLS]" + NINE + JSON),
        "[TOOL_CALLS]",
        f"[TOOL_CALLS] [{SKY}, {SKY}]",
        2,
    ),
    "mistral named": (
        EACH.replace("CALL", "[TOOL_CALLS]" + NINE + JSON),
        "[TOOL_CALLS]",
        '[TOOL_CALLS]sky[ARGS]{"city": "Oslo"}[TOOL_CALLS]sky[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}',
        2,
    ),
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": CITY}}]


def with_template(tool_model, folder, template, *special):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(shutil.copytree(tool_model, folder / "target"))
    return AsyncLLM(str(folder / "target"), "none")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("has_token", [False, True])
def test_a_whole_round(family, has_token, tool_model, engines, tmp_path):
    calls, mark, written, count = FAMILIES[family]
    tokens = [mark, "[ARGS]"] * has_token
    with (
        with_template(tool_model, tmp_path, TURNS.replace("CALLS", calls), *tokens) as llm,
        serving(llm) as url,
    ):
        llm.max_model_len, engine, chat = 4096, engines[0], openai_client(url).chat.completions
        engine.answer = llm.tokenizer.encode(written, 999)
        whole = chat.create(model="tiny", messages=HELLO, tools=TOOLS).choices[0]
        deltas = [
            each.choices[0].delta
            for each in chat.create(model="tiny", messages=HELLO, tools=TOOLS, stream=True)
        ]
        called = [call.function for call in whole.message.tool_calls]
        assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
        assert [(each.name, json.loads(each.arguments)) for each in called] == [
            ("sky", {"city": "Oslo"})
        ] * count
        streamed = [call.function.arguments for delta in deltas for call in delta.tool_calls or []]
        assert "".join(streamed) == "".join(each.arguments for each in called)

        engine.answer = answer = '{"name": "Bob", "parameters": {}}'
        results = [
            dict(role="tool", tool_call_id=call.id, content="clear") for call in whole.message.tool_calls
        ]
        last = chat.create(model="tiny", messages=[*HELLO, whole.message, *results], tools=TOOLS).choices[0]
        assert (last.message.content, last.message.tool_calls) == (answer, None)
        prompt = llm.tokenizer.decode([engine.next_request() for _ in range(3)][-1].prompt)
        assert prompt.count("Oslo") == prompt.count("clear") == count


@pytest.mark.parametrize(
    "family, call", [("llama", SKY.replace("arguments", "parameters")), ("mistral", f"[TOOL_CALLS][{SKY}]")]
)
def test_a_grammar_constrains_a_call_to_the_familys_format(family, call, tool_model, engines, tmp_path):
    def allows(text):
        matcher = Matcher(grammar)
        matcher.follow(0, llm.tokenizer.encode(text, 999))
        return matcher.ready and matcher.parser.is_accepting()

    calls, mark, *_ = FAMILIES[family]
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with with_template(tool_model, tmp_path, TURNS.replace("CALLS", calls), mark) as llm, serving(llm) as url:
        engines[0].answer = llm.tokenizer.encode(call, 999)
        for choice in "required", "auto":
            reply = answer_to(url, CHAT, dict(messages=HELLO, tools=strict, tool_choice=choice, stop="Oslo"))
            assert (
                reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Oslo"}'
            )
            grammar = engines[0].next_request().grammar
            assert [*map(allows, (call, call.replace("city", "town"), "Hi"))] == [
                True,
                False,
                choice == "auto",
            ]


CALL = {"id": "a", "type": "function", "function": {"name": "sky", "arguments": "{}"}}


@pytest.mark.parametrize(
    "message, field",
    [
        ({"role": "assistant", "function_call": CALL["function"]}, "function_call"),
        ({"role": "assistant", "content": "a", "prefix": True}, "prefix"),
        ({"role": "user", "content": "a", "images": ["AAAA"]}, "images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_a_template_would_drop_is_refused(message, field, tool_model, engines, tmp_path):
    template = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
    with with_template(tool_model, tmp_path, template) as llm, serving(llm) as url:
        assert refusal_of(url, CHAT, dict(messages=[*HELLO, message]))[0] == f"messages[1].{field}"


def test_tools_are_described_where_a_template_reads_only_a_messages_own(tool_model, engines, tmp_path):
    """Phi-4-mini's template reads tools only from a message."""
    template = "{% for m in messages %}{{ m.content }}{{ m['tools'] if 'tools' in m }}{% endfor %}"
    with with_template(tool_model, tmp_path, template) as llm:
        llm.max_model_len = 4096
        assert json.dumps(TOOLS[0]) in llm.tokenizer.decode(llm.encode_chat(HELLO, tools=TOOLS))


def test_harmless_fields_are_accepted_and_reasoning_can_be_left_out(scripted):
    url, engine = scripted
    engine.answer = "<think>a</think>b"
    harmless = dict(client_metadata={"a": 1}, session_id="s", priority=3, bad_words=[], verbosity="medium")
    messages = [HELLO[0] | dict(images=[], tool_calls=[], id="m")]
    for shown in True, False:
        reply = answer_to(url, CHAT, dict(messages=messages, include_reasoning=shown) | harmless)
        message = reply["choices"][0]["message"]
        assert (message["content"], message.get("reasoning")) == ("b", "a" if shown else None)
    for field in dict(temprature=0), dict(bad_words=["a"]), dict(enable_thinking=False):
        assert refusal_of(url, CHAT, dict(messages=HELLO) | field)[0] in field
    text = {"type": "text", "schema": CITY}
    assert refusal_of(url, CHAT, dict(messages=HELLO, response_format=text))[0] == "response_format.schema"
