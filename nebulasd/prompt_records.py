"""Finds the prompt in one record of a file, under the names that data sets give it."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from reprlib import repr as brief
from typing import Any

from nebulasd import checks
from nebulasd.chat import read_messages

Content = str | list[int] | list[dict[str, Any]]  # text, token ids or messages

_LIST_KEYS = ("messages", "turns", "conversations")
PROMPT_KEYS = ("prompt", "text", "instruction", *_LIST_KEYS)
_ID_KEYS = ("id", "question_id", "prompt_id", "task_id", "request_id", "custom_id")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message")
_INPUT_KEYS = ("input", "context")  # what an instruction is about, in Alpaca and in Dolly
_ANSWER_KEYS = ("output", "response")
OTHER_KEYS = (*_ID_KEYS, *_SYSTEM_KEYS, *_INPUT_KEYS, *_ANSWER_KEYS, "history", "tools", "category")
_SPEAKERS = {"human": "user"} | dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model"], "assistant")
_TEXT_TYPES = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Prompt:
    where: str  # for error messages
    content: Content
    id: Any = None
    category: str | None = None  # benchmarks report each one apart
    tools: list[Any] | None = None
    raw: bool = False  # the record itself asks for no chat template


def plain_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def holds_prompt(name: str, column: str | None) -> bool:
    return plain_key(name) in ((column,) if column else PROMPT_KEYS)


def choose(noun: str, names: Collection[str], matches: list[str]) -> str:
    """The one of `matches` that holds the prompt, where `names` are all the keys or columns."""
    keys = set(map(plain_key, names))
    if len(matches) > 1 and "instruction" in map(plain_key, matches):
        if keys & {*_INPUT_KEYS, *_ANSWER_KEYS}:  # Alpaca's `text` holds the answer too
            matches = [name for name in matches if plain_key(name) != "text"]
        if any(plain_key(name) not in ("instruction", "text") for name in matches):
            matches = [name for name in matches if plain_key(name) != "instruction"]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(brief(name) for name in islice(filter(None, names), 30))
    problem = "more than one could be the prompt" if matches else "none is known as a prompt"
    raise ValueError(f"of the {noun} {listed}, {problem}; name the right one with --column")


def is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {kind}


def is_conversation(value: Any) -> bool:
    return is_list_of(value, dict) and {"role", "content"} <= _renamed(value[0]).keys()


def to_prompt(where: str, record: Any, column: str | None) -> Prompt:
    if not isinstance(record, dict):
        return Prompt(where, _content(record))
    in_batch = isinstance(record.get("body"), dict) and not any(holds_prompt(key, column) for key in record)
    if in_batch:  # a line of OpenAI's batch format
        record = {**record, **record["body"]}
    fields = {plain_key(key): value for key, value in record.items() if value is not None}
    named = [key for key in record if holds_prompt(key, column)]
    key = plain_key(choose("keys", record, [key for key in named if record[key] is not None] or named))
    if key == "prompt" and not column and _prompt_gives_answer_away(fields):
        key = "instruction"
    content = _content(_prompt_value(key, fields))
    beside = {name: value for name, value in fields.items() if name != key and _is_filled(value)}
    tools = _decoded("tools", beside.get("tools"))
    tools = tools if is_list_of(tools, dict) else None
    if (earlier := _earlier_turns(beside)) or tools:
        content = _after(earlier, content)
    category = str(beside.get("category", "")).strip() or None
    return Prompt(where, content, _id(fields), category, tools, raw=in_batch and key == "prompt")


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _is_filled(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    return value not in (None, "", []) and value == value


def _id(fields: dict[str, Any]) -> Any:
    id = _first(fields, _ID_KEYS)
    try:
        json.dumps(id, allow_nan=False)
    except ValueError:
        raise ValueError(
            f"the id is {brief(id)}, which JSON cannot hold; give text or a finite number"
        ) from None
    return id


def _prompt_gives_answer_away(fields: dict[str, Any]) -> bool:
    """Some copies of Alpaca call their training text `prompt`."""
    prompt, answer = fields.get("prompt"), _first(fields, _ANSWER_KEYS)
    if "instruction" not in fields or not isinstance(prompt, str) or not isinstance(answer, str):
        return False
    return bool(answer.strip()) and prompt.rstrip().endswith(answer.strip())


def _prompt_value(key: str, fields: dict[str, Any]) -> Any:
    value = fields.get(key)
    if key in _LIST_KEYS:
        value = _decoded(key, value)
    if key == "turns" and isinstance(value, list) and value and not is_conversation(value):
        return value if is_list_of(value, int) else value[0]  # later turns follow answers yet to be given
    if key == "instruction" and value and _is_filled(about := _first(fields, _INPUT_KEYS)):
        texts = _text(key, value), _text("input", str(about) if type(about) is int else about)
        return "\n\n".join(text for text in texts if text.strip())
    return value


def _decoded(name: str, value: Any) -> Any:
    """A CSV cell holds a list as JSON."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    try:
        return checks.json_text(name, value)
    except ValueError:
        raise ValueError(f"{name} must be a list in JSON, not {brief(value)}") from None


def _earlier_turns(fields: dict[str, Any]) -> list[dict[str, Any]]:
    turns = []
    if (system := _first(fields, _SYSTEM_KEYS)) is not None:
        turns.append({"role": "system", "content": _text("system", system)})
    history = _decoded("history", fields.get("history"))
    if is_conversation(history):
        turns += _messages(history)
    elif is_list_of(history, list):
        for pair in history:
            if len(pair) != 2:
                raise ValueError(f"history must hold pairs of question and answer, not {brief(pair)}")
            turns.append({"role": "user", "content": _text("history", pair[0])})
            turns.append({"role": "assistant", "content": _text("history", pair[1])})
    return turns


def _after(earlier: list[dict[str, Any]], content: Any) -> list[dict[str, Any]]:
    if is_list_of(content, int):
        raise ValueError("system, history and tools cannot go with a prompt of token ids")
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return messages if messages[: len(earlier)] == earlier else earlier + messages


def _content(value: Any) -> Content:
    if is_list_of(value, int):
        return value
    turns = [value] if isinstance(value, dict) else value
    if is_list_of(turns, dict) and any("role" in _renamed(turn) for turn in turns):
        messages = _messages(turns)
        while messages and messages[-1]["role"] == "assistant":  # a data set's own answer
            messages.pop()
        if not messages:
            raise ValueError("the conversation has no turn for the model to answer")
        if not any(message["content"].strip() for message in messages):
            raise ValueError("the prompt is empty")
        return messages
    if not isinstance(value, str | dict | None) and value != [] and not is_list_of(value, dict):
        raise ValueError(f"a prompt is text, a list of token ids or a list of messages, not {brief(value)}")
    if value is None or not (text := _text("the prompt", value)).strip():
        raise ValueError("the prompt is empty")
    return text


def _messages(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    messages = [_renamed(turn) for turn in turns]
    for place, message in enumerate(messages):
        if isinstance(role := message.get("role"), str):
            message["role"] = _SPEAKERS.get(plain_key(role), plain_key(role))
        if message.get("content") is not None:
            message["content"] = _text(f"messages[{place}].content", message["content"])
    return read_messages(messages)


def _renamed(given: dict[str, Any]) -> dict[str, Any]:
    names = {"from": "role", "value": "content", "parts": "content"}  # ShareGPT's and Gemini's
    return {names.get(plain_key(key), plain_key(key)): value for key, value in given.items()}


def _text(name: str, value: Any) -> str:
    """Text that is given as a string, as an object that holds it, or as a list of such parts."""
    if isinstance(value, list):
        return "\n".join(_text(name, part) for part in value)
    if isinstance(value, dict):
        part = _renamed(value)
        if part.get("type", "text") not in _TEXT_TYPES:
            raise ValueError(f"{name} has a part of type {brief(part['type'])}; only text is supported")
        if (inner := _first(part, ("content", "text"))) is not None:
            return _text(name, inner)
    return checks.text(name, value)
