"""The tool-call format of each model family, and how to recognise it from a chat template."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

Message = dict[str, Any]

XML = "<function="  # the start of a call in Qwen3-Coder's format


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    signs: tuple[str, ...]  # a template that uses this format contains all of these
    opening: str
    closing: str = ""  # if empty, a call ends where its JSON does
    other_openings: tuple[str, ...] = ()  # what some of the family's models write instead
    bare_start: str = ""  # a reply that starts with this character may be a call with no opening
    is_xml: bool = False  # such a model sometimes starts a call with XML, and leaves the opening out
    key: str = "arguments"  # the JSON key of a call's arguments
    several: bool = True  # whether the template takes several calls in one turn
    id_length: int = 0  # the length of call ids that the template insists on, or 0

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.opening, *self.other_openings)

    @property
    def marks(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.openings, self.closing, XML if self.is_xml else "")))

    @property
    def usually_bare(self) -> bool:
        """Whether the model was trained to leave the opening out."""
        return self.bare_start == "{"

    def is_shown_by(self, template: str) -> bool:
        return all(sign in template for sign in self.signs)

    def spelled(self, calls: list[Message]) -> str:
        """Write tool calls as text in this format."""
        functions = (
            {"name": call["function"].get("name"), self.key: call["function"]["arguments"]} for call in calls
        )
        texts = [json.dumps(function, ensure_ascii=False) for function in functions]
        if self.closing:
            return "\n".join(f"{self.opening}\n{text}\n{self.closing}" for text in texts)
        return self.opening + (f"[{', '.join(texts)}]" if self.several else "; ".join(texts))

    def with_fitting_ids(self, message: Message) -> Message:
        """Return the message with its tool-call ids hashed, if need be, to the length the template needs."""
        if not self.id_length:
            return message
        message = dict(message)
        if "tool_call_id" in message:
            message["tool_call_id"] = self._fitting(message["tool_call_id"])
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": self._fitting(call.get("id"))} for call in calls]
        return message

    def _fitting(self, id: Any) -> str:
        fits = isinstance(id, str) and len(id) == self.id_length and id.isalnum()
        return id if fits else hashlib.sha256(ascii(id).encode()).hexdigest()[: self.id_length]


HERMES = CallFormat(signs=("<tool_call>",), opening="<tool_call>", closing="</tool_call>")
QWEN_CODER = replace(HERMES, signs=("<tool_call>", "<parameter="), is_xml=True)
MISTRAL = CallFormat(signs=("[TOOL_CALLS]",), opening="[TOOL_CALLS]", id_length=9)
LLAMA = CallFormat(
    signs=("ipython",), opening="<|python_tag|>", bare_start="{", key="parameters", several=False
)
GRANITE = CallFormat(
    signs=("<|tool_call|>",), opening="<|tool_call|>", other_openings=("<tool_call>",), bare_start="["
)
FORMATS = (QWEN_CODER, HERMES, MISTRAL, LLAMA, GRANITE)


def call_format(template: str) -> CallFormat:
    """Detect a template's format. The default is Hermes', which a system prompt or grammar can ask for."""
    return next((each for each in FORMATS if each.is_shown_by(template)), HERMES)
