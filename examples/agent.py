"""Runs the OpenAI Agents SDK against a local server. The agent passes one tool's result to another.

nebulasd serve HuggingFaceTB/SmolLM2-1.7B-Instruct --chat-template examples/smollm2_tools.jinja
python -m examples.agent http://127.0.0.1:8000/v1
"""

import asyncio
import sys
from dataclasses import replace
from typing import Any

from agents import (
    Agent,
    AgentHooks,
    ModelSettings,
    OpenAIResponsesModel,
    Runner,
    RunResult,
    Tool,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

QUESTION = "In which city does Maria live, and what is the weather there?"


@function_tool
def find_city(person: str) -> str:
    """Finds the city in which a person lives."""
    return {"Maria": "Lisbon"}.get(person, "unknown")


@function_tool
def get_weather(city: str) -> str:
    """Gets the weather in a city."""
    return {"Lisbon": "sunny, 24 degrees"}.get(city, "unknown")


class AnswerAfterTheWeather(AgentHooks):
    """SmolLM2 can choose a tool, but not when to stop. So calls are forced until the weather is known."""

    async def on_tool_end(self, context: Any, agent: Agent, tool: Tool, result: object) -> None:
        if tool.name == get_weather.name:
            agent.model_settings = replace(agent.model_settings, tool_choice="none")


async def ask(url: str) -> RunResult:
    set_tracing_disabled(True)  # otherwise the SDK sends each run to OpenAI
    async with AsyncOpenAI(base_url=url, api_key="none") as client:
        served = (await client.models.list()).data[0].id
        agent = Agent(
            name="assistant",
            instructions="First find the person's city. Then get the weather in that city.",
            tools=[find_city, get_weather],
            model=OpenAIResponsesModel(served, client),
            model_settings=ModelSettings(
                temperature=0, max_tokens=100, tool_choice="required", parallel_tool_calls=False
            ),
            reset_tool_choice=False,
            hooks=AnswerAfterTheWeather(),
        )
        return await Runner.run(agent, QUESTION, max_turns=5)


if __name__ == "__main__":
    result = asyncio.run(ask(sys.argv[1]))
    for item in result.to_input_list():
        if item.get("type") == "function_call":
            print(f"{item.get('name')}({item.get('arguments')})")
        elif item.get("type") == "function_call_output":
            print(f"  -> {item.get('output')}")
    print(result.final_output)
