"""Parses a request to Anthropic's Messages API into the equivalent chat `Call`."""

from dataclasses import replace
from typing import Any

from nebulasd import checks
from nebulasd.params import SamplingParams
from nebulasd.server.apis.messages_content import read_turns
from nebulasd.server.apis.protocol import SAMPLING, read_chat, read_one_sampling, to_params
from nebulasd.server.calls.body import (
    Json,
    fields_of,
    ignore_the_rest,
    model_name,
    one_of,
    switch,
    top_fields,
)
from nebulasd.server.calls.call import Call, Chat
from nebulasd.server.calls.formats import Format, read_format
from nebulasd.server.calls.tools import read_tools

FIELDS = (*SAMPLING, "model", "stream", "system", "tools", "tool_choice", "stop_sequences", "output_config")


def read_message(given: Json) -> Call:
    body = top_fields(given)
    checks.integer("max_tokens", body.get("max_tokens"), 0)
    if "stop_sequences" in body:
        with checks.blaming("stop_sequences"):
            body["stop"] = SamplingParams(
                stop=checks.items("stop_sequences", body.pop("stop_sequences"))
            ).stop
    sampling = read_one_sampling(body)
    if (budget := fields_of("thinking", body.get("thinking", {})).get("budget_tokens")) is not None:
        sampling["thinking_token_budget"] = checks.integer("thinking.budget_tokens", budget, 0)
    chat = read_conversation(body)
    return Call(
        model=model_name(body),
        **to_params(sampling),
        stream=switch(body, "stream", False),
        format=read_output_format(body),
        include_reasoning=chat.thinking is not False,
        chat=chat,
        ignored=ignore_the_rest(body, FIELDS),
    )


def read_conversation(body: Json) -> Chat:
    messages = read_turns(body.pop("system", ""), body.pop("messages", None))
    chat: Json = {"messages": messages, "chat_template_kwargs": body.pop("chat_template_kwargs", {})}
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        chat["continue_final_message"] = True
    given = checks.items("tools", body.pop("tools", []))
    tools = {"tools": [_tool(f"tools[{index}]", tool) for index, tool in enumerate(given)]}
    tools |= _choice(body.pop("tool_choice", None))
    return replace(
        read_chat(chat, read_tools(tools, flat=True)), thinking=_thinking(body.pop("thinking", None))
    )


def read_output_format(body: Json) -> Format | None:
    config = fields_of("output_config", body.pop("output_config", {}))
    name = "output_format" if "output_format" in body else "output_config.format"
    given = body.pop("output_format") if "output_format" in body else config.pop("format", None)
    ignore_the_rest(config, ["format"], "output_config.")
    return read_format(body, name, given, flat=True)


def _thinking(given: Any) -> bool | None:
    """Return whether to turn reasoning on, or None (`adaptive`) to leave that to the chat template."""
    if given is None:
        return False
    kind = one_of(
        "thinking.type", fields_of("thinking", given).get("type"), "enabled", "disabled", "adaptive"
    )
    return None if kind == "adaptive" else kind == "enabled"


def _tool(name: str, given: Any) -> Json:
    tool = fields_of(name, given)
    if tool.get("type", "custom") != "custom":
        return {"type": tool["type"]}  # only Anthropic knows its schema, so `read_tools` leaves it out
    about: Json = {key: tool[key] for key in ("name", "description") if key in tool}
    schema = checks.mapping(f"{name}.input_schema", tool.get("input_schema"))
    strict = {"strict": tool["strict"]} if "strict" in tool else {}
    return {"type": "function", **about, "parameters": schema, **strict}


def _choice(given: Any) -> Json:
    if given is None:
        return {}
    choice = fields_of("tool_choice", given)
    kind = one_of("tool_choice.type", choice.get("type"), "auto", "any", "tool", "none")
    named = {"any": "required", "tool": {"type": "function", "name": choice.get("name")}}
    parallel = not switch(choice, "disable_parallel_tool_use", False)
    return {"tool_choice": named.get(kind, kind), "parallel_tool_calls": parallel}
