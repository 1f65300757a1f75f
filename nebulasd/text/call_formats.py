"""How each family of models sets a call of a tool apart from its text, as its chat template shows."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    sign: str  # in a template that asks for this format
    opening: str
    closing: str = ""  # with none, calls end where their JSON does
    bare: bool = False  # a reply that starts with a call needs no opening
    key: str = "arguments"
    several: bool = True  # whether the template takes several calls in one turn
    id_length: int = 0  # that the template insists on

    @property
    def marks(self) -> tuple[str, ...]:
        return (self.opening, self.closing) if self.closing else (self.opening,)

    def spelled(self, calls: list[Message]) -> str:
        functions = (
            {"name": own["function"].get("name"), self.key: own["function"]["arguments"]} for own in calls
        )
        texts = [json.dumps(function, ensure_ascii=False) for function in functions]
        if self.closing:
            return "\n".join(f"{self.opening}\n{text}\n{self.closing}" for text in texts)
        return f"{self.opening}[{', '.join(texts)}]"


QWEN = CallFormat(sign="<tool_call>", opening="<tool_call>", closing="</tool_call>")
MISTRAL = CallFormat(sign="[TOOL_CALLS]", opening="[TOOL_CALLS]", id_length=9)
LLAMA = CallFormat(sign="ipython", opening="<|python_tag|>", bare=True, key="parameters", several=False)
GRANITE = CallFormat(sign="<|tool_call|>", opening="<|tool_call|>")
FORMATS = (QWEN, MISTRAL, LLAMA, GRANITE)


def call_format(template: str) -> CallFormat:
    """A template that shows none gets Qwen's, which a grammar can still force."""
    return next((each for each in FORMATS if each.sign in template), QWEN)


def as_the_template_wants(message: Message, template: str) -> Message:
    """Earlier calls, with ids that the template takes, or as text if it does not lay them out itself."""
    form = call_format(template)
    message = dict(message)
    if form.id_length and "tool_call_id" in message:
        message["tool_call_id"] = _short(message["tool_call_id"], form.id_length)
    if "tool_calls" not in message:
        return message
    if "tool_calls" not in template:
        texts = [message["content"], form.spelled(message.pop("tool_calls"))]
        message["content"] = "\n".join(filter(None, texts))
    elif form.id_length:
        calls = message["tool_calls"]
        message["tool_calls"] = [call | {"id": _short(call.get("id"), form.id_length)} for call in calls]
    return message


def _short(id: Any, length: int) -> str:
    fits = isinstance(id, str) and len(id) == length and id.isalnum()
    return id if fits else hashlib.sha256(ascii(id).encode()).hexdigest()[:length]
