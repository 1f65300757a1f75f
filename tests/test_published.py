"""Published weights of the later families, on a CPU. They take 11 GB of disk, and 14 GB of memory."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from nebulasd import LLM, SamplingParams
from tests.nebulasd.helpers import openai_client, serve_command
from tests.runtime.support import CPU

pytestmark = [pytest.mark.slow, pytest.mark.download, pytest.mark.own_forks, pytest.mark.timeout(1800)]

SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = dict(name="get_weather", description="The weather in a city now.")
QUICK = dict(reasoning_effort="none", temperature=0, max_tokens=60)


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("name", [SMOLLM3, GRANITE])
def test_tokens_and_logprobs_are_those_of_transformers(name):
    chats = [user("Why is the sky blue?"), user("Write 東京 and 🌊 three times, then naïve in Greek.")]
    params = dict(temperature=0, max_tokens=32, logprobs=0)
    with LLM(name, DRAFT, depth=4, **CPU) as llm:
        batch = [llm.encode_chat(chat, chat_template_kwargs=dict(enable_thinking=False)) for chat in chats]
        results = llm.generate(batch, SamplingParams(**params))
        plain = llm.generate(batch, SamplingParams(**params, speculate=False))
    assert [own.logprobs for own in results] == [own.logprobs for own in plain]
    assert results[0].stats.tokens_per_round > 1.5
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for result in results:
        with torch.no_grad():
            text = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
            best = model(text, logits_to_keep=len(result.token_ids)).logits[0].log_softmax(1).max(1)
        assert best.indices.tolist() == result.token_ids
        assert [own.logprob for own in result.logprobs] == pytest.approx(best.values.tolist(), abs=1e-3)


def tool_round(chat, **options):
    options |= dict(tools=[{"type": "function", "function": WEATHER | dict(parameters=CITY)}])
    messages = user("What is the weather in Oslo?")
    first = chat.create(messages=messages, **options).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Oslo"})
    result = dict(role="tool", tool_call_id=call.id, content='{"celsius": 17, "sky": "clear"}')
    assert (
        "17" in chat.create(messages=[*messages, first.message, result], **options).choices[0].message.content
    )


def test_granite_makes_a_tool_round():
    with serve_command("--target", GRANITE) as (url, _):
        tool_round(openai_client(url).chat.completions, model=GRANITE, temperature=0, max_tokens=60)


@pytest.fixture(scope="class")
def url():
    with serve_command("--target", SMOLLM3, "--draft", DRAFT) as (url, _):
        yield url


class TestSmolLM3:
    def test_a_tool_round_through_openais_client(self, url):
        tool_round(openai_client(url).chat.completions, model=SMOLLM3, **QUICK)

    def test_a_tool_round_through_anthropics_client(self, url):
        api = pytest.importorskip("anthropic").Anthropic(base_url=url, api_key="none").messages
        body = dict(model=SMOLLM3, max_tokens=60, tools=[WEATHER | dict(input_schema=CITY)])
        body |= dict(extra_body=dict(temperature=0))
        messages = user("What is the weather in Oslo?")
        with api.stream(messages=messages, **body) as stream:
            first = stream.get_final_message()
        assert (first.stop_reason, first.content[-1].input) == ("tool_use", {"city": "Oslo"})
        result = dict(type="tool_result", tool_use_id=first.content[-1].id, content='{"celsius": 17}')
        messages += [dict(role="assistant", content=first.content), *user([result])]
        last = api.create(messages=messages, **body)
        assert "17" in last.content[0].text and last.usage.cache_read_input_tokens

    @pytest.mark.parametrize("effort", ["none", "low"])
    def test_a_schema_holds_with_and_without_reasoning(self, url, effort):
        messages = [{"role": "system", "content": "Be brief."}, *user("Which city is Norway's capital?")]
        format = dict(type="json_schema", json_schema=dict(name="answer", schema=CITY))
        options = QUICK | dict(reasoning_effort=effort, max_tokens=600, response_format=format)
        reply = openai_client(url).chat.completions.create(model=SMOLLM3, messages=messages, **options)
        message = reply.choices[0].message
        assert json.loads(message.content)["city"] == "Oslo"
        assert bool(getattr(message, "reasoning", None)) == (effort != "none")

    def test_a_fact_is_found_in_8000_tokens(self, url):
        rng = random.Random(0)
        lines = [
            f"Crate {n} holds {rng.randrange(10, 99)} {rng.choice(['nails', 'pears'])}." for n in range(900)
        ]
        lines.insert(300, "The key to the warehouse is under the purple anvil.")
        question = "\n".join([*lines, "", "Where is the key to the warehouse?"])
        chat = openai_client(url).with_options(timeout=1700).chat.completions
        reply = chat.create(model=SMOLLM3, messages=user(question), **QUICK | dict(max_tokens=24))
        assert reply.usage.prompt_tokens > 8000 and "purple anvil" in reply.choices[0].message.content
