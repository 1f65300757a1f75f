"""Finds the prompt in one record of a file, under the names that data sets give it."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from reprlib import repr as brief
from typing import Any

from nebulasd import checks
from nebulasd.text.chat import MEDIA, read_messages

Content = str | list[int] | list[dict[str, Any]]  # text, token ids or messages

_LIST_KEYS = ("messages", "turns", "conversations")
PROMPT_KEYS = ("prompt", "text", "instruction", *_LIST_KEYS)
_ID_KEYS = ("id", "question_id", "prompt_id", "task_id", "request_id", "custom_id")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message")
_INPUT_KEYS = ("input", "context", "contexts", "passages", "documents")  # what the prompt is about
_HISTORY_KEYS = ("history", "chat_history")
_TOOL_KEYS = ("tools", "functions")
_ANSWER_KEYS = ("output", "response")
BESIDE_KEYS = (*_SYSTEM_KEYS, *_INPUT_KEYS, *_HISTORY_KEYS, *_TOOL_KEYS, *MEDIA)  # meant for the model too
OTHER_KEYS = (*_ID_KEYS, *BESIDE_KEYS, *_ANSWER_KEYS, "instruction", "category")
_ASKERS = ("user", "human", "question", "query", "prompt", "input")  # the keys of an exchange in a history
_ANSWERERS = ("bot", "assistant", "gpt", "ai", "model", "answer", *_ANSWER_KEYS)
_QUOTE_CHARS = 32
_SPEAKERS = {"human": "user"} | dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model"], "assistant")
_TEXT_TYPES = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Prompt:
    where: str  # for error messages
    content: Content
    id: Any = None
    category: str | None = None  # benchmarks report each category separately
    tools: list[Any] | None = None
    raw: bool = False  # the record itself asks for no chat template
    later_turns: tuple[Any, ...] = ()  # the user's further turns, unchecked; each follows a future answer


def plain_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def holds_prompt(name: str, column: str | None) -> bool:
    """Whether a key or column name is the user's `column`, or without one, a usual name for a prompt."""
    return plain_key(name) in ((column,) if column else PROMPT_KEYS)


def choose(noun: str, names: Collection[str], matches: list[str]) -> str:
    """Return the one name in `matches` that has the prompt. `names` are all the keys or columns."""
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
    return is_list_of(value, dict) and {"role", "content"} <= _standard_keys(value[0]).keys()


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
    beside = {name: value for name, value in fields.items() if name != key and _is_filled(value)}
    for name in beside.keys() & MEDIA:
        raise ValueError(f"{name} is not supported; only text is")
    content = _with_inputs(_content(_prompt_value(key, fields)), beside)
    if (
        not column
        and "instruction" in beside
        and not _contains_text(content, _text("instruction", beside["instruction"]))
    ):
        raise ValueError(f"{key} lacks the record's instruction; name the right one with --column")
    tools = _tools(beside)
    if (earlier := _earlier_turns(beside)) or tools:
        content = _prepend_turns(earlier, content)
    category = str(beside.get("category", "")).strip() or None
    raw = in_batch and key == "prompt"
    return Prompt(where, content, _id(fields), category, tools, raw, _later_turns(key, fields))


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _is_filled(value: Any) -> bool:
    """Whether a field has content. NaN counts as empty, since pandas writes an empty cell so."""
    return value not in (None, "", [], {}, "[]") and value == value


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
    """Whether `prompt` ends in the answer. Some copies of Alpaca give their training text that name."""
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
    return value


def _later_turns(key: str, fields: dict[str, Any]) -> tuple[Any, ...]:
    turns = _decoded(key, fields[key]) if key == "turns" else None
    are_questions = isinstance(turns, list) and not is_conversation(turns) and not is_list_of(turns, int)
    return tuple(turns[1:]) if turns and are_questions else ()


def _with_inputs(content: Content, fields: dict[str, Any]) -> Content:
    """Append the record's input fields, such as `context`, unless the prompt already quotes them.

    A short input may appear in a plain prompt by coincidence, so there it is appended anyway.
    """
    for name in (name for name in _INPUT_KEYS if name in fields):
        value = fields[name]
        text = _text(name, str(value) if type(value) in (int, float) else value)
        is_rendered = "instruction" in fields or not isinstance(content, str) or len(text) >= _QUOTE_CHARS
        if not text.strip() or (is_rendered and _contains_text(content, text)):
            continue
        if not isinstance(content, str):
            raise ValueError(f"{name} can go only with a prompt that is text")
        content = f"{content}\n\n{text}"
    return content


def _contains_text(content: Any, text: str) -> bool:
    texts = (
        [content] if isinstance(content, str) else [each["content"] for each in content if type(each) is dict]
    )
    return any(text.strip() in each for each in texts)


def _decoded(name: str, value: Any) -> Any:
    """Parse a string that looks like a JSON list or object, which is how a CSV cell stores one."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return checks.json_text(name, value)
    except ValueError:
        raise ValueError(f"{name} must be a list in JSON, not {brief(value)}") from None


def _tools(fields: dict[str, Any]) -> list[Any] | None:
    tools: list[Any] = []
    for name in (name for name in _TOOL_KEYS if name in fields):
        value = _decoded(name, fields[name])
        listed = [value] if isinstance(value, dict) else value
        if not is_list_of(listed, dict):
            raise ValueError(f"{name} must be an object or a list of objects, not {brief(value)}")
        tools += listed if name == "tools" else [{"type": "function", "function": each} for each in listed]
    return tools or None


def _earlier_turns(fields: dict[str, Any]) -> list[dict[str, Any]]:
    systems = dict.fromkeys(_text(name, fields[name]) for name in _SYSTEM_KEYS if name in fields)
    turns = [{"role": "system", "content": "\n\n".join(systems)}] if systems else []
    for name in (name for name in _HISTORY_KEYS if name in fields):
        history = _decoded(name, fields[name])
        if is_conversation(history):
            turns += _messages(history)
            continue
        for question, answer in _exchanges(name, history):
            turns.append({"role": "user", "content": _text(name, question)})
            turns.append({"role": "assistant", "content": _text(name, answer)})
    return turns


def _exchanges(name: str, history: Any) -> list[list[Any]]:
    pairs = history if isinstance(history, list) else [history]
    if is_list_of(pairs, str):
        pairs = [pairs[first : first + 2] for first in range(0, len(pairs), 2)]
    elif is_list_of(pairs, dict):
        pairs = [[_first(_standard_keys(pair), keys) for keys in (_ASKERS, _ANSWERERS)] for pair in pairs]
    if not all(isinstance(pair, list) and len(pair) == 2 and None not in pair for pair in pairs):
        raise ValueError(f"{name} must hold messages, or pairs of question and answer, not {brief(history)}")
    return pairs


def _prepend_turns(earlier: list[dict[str, Any]], content: Any) -> list[dict[str, Any]]:
    if is_list_of(content, int):
        raise ValueError("system, history and tools cannot go with a prompt of token ids")
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return messages if messages[: len(earlier)] == earlier else earlier + messages


def _content(value: Any) -> Content:
    if is_list_of(value, int):
        return value
    turns = [value] if isinstance(value, dict) else value
    if is_list_of(turns, dict) and any("role" in _standard_keys(turn) for turn in turns):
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
    messages = [_standard_keys(turn) for turn in turns]
    for place, message in enumerate(messages):
        if isinstance(role := message.get("role"), str):
            message["role"] = _SPEAKERS.get(plain_key(role), plain_key(role))
        if message.get("content") is not None:
            message["content"] = _text(f"messages[{place}].content", message["content"])
    return read_messages(messages)


def _standard_keys(given: dict[str, Any]) -> dict[str, Any]:
    names = {"from": "role", "value": "content", "parts": "content"}  # ShareGPT's and Gemini's
    return {names.get(plain_key(key), plain_key(key)): value for key, value in given.items()}


def _text(name: str, value: Any) -> str:
    """Return the text of a string, of an object that contains one, or of a list of such parts."""
    if isinstance(value, list):
        return "\n".join(_text(name, part) for part in value)
    if isinstance(value, dict):
        part = _standard_keys(value)
        if part.get("type", "text") not in _TEXT_TYPES:
            raise ValueError(f"{name} has a part of type {brief(part['type'])}; only text is supported")
        if (inner := _first(part, ("content", "text"))) is not None:
            return _text(name, inner)
    return checks.text(name, value)
