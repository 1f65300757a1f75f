"""Reads a request to Anthropic's Messages API as the chat that it stands for."""

from reprlib import repr as brief
from typing import Any

from nebulasd import checks
from nebulasd.params import SamplingParams
from nebulasd.server.apis.protocol import read_chat, read_one_sampling
from nebulasd.server.calls.body import (
    Json,
    fields_of,
    model_name,
    one_of,
    refuse_the_rest,
    switch,
    top_fields,
)
from nebulasd.server.calls.call import Call, Chat
from nebulasd.server.calls.formats import Format, read_format
from nebulasd.server.calls.tools import read_tools
from nebulasd.text.chat import read_content

HINTS = ("context_management", "inference_geo", "speed", "betas")  # about serving, not about the answer
# Claude Code opens its system prompt with a line that changes in every request, which would hide the prefix.
BILLING = "x-anthropic-billing-header:"


def read_message(given: Json) -> Call:
    body = top_fields(given)
    checks.integer("max_tokens", body.get("max_tokens"), 1)
    if "stop_sequences" in body:
        with checks.blaming("stop_sequences"):
            body["stop"] = SamplingParams(
                stop=checks.items("stop_sequences", body.pop("stop_sequences"))
            ).stop
    params = SamplingParams(**read_one_sampling(body))
    thinks = _thinking(body.get("thinking"))
    call = Call(
        model=model_name(body),
        params=params,
        stream=switch(body, "stream", False),
        format=read_output_format(body),
        include_reasoning=thinks is not False,
        chat=read_conversation(body),
    )
    refuse_the_rest(body, {})
    return call


def read_conversation(body: Json) -> Chat:
    for name in HINTS:
        body.pop(name, None)
    messages = _system(body.pop("system", ""))
    for place, message in enumerate(checks.items("messages", body.pop("messages", None))):
        messages += _turns(f"messages[{place}]", message)
    thinks = _thinking(body.pop("thinking", None))
    variables = {} if thinks is None else {"enable_thinking": thinks}
    variables |= checks.mapping("chat_template_kwargs", body.pop("chat_template_kwargs", {}))
    chat: Json = {"messages": messages, "chat_template_kwargs": variables}
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        chat["continue_final_message"] = True
    tools = [
        _tool(f"tools[{i}]", tool) for i, tool in enumerate(checks.items("tools", body.pop("tools", [])))
    ]
    return read_chat(chat, read_tools({"tools": tools, **_choice(body.pop("tool_choice", None))}, flat=True))


def read_output_format(body: Json) -> Format | None:
    config = fields_of("output_config", body.pop("output_config", {}))
    name = "output_format" if "output_format" in body else "output_config.format"
    given = body.pop("output_format") if "output_format" in body else config.pop("format", None)
    config.pop("effort", None)  # advice, which a model may ignore
    refuse_the_rest(config, {}, "output_config.")
    return read_format(body, name, given, flat=True)


def _thinking(given: Any) -> bool | None:
    """None leaves it to the model. `budget_tokens` is an aim and no limit, so nothing holds a model to it."""
    if given is None:
        return False
    kind = one_of(
        "thinking.type", fields_of("thinking", given).get("type"), "enabled", "disabled", "adaptive"
    )
    return None if kind == "adaptive" else kind == "enabled"


def _system(given: Any) -> list[Json]:
    if isinstance(given, list):
        given = [part for part in given if not (isinstance(part, dict) and _is_billing(part.get("text")))]
    text = read_content("system", given)
    return [{"role": "system", "content": text}] if text else []


def _is_billing(text: Any) -> bool:
    return isinstance(text, str) and text.startswith(BILLING) and "\n" not in text.strip()


def _turns(name: str, given: Any) -> list[Json]:
    """The results of tools come inside a user's message, and each becomes a turn before it."""
    message = fields_of(name, given)
    role = one_of(f"{name}.role", message.get("role"), "user", "assistant", "system")
    content = message.get("content")
    if not isinstance(content, list):
        return [{"role": role, "content": checks.text(f"{name}.content", content)}]
    parts: dict[str, list[Any]] = {"text": [], "thinking": [], "tool_use": [], "tool_result": []}
    kinds = ("text", "thinking", "tool_use") if role == "assistant" else ("text", "tool_result")
    for place, block in enumerate(content):
        path = f"{name}.content[{place}]"
        kind: Any = checks.mapping(path, block).get("type")
        if kind in kinds:
            parts[kind].append(_block(path, kind, block))
        elif kind != "redacted_thinking":  # only its maker could read that
            raise checks.bad(f"{path}.type", f"is {brief(kind)}; here only {', '.join(kinds)} are supported")
    turn: Json = {"role": role, "content": "\n".join(parts["text"])}
    if parts["thinking"]:
        turn["reasoning"] = "\n".join(parts["thinking"])
    if parts["tool_use"]:
        turn["tool_calls"] = parts["tool_use"]
    return parts["tool_result"] + [turn] * bool(parts["text"] or not parts["tool_result"])


def _block(path: str, kind: str, block: Json) -> str | Json:
    def text(key: str) -> str:
        return checks.text(f"{path}.{key}", block.get(key))

    if kind == "tool_use":
        function = {"name": text("name"), "arguments": checks.mapping(f"{path}.input", block.get("input"))}
        return {"id": text("id"), "type": "function", "function": function}
    if kind == "tool_result":
        result = read_content(f"{path}.content", block.get("content") or "")
        result = f"Error: {result}" if block.get("is_error") else result
        return {"role": "tool", "tool_call_id": text("tool_use_id"), "content": result}
    return text(kind)


def _tool(name: str, given: Any) -> Json:
    tool = fields_of(name, given)
    if tool.get("type", "custom") != "custom":
        raise checks.bad(
            f"{name}.type", f"is {brief(tool['type'])}; only tools with an input_schema run here"
        )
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
