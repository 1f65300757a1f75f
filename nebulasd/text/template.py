"""A model's chat template, and fitting a conversation to it.

Templates leave out or refuse what their authors did not expect, such as a second system message. To find out
what this one does, it renders a *probe*: the same conversation, with a number in place of each text.
"""

import inspect
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from reprlib import repr as brief
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError

from nebulasd import checks
from nebulasd.text import folding
from nebulasd.text.call_formats import Message, call_format
from nebulasd.text.reasoning_formats import reasoning_format

# The parameters of `apply_chat_template` that `chat_template_kwargs` may set.
_SWITCHES = {"add_generation_prompt", "continue_final_message", "documents"}
# These fields of a message are meant for the model, so they are refused if the template ignores them.
# Any other field that it ignores is taken for the client's metadata.
_MODEL_FIELDS = ("function_call", "tools", "documents", "prefix", "partial")
_PROBE = str(10**11 + secrets.randbelow(10**11))
_HELLO: list[Message] = [{"role": "user", "content": "Hello"}]

# The parts of a conversation that a template may leave out. If it raises an error instead, any part except
# the tools may be the cause, so REFUSED lists them all.
TOOLS, SYSTEM, LATER_SYSTEM = "the tools", "the system message", "a later system message"
TURN, CALLS, RESULT = "a user's or an assistant's message", "an earlier call", "a tool's result"
REFUSED = frozenset({SYSTEM, LATER_SYSTEM, TURN, CALLS, RESULT, "an error"})


class TemplateInputs(NamedTuple):
    messages: list[Message]
    tools: Any
    variables: dict[str, Any]


def read_template(given: str) -> str:
    """Return the template of the `chat_template` option, which is Jinja text or a file's path."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        is_text = "{{" in given or "{%" in given
        template = given if is_text else Path(given).expanduser().read_text("utf-8-sig")
        if "{{" not in template:
            raise ValueError("it writes nothing with {{ }}")
        render_jinja_template([], chat_template=template)  # compiles it
    except (OSError, ValueError, TemplateSyntaxError) as error:
        raise ValueError(f"chat_template {brief(given)} is no Jinja template in UTF-8: {error}") from None
    return template


class ChatTemplate:
    def __init__(self, model: str, hf_tokenizer: Any) -> None:
        self._model = model
        self._hf = hf_tokenizer
        self.source = str(hf_tokenizer.chat_template or "")
        self.call_format = call_format(self.source)
        self.reasoning_format = reasoning_format(self.source)

    def render(self, inputs: TemplateInputs) -> str:
        messages, tools, variables = inputs
        variables = {"add_generation_prompt": not variables.get("continue_final_message"), **variables}
        try:
            return self._hf.apply_chat_template(messages, tools=tools, tokenize=False, **variables)
        except Exception as error:  # a template is a program, and fails on bad input in any way
            problem = f"the chat template of {self._model} refused these messages: {error}"
            raise checks.BadField("messages", problem) from error

    @cached_property
    def shows_tools(self) -> bool:
        return TOOLS not in self._lost(TemplateInputs(_HELLO, True, {}))

    @cached_property
    def thinking_switches(self) -> list[str]:
        """The variables by which this template turns reasoning on and off."""
        return [name for name in ("enable_thinking", "thinking") if self._reads(name, True, False)]

    @cached_property
    def reads_effort(self) -> bool:
        return self._reads("reasoning_effort", "low", "high")

    def _reads(self, variable: str, *values: Any) -> bool:
        inputs = (TemplateInputs(_HELLO, None, {variable: value}) for value in values)
        return len(set(map(self._try_to_render, inputs))) > 1

    def _try_to_render(self, inputs: TemplateInputs) -> str | None:
        with suppress(checks.BadField):
            return self.render(inputs)
        return None

    def fit(self, messages: list[Message], tools: Any, variables: Any) -> TemplateInputs:
        """Return template inputs of which every part reaches the prompt, rewriting them only if needed."""
        if not self.source:
            raise ValueError(f"{self._model} has no chat template: send raw prompts (--raw, /v1/completions)")
        variables = checks.mapping("chat_template_kwargs", {} if variables is None else variables)
        reserved = inspect.signature(self._hf.apply_chat_template).parameters.keys() - _SWITCHES
        if clash := reserved & variables.keys():
            raise checks.bad("chat_template_kwargs", f"may not set {min(clash)}")
        given = TemplateInputs(
            messages=[self.call_format.with_fitting_ids(message) for message in messages],
            tools=checks.shallow("tools", checks.items("tools", tools)) if tools else None,
            variables=checks.shallow("chat_template_kwargs", variables),
        )
        inputs = given
        while lost := self._lost(inputs):
            if not (rewritten := self._rewrite(inputs, lost)):
                if lost == REFUSED:
                    return given  # rendering it gives the template's own complaint
                raise checks.bad("messages", f"has {min(lost)}, which {self._model}'s template leaves out")
            inputs = rewritten
        self._check_fields(messages, inputs)
        return inputs

    def _rewrite(self, inputs: TemplateInputs, lost: frozenset[str]) -> TemplateInputs | None:
        """Apply the mildest rewrite that may bring a lost part back, or return None if there is none."""
        messages, tools, variables = inputs
        if TOOLS in lost:
            return TemplateInputs(
                folding.with_tools_described(messages, tools, self.call_format), None, variables
            )
        rewrites: dict[str, Callable[[list[Message]], list[Message]]] = {
            LATER_SYSTEM: folding.later_systems_as_user,
            TURN: folding.alternating,
            CALLS: partial(folding.calls_as_text, form=self.call_format),
            RESULT: folding.results_as_user,
            SYSTEM: folding.system_as_user,
        }
        for part, rewrite in rewrites.items():
            if part in lost and (rewritten := rewrite(messages)) != messages:
                return TemplateInputs(rewritten, tools, variables)
        return None

    def _lost(self, inputs: TemplateInputs) -> frozenset[str]:
        """Return the parts of a conversation that the template leaves out, or REFUSED if it raises."""
        probe, parts = _probe(inputs)
        if (text := self._try_to_render(probe)) is None:
            return REFUSED
        shown = set(map(int, re.findall(rf"{_PROBE}(\d{{8}})", text)))
        return frozenset(part for number, part in enumerate(parts) if number not in shown)

    def _check_fields(self, given: list[Message], inputs: TemplateInputs) -> None:
        """Refuse a field that is meant for the model, if the prompt is the same without it."""
        for key in _MODEL_FIELDS:
            if (place := next((i for i, message in enumerate(given) if message.get(key)), None)) is None:
                continue
            without = [{name: each[name] for name in each if name != key} for each in inputs.messages]
            if self._try_to_render(inputs._replace(messages=without)) == self.render(inputs):
                problem = f"is not used by the chat template of {self._model}"
                raise checks.bad(f"messages[{place}].{key}", problem)


def _probe(inputs: TemplateInputs) -> tuple[TemplateInputs, list[str]]:
    """Return the inputs with a number in place of each text, and the part that each number stands for."""
    parts: list[str] = []

    def number(part: str) -> str:
        parts.append(part)
        return f"{_PROBE}{len(parts) - 1:08}"

    messages = [dict(message) for message in inputs.messages]
    for place, message in enumerate(messages):
        if message["content"].strip():
            by_role = {"system": LATER_SYSTEM if place else SYSTEM, "tool": RESULT}
            message["content"] = number(
                CALLS if "tool_calls" in message else by_role.get(message["role"], TURN)
            )
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"text": number(CALLS)}}}
                for call in message["tool_calls"]
            ]
    tools = None
    if inputs.tools:
        schema = {"type": "object", "properties": {"text": {"type": "string", "description": "Text"}}}
        function = {"name": number(TOOLS), "description": "A probe", "parameters": schema | {"required": []}}
        tools = [{"type": "function", "function": function}]
    return TemplateInputs(messages, tools, inputs.variables), parts
